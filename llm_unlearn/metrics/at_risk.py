"""Which retain rows of a ranking are really at risk."""

import pandas as pd

AT_RISK = 0.1  # nats a token; a retain row that is expected to rise by more is at risk


def rows_at_risk(ranking: pd.DataFrame) -> pd.DataFrame:
    """Of a forecast, the retain rows that it expects to rise. Of any other score, all of them."""
    retain = ranking[ranking["split"] == "retain"]
    return retain[retain["risk"] > AT_RISK] if is_forecast(ranking) else retain


def is_forecast(ranking: pd.DataFrame) -> bool:
    """Whether `risk` is the forecast, which comes with `blame` and else has a column of its own."""
    return "blame" in ranking and "forecast" not in ranking
