"""Ranking rows by their risk, before anything is unlearned."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import pandas as pd
from torch import Tensor

from llm_unlearn.curvature.base import Curvature
from llm_unlearn.data.tables import read_table, write_table
from llm_unlearn.data.tokens import Example
from llm_unlearn.methods.table import METHODS
from llm_unlearn.model.adapter import Adapter
from llm_unlearn.model.forward import Model, TokenScores
from llm_unlearn.model.source import Source
from llm_unlearn.recipe.settings import MethodName
from llm_unlearn.runtime import processes
from llm_unlearn.runtime.files import digest
from llm_unlearn.scores import forecast
from llm_unlearn.scores.blame import responsibility
from llm_unlearn.scores.leverage import influence_scores
from llm_unlearn.stages.curvature import curvature_inputs, require_room
from llm_unlearn.stages.job import Job
from llm_unlearn.stages.measure import row_keys, stored_scores
from llm_unlearn.stages.planning import Planner
from llm_unlearn.stages.steps import Workspace
from llm_unlearn.stages.subject import Subject
from llm_unlearn.training.objectives import Objective
from llm_unlearn.training.unlearning import Unlearning

STAGE = "rank"

Columns = dict[str, Any]  # each with a value for the forget rows and then the retain rows


class Ranker:
    """Scores one request's rows. What several scores or methods need is computed once."""

    def __init__(self, job: Job, source: Source) -> None:
        self.job, self.request = job, job.request
        self.subject = Subject(job.recipe, source)
        self.planner = Planner(job, self.subject, STAGE)
        self.forget, self.retain = self.planner.forget, self.planner.retain
        require_room(self.subject, job.recipe.curvature)

    def scores(self, method: MethodName) -> pd.DataFrame:
        """`split`, `id` and a column for each of `rank.scores`."""
        self.planner.check(self.job.unlearning(method))
        table = row_keys(self.job)
        for name in self.job.recipe.rank.scores:
            table = table.assign(**SCORES[name](self, method))
        return table[sorted(table, key=lambda name: name == "blame")]

    @property
    def loaded(self) -> tuple[Model, Adapter]:
        return self.planner.loaded

    @cached_property
    def before(self) -> TokenScores:
        return stored_scores(self.job, self.subject, STAGE, lambda: self.loaded[0])

    def forecast(self, method: MethodName) -> Columns:
        plan = self.job.unlearning(method)

        def compute() -> Columns:
            plain, stop = not METHODS[method].reads, self.planner.full_stop
            with self._planned(plan) as objective:
                curvature = self.planner.curvature(plan)
                moved = forecast.expected_displacement(*self.loaded, curvature, objective)
                repair = forecast.repair(objective, self.before, stop, plain)
                risk = forecast.forecast(*self.loaded, self._rows, moved, self.before, repair)
                return {"forecast": risk.tolist(), "blame": self._blame(risk, curvature, moved)}

        settings = self.job.recipe.rank.model_dump(include={"explain", "blame"})
        return self._stored("forecast", self._method_inputs(plan) | settings, compute)

    def pilot(self, method: MethodName) -> Columns:
        plan = self.job.unlearning(method)

        def compute() -> Columns:
            with self._planned(plan) as objective:
                shifts = forecast.pilot(*self.loaded, objective, self._rows, self.before)
            return {"pilot": shifts.tolist()}

        return self._stored("pilot", self._method_inputs(plan), compute)

    def influence(self) -> Columns:
        damping = self.job.recipe.curvature.damping

        def compute() -> Columns:
            rows = self.forget, self.retain
            found = influence_scores(*self.loaded, self.planner.curvature(), damping, *rows)
            return {name: values.tolist() for name, values in found.items()}

        return self._stored("influence", {"damping": damping}, compute)

    @property
    def _rows(self) -> list[Example]:
        return self.forget + self.retain

    @contextmanager
    def _planned(self, plan: Unlearning) -> Iterator[Objective]:
        _, adapter = self.planner.loaded_for(plan)
        nll = self.before.nll.split([len(self.forget), len(self.retain)])
        with adapter.restored():
            yield self.planner.objective(plan, self.job.recipe.seed, *nll)

    def _method_inputs(self, plan: Unlearning) -> dict[str, Any]:
        own = {"seed": self.job.recipe.seed, "revision": forecast.REVISION}
        return {"plan": self.planner.inputs(plan), **own}

    def _blame(self, risk: Tensor, curvature: Curvature, moved: Tensor) -> list[str]:
        """For the retain rows most at risk, the ids of the forget rows most responsible."""
        settings, cut = self.job.recipe.rank, len(self.forget)
        top = risk[cut:].argsort(descending=True, stable=True)[: settings.explain].tolist()
        at_risk = [self.retain[row] for row in top]
        products = responsibility(*self.loaded, curvature, moved, at_risk, self.forget)
        cells = [""] * len(risk)
        for row, order in zip(top, products.argsort(descending=True).tolist(), strict=True):
            cells[cut + row] = "; ".join(self.request.forget[f].id for f in order[: settings.blame])
        return cells

    @cached_property
    def _common_inputs(self) -> dict[str, Any]:
        curvature = curvature_inputs(self.subject, self.job.recipe.curvature, self.request.retain)
        return self.request.digests | {"curvature": digest(curvature)}

    def _stored(self, name: str, inputs: dict[str, Any], compute: Callable[[], Columns]) -> Columns:
        def build(work: Workspace) -> None:
            table = row_keys(self.job).assign(**compute())
            processes.on_main(lambda: write_table(table, work.out / "scores.csv"))

        folder = self.job.stored(STAGE, name, self._common_inputs | inputs, build)
        table = read_table(folder / "scores.csv")
        return dict(table.drop(columns=["split", "id"]).items())


SCORES: dict[str, Callable[[Ranker, MethodName], Columns]] = {
    "forecast": Ranker.forecast,
    "pilot": Ranker.pilot,
    "leverage": lambda ranker, _: {"leverage": ranker.influence()["leverage"]},
    "grad_norm": lambda ranker, _: {"grad_norm": ranker.influence()["grad_norm"]},
    "loss": lambda ranker, _: {"loss": ranker.before.nll.tolist()},
}


def ranking(job: Job, scores: pd.DataFrame) -> pd.DataFrame:
    """Retain rows and then forget rows, each from the highest risk down, with their text."""
    private = {("forget", row.id) for row in job.request.forget}
    private |= {("retain", echo) for echo, _ in job.echoes}
    hidden = set() if job.recipe.data.show_forget_text else private
    texts = [
        ("", "") if (split, row.id) in hidden else (row.question, row.answer)
        for split, rows in job.request.splits.items()
        for row in rows
    ]
    table = scores.rename(columns={job.recipe.rank.scores[0]: "risk"})
    table[["question", "answer"]] = texts
    table = table.sort_values(["split", "risk"], ascending=False, kind="stable")
    table["rank"] = table.groupby("split").cumcount() + 1
    first = ["id", "split", "rank", "risk"]
    return table[first + [name for name in table if name not in first]].reset_index(drop=True)
