"""`report.html`, from whichever tables a run folder or an audit's folder holds."""

from pathlib import Path
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader

from llm_unlearn.data.tables import read_table
from llm_unlearn.errors import InputError
from llm_unlearn.metrics.score_evaluation import headline
from llm_unlearn.reporting import plots, results
from llm_unlearn.reporting.at_risk import finding
from llm_unlearn.runtime.files import write_text

REPORT = "report.html"
SHOWN_ROWS = 200  # of each method's ranking


def write_report(folder: Path) -> Path:
    tables, audits = results.read_tables(folder), results.read_audits(folder)
    if not (tables or audits):
        raise InputError(f"{folder} holds no results. Give the --out of `run` or of `audit`.")
    return write_page(folder, audits=audits, **_sections(folder, tables, audits))


def write_page(folder: Path, **sections: Any) -> Path:
    templates = Environment(loader=PackageLoader(__package__, "."), autoescape=True)
    templates.filters |= {"number": results.number, "data_url": plots.data_url}
    templates.globals["task_scores"] = results.task_scores
    write_text(folder / REPORT, templates.get_template("page.html").render(sections))
    return folder / REPORT


def _sections(folder: Path, tables: dict[str, pd.DataFrame], audits: dict) -> dict[str, Any]:
    found: dict[str, Any] = {
        "figures": {},
        "originals": sum(name.split()[0] == "original" for name in audits),
        "tasks": list({task: None for x in audits.values() for task in results.task_scores(x)}),
    }
    titled = {name: results.with_titles(table) for name, table in tables.items()}
    rows, shifts = titled.get("ranking"), titled.get("shifts")
    if rows is not None and shifts is not None:
        key = ["method", "split", "id"]
        rows = rows.merge(shifts.groupby(key, as_index=False)["shift"].mean(), on=key)
        found["figures"]["Predicted against measured"] = plots.predicted_against_measured(rows)
    if rows is not None:
        top = rows[(rows["split"] == "retain") & (rows["rank"] <= SHOWN_ROWS)]
        found["findings"] = [
            finding(own, method) for method, own in titled["ranking"].groupby("method")
        ]
        found["at_risk"] = top.sort_values("risk", ascending=False).to_dict("records")
    if "correlations" in tables:
        lines = headline(titled["correlations"]).query("target == 'shift'")
        for split in sorted(set(lines["split"]), reverse=True):
            title = f"Correlation with the rise of {split} rows (95% interval; dashed: the ceiling)"
            found["figures"][title] = plots.correlations(lines[lines["split"] == split])
    if shifts is not None:
        histories = [
            read_table(model / "history.csv").assign(method=method, settings=settings, seed=seed)
            for (method, settings, seed), model in results.model_folders(
                folder, tables["shifts"]
            ).items()
        ]
        curves = plots.training_curves(results.with_titles(pd.concat(histories)))
        found["figures"]["Unlearning, step by step"] = curves
        summary = results.over_seeds(results.trial_figures(folder, tables["shifts"], audits))
        found["summary"] = results.as_text(summary)
        found["figures"] |= plots.trade_offs(summary)
    return found
