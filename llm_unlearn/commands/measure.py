"""`measure`: each row's NLL under a model; and for a run, how unlearning changed it."""

from functools import cache

import pandas as pd

from llm_unlearn.commands.job import Job
from llm_unlearn.model.forward import score_tokens
from llm_unlearn.model.loader import ModelLoader
from llm_unlearn.model.memory_plan import require_room
from llm_unlearn.scores.stored import row_keys, stored_scores


def measure(job: Job) -> pd.DataFrame:
    """Return the columns `id`, `nll` and `tokens`."""
    rows = job.loader.fitted(job.table)
    examples = job.loader.examples(rows)
    require_room(job.loader, "forward passes")
    scores = score_tokens(job.loader.frozen(), examples, "measure")
    columns = {"nll": (scores.nll * scores.tokens).numpy(), "tokens": scores.tokens.numpy()}
    sums = pd.DataFrame({"id": [row.whole.id for row in rows], **columns})
    sums = sums.groupby("id", as_index=False, sort=False).sum()  # over a document's windows
    return sums.assign(nll=sums["nll"] / sums["tokens"])


def shifts(
    job: Job, original: ModelLoader, unlearned: ModelLoader, retrained: ModelLoader | None
) -> pd.DataFrame:
    """`shift` is the NLL after minus before; `gap`, its distance from the retrained model's."""

    def nll(loader: ModelLoader) -> list[float]:
        load = cache(loader.frozen)
        return stored_scores(job.store, "measure", loader, job.request, load).nll.tolist()

    table = row_keys(job.request).assign(before=nll(original), after=nll(unlearned))
    table["retrained"] = nll(retrained) if retrained else float("nan")
    table["shift"] = table["after"] - table["before"]
    table["gap"] = (table["after"] - table["retrained"]).abs()
    return table
