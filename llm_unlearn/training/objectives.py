"""What the one loop minimises, how it moves, and when it stops."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import ceil

from torch import Tensor

from llm_unlearn.data.draws import epochs_of
from llm_unlearn.data.tokens import Example
from llm_unlearn.methods.answers import Answers, Unseen
from llm_unlearn.methods.losses import likelihood
from llm_unlearn.methods.updates import AdamW, Update

History = list[dict[str, float]]


def constant(weight: float) -> Callable[[History], float]:
    return lambda _: weight


@dataclass(frozen=True)
class Term:
    """One summand of the loss: a weight times the mean of `loss` over a step's rows.

    Attributes:
        batches: For each step, the positions of its rows in `examples`.
        weight: From the steps so far.
        start_nll: (examples,) NLL before training.
        goal: (examples,) a row at or above this NLL gives no gradient.
        unseen, alternatives: For each example, what some losses read.
    """

    name: str
    examples: Sequence[Example]
    batches: list[list[int]]
    loss: Callable[[Answers], Tensor] = likelihood
    weight: Callable[[History], float] = field(default_factory=lambda: constant(1.0))
    start_nll: Tensor | None = None
    goal: Tensor | None = None
    unseen: Sequence[Unseen] = ()
    alternatives: Sequence[Sequence[Example]] = ()

    @property
    def epoch(self) -> int:
        """The steps that it takes to draw every example."""
        return ceil(len(self.examples) / len(self.batches[0]))


@dataclass(frozen=True)
class Objective:
    """The terms, and how the weights move.

    Attributes:
        rates: The learning rate of each step.
        stops: Under its name, each rule that ends the run when it holds.
        layer: The decoder layer whose output a loss reads.
    """

    terms: list[Term]
    rates: list[float]
    update: Update = field(default_factory=AdamW)
    stops: Mapping[str, Callable[[History], bool]] = field(default_factory=dict)
    layer: int | None = None

    def stopped_by(self, history: History) -> str | None:
        """What ends the run after these steps, if anything does."""
        if history and (met := [name for name, rule in self.stops.items() if rule(history)]):
            return met[0]
        return "epochs" if len(history) >= len(self.rates) else None


def finetuning(
    examples: Sequence[Example], epochs: int, lr: float, batch_size: int, seed: int
) -> Objective:
    """The NLL of all rows, at a rate that falls linearly to zero."""
    batches = epochs_of(len(examples), epochs, batch_size, seed)
    rates = [lr * (1 - step / len(batches)) for step in range(len(batches))]
    return Objective([Term("train", examples, batches)], rates)
