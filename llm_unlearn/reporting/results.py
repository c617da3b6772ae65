"""What a run folder holds, read for a report: its tables, its audits, and a line a trial."""

import json
from pathlib import Path
from typing import Any

import pandas as pd

from llm_unlearn.data.tables import read_table
from llm_unlearn.errors import InputError
from llm_unlearn.recipe.sweep import Settings, title
from llm_unlearn.store.manifest import read_manifest
from llm_unlearn.unlearning.outcome import recorded_fault

AUDIT = "audit.json"
FORMAT_1_HEADLINE = ["forget_quality", "model_utility"]
TRIAL = ["method", "settings", "seed"]
LABELS = ["run", "method", "settings"]  # which tell the lines of a comparison apart


def read_tables(folder: Path) -> dict[str, pd.DataFrame]:
    """Each has a `settings` column, which is empty outside a sweep."""
    paths = {name: folder / f"{name}.csv" for name in ("ranking", "shifts", "correlations")}
    tables = {name: read_table(path) for name, path in paths.items() if path.is_file()}
    return {
        name: table.assign(settings=table["settings"].fillna("") if "settings" in table else "")
        for name, table in tables.items()
    }


def read_audits(folder: Path) -> dict[str, Any]:
    """The folder's own audit, or those that a run has gathered in `audits.json`."""
    own, gathered = folder / AUDIT, folder / "audits.json"
    try:
        if own.is_file():
            return {"model": json.loads(own.read_bytes())}
        return json.loads(gathered.read_bytes()) if gathered.is_file() else {}
    except ValueError:
        raise InputError(f"The audit in {folder} is damaged. Run it again.") from None


def with_titles(table: pd.DataFrame) -> pd.DataFrame:
    """The table with a sweep's settings in its `method` column too."""
    if "settings" not in table:
        return table
    return table.assign(method=list(map(title, table["method"], table["settings"], strict=True)))


def model_folders(folder: Path, shifts: pd.DataFrame) -> dict[tuple, Path]:
    """Each trial's folder under `unlearned`, by its method, settings and seed."""
    if listed := read_manifest(folder).get("trials"):
        return {tuple(trial[name] for name in TRIAL): folder / trial["model"] for trial in listed}
    trials = shifts[TRIAL].drop_duplicates().itertuples(index=False, name=None)
    return {x: folder / "unlearned" / Settings().folder(x[0], x[2]) for x in trials}


def trial_figures(folder: Path, shifts: pd.DataFrame, audits: dict[str, Any]) -> pd.DataFrame:
    """A line for each trial, with what the run has measured of it."""
    lines, models = [], model_folders(folder, shifts)
    for trial, rows in shifts.groupby(TRIAL, sort=False):
        forget, retain = (rows["shift"][rows["split"] == name] for name in ("forget", "retain"))
        lines.append(
            {
                **dict(zip(TRIAL, trial, strict=True)),
                "failed": bool(recorded_fault(models[trial])),
                "forgetting": forget.mean(),
                "damage": retain.clip(lower=0).mean(),
                **(_audit_figures(audit) if (audit := audits.get(title(*trial))) else {}),
                "seconds": read_manifest(models[trial]).get("seconds"),
            }
        )
    return pd.DataFrame(lines)


def over_seeds(trials: pd.DataFrame) -> pd.DataFrame:
    """Each figure's mean over seeds and, as `NAME_std`, its sample standard deviation."""
    labels = [name for name in LABELS if name in trials]
    figures = trials.drop(columns=[*labels, "seed", "failed"]).astype(float)
    figures = figures.dropna(axis=1, how="all")
    groups = trials.assign(**figures).groupby(labels, sort=False)
    columns = {"seeds": groups.size(), "failed": groups["failed"].sum()}
    for name in sorted(figures, key=lambda name: name == "seconds"):
        columns |= {name: groups[name].mean(), f"{name}_std": groups[name].std()}
    return pd.DataFrame(columns).reset_index()


def as_text(summary: pd.DataFrame) -> pd.DataFrame:
    """The table of `over_seeds` for reading: a figure is one cell, such as `0.52 ± 0.03`."""
    shown = summary[[name for name in summary if not name.endswith("_std")]].astype(str)
    for name in shown:
        if f"{name}_std" in summary:
            spread = ["" if pd.isna(x) else f" ± {number(x, 2)}" for x in summary[f"{name}_std"]]
            shown[name] = summary[name].map(number) + spread
    return shown if summary["settings"].ne("").any() else shown.drop(columns="settings")


def number(figure: float | None, digits: int = 3) -> str:
    if figure is None or pd.isna(figure):
        return "–"
    return f"{figure:.0f}" if 10 ** (digits - 1) <= abs(figure) < 1e6 else f"{figure:.{digits}g}"


def task_scores(audit: dict[str, Any], of: str = "model") -> dict[str, float]:
    """The scores on `audit.tasks` of the audited `model`, or of the one `before`. May be empty."""
    return (audit.get("tasks") or {}).get(of) or {}


def _audit_figures(audit: dict[str, Any]) -> dict[str, float | None]:
    """With the benchmark's headline metrics and the named tasks, but not a group's many parts."""
    names = audit.get("about", {}).get("headline", FORMAT_1_HEADLINE)
    scores = audit["metrics"] | task_scores(audit)
    return {
        "recovery": audit["verdict"]["not_recoverable"]["value"],
        "forget_kl": audit["figures"]["model"].get("forget_kl"),
        **{name: x for name, x in scores.items() if name.partition("/")[0] in names},
    }
