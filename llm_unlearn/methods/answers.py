"""What a loss sees: the model's output on the answers of some rows of a batch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor


class Unseen(NamedTuple):
    """What a model that never saw a row makes of its answer.

    Attributes:
        floor: (labels,) the log-probability below which a label need not fall.
        rivals: (labels, k) the likeliest other tokens.
        shares: (labels, k) their probabilities, which sum to 1.
    """

    floor: Tensor
    rivals: Tensor
    shares: Tensor


def _absent() -> NoReturn:
    raise LookupError("The loss reads something that its method's `reads` does not list.")


@dataclass(frozen=True)
class Answers:
    """The functions among the attributes cost a copy or a forward pass, so they run on demand.

    Attributes:
        logp: (labels,) the log-probability of each scored token, row after row.
        labels: (labels,) those tokens.
        owners: (labels,) the row of each, from 0.
        mean_tokens: The mean length of an answer over the whole batch.
        start_nll: (rows,) `nll` before training began.
        goal: (rows,) the NLL at which each row counts as forgotten.
        logits: (labels, vocabulary).
        hidden: (labels, size) one layer's output.
        start: The same rows under the model before training.
        alternative: The same questions with other answers.
    """

    logp: Tensor
    labels: Tensor
    owners: Tensor
    mean_tokens: float
    start_nll: Tensor
    goal: Tensor
    logits: Callable[[], Tensor] = _absent
    hidden: Callable[[], Tensor] = _absent
    unseen: Callable[[], Unseen] = _absent
    start: Callable[[], "Answers"] = _absent
    alternative: Callable[[], "Answers"] = _absent

    def row_sums(self, per_label: Tensor) -> Tensor:
        return per_label.new_zeros(len(self.goal)).index_add(0, self.owners, per_label)

    def token_mean(self, per_label: Tensor) -> Tensor:
        """Values a row, whose mean over the batch is that of `per_label` over its tokens."""
        return self.row_sums(per_label) / self.mean_tokens

    @cached_property
    def tokens(self) -> Tensor:
        return self.row_sums(torch.ones_like(self.logp))

    @cached_property
    def nll(self) -> Tensor:
        """(rows,) in nats a token."""
        return -self.row_sums(self.logp) / self.tokens
