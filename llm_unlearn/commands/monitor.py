"""Benchmark metrics and a copy of the model after each epoch of training, on request."""

import shutil
from collections.abc import Callable
from dataclasses import replace
from itertools import count
from pathlib import Path

import pandas as pd

from llm_unlearn.benchmarks.table import summary_metrics
from llm_unlearn.commands.audit import audit_data
from llm_unlearn.commands.job import Job
from llm_unlearn.data.tables import write_table
from llm_unlearn.metrics.evaluator import Evaluator
from llm_unlearn.model.forward import Model
from llm_unlearn.runtime import distributed
from llm_unlearn.training.phases import Figures

EPOCHS_FILE = "epochs.csv"


def monitor(
    job: Job,
    model: Model,
    folder: Path,
    save: Callable[[Path], None],
    track: Callable[[Figures], None],
) -> Callable[[int], None]:
    """Return the function to call, on every process, with the number of steps after an epoch.

    Args:
        folder: For the table of metrics and the models.
        save: Writes the model as it is now into a folder.
    """
    settings, loader, earlier = job.recipe.monitor, job.loader, job.ledger
    data = audit_data(job, loader) if settings.every_epoch else None

    def after_epoch(steps: int) -> None:
        if data:
            evaluator = Evaluator(model, loader.encoder, job.recipe.audit.max_new_tokens)
            figures = {"step": steps - 1, **summary_metrics(evaluator, data)}
            track(figures)
            distributed.on_rank_zero(lambda: _add_line(folder / EPOCHS_FILE, figures))
        if settings.keep_checkpoints:
            copy = folder / f"step-{steps - 1}"
            distributed.on_rank_zero(lambda: _make_empty(copy))
            save(copy)
            distributed.on_rank_zero(lambda: replace(earlier, last_request={}).write(copy))

    return after_epoch


def _add_line(path: Path, figures: Figures) -> None:
    """Lines of earlier steps stay, since training may have been resumed."""
    earlier = pd.read_csv(path).query(f"step < {figures['step']}") if path.exists() else None
    write_table(pd.concat([earlier, pd.DataFrame([figures])]), path)


def _make_empty(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)


def set_aside(folder: Path) -> None:
    """Give an earlier training's metrics and models a numbered name, so that none is lost."""
    if (folder / EPOCHS_FILE).exists() or any(folder.glob("step-*")):
        names = (folder.with_name(f"{folder.name}.{number}") for number in count(1))
        folder.rename(next(name for name in names if not name.exists()))
