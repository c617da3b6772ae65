"""A method with all of its settings."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from inspect import getsourcefile
from pathlib import Path
from typing import Any

from torch import Tensor

from llm_unlearn.methods import losses
from llm_unlearn.runtime.files import file_digest
from llm_unlearn.training.phases import Phase
from llm_unlearn.unlearning.inputs import MethodInputs
from llm_unlearn.unlearning.step_rules import STEP_RULES, StepRule

RETAIN_LOSSES = {"nll": losses.likelihood, "kl": losses.kl, "drift": losses.drift}


@dataclass(frozen=True)
class MethodConfig:
    """The attributes from `loss_args` on mean what the recipe's `unlearn` keys do.

    Attributes:
        method: The name that results are filed under.
        build: Returns the method's phases.
        loss: The forget loss, called with a `LossBatch` and `loss_args`, if the method has one.
        needs: What its phases need prepared, beyond what its losses read.
        prefers_refusals: Whether the loss's alternative answers are refusals, and not a column.
        least_steps: A request that would take fewer steps gets more epochs, unless they are stated.
    """

    method: str
    build: Callable[[MethodConfig, MethodInputs], list[Phase]]
    loss: Callable[..., Tensor] | None = None
    needs: tuple[str, ...] = ()
    prefers_refusals: bool = False
    least_steps: int = 0
    loss_args: Mapping[str, Any] = field(default_factory=dict)
    epochs: int = 6
    lr: float = 2e-4
    schedule: str = "constant"
    warmup_epochs: float = 0.0
    weight_decay: float = 0.0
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
    repair_lr: float | None = None
    repair_passes: float = 1.0
    rounds: int = 1

    def phases(self, inputs: MethodInputs) -> list[Phase]:
        return self.build(self, inputs)

    @property
    def step_rule(self) -> StepRule:
        return STEP_RULES[self.steps]

    @property
    def reads(self) -> set[str]:
        """What must be prepared for the method: its `needs`, `goal`, and what its losses read."""
        used = self.loss, RETAIN_LOSSES.get(self.retain_loss)
        parts = {*self.needs, *(part for loss in used for part in getattr(loss, "reads", ()))}
        return parts | ({"goal"} if self.until_forgotten or "teacher" in parts else set())

    @property
    def uses_retain_sample(self) -> bool:
        """Whether it estimates a curvature or a whitening from `curvature.rows` retain rows."""
        return self.step_rule.uses_curvature or "base" in self.needs

    @property
    def trains_on_retain(self) -> bool:
        return self.retain_loss != "none" and self.retain_weight > 0

    def describe(self) -> dict[str, Any]:
        """The settings as plain values, with a hash of the file that defines the loss."""
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        source = Path((self.loss and getsourcefile(self.loss)) or "")
        code = file_digest(source) if source.is_file() else None
        return {n: v for n, v in values.items() if not callable(v)} | {"loss_code": code}
