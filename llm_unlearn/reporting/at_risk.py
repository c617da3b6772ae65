"""How many retain rows of a ranking are at risk, for the terminal and the report alike."""

import pandas as pd

from llm_unlearn.metrics.at_risk import AT_RISK, is_forecast, rows_at_risk


def finding(ranking: pd.DataFrame, method: str = "") -> str:
    """How many rows are at risk in one method's ranking, in words."""
    top, under = rows_at_risk(ranking), method and f" under {method}"
    if not is_forecast(ranking):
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
