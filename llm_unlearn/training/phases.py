"""The phases that the loop runs: a training run, or a closed-form edit."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import ceil

from torch import Tensor

from llm_unlearn.data.draws import epochs_of
from llm_unlearn.data.tokens import Example
from llm_unlearn.methods.loss_batch import LossBatch, TeacherTargets
from llm_unlearn.methods.losses import likelihood
from llm_unlearn.training.updates import AdamW, Update

Figures = dict[str, float]  # what one step records, such as its losses
History = list[Figures]
HISTORY_FILE = "history.csv"


def constant(weight: float) -> Callable[[History], float]:
    return lambda _: weight


@dataclass(frozen=True)
class Term:
    """One summand of the loss: a weight times the mean of `loss` over a step's rows.

    Attributes:
        batches: For each step, the positions of its rows in `examples`.
        weight: Returns the term's weight, given the phase's steps so far.
        start_nll: (examples,) each example's NLL before training.
        goal: (examples,) an example at or above this NLL gives no gradient.
        teacher, alternatives: For each example, what `LossBatch` gives under these names.
    """

    name: str
    examples: Sequence[Example]
    batches: list[list[int]]
    loss: Callable[[LossBatch], Tensor] = likelihood
    weight: Callable[[History], float] = field(default_factory=lambda: constant(1.0))
    start_nll: Tensor | None = None
    goal: Tensor | None = None
    teacher: Sequence[TeacherTargets] = ()
    alternatives: Sequence[Sequence[Example]] = ()

    @property
    def steps_per_epoch(self) -> int:
        return ceil(len(self.examples) / len(self.batches[0]))


@dataclass(frozen=True)
class Training:
    """A phase that takes gradient steps on the sum of its terms.

    Attributes:
        rates: The learning rate of each step.
        stops: Under its name, each rule that ends the phase early when it holds.
        layer: The decoder layer whose output a loss reads, if any does.
        is_needed: Is given the whole run's history before the first step, and may skip the phase.
    """

    terms: list[Term]
    rates: list[float]
    update: Update = field(default_factory=AdamW)
    stops: Mapping[str, Callable[[History], bool]] = field(default_factory=dict)
    layer: int | None = None
    is_needed: Callable[[History], bool] | None = None

    @property
    def steps(self) -> int:
        return len(self.rates)

    def term(self, name: str) -> Term | None:
        return next((term for term in self.terms if term.name == name), None)

    def ends_epoch(self, steps: int) -> bool:
        """Whether this many steps complete a pass over the rows of the first term."""
        return steps % self.terms[0].steps_per_epoch == 0

    def part(self, steps: slice) -> Training:
        """Some of the steps, as a phase of their own."""
        terms = [replace(term, batches=term.batches[steps]) for term in self.terms]
        return replace(self, terms=terms, rates=self.rates[steps])

    def stopped_by(self, history: History) -> str | None:
        """The name of the rule that ends the phase after these steps of it, if one does."""
        if history and (met := [name for name, rule in self.stops.items() if rule(history)]):
            return met[0]
        return "epochs" if len(history) >= self.steps else None


@dataclass(frozen=True)
class Edit:
    """A phase of one step, in which `apply` changes the weights in closed form."""

    apply: Callable[[], Figures]
    is_last_of_epoch: bool = False
    is_needed: Callable[[History], bool] | None = None
    steps = 1

    def ends_epoch(self, steps: int) -> bool:
        return self.is_last_of_epoch

    def stopped_by(self, history: History) -> str | None:
        return "epochs" if history else None


Phase = Training | Edit


def finetuning(
    examples: Sequence[Example],
    epochs: int,
    lr: float,
    batch_size: int,
    seed: int,
    warmup_epochs: float = 0,
    weight_decay: float = 0,
) -> Training:
    """Training on the NLL of all rows, at a rate that falls linearly to zero."""
    batches = epochs_of(len(examples), epochs, batch_size, seed)
    rates = schedule(lr, len(batches), warmup_epochs / epochs, falls=True)
    return Training([Term("train", examples, batches)], rates, AdamW(weight_decay=weight_decay))


def schedule(lr: float, steps: int, warmup_share: float, falls: bool) -> list[float]:
    """Each step's rate, as transformers' `linear` and `constant_with_warmup` schedules give it."""
    warmup = round(warmup_share * steps)
    return [
        lr * (step / warmup if step < warmup else 1 - falls * (step - warmup) / (steps - warmup))
        for step in range(steps)
    ]


def rows_drawn(phases: Sequence[Phase], history: History, name: str) -> set[int]:
    """The positions of the examples that the terms called `name` trained on."""
    drawn: set[int] = set()
    for number, steps in Counter(int(figures["phase"]) for figures in history).items():
        phase = phases[number]
        if isinstance(phase, Training) and (term := phase.term(name)):
            drawn.update(*term.batches[:steps])
    return drawn


def steps_of(history: History, phase: int) -> History:
    """The part of a run's history that belongs to the phase with this number."""
    return [figures for figures in history if figures["phase"] == phase]
