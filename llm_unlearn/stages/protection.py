"""The retain rows that unlearning takes most care of."""

from pathlib import Path

import pandas as pd

from llm_unlearn.data.tables import read_table
from llm_unlearn.errors import InputError, some
from llm_unlearn.stages.job import Job


def named_rows(job: Job) -> list[int]:
    """The positions of `protect.ids`, and of the first rows of `protect.ranking`."""
    settings = job.recipe.protect
    ids = list(settings.ids)
    if settings.ranking:
        ids += _top(read_table(Path(settings.ranking)), settings.rows or 32, settings.ranking)
    places = {row.id: at for at, row in enumerate(job.request.retain)}
    if unknown := [name for name in ids if name not in places]:
        raise InputError(
            f"The rows to protect, {some(unknown)}, are not retain rows. Correct protect.ids, "
            "or rank these retain rows again."
        )
    return [places[name] for name in dict.fromkeys(ids)]


def _top(ranking: pd.DataFrame, rows: int, origin: str) -> list[str]:
    if not {"id", "split", "risk"} <= set(ranking):
        raise InputError(f"{origin} lacks id, split or risk. Give a ranking that `rank` wrote.")
    risk = ranking[ranking["split"] == "retain"].groupby("id")["risk"].mean()
    return [str(name) for name in risk.nlargest(rows).index]
