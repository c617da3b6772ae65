"""A comparison of runs: one page, and its tables and figures as files for a paper."""

import os
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from llm_unlearn.data.tables import write_table
from llm_unlearn.errors import InputError
from llm_unlearn.reporting import latex, plots, results
from llm_unlearn.reporting.page import REPORT, write_page
from llm_unlearn.runtime.files import write_text
from llm_unlearn.store.manifest import read_manifest

TABLE = "comparison.csv"
FORMATS = ["svg", "pdf"]


def write_comparison(folders: Sequence[Path], out: Path) -> Path:
    """Returns the path of the page."""
    _require_free(out)
    tables = {name: _trials(folder) for name, folder in _named(folders).items()}
    trials = pd.concat(tables, names=["run"]).reset_index("run")
    summary = results.over_seeds(trials)
    shown, figures = results.as_text(summary), plots.trade_offs(summary)

    write_table(summary, out / TABLE)
    write_table(trials, out / "trials.csv")
    write_text(out / "comparison.tex", latex.tabular(shown, results.LABELS))
    for caption in plots.TRADE_OFFS:
        for path in (out / f"{caption.lower().replace(' ', '-')}.{end}" for end in FORMATS):
            if caption in figures:
                plots.save(figures[caption], path)
            else:  # it would be an earlier comparison's
                path.unlink(missing_ok=True)
    return write_page(out, audits={}, summary=shown, figures=figures)


def _require_free(out: Path) -> None:
    is_comparison = (out / TABLE).is_file() and (out / REPORT).is_file() and not read_manifest(out)
    if out.is_file() or (any(out.glob("[!.]*")) and not is_comparison):
        raise InputError(
            f"{out} holds something other than a comparison. Give a new or empty folder as --out."
        )


def _named(folders: Sequence[Path]) -> dict[str, Path]:
    """Each run under its folder's name or, if two have the same, under more of its path."""
    paths = list(dict.fromkeys(folder.resolve() for folder in folders))
    if len({path.name for path in paths}) == len(paths):
        return {path.name: path for path in paths}
    return {path.relative_to(os.path.commonpath(paths)).as_posix(): path for path in paths}


def _trials(folder: Path) -> pd.DataFrame:
    if (shifts := results.read_tables(folder).get("shifts")) is None:
        raise InputError(
            f"{folder} has no shifts.csv, so there is nothing to compare. "
            "Give the --out of a `run` that has finished."
        )
    return results.trial_figures(folder, shifts, results.read_audits(folder))
