"""The losses, and the table of unlearning methods.

A loss returns one value a row, and a step minimises their mean over the whole batch. So a batch
may be cut into any micro-batches, on any number of processes, without changing the gradient.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Answers:
    """What a loss sees of some rows of a batch.

    Attributes:
        nll: (rows,) mean NLL of each answer, in nats a token.
        tokens: (rows,) scored tokens in each answer.
        start_nll: (rows,) `nll` before training began.
        mean_tokens: The mean of `tokens` over the whole batch.
    """

    nll: Tensor
    tokens: Tensor
    start_nll: Tensor
    mean_tokens: float


def likelihood(answers: Answers) -> Tensor:
    """The batch's NLL, in which every token weighs the same: ΣS / ΣT."""
    return answers.nll * answers.tokens / answers.mean_tokens


def ascent(answers: Answers) -> Tensor:
    """The forget term of gradient difference (Liu et al., 2022): −ΣS / ΣT."""
    return -likelihood(answers)


def npo(answers: Answers, beta: float) -> Tensor:
    """Negative preference optimisation (Zhang et al., 2024): −(2/β) ln σ(β (S − S₀)).

    S is an answer's summed NLL, and S₀ the same before unlearning.
    """
    rise = (answers.nll - answers.start_nll) * answers.tokens
    return -2 / beta * F.logsigmoid(beta * rise)


def simnpo(answers: Answers, beta: float, delta: float) -> Tensor:
    """SimNPO (Fan et al., 2024): −(2/β) ln σ(β (ℓ − δ)).

    ℓ is an answer's mean NLL, so the margin δ is in nats a token. The paper's γ is β·δ.
    """
    return -2 / beta * F.logsigmoid(beta * (answers.nll - delta))


@dataclass(frozen=True)
class Method:
    """Minimises forget_weight · `forget_loss` on forget rows, plus the NLL of retain rows.

    Attributes:
        defaults: The settings that `forget_loss` takes, at values that forget on a LoRA model.
    """

    forget_loss: Callable[..., Tensor]
    defaults: Mapping[str, float] = field(default_factory=dict)


METHODS = {
    "graddiff": Method(ascent),
    "npo": Method(npo, {"beta": 0.1}),
    "simnpo": Method(simnpo, {"beta": 2.5, "delta": 1.5}),
}
