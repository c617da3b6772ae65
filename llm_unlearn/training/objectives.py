"""What fine-tuning and unlearning minimise, as terms for the one loop."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from llm_unlearn.data.draws import epochs_of, partners_for
from llm_unlearn.data.tokens import Example
from llm_unlearn.methods.losses import METHODS, Answers, likelihood


@dataclass(frozen=True)
class Term:
    """One summand of the loss: `weight` times the mean of `loss` over a step's rows.

    Attributes:
        batches: For each step, the positions of its rows in `examples`.
        start_nll: (examples,) NLL before training, for the losses that compare with it.
    """

    name: str
    examples: Sequence[Example]
    batches: list[list[int]]
    loss: Callable[[Answers], Tensor] = likelihood
    weight: float = 1.0
    start_nll: Tensor | None = None


@dataclass(frozen=True)
class Objective:
    """The terms, and how the optimizer moves.

    Attributes:
        rates: The learning rate of each step.
        momentum: Adam's β₁.
        shape: Turns the step that AdamW proposes into the one that is taken.
    """

    terms: list[Term]
    rates: list[float]
    momentum: float = 0.9
    shape: Callable[[Tensor], Tensor] | None = None


def finetuning(
    examples: Sequence[Example], epochs: int, lr: float, batch_size: int, seed: int
) -> Objective:
    """The NLL of all rows, at a rate that falls linearly to zero."""
    batches = epochs_of(len(examples), epochs, batch_size, seed)
    rates = [lr * (1 - step / len(batches)) for step in range(len(batches))]
    return Objective([Term("train", examples, batches)], rates)


@dataclass(frozen=True)
class Unlearning:
    """A method with all of its settings."""

    method: str
    epochs: int
    lr: float
    batch_size: int
    forget_weight: float
    loss_settings: Mapping[str, float]

    def objective(
        self, forget: Sequence[Example], retain: Sequence[Example], start_nll: Tensor, seed: int
    ) -> Objective:
        """The forget term and then the retain term, at a constant rate."""
        batches = epochs_of(len(forget), self.epochs, self.batch_size, seed)
        loss = partial(METHODS[self.method].forget_loss, **self.loss_settings)
        terms = [
            Term("forget", forget, batches, loss, self.forget_weight, start_nll),
            Term("retain", retain, partners_for(batches, len(retain), seed)),
        ]
        return Objective(terms, [self.lr] * len(batches))
