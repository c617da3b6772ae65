"""Which retain rows of a ranking are really at risk, for the terminal and the report alike."""

import pandas as pd

from llm_unlearn.metrics.score_evaluation import AT_RISK


def rows_at_risk(ranking: pd.DataFrame) -> pd.DataFrame:
    """Of a forecast, the retain rows that it expects to rise. Of any other score, all of them."""
    retain = ranking[ranking["split"] == "retain"]
    return retain[retain["risk"] > AT_RISK] if _is_forecast(ranking) else retain


def finding(ranking: pd.DataFrame, method: str = "") -> str:
    """How many rows are at risk in one method's ranking, in words."""
    top, under = rows_at_risk(ranking), method and f" under {method}"
    if not _is_forecast(ranking):
        return f"Retain rows most at risk{under}"
    rows, rise = (
        sum(ranking["split"] == "retain"),
        f"expected to rise by over {AT_RISK} nats a token",
    )
    if top.empty:
        return (
            f"No retain row is at risk{under}: none of the {rows} is {rise}.\n"
            "A few may still rise by chance, which no ranking can foretell."
        )
    return f"Retain rows most at risk{under}: {len(top)} of {rows} are {rise}"


def _is_forecast(ranking: pd.DataFrame) -> bool:
    """Whether `risk` is the forecast, which comes with `blame` and else has a column of its own."""
    return "blame" in ranking and "forecast" not in ranking
