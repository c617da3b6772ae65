"""Each row's NLL under a model, and how unlearning changed it."""

from collections.abc import Callable
from functools import cache

import pandas as pd

from llm_unlearn.data.rows import Request, Row, rows_digest
from llm_unlearn.data.tables import read_table, write_table
from llm_unlearn.model.forward import Model, row_nll
from llm_unlearn.model.source import Source
from llm_unlearn.runtime import processes
from llm_unlearn.stages.job import Job
from llm_unlearn.stages.steps import Workspace
from llm_unlearn.stages.subject import Subject


def measure(subject: Subject, rows: list[Row], load: Callable[[], Model]) -> pd.DataFrame:
    """Columns `id`, `nll` and `tokens`."""
    examples = subject.examples(rows)
    return pd.DataFrame(
        {
            "id": [row.id for row in rows],
            "nll": row_nll(load(), examples, "measure").tolist(),
            "tokens": [len(example.labels) for example in examples],
        }
    )


def stored_nll(
    job: Job, subject: Subject, request: Request, stage: str, load: Callable[[], Model]
) -> pd.DataFrame:
    """`measure` with a `split` column, forget rows first. Each split is stored for next time."""

    def one(rows: list[Row]) -> pd.DataFrame:
        def build(work: Workspace) -> None:
            table = measure(subject, rows, load)
            processes.on_main(lambda: write_table(table, work.out / "nll.csv"))

        inputs = {"model": subject.identity, "rows": rows_digest(rows)}
        return read_table(job.stored(stage, "nll", inputs, build) / "nll.csv")

    tables = [one(rows).assign(split=split) for split, rows in request.splits.items()]
    return pd.concat(tables, ignore_index=True)


def shifts(job: Job, original: Source, unlearned: Source, retrained: Source | None) -> pd.DataFrame:
    """`shift` is the NLL after minus before; `gap`, its distance from the retrained model's."""

    def nll(source: Source) -> pd.DataFrame:
        subject = Subject(job.recipe, source)
        return stored_nll(job, subject, job.request, "measure", cache(subject.frozen))

    before = nll(original)
    table = before[["split", "id"]].assign(before=before["nll"], after=nll(unlearned)["nll"])
    table["retrained"] = nll(retrained)["nll"] if retrained else float("nan")
    table["shift"] = table["after"] - table["before"]
    table["gap"] = (table["after"] - table["retrained"]).abs()
    return table
