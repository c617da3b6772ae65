"""From a method and its settings to the terms, update and stop rules of the one loop."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import ceil
from typing import Any, NoReturn

from torch import Tensor

from llm_unlearn.curvature.base import Curvature, Invertible
from llm_unlearn.data.draws import epochs_of, partners_for
from llm_unlearn.data.tokens import Example
from llm_unlearn.errors import InputError
from llm_unlearn.methods.gentle import hold
from llm_unlearn.methods.table import METHODS, RETAIN_LOSSES
from llm_unlearn.methods.updates import AdamW, Aim, Natural, Newton, Update
from llm_unlearn.training import stops
from llm_unlearn.training.objectives import History, Objective, Term, constant

DAMPING = {"filtered": 0.1, "projected": 1.0, "natural": 0.03, "newton": 0.1, "woodbury": 0.1}

# Removing twice ½d², to first order, takes d to 0. Retain rows are repaired, not learned by heart.
AIMS = {"forget": Aim(2.0), "retain": Aim(0.5, most=0.15), "earlier": Aim(2.0)}


def _unknown(*_: object) -> NoReturn:
    raise LookupError("These steps need a curvature.")


@dataclass(frozen=True)
class Material:
    """What a plan works on.

    Attributes:
        forget: A term with the rows and what is known of them; the plan sets the rest.
        retain_nll: (retain,) before training, which only a damage budget needs.
        protected: Positions in `retain` of the rows that fill half of each retain batch.
        earlier: The same kind of term, for rows that must stay forgotten.
        curvature: Gives the curvature at the present weights.
        downdated: Gives that of all rows less the forget rows' part, for a damping.
        inputs: (weights,) True at the A matrices, which alone natural steps move.
    """

    forget: Term
    retain: Sequence[Example]
    retain_nll: Tensor | None = None
    protected: Sequence[int] = ()
    earlier: Term | None = None
    curvature: Callable[[], Curvature] = _unknown
    downdated: Callable[[float], Invertible] = _unknown
    inputs: Tensor | bool = True


@dataclass(frozen=True)
class Unlearning:
    """A method with all of its settings, which mean what the recipe's keys do."""

    method: str
    loss_settings: Mapping[str, float] = field(default_factory=dict)
    epochs: int = 6
    lr: float = 2e-4
    batch_size: int = 8
    forget_weight: float = 1.0
    retain_weight: float = 1.0
    retain_loss: str = "nll"
    retain_ratio: int = 1
    steps: str = "plain"
    damping: float | None = None
    pace: float = 1.1
    layer: int = 7
    dual_rate: float = 0.0
    dual_target: float = 0.3
    until_forgotten: bool = False
    forget_tolerance: float = 0.15
    damage_budget: float | None = None
    diverged_nll: float | None = None

    @classmethod
    def of(cls, method: str, **given: Any) -> "Unlearning":
        """The method's defaults under `given`. Settings of other methods' losses are ignored."""
        entry = METHODS[method]
        takes = {name: given.get(name, value) for name, value in entry.takes.items()}
        own = {name: value for name, value in given.items() if name in cls.__dataclass_fields__}
        plan = cls(method, takes, **{**entry.changes, **own})
        if plan.steps == "natural":
            if entry.changes.get("steps") != "natural":
                raise InputError(
                    f"Natural steps aim at a loss of 0, which under {method} destroys the model. "
                    "Use unlearn.steps=filtered."
                )
            forget, retain = (float(w > 0) for w in (plan.forget_weight, plan.retain_weight))
            plan = replace(plan, forget_weight=forget, retain_weight=retain, dual_rate=0.0)
        if plan.damage_budget is not None and plan.retain_loss == "none":
            raise InputError(
                f"{method} sees no retain rows, so it cannot keep unlearn.damage_budget. "
                "Set unlearn.retain_loss=nll; with unlearn.retain_weight=0 they are only watched."
            )
        return plan

    @property
    def reads(self) -> set[str]:
        """What its losses and rules need beyond log-probabilities."""
        reads = set(METHODS[self.method].reads)
        reads |= {"hidden"} if self.retain_loss == "drift" else set()
        return reads | ({"goal"} if self.until_forgotten or "unseen" in reads else set())

    @property
    def trains_on_retain(self) -> bool:
        return self.retain_loss != "none" and self.retain_weight > 0

    def objective(self, material: Material, seed: int) -> Objective:
        """The forget term first, at a constant rate."""
        batches = epochs_of(len(material.forget.examples), self.epochs, self.batch_size, seed)
        loss = partial(METHODS[self.method].forget_loss, **self.loss_settings)
        weight = constant(self.forget_weight)
        terms = [replace(material.forget, batches=batches, loss=loss, weight=weight)]
        epoch = terms[0].epoch
        if self.retain_loss != "none":
            terms.append(self._retain_term(material, batches, epoch, seed))
        if earlier := material.earlier:
            drawn = partners_for(batches, len(earlier.examples), seed)
            terms.append(replace(earlier, batches=drawn, loss=hold))
        update, rates = self._update(material, terms)
        layer = self.layer if "hidden" in self.reads else None
        return Objective(terms, rates, update, self._stops(epoch), layer)

    def _retain_term(
        self, material: Material, batches: list[list[int]], epoch: int, seed: int
    ) -> Term:
        sizes = [batch * self.retain_ratio for batch in batches]
        drawn = partners_for(sizes, len(material.retain), seed, material.protected)
        loss, weight = RETAIN_LOSSES[self.retain_loss], constant(self.retain_weight)
        if self.dual_rate:
            weight = partial(self._dual, ceil(self.epochs / 2) * epoch)
        return Term("retain", material.retain, drawn, loss, weight, material.retain_nll)

    def _dual(self, warm_up: int, history: History) -> float:
        """PDU's retain weight: after the warm-up, α ← max(0, α + η (retain loss − target))."""
        weight = self.retain_weight
        for figures in history[warm_up:]:
            weight = max(0, weight + self.dual_rate * (figures["retain_loss"] - self.dual_target))
        return weight

    def _update(self, material: Material, terms: list[Term]) -> tuple[Update, list[float]]:
        batches = terms[0].batches
        if self.steps == "plain":
            return AdamW(), [self.lr] * len(batches)

        def through(operator: Callable[[Tensor, float], Tensor]) -> Callable[[Tensor], Tensor]:
            return lambda vector: operator(vector[None], damping)[0]

        def newton(curvature: Invertible, rows: int) -> tuple[Update, list[float]]:
            """H is a mean over `rows` rows, and the gradient one over the batch."""
            return Newton(through(curvature.solve)), [self.pace * len(b) / rows for b in batches]

        damping = self.damping or DAMPING[self.steps]
        if self.steps == "woodbury":
            rows = len(material.retain) + len(terms[0].examples)
            return newton(material.downdated(damping), rows)
        curvature = material.curvature()
        if self.steps == "newton":
            return newton(curvature, len(material.retain))
        if self.steps == "natural":
            solve, inputs = through(curvature.solve), material.inputs
            aims = [AIMS[term.name] for term in terms]
            return Natural(lambda g: solve(g * inputs), aims), [self.pace] * len(batches)
        shape = through(curvature.filter if self.steps == "filtered" else curvature.project)
        return AdamW(shape=shape), [self.lr] * len(batches)

    def _stops(self, epoch: int) -> dict[str, Callable[[History], bool]]:
        rules: dict[str, Callable[[History], bool]] = {}
        if self.diverged_nll is not None:
            rules["divergence"] = partial(stops.diverged, nll=self.diverged_nll)
        if self.damage_budget is not None:
            rules[stops.DAMAGE_BUDGET] = partial(stops.over_budget, budget=self.damage_budget)
        if self.until_forgotten:
            tolerance = self.forget_tolerance
            rules["forgetting"] = partial(stops.forgotten, epoch=epoch, tolerance=tolerance)
        return rules
