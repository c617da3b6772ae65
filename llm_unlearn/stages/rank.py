"""Ranking rows by their risk, before anything is unlearned."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from llm_unlearn.curvature.base import Curvature
from llm_unlearn.data.rows import rows_digest
from llm_unlearn.data.tables import read_table, write_table
from llm_unlearn.model.adapter import Adapter
from llm_unlearn.model.forward import Model
from llm_unlearn.model.source import Source
from llm_unlearn.recipe.settings import MethodName
from llm_unlearn.runtime import processes
from llm_unlearn.scores.leverage import influence_scores
from llm_unlearn.stages.curvature import curvature_inputs, require_room, stored_curvature
from llm_unlearn.stages.job import Job
from llm_unlearn.stages.measure import stored_nll
from llm_unlearn.stages.steps import Workspace
from llm_unlearn.stages.subject import Subject

STAGE = "rank"

Columns = dict[str, Any]


class Ranker:
    """Scores one request's rows. What several scores or methods need is computed once."""

    def __init__(self, job: Job, source: Source) -> None:
        self.job, self.request = job, job.request
        self.subject = Subject(job.recipe, source)
        self.forget = self.subject.examples(self.request.forget)
        self.retain = self.subject.examples(self.request.retain)

    def scores(self, method: MethodName, seeds: Sequence[int]) -> pd.DataFrame:
        """`split`, `id` and a column for each of `rank.scores`; forget rows first."""
        splits = self.request.splits.items()
        keys = [(split, row.id) for split, rows in splits for row in rows]
        table = pd.DataFrame(keys, columns=["split", "id"])
        for name in self.job.recipe.rank.scores:
            table = table.assign(**SCORES[name](self, method, seeds))
        return table

    @cached_property
    def loaded(self) -> tuple[Model, Adapter]:
        require_room(self.subject)
        return self.subject.trainable(self.job.recipe.seed)

    @cached_property
    def curvature(self) -> Curvature:
        return stored_curvature(self.job, self.subject, *self.loaded, self.request.retain, STAGE)

    @cached_property
    def before(self) -> Tensor:
        table = stored_nll(self.job, self.subject, self.request, STAGE, lambda: self.loaded[0])
        return torch.tensor(table["nll"].to_numpy(float), device=processes.device())

    def stored(
        self, name: str, settings: dict[str, Any], compute: Callable[[], Columns]
    ) -> Columns:
        def build(work: Workspace) -> None:
            table = pd.DataFrame(compute())
            processes.on_main(lambda: write_table(table.reset_index(), work.out / "scores.csv"))

        inputs = {
            "curvature": curvature_inputs(self.subject, self.request.retain),
            **{split: rows_digest(rows) for split, rows in self.request.splits.items()},
            **settings,
        }
        table = read_table(self.job.stored(STAGE, name, inputs, build) / "scores.csv")
        return dict(table.drop(columns="index").items())

    def influence(self) -> Columns:
        damping = self.job.recipe.curvature.damping

        def compute() -> Columns:
            found = influence_scores(
                *self.loaded, self.curvature, damping, self.forget, self.retain
            )
            return {name: values.tolist() for name, values in found.items()}

        return self.stored("influence", {"damping": damping}, compute)


SCORES: dict[str, Callable[[Ranker, MethodName, Sequence[int]], Columns]] = {
    "leverage": lambda ranker, *_: {"leverage": ranker.influence()["leverage"]},
    "grad_norm": lambda ranker, *_: {"grad_norm": ranker.influence()["grad_norm"]},
    "loss": lambda ranker, *_: {"loss": ranker.before.tolist()},
}


def ranking(job: Job, scores: pd.DataFrame) -> pd.DataFrame:
    """Retain rows and then forget rows, each from the highest risk down, with their text."""
    hidden = not job.recipe.data.show_forget_text
    texts = [
        ("", "") if split == "forget" and hidden else row.text
        for split, rows in job.request.splits.items()
        for row in rows
    ]
    table = scores.rename(columns={job.recipe.rank.scores[0]: "risk"})
    table[["question", "answer"]] = texts
    table = table.sort_values(["split", "risk"], ascending=False, kind="stable")
    table["rank"] = table.groupby("split").cumcount() + 1
    first = ["id", "split", "rank", "risk"]
    return table[first + [name for name in table if name not in first]].reset_index(drop=True)
