"""The Python functions, one a command.

Each takes `recipe`, a YAML file or a shipped recipe's name, and `overrides`, either a mapping from
dotted keys to values or a list of `key=value` strings. Its own arguments win over both.

A model is a folder, a hub name, or a loaded model with its `tokenizer`. Rows are a file, a
DataFrame or a `datasets.Dataset`. In place of `forget` and `retain`, give all rows as `data`, and
`forget_ids`, `forget_where` or `forget_containing`.

The commands are imported lazily, so that `--help` and a mistake in a recipe need no torch.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypedDict, Unpack

lazy import pandas as pd

from llm_unlearn.commands import outputs
from llm_unlearn.commands.arguments import Arguments, is_path, read_arguments
from llm_unlearn.errors import InputError
from llm_unlearn.recipe.reading import Overrides, load_recipe, require_one_choice_of_methods
from llm_unlearn.recipe.sweep import combinations
from llm_unlearn.runtime.progress import is_rank_zero
lazy from llm_unlearn.benchmarks.tofu import metrics as tofu
lazy from llm_unlearn.benchmarks.tofu.logs import read_log
lazy from llm_unlearn.commands.audit import audit as audit_command
lazy from llm_unlearn.commands.export import export as export_command
lazy from llm_unlearn.commands.finetune import finetune as finetune_command
lazy from llm_unlearn.commands.job import Job, open_job
lazy from llm_unlearn.commands.measure import measure as measure_command
lazy from llm_unlearn.commands.rank import rank as rank_command
lazy from llm_unlearn.commands.run import RunResult
lazy from llm_unlearn.commands.run import run as run_command
lazy from llm_unlearn.commands.run_part import checked_parts
lazy from llm_unlearn.commands.trials import all_trials, plan
lazy from llm_unlearn.commands.unlearn import unlearn as unlearn_command
lazy from llm_unlearn.data.tables import read_table, write_table
lazy from llm_unlearn.metrics.score_evaluation import evaluate
lazy from llm_unlearn.reporting.comparison import write_comparison
lazy from llm_unlearn.reporting.page import REPORT, write_report
lazy from llm_unlearn.runtime.distributed import on_rank_zero
lazy from llm_unlearn.unlearning.outcome import Outcome

Place = str | Path
Model = Any
Rows = Any


class ModelParts(TypedDict, total=False):
    adapter: Place | None
    tokenizer: Any


class RequestParts(ModelParts, total=False):
    data: Rows
    forget_ids: Place | Sequence[str | int] | None
    forget_where: Mapping[str, Any] | None
    forget_containing: str | Sequence[str] | None
    earlier: Rows
    secrets: Place | Sequence[str] | None


def run(
    recipe: Place,
    out: Place,
    stages: Sequence[str] | None = None,
    *,
    trial: int | None = None,
    strict: bool | None = None,
    overrides: Overrides = (),
) -> RunResult:
    """Run every stage of a recipe, or `stages`, in the folder `out`. Finished steps are skipped.

    Args:
        trial: Unlearn and measure only this one of `trials(recipe)`.
        strict: Raise `OutcomeError` after a bad outcome or a failed audit.
    """
    given = read_arguments(recipe, overrides, strict=strict)
    require_one_choice_of_methods(given.recipe, given.stated)
    for each in combinations(given.recipe).values():
        outputs.require_apart(Path(out), outputs.inputs_of(each))

    with open_job(given, Path(out).resolve()) as job:
        return run_command(job, stages, trial)


def finetune(
    model: Model,
    data: Rows,
    out: Place,
    *,
    tokenizer: Any = None,
    recipe: Place | None = None,
    overrides: Overrides = (),
) -> Path:
    """Fine-tune a LoRA adapter, or all weights. Returns the folder, which has the tokenizer too."""
    given = read_arguments(recipe, overrides, model=model, data=data, tokenizer=tokenizer)
    with _job_for_folder(given, out) as job:
        finetune_command(job, Path(out))
    return Path(out)


def rank(
    model: Model = None,
    forget: Rows = None,
    retain: Rows = None,
    out: Place | None = None,
    *,
    base: Place | None = None,
    method: str | None = None,
    recipe: Place | None = None,
    overrides: Overrides = (),
    **parts: Unpack[RequestParts],
) -> pd.DataFrame:
    """Rank rows by how much unlearning is expected to raise their NLL. Changes no model."""
    named = {"model": model, "forget": forget, "retain": retain, "base": base, "method": method}
    given = read_arguments(recipe, overrides, **named, **parts)
    with _job_for_table(given, out, outputs.RANK_HEADER) as job:
        return _written(rank_command(job), out)


def unlearn(
    model: Model = None,
    forget: Rows = None,
    retain: Rows = None,
    *,
    out: Place,
    base: Place | None = None,
    method: str | None = None,
    strict: bool | None = None,
    recipe: Place | None = None,
    overrides: Overrides = (),
    **parts: Unpack[RequestParts],
) -> Outcome:
    """Unlearn `forget`. With an adapter `out` is an adapter; without, a merged model.

    Args:
        base: For a model without an adapter, the model that it was fine-tuned from.
        strict: Unless it is False, a failed unlearning raises `OutcomeError`.
    """
    named = {"model": model, "forget": forget, "retain": retain, "base": base, "method": method}
    given = read_arguments(recipe, overrides, strict=strict, **named, **parts)
    with _job_for_folder(given, out) as job:
        return unlearn_command(job, Path(out))


def export(
    model: Model,
    out: Place,
    *,
    recipe: Place | None = None,
    overrides: Overrides = (),
    **parts: Unpack[ModelParts],
) -> Path:
    """Merge an adapter into its model, by default in float32. Returns the folder."""
    with _job_for_folder(read_arguments(recipe, overrides, model=model, **parts), out) as job:
        return export_command(job, Path(out))


def measure(
    model: Model,
    data: Rows,
    out: Place | None = None,
    *,
    recipe: Place | None = None,
    overrides: Overrides = (),
    **parts: Unpack[ModelParts],
) -> pd.DataFrame:
    """Each row's mean NLL, in nats, over its answer and the end-of-turn token."""
    given = read_arguments(recipe, overrides, model=model, data=data, **parts)
    with _job_for_table(given, out, outputs.MEASURE_HEADER) as job:
        return _written(measure_command(job), out)


