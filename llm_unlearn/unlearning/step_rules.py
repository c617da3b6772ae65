"""The values of `unlearn.steps`: how the curvature shapes each training step."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from llm_unlearn.curvature.forget_rows import without_forget_rows
from llm_unlearn.training.updates import AdamW, Decrease, Linear, Natural, Newton, Update
from llm_unlearn.unlearning.inputs import MethodInputs

# Removing twice ½d², to first order, takes d to 0. Retain rows are repaired, not learned by heart.
DECREASES = {"forget": Decrease(2.0), "retain": Decrease(0.5, most=0.15), "earlier": Decrease(2.0)}


@dataclass(frozen=True)
class StepRule:
    """One kind of step.

    Attributes:
        update: Makes the update rule from the method's inputs and a damping.
        rate: The setting that gives each step's size.
        damping: The default damping; None if the rule uses no curvature.
        curvature_kind: The kind of curvature that it needs, if not the recipe's.
        curvature_of_all_rows: Whether the curvature is estimated from forget rows too.
        scales_with_batch: Whether a step is the batch's share of one Newton step for all rows.
        moves_only_a: Whether it leaves the adapter's B matrices alone.
    """

    update: Callable[[MethodInputs, Any], Update]
    rate: str = "lr"
    damping: float | None = None
    curvature_kind: str | None = None
    curvature_of_all_rows: bool = False
    scales_with_batch: bool = False
    moves_only_a: bool = False

    @property
    def uses_curvature(self) -> bool:
        return self.damping is not None


def _on_one_vector(operator: Callable[[Tensor, float], Tensor], damping: float) -> Linear:
    return lambda vector: operator(vector[None], damping)[0]


def _transformed(operator: str, inputs: MethodInputs, damping: float) -> Update:
    return AdamW(transform=_on_one_vector(getattr(inputs.curvature, operator), damping))


def _natural(inputs: MethodInputs, damping: float) -> Update:
    assert inputs.curvature
    solve, mask = _on_one_vector(inputs.curvature.solve, damping), inputs.adapter.mask_of_a()
    return Natural(lambda gradient: solve(gradient * mask), DECREASES)


def _newton(inputs: MethodInputs, damping: float) -> Update:
    assert inputs.curvature
    return Newton(_on_one_vector(inputs.curvature.solve, damping))


def _woodbury(inputs: MethodInputs, damping: float) -> Update:
    assert inputs.curvature
    forget, rows = inputs.forget, len(inputs.forget) + len(inputs.retain)
    retain = without_forget_rows(
        inputs.model, inputs.adapter, inputs.curvature, damping, forget, rows
    )
    return Newton(_on_one_vector(retain.solve, damping))


STEP_RULES = {
    "plain": StepRule(lambda *_: AdamW()),
    "filtered": StepRule(partial(_transformed, "filter"), damping=0.1),
    "projected": StepRule(partial(_transformed, "project"), damping=1.0),
    "natural": StepRule(_natural, "pace", 0.03, curvature_kind="inputs", moves_only_a=True),
    "newton": StepRule(_newton, "pace", 0.1, scales_with_batch=True),
    "woodbury": StepRule(
        _woodbury, "pace", 0.1, curvature_of_all_rows=True, scales_with_batch=True
    ),
}
