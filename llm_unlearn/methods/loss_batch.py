"""The argument of a loss function: the model's output on the answers of some rows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, NoReturn

import torch
from torch import Tensor

from llm_unlearn.errors import InputError


class TeacherTargets(NamedTuple):
    """What a teacher, a model that never saw a row, predicts at each of the row's labels.

    Attributes:
        floor: (labels,) the log-probability below which a label need not fall.
        top_k_ids: (labels, k) the likeliest tokens other than the label.
        top_k_probs: (labels, k) their probabilities, which sum to 1.
    """

    floor: Tensor
    top_k_ids: Tensor
    top_k_probs: Tensor


def reads[Loss: Callable[..., Tensor]](
    *parts: Literal["hidden", "teacher", "alternative"],
) -> Callable[[Loss], Loss]:
    """Mark a loss as reading parts of its `LossBatch` that must be prepared before training."""

    def mark(loss: Loss) -> Loss:
        vars(loss)["reads"] = frozenset(parts)
        return loss

    return mark


class Unprepared(InputError):
    """A loss read a part of its batch that is not there."""


def _unprepared() -> NoReturn:
    raise Unprepared(
        "The loss reads a part of its batch that was not prepared. Mark it, as in "
        '@llm_unlearn.methods.loss_batch.reads("hidden").'
    )


@dataclass(frozen=True)
class LossBatch:
    """Some rows of a training step. Attributes that cost a copy or a forward pass are functions.

    Attributes:
        logp: (labels,) the log-probability of each scored token, row after row.
        labels: (labels,) the ids of those tokens.
        owners: (labels,) the row of each, from 0.
        mean_tokens: The mean number of labels a row, over the whole step.
        start_nll: (rows,) each row's `nll` before unlearning.
        goal: (rows,) the NLL at which each row counts as forgotten; infinite if there is none.
        logits: Returns the (labels, vocabulary) logits.
        reference: Returns the same rows under the reference model, without a gradient.
        hidden: Returns the (labels, size) output of the layer `unlearn.layer`.
        teacher: Returns the rows' `TeacherTargets`.
        alternative: Returns the same questions with other answers.
    """

    logp: Tensor
    labels: Tensor
    owners: Tensor
    mean_tokens: float
    start_nll: Tensor
    goal: Tensor
    logits: Callable[[], Tensor] = _unprepared
    reference: Callable[[], LossBatch] = _unprepared
    hidden: Callable[[], Tensor] = _unprepared
    teacher: Callable[[], TeacherTargets] = _unprepared
    alternative: Callable[[], LossBatch] = _unprepared

    def row_sums(self, per_label: Tensor) -> Tensor:
        return per_label.new_zeros(len(self.goal)).index_add(0, self.owners, per_label)

    def token_mean(self, per_label: Tensor) -> Tensor:
        """(rows,) values whose mean over the step is the mean of `per_label` over its tokens."""
        return self.row_sums(per_label) / self.mean_tokens

    @cached_property
    def tokens(self) -> Tensor:
        return self.row_sums(torch.ones_like(self.logp))

    @cached_property
    def nll(self) -> Tensor:
        """(rows,) each row's mean negative log-likelihood, in nats a token."""
        return -self.row_sums(self.logp) / self.tokens