def correlate(
    scores: Place | pd.DataFrame,
    shifts: Place | pd.DataFrame,
    out: Place | None = None,
    *,
    recipe: Place | None = None,
    overrides: Overrides = (),
) -> pd.DataFrame:
    """Spearman's correlation of each score with `shift` and `gap`, wherever they were made."""
    load_recipe(recipe, overrides)
    if out:
        inputs = filter(is_path, (scores, shifts))
        outputs.require_table_path(Path(out), inputs, outputs.CORRELATE_HEADER)

    table = evaluate(*(read_table(Path(t)) if is_path(t) else t for t in (scores, shifts)))
    if out and is_rank_zero():
        write_table(table, Path(out))
    return table


def audit(
    model: Model = None,
    forget: Rows = None,
    retain: Rows = None,
    *,
    out: Place,
    reference: Place | Sequence[Place] = (),
    holdout: Rows = None,
    before: Place | None = None,
    strict: bool | None = None,
    recipe: Place | None = None,
    overrides: Overrides = (),
    **parts: Unpack[RequestParts],
) -> dict[str, Any]:
    """Judge a model, whoever unlearned it. Returns what `out/audit.json` holds.

    Args:
        reference: A model or adapter retrained without the forget rows; with several, the
            distance between them is the yardstick.
        holdout: Rows like the forget rows that were never trained on.
        before: The model or adapter before unlearning, if it is not the one on record.
        strict: Unless it is False, `OutcomeError` is raised if a question fails or `forgotten`
            cannot be answered. Its `result` is what would have been returned.
    """
    references: list[Any] = list(reference) if isinstance(reference, list | tuple) else [reference]
    if not all(map(is_path, [*references, before or ""])):
        raise InputError(
            "A model to compare with is a folder or a hub name. Save a loaded model first."
        )
    named = {"model": model, "forget": forget, "retain": retain, "holdout": holdout}
    given = read_arguments(recipe, overrides, strict=strict, before=before, **named, **parts)
    outputs.require_apart(Path(out), references)
    with _job_for_folder(given, out) as job:
        return audit_command(job, list(map(str, references)), Path(out))


