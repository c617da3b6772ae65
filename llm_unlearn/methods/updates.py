"""How a step moves the weights, given a way to take the gradient of any of the loss's terms."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

MAX_GRADIENT_NORM = 1.0
NEWTON_REACH = 0.3  # nats

Linear = Callable[[Tensor], Tensor]

# From the numbers of some terms to their weighted loss and its gradient at the present weights.
Differentiate = Callable[[Sequence[int]], tuple[float, Tensor]]


class Update(Protocol):
    def step(
        self, weights: Tensor, terms: int, differentiate: Differentiate, rate: float, state: dict
    ) -> None:
        """Move `weights` in place. All that must survive to the next step goes into `state`."""


@dataclass(frozen=True)
class AdamW:
    """Without weight decay, on the gradient of all terms, clipped at norm 1.

    Attributes:
        momentum: β₁.
        shape: Turns the step that AdamW proposes into the one that is taken.
    """

    momentum: float = 0.9
    shape: Linear | None = None

    def step(
        self, weights: Tensor, terms: int, differentiate: Differentiate, rate: float, state: dict
    ) -> None:
        _, weights.grad = differentiate(range(terms))
        torch.nn.utils.clip_grad_norm_(weights, MAX_GRADIENT_NORM)
        options: dict[str, Any] = {"betas": (self.momentum, 0.999), "weight_decay": 0.0}
        optimizer = torch.optim.AdamW([weights], rate, fused=True, **options)
        optimizer.state[weights] = state
        before = weights.clone() if self.shape else weights
        optimizer.step()
        if self.shape:
            weights.copy_(before + self.shape(weights - before))


class Aim(NamedTuple):
    """A natural step removes `share` of a loss at a rate of 1, and never more than `most`."""

    share: float
    most: float = torch.inf


@dataclass(frozen=True)
class Natural:
    """For each term in turn, the step of least curvature that removes a share of its loss.

    With g the gradient of a loss L ≥ 0, it is −share · L · H⁻¹g / (gᵀH⁻¹g): a natural gradient
    with Polyak's step size. It has no learning rate, and does not depend on the scale of H or L.

    Attributes:
        solve: H⁻¹.
        aims: For each term.
    """

    solve: Linear
    aims: Sequence[Aim]

    def step(
        self, weights: Tensor, terms: int, differentiate: Differentiate, rate: float, state: dict
    ) -> None:
        for term, aim in enumerate(self.aims[:terms]):
            loss, gradient = differentiate([term])
            if loss > 0:
                direction, fall = self.solve(gradient), min(rate * aim.share * loss, aim.most)
                slope = gradient.dot(direction)
                weights -= direction * torch.where(slope > 0, fall / slope, 0)


@dataclass(frozen=True)
class Newton:
    """−rate · H⁻¹g, for the gradient of all terms, within a trust region.

    The curvature of a model that has memorised its rows is nearly zero, and the whole step would
    destroy it. So to first order a step changes the loss by at most its size, and `NEWTON_REACH`.
    """

    solve: Linear

    def step(
        self, weights: Tensor, terms: int, differentiate: Differentiate, rate: float, state: dict
    ) -> None:
        loss, gradient = differentiate(range(terms))
        step = rate * self.solve(gradient)
        change, reach = gradient.dot(step), min(abs(loss), NEWTON_REACH)
        weights -= step * torch.where(change > reach, reach / change, 1)
