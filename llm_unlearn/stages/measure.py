"""Each row's NLL under a model, and how unlearning changed it."""

from collections.abc import Callable
from functools import cache

import pandas as pd
import torch
from safetensors.torch import load_file, save_file

from llm_unlearn.data.rows import Row, rows_digest
from llm_unlearn.model.forward import Model, TokenScores, score_tokens
from llm_unlearn.model.source import Source
from llm_unlearn.runtime import processes
from llm_unlearn.stages.job import Job
from llm_unlearn.stages.steps import Workspace
from llm_unlearn.stages.subject import Subject

FILE = "logp.safetensors"


def measure(job: Job) -> pd.DataFrame:
    """Columns `id`, `nll` and `tokens`."""
    rows, subject = job.table, Subject(job.recipe, job.source)
    examples = subject.examples(rows)
    scores = score_tokens(subject.frozen(), examples, "measure")
    columns = {"nll": scores.nll.numpy(), "tokens": scores.tokens.numpy()}
    return pd.DataFrame({"id": [row.id for row in rows], **columns})


def stored_scores(job: Job, subject: Subject, stage: str, load: Callable[[], Model]) -> TokenScores:
    """The scores of the forget rows and then the retain rows. Each split is stored by itself."""

    def one(rows: list[Row]) -> dict[str, torch.Tensor]:
        def build(work: Workspace) -> None:
            scores = score_tokens(load(), subject.examples(rows), "measure")
            processes.on_main(lambda: save_file(vars(scores), work.out / FILE))

        inputs = {"model": subject.identity, "rows": rows_digest(rows)}
        return load_file(job.stored(stage, "logp", inputs, build) / FILE)

    forget, retain = map(one, job.request.splits.values())
    return TokenScores(**{name: torch.cat([forget[name], retain[name]]) for name in forget})


def row_keys(job: Job) -> pd.DataFrame:
    """`split` and `id` of the forget rows and then the retain rows."""
    keys = [(split, row.id) for split, rows in job.request.splits.items() for row in rows]
    return pd.DataFrame(keys, columns=["split", "id"])


def shifts(job: Job, original: Source, unlearned: Source, retrained: Source | None) -> pd.DataFrame:
    """`shift` is the NLL after minus before; `gap`, its distance from the retrained model's."""

    def nll(source: Source) -> list[float]:
        subject = Subject(job.recipe, source)
        return stored_scores(job, subject, "measure", cache(subject.frozen)).nll.tolist()

    table = row_keys(job).assign(before=nll(original), after=nll(unlearned))
    table["retrained"] = nll(retrained) if retrained else float("nan")
    table["shift"] = table["after"] - table["before"]
    table["gap"] = (table["after"] - table["retrained"]).abs()
    return table
