"""`report.html`, from whichever tables a run folder or an audit's folder holds."""

import json
from pathlib import Path
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader

from llm_unlearn.data.tables import read_table
from llm_unlearn.errors import InputError
from llm_unlearn.metrics.score_evaluation import headline
from llm_unlearn.reporting import plots
from llm_unlearn.runtime.files import write_text
from llm_unlearn.store.run_folder import trial_name

AUDIT, REPORT = "audit.json", "report.html"
SHOWN_ROWS = 200  # of each method's ranking


def write_report(folder: Path) -> Path:
    tables = {
        name: read_table(path)
        for name in ("ranking", "shifts", "correlations")
        if (path := folder / f"{name}.csv").is_file()
    }
    audits = _audits(folder)
    if not (tables or audits):
        raise InputError(f"{folder} holds no results. Give the --out of `run` or of `audit`.")
    templates = Environment(loader=PackageLoader(__package__, "."), autoescape=True)
    templates.filters["number"] = lambda x: "–" if x is None or pd.isna(x) else f"{x:.3g}"
    page = templates.get_template("page.html").render(audits=audits, **_sections(folder, tables))
    write_text(folder / REPORT, page)
    return folder / REPORT


def _audits(folder: Path) -> dict[str, Any]:
    """The folder's own audit, or those that a run has gathered in `audits.json`."""
    own, gathered = folder / AUDIT, folder / "audits.json"
    try:
        if own.is_file():
            return {"model": json.loads(own.read_bytes())}
        return json.loads(gathered.read_bytes()) if gathered.is_file() else {}
    except ValueError:
        raise InputError(f"The audit in {folder} is damaged. Run it again.") from None


def _sections(folder: Path, tables: dict[str, pd.DataFrame]) -> dict[str, Any]:
    found: dict[str, Any] = {"figures": {}}
    rows, shifts = tables.get("ranking"), tables.get("shifts")
    if rows is not None and shifts is not None:
        key = ["method", "split", "id"]
        rows = rows.merge(shifts.groupby(key, as_index=False)["shift"].mean(), on=key)
        found["figures"]["Predicted against measured"] = plots.predicted_against_measured(rows)
    if rows is not None:
        top = rows[(rows["split"] == "retain") & (rows["rank"] <= SHOWN_ROWS)]
        found["at_risk"] = top.sort_values("risk", ascending=False).to_dict("records")
    if "correlations" in tables:
        lines = headline(tables["correlations"]).query("target == 'shift'")
        for split in sorted(set(lines["split"]), reverse=True):
            title = f"Correlation with the rise of {split} rows (95% interval; dashed: the ceiling)"
            found["figures"][title] = plots.correlations(lines[lines["split"] == split])
    if shifts is not None:
        histories = [
            read_table(folder / "unlearned" / trial_name(method, seed) / "history.csv").assign(
                method=method, seed=seed
            )
            for method, seed in shifts[["method", "seed"]].drop_duplicates().to_numpy()
        ]
        found["figures"]["Unlearning, step by step"] = plots.training_curves(pd.concat(histories))
        found["figures"]["Forgetting against damage"] = plots.forgetting_against_damage(shifts)
    return found
