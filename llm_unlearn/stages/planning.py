"""From a request and a method to the objective that unlearning trains on and ranking rehearses."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

from torch import Tensor

from llm_unlearn.curvature.base import Curvature, Invertible
from llm_unlearn.data.rows import Row, rows_digest
from llm_unlearn.data.tokens import Example, full_stop
from llm_unlearn.errors import InputError
from llm_unlearn.methods.table import REFUSALS
from llm_unlearn.model.adapter import Adapter
from llm_unlearn.model.forward import Model, row_nll
from llm_unlearn.recipe.settings import CurvatureSettings
from llm_unlearn.runtime.files import digest
from llm_unlearn.scores.stability import without_forget_rows
from llm_unlearn.stages.curvature import curvature_inputs, require_room, stored_curvature
from llm_unlearn.stages.goals import Goals
from llm_unlearn.stages.job import Job
from llm_unlearn.stages.subject import Subject
from llm_unlearn.training.objectives import Objective, Term
from llm_unlearn.training.unlearning import Material, Unlearning


class Planner:
    """One model and request. What several methods need is computed once, and only if needed."""

    def __init__(self, job: Job, subject: Subject, stage: str, to_be_adapted: bool = False) -> None:
        self.job, self.subject, self.stage = job, subject, stage
        self.request, self.goals = job.request, Goals(job, subject, to_be_adapted)

    @cached_property
    def forget(self) -> list[Example]:
        return self.subject.examples(self.request.forget)

    @cached_property
    def retain(self) -> list[Example]:
        return self.subject.examples(self.request.retain)

    @cached_property
    def full_stop(self) -> int | None:
        return full_stop(self.retain, self.subject.encoder.tokenizer.decode)

    @cached_property
    def loaded(self) -> tuple[Model, Adapter]:
        return self.subject.trainable(self.job.recipe.seed)

    def loaded_for(self, plan: Unlearning) -> tuple[Model, Adapter]:
        """The teacher goes first, so that only one model is in memory at a time."""
        _ = "goal" in plan.reads and self.goals.taught
        return self.loaded

    def check(self, plan: Unlearning, with_room: bool = True) -> None:
        """Refuse what the plan cannot work on, before any weight is read."""
        self._alternatives(plan)
        _ = self.forget, self.retain, self.job.echoes
        if plan.steps != "plain" and with_room:
            require_room(self.subject, self._curvature_for(plan)[0])
        if "goal" in plan.reads:
            self.goals.check()
        protect = self.job.recipe.protect
        if (protect.ids or protect.rows or protect.ranking) and not plan.trains_on_retain:
            raise InputError(
                f"{plan.method} trains on no retain rows, so it cannot protect any. "
                "Unset `protect`, or set unlearn.retain_loss=nll and a retain_weight above 0."
            )

    def inputs(self, plan: Unlearning) -> dict[str, Any]:
        """All that decides the objective, but for the seed and the protected rows."""
        found: dict[str, Any] = {
            "model": self.subject.training_identity(self.job.recipe.seed),
            **self.request.digests,
            **asdict(plan),
        }
        if plan.steps != "plain":
            found["curvature"] = digest(curvature_inputs(self.subject, *self._curvature_for(plan)))
        if "goal" in plan.reads:
            found["goals"] = digest(self.goals.identity)
        if others := self._alternatives(plan):
            found["alternatives"] = rows_digest(row for many in others for row in many)
        return found

    def curvature(self, plan: Unlearning | None = None) -> Curvature:
        """At the adapter's present weights."""
        settings, rows = self._curvature_for(plan)
        return stored_curvature(self.job, self.subject, *self.loaded, settings, rows, self.stage)

    def objective(
        self,
        plan: Unlearning,
        seed: int,
        start_nll: Tensor,
        retain_nll: Tensor | None = None,
        protected: Sequence[int] = (),
    ) -> Objective:
        """For natural steps this rewrites a fresh adapter, without changing what it computes."""
        model, adapter = self.loaded
        alternatives = map(self.subject.examples, self._alternatives(plan))
        others = [[example.last_turn for example in many] for many in alternatives]
        forget = Term("forget", self.forget, [], start_nll=start_nll, alternatives=others)
        if "goal" in plan.reads:
            rivals = "unseen" in plan.reads
            goal, unseen = self.goals.find(model, self.forget, start_nll, self.full_stop, rivals)
            forget = replace(forget, goal=goal, unseen=unseen)
        if plan.damage_budget is not None and retain_nll is None:
            retain_nll = row_nll(model, self.retain, "retain rows")
        earlier = None
        if examples := self.subject.examples(self.request.earlier):
            nll = row_nll(model, examples, "earlier rows")
            earlier = Term("earlier", examples, [], goal=nll)
        if plan.steps == "natural":
            adapter.turn_fresh_layers(self.job.recipe.seed)
        material = Material(
            forget,
            self.retain,
            retain_nll,
            protected,
            earlier,
            curvature=lambda: self.curvature(plan),
            downdated=lambda damping: self._downdated(plan, damping),
            inputs=adapter.inputs,
        )
        layers = model.network.config.get_text_config().num_hidden_layers
        # The last layer's output is reported after the final norm, so it cannot be read.
        return replace(plan, layer=max(0, min(plan.layer, layers - 2))).objective(material, seed)

    def _downdated(self, plan: Unlearning, damping: float) -> Invertible:
        rows = len(self.forget) + len(self.retain)
        return without_forget_rows(*self.loaded, self.curvature(plan), damping, self.forget, rows)

    def _curvature_for(self, plan: Unlearning | None) -> tuple[CurvatureSettings, list[Row]]:
        settings, steps = self.job.recipe.curvature, plan and plan.steps
        if steps == "natural":
            settings = settings.model_copy(update={"kind": "inputs"})
        return settings, self.request.retain + (self.request.forget if steps == "woodbury" else [])

    def _alternatives(self, plan: Unlearning) -> list[list[Row]]:
        """For each forget row, the rows with the answers that DPO prefers."""
        if "refusals" in plan.reads:
            return [[row.answered(text) for text in REFUSALS] for row in self.request.forget]
        if "alternatives" in plan.reads:
            column = self.job.recipe.unlearn.alternatives
            return [list(map(row.answered, row.texts(column))) for row in self.request.forget]
        return []
