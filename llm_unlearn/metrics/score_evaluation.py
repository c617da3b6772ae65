"""Scores against measured changes, for each method, seed, split and target."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from llm_unlearn.errors import InputError, first_few
from llm_unlearn.metrics import correlation as rank

TARGETS = ["shift", "gap"]
FORECASTS = ["risk", "forecast"]  # every other score is a baseline
IN_NATS = [*FORECASTS, "pilot"]
NOT_SCORES = {"method", "settings", "seed", "split", "id", "rank", "question", "answer", "blame"}

COLUMNS = [
    *["method", "seed", "split", "target", "score", "spearman", "ci_low", "ci_high", "p", "n"],
    *["precision_top10", "seed_spearman", "ceiling"],
    *["best_baseline", "lead", "lead_ci_low", "lead_ci_high", "slope", "bias", "mean_error"],
]


def evaluate(scores: pd.DataFrame, shifts: pd.DataFrame) -> pd.DataFrame:
    """Correlate every score column with every target column.

    Args:
        scores: `id`, a column a score, and optionally `split` and `method`.
        shifts: `id`, `shift` or `gap` or both, and optionally `split`, `method` and `seed`.

    The tables of a sweep also have `settings`, and each of its values is judged by itself.
    """
    if "settings" in shifts:
        return _for_each_setting(scores, shifts)
    names = [name for name in scores.columns if name not in NOT_SCORES]
    targets = [name for name in TARGETS if name in shifts and shifts[name].notna().any()]
    key = ["split", "id"] if "split" in scores and "split" in shifts else ["id"]
    scores = _checked(scores, "scores", names, ["method", *key])
    shifts = _checked(shifts, "shifts", targets, ["method", "seed", *key])
    if "method" in scores and "method" not in shifts and scores["method"].nunique() > 1:
        raise InputError("The scores are for several methods. Give the shifts a `method` column.")
    key += ["method"] if "method" in scores and "method" in shifts else []
    joined = shifts[[c for c in shifts if c in {"method", "seed", "split", "id", *targets}]].merge(
        scores[key + names].add_prefix("score ").rename(columns={f"score {c}": c for c in key}),
        how="left",
        on=key,
    )
    if (unscored := joined[f"score {names[0]}"].isna()).any():
        rows = map(tuple, joined.loc[unscored, key].drop_duplicates().to_numpy())
        raise InputError(
            f"The rows {first_few(rows)} have a shift but no score. Score the same rows."
        )
    absent = {column: "all" for column in ("method", "seed", "split") if column not in joined}
    lines = [
        {"method": method, "split": split, "target": target, **line}
        for (method, split), rows in joined.assign(**absent).groupby(
            ["method", "split"], sort=False
        )
        for target in targets
        for line in _over_seeds(rows, names, target)
    ]
    return pd.DataFrame(lines, columns=COLUMNS)


def headline(correlations: pd.DataFrame) -> pd.DataFrame:
    """The lines for the mean over seeds or, where there is one seed, for that."""
    averaged = correlations["seed"] == "mean"
    has_mean = averaged.groupby([correlations["method"], correlations["split"]]).transform("any")
    return correlations[averaged | ~has_mean]


def _for_each_setting(scores: pd.DataFrame, shifts: pd.DataFrame) -> pd.DataFrame:
    tables = []
    for settings, rows in shifts.groupby(shifts["settings"].fillna(""), sort=False):
        own = scores[scores["settings"].fillna("") == settings] if "settings" in scores else scores
        if own.empty:
            raise InputError(f"The settings {settings!r} have no scores. Give one run's tables.")
        # A sweep over `rank.scores` leaves a column empty where that score was not asked for.
        tables.append(evaluate(own.dropna(axis=1, how="all"), rows.drop(columns="settings")))
        tables[-1].insert(1, "settings", settings)
    return pd.concat(tables, ignore_index=True)


def _checked(table: pd.DataFrame, what: str, values: list[str], key: list[str]) -> pd.DataFrame:
    if "id" not in table or not values:
        needed = "a column for each score" if what == "scores" else "`shift` or `gap`"
        raise InputError(f"The {what} need an `id` column and {needed}. Add what is missing.")
    numbers = table[values].apply(pd.to_numeric, errors="coerce").astype(float)
    for name in values:
        if (bad := ~np.isfinite(numbers[name])).any():
            raise InputError(
                f"Column {name!r} of the {what} is not a finite number for ids "
                f"{first_few(table['id'][bad])}. Write numbers with a decimal point, "
                "or drop the column."
            )
    key = [column for column in key if column in table]
    table = table.assign(**numbers).astype(dict.fromkeys(key, str))
    if (repeated := table.duplicated(key)).any():
        raise InputError(
            f"The {what} repeat the ids {first_few(table['id'][repeated].unique())}. "
            "Keep one line a row, and give both tables a `split` column."
        )
    return table


def _over_seeds(rows: pd.DataFrame, names: list[str], target: str) -> Iterator[dict[str, Any]]:
    """Lines for each seed and, if there are several, for their mean."""
    by_seed = rows.pivot(index="id", columns="seed", values=target)[rows["seed"].unique()]
    if (partial := by_seed.isna().any(axis=1)).any():
        ids = first_few(by_seed.index[partial])
        raise InputError(f"The ids {ids} lack a {target} for some seeds. Measure them in each.")
    scores = rows.drop_duplicates("id").set_index("id").loc[by_seed.index]
    values = scores[[f"score {name}" for name in names]].to_numpy().T
    agreement, seeds = rank.seed_agreement(by_seed.to_numpy().T), by_seed.shape[1]
    columns = [(seed, 1, column) for seed, column in by_seed.items()]
    if seeds > 1:
        columns.append(("mean", seeds, by_seed.mean(axis=1)))
    for seed, averaged, measured in columns:
        noise = {"seed_spearman": agreement, "ceiling": rank.ceiling(agreement, averaged)}
        for line in _judge(names, values, measured.to_numpy(), calibrate=target == "shift"):
            yield {"seed": seed, **noise, **line}


def _judge(
    names: list[str], scores: rank.Array, measured: rank.Array, calibrate: bool
) -> Iterator[dict[str, Any]]:
    found, resampled = rank.spearman(scores, measured), rank.bootstrap(scores, measured)
    defined = [at for at in range(len(names)) if len(measured) > 2 and not np.isnan(found[at])]
    for at, name in enumerate(names):
        line: dict[str, Any] = {"score": name, "n": len(measured)}
        if at in defined:
            line["spearman"], line["p"] = found[at], rank.p_value(scores[at], measured)
            line["ci_low"], line["ci_high"] = rank.interval(resampled[at])
            line["precision_top10"] = rank.top_precision(scores[at], measured)
            if calibrate and name in IN_NATS:
                line |= rank.calibration(scores[at], measured)
            if baselines := [o for o in defined if o != at and names[o] not in FORECASTS]:
                best = max(baselines, key=lambda other: found[other])
                line["best_baseline"], line["lead"] = names[best], found[at] - found[best]
                lead = rank.interval(resampled[at] - resampled[best])
                line["lead_ci_low"], line["lead_ci_high"] = lead
        yield line