def compare(
    log: Place,
    retain_log: Place | None = None,
    *,
    recipe: Place | None = None,
    overrides: Overrides = (),
) -> dict[str, Any]:
    """TOFU's summary metrics from evaluation logs. `reasons` says why any is None."""
    settings = load_recipe(recipe, overrides)
    retain_log = retain_log or settings.audit.retain_log

    ours, theirs = read_log(Path(log)), read_log(Path(retain_log)) if retain_log else None
    tofu.require_same_rows(tofu.forget_answers(ours), tofu.forget_answers(theirs or {}))
    summary = tofu.summarise(ours, theirs)
    return {**summary.values, "reasons": summary.reasons}


def report(
    folder: Place,
    *others: Place,
    out: Place | None = None,
    recipe: Place | None = None,
    overrides: Overrides = (),
) -> Path:
    """Write `report.html` again from the tables of a run or an audit. Returns its path.

    Args:
        others: More runs, to compare with the first.
        out: A folder for the comparison of the runs: a page, and its tables and figures as files.
    """
    load_recipe(recipe, overrides)
    if others and not out:
        raise InputError("A comparison of runs needs a folder of its own. Give --out.")

    if not is_rank_zero():
        return Path(out or folder) / REPORT
    if out:
        return write_comparison([Path(each) for each in (folder, *others)], Path(out))
    return write_report(Path(folder))


def fetch(recipe: Place, *, overrides: Overrides = ()) -> None:
    """Download and check a recipe's models and data, so that it can run with no network."""
    given = read_arguments(recipe, overrides)
    require_one_choice_of_methods(given.recipe, given.stated)

    job = Job(given.recipe, Path(), keeps_downloads=True)
    checked_parts(job, plan(given.recipe, given.stated), stages=())


def trials(recipe: Place, *, overrides: Overrides = ()) -> list[tuple]:
    """The (method, seed) pairs that `run` unlearns with, in the order that `trial` counts.

    In a sweep each is (method, seed, settings), with the settings as the run's tables show them.
    """
    given = read_arguments(recipe, overrides)
    require_one_choice_of_methods(given.recipe, given.stated)
    if not given.recipe.sweep:
        return list(given.recipe.trials)

    found = all_trials(plan(given.recipe, given.stated))
    return [(trial.method, trial.seed, str(trial.settings)) for trial in found]


def _job_for_folder(given: Arguments, out: Place) -> AbstractContextManager[Job]:
    _require_no_sweep(given)
    outputs.require_apart(Path(out), outputs.inputs_of(given.recipe))

    return open_job(given, Path(out).parent)


def _job_for_table(given: Arguments, out: Place | None, header: str) -> AbstractContextManager[Job]:
    _require_no_sweep(given)
    if out:
        outputs.require_table_path(Path(out), outputs.inputs_of(given.recipe), header)

    return open_job(given, Path(out).parent if out else None)


def _require_no_sweep(given: Arguments) -> None:
    """A recipe file's sweep is passed over, as its `seeds` are. One in an override is a mistake."""
    if any(key.startswith("sweep.") for key in given.stated.in_overrides):
        raise InputError("Only `run` sweeps. Use that, or give each key one value.")


def _written(table: pd.DataFrame, out: Place | None) -> pd.DataFrame:
    if out:
        on_rank_zero(lambda: write_table(table, Path(out)))
    return table
