"""Update rules: how one training step moves the weights."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from llm_unlearn.model.trainable import Trainable

MAX_GRADIENT_NORM = 1.0
NEWTON_TRUST_REGION = 0.3  # nats

Linear = Callable[[Tensor], Tensor]

# Takes the names of some terms, leaves their gradient in the parameters, and returns their loss.
Backward = Callable[[Sequence[str]], float]


class Update(Protocol):
    def step(self, weights: Trainable, terms: list[str], backward: Backward, rate: float) -> None:
        """Move `weights` by one step on the terms with these names."""


@dataclass(frozen=True)
class AdamW:
    """A step of the weights' own optimizer, on the gradient of all terms, clipped at norm 1.

    Attributes:
        momentum: β₁.
        weight_decay: As torch's AdamW has it, but not for biases and norms.
        transform: Turns the flat step that AdamW proposes into the one that is taken.
    """

    momentum: float = 0.9
    weight_decay: float = 0.0
    transform: Linear | None = None

    def step(self, weights: Trainable, terms: list[str], backward: Backward, rate: float) -> None:
        backward(terms)
        torch.nn.utils.clip_grad_norm_(weights.parameters.values(), MAX_GRADIENT_NORM, foreach=True)
        for group in weights.optimizer.param_groups:
            group.update(lr=rate, betas=(self.momentum, 0.999))
        if self.weight_decay:
            weights.decay(rate * self.weight_decay)
        if self.transform is None:
            weights.optimizer.step()
            return
        before = weights.vector()
        weights.optimizer.step()
        weights.assign(before + self.transform(weights.vector() - before))


class Decrease(NamedTuple):
    """At a rate of 1, a natural step removes `share` of a loss, and never more than `most`."""

    share: float
    most: float = torch.inf


@dataclass(frozen=True)
class Natural:
    """For each term in turn, the step of least curvature that removes a share of its loss.

    With g the gradient of a loss L ≥ 0, it is −share · L · H⁻¹g / (gᵀH⁻¹g): a natural gradient
    with Polyak's step size. It has no learning rate, and does not depend on the scale of H or L.

    Attributes:
        solve: Multiplies a flat vector by H⁻¹.
        decreases: Under each term's name, how much of its loss a step removes.
    """

    solve: Linear
    decreases: Mapping[str, Decrease]

    def step(self, weights: Trainable, terms: list[str], backward: Backward, rate: float) -> None:
        for term in terms:
            if (loss := backward([term])) > 0:
                gradient, (share, most) = weights.gradient(), self.decreases[term]
                direction, fall = self.solve(gradient), min(rate * share * loss, most)
                slope = gradient.dot(direction)
                weights.add(direction * torch.where(slope > 0, -fall / slope, 0))


@dataclass(frozen=True)
class Newton:
    """−rate · H⁻¹g, for the gradient of all terms, within a trust region.

    The curvature of a model that has memorised its rows is nearly zero, and the whole step would
    destroy it. So to first order a step changes the loss by at most the loss's own size, and by at
    most `NEWTON_TRUST_REGION`.
    """

    solve: Linear

    def step(self, weights: Trainable, terms: list[str], backward: Backward, rate: float) -> None:
        reach = min(abs(backward(terms)), NEWTON_TRUST_REGION)
        gradient = weights.gradient()
        step = rate * self.solve(gradient)
        change = gradient.dot(step)
        weights.add(-step * torch.where(change > reach, reach / change, 1))
