"""The retain rows that unlearning takes most care of."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from llm_unlearn.data.request import Request
from llm_unlearn.data.tables import read_table
from llm_unlearn.errors import InputError, first_few
from llm_unlearn.metrics.at_risk import rows_at_risk
from llm_unlearn.recipe.settings import ProtectSettings
from llm_unlearn.runtime.progress import log

ROWS_FROM_A_RANKING = 32


def named_rows(settings: ProtectSettings, request: Request) -> list[int]:
    """The positions among the retain rows of `protect.ids`, and of the top of `protect.ranking`."""
    if revealing := [name for name in settings.ids if name in request.revealing]:
        raise InputError(
            f"The rows {first_few(revealing)} hold text of a row to forget, which protecting them "
            "would teach back. Take them out of protect.ids."
        )
    rows = _positions(settings.ids, request)
    if settings.ranking:
        rows += _top_of_ranking(settings.ranking, settings.rows, request)
    return list(dict.fromkeys(rows))


def forecast_rows(risk: Sequence[float], rows: int, request: Request) -> list[int]:
    """The positions of the retain rows with the highest `risk`, which has a value for each."""
    by_id = pd.Series(list(risk), index=[row.id for row in request.retain])
    return _positions(_most_at_risk(by_id, rows, request), request)


def _top_of_ranking(path: str, rows: int, request: Request) -> list[int]:
    """The positions of its first `rows` retain rows. For 0, a usual number, if any is at risk."""
    ranking = read_table(Path(path))
    if not {"id", "split", "risk"} <= set(ranking):
        raise InputError(f"{path} lacks id, split or risk. Give a ranking that `rank` wrote.")
    risk = ranking[ranking["split"] == "retain"].groupby("id")["risk"].mean()
    top = _most_at_risk(risk, rows or ROWS_FROM_A_RANKING, request)
    positions = _positions(top, request)
    if rows or rows_at_risk(ranking)["id"].isin(top).any():
        return positions
    log.info("%s has no row at risk that can be protected.", path)
    return []


def _most_at_risk(risk: pd.Series, rows: int, request: Request) -> list[str]:
    """Rows that hold a forget row's text are passed over: damage to it is what was asked for."""
    safe = risk.drop(list(request.revealing), errors="ignore")
    return [str(name) for name in safe.nlargest(rows).index]


def _positions(ids: Sequence[str], request: Request) -> list[int]:
    places = {row.id: at for at, row in enumerate(request.retain)}
    if unknown := [name for name in ids if name not in places]:
        raise InputError(
            f"The rows to protect, {first_few(unknown)}, are not retain rows. Correct protect.ids, "
            "or rank these retain rows again."
        )
    return [places[name] for name in dict.fromkeys(ids)]
