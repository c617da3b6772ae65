"""The Python functions, one a command.

Each takes `recipe`, a YAML file or a shipped recipe's name, and `overrides`, either a mapping from
dotted keys to values or a list of `key=value` strings. Its own arguments win over both.

A model is a folder, a hub name, or a loaded model with its `tokenizer`. Rows are a file, a
DataFrame or a `datasets.Dataset`. In place of `forget` and `retain`, give all rows as `data`, and
`forget_ids` or `forget_where`.

The stages are imported late, so that `--help` and a mistake in a recipe need no torch.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from llm_unlearn.errors import InputError
from llm_unlearn.recipe.reading import Overrides, load_recipe
from llm_unlearn.stages.call import Call, is_place
from llm_unlearn.stages.outputs import require_table_path

if TYPE_CHECKING:
    import pandas as pd

    from llm_unlearn.metrics.outcome import Outcome
    from llm_unlearn.stages.pipeline import RunResult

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
    earlier: Rows


def run(
    recipe: Place,
    out: Place,
    stages: Sequence[str] | None = None,
    *,
    trial: int | None = None,
    strict: bool = False,
    overrides: Overrides = (),
) -> RunResult:
    """Run every stage of a recipe, or `stages`, in the folder `out`. Finished steps are skipped.

    Args:
        trial: Unlearn and measure only this one of `trials(recipe)`.
        strict: Raise `OutcomeError` after a bad outcome or a failed audit.
    """
    call = Call(recipe, overrides, strict=strict).into_folder(out)
    from llm_unlearn.stages.pipeline import run_stages

    return run_stages(call.recipe, Path(out), stages, trial)


def finetune(
    model: Model,
    data: Rows,
    out: Place,
    *,
    tokenizer: Any = None,
    recipe: Place | None = None,
    overrides: Overrides = (),
) -> Path:
    """Fine-tune a LoRA adapter on `data`. Returns its folder, which has its tokenizer too."""
    call = Call(recipe, overrides, model=model, data=data, tokenizer=tokenizer).into_folder(out)
    from llm_unlearn.stages import finetune as stage

    with call.job() as job:
        stage.finetune(job, job.not_forgotten(job.table), job.recipe.seed, Path(out))
    return Path(out)


def rank(
    model: Model = None,
    forget: Rows = None,
    retain: Rows = None,
    out: Place | None = None,
    *,
    method: str | None = None,
    recipe: Place | None = None,
    overrides: Overrides = (),
    **parts: Unpack[RequestParts],
) -> pd.DataFrame:
    """Rank rows by how much unlearning is expected to raise their NLL. Changes no model."""
    given = {"model": model, "forget": forget, "retain": retain, "method": method}
    call = Call(recipe, overrides, **given, **parts).into_table(out)
    from llm_unlearn.stages.rank import Ranker, ranking

    with call.job() as job:
        scores = Ranker(job, job.source).scores(job.recipe.unlearn.method)
        return _written(ranking(job, scores), out)


def unlearn(
    model: Model = None,
    forget: Rows = None,
    retain: Rows = None,
    *,
    out: Place,
    method: str | None = None,
    strict: bool = False,
    recipe: Place | None = None,
    overrides: Overrides = (),
    **parts: Unpack[RequestParts],
) -> Outcome:
    """Unlearn `forget`. With an adapter `out` is an adapter; without, a merged model."""
    given = {"model": model, "forget": forget, "retain": retain, "method": method}
    call = Call(recipe, overrides, strict=strict, **given, **parts).into_folder(out)
    from llm_unlearn.stages import unlearn as stage

    with call.job() as job:
        chosen, seed = job.recipe.unlearn.method, job.recipe.seed
        merge = not job.source.adapter  # a separate adapter could simply be taken off again
        _, outcome = stage.unlearn(job, job.source, chosen, seed, Path(out), merge)
    stage.faults_of(call.recipe, {chosen: outcome})
    return outcome


def export(
    model: Model,
    out: Place,
    *,
    recipe: Place | None = None,
    overrides: Overrides = (),
    **parts: Unpack[ModelParts],
) -> Path:
    """Merge an adapter into its model, in float32. Returns the folder."""
    call = Call(recipe, overrides, model=model, **parts).into_folder(out)
    from llm_unlearn.stages import export as stage

    with call.job() as job:
        return stage.export(job, Path(out))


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
    call = Call(recipe, overrides, model=model, data=data, **parts).into_table(out)
    from llm_unlearn.stages import measure as stage

    with call.job() as job:
        return _written(stage.measure(job), out)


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
        require_table_path(Path(out), filter(is_place, (scores, shifts)))
    from llm_unlearn.data.tables import read_table, write_table
    from llm_unlearn.metrics.evaluator import evaluate
    from llm_unlearn.runtime.progress import speaks

    table = evaluate(*(read_table(Path(t)) if is_place(t) else t for t in (scores, shifts)))
    if out and speaks():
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
    strict: bool = False,
    recipe: Place | None = None,
    overrides: Overrides = (),
    **parts: Unpack[RequestParts],
) -> dict[str, Any]:
    """Judge a model, whoever unlearned it. Returns what `out/audit.json` holds.

    Args:
        reference: A model or adapter retrained without the forget rows; with several, the
            distance between them is the yardstick.
        holdout: Rows like the forget rows that were never trained on.
        strict: Raise `OutcomeError` if a question fails.
    """
    given = {"model": model, "forget": forget, "retain": retain, "strict": strict}
    names = list(reference) if isinstance(reference, list | tuple) else [reference]
    if not all(map(is_place, names)):
        raise InputError("A reference is a folder or a hub name. Save a loaded model first.")
    call = Call(recipe, overrides, **given, holdout=holdout, **parts).into_folder(out, *names)
    from llm_unlearn.model.source import reference_for
    from llm_unlearn.stages import audit as stage
    from llm_unlearn.stages.examination import Examination

    with call.job() as job:
        exam = Examination(job)
        names = names or list(filter(None, [job.recipe.retrain.model]))
        retrained = [reference_for(job.source, str(name)) for name in names]
        result = stage.audit(exam, job.source, retrained, Path(out))
    stage.require_passed(call.recipe, {"The model": result})
    return result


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
    from llm_unlearn.metrics import tofu
    from llm_unlearn.metrics.tofu_logs import read_log

    ours, theirs = read_log(Path(log)), read_log(Path(retain_log)) if retain_log else None
    tofu.require_same_rows(tofu.forget_answers(ours), tofu.forget_answers(theirs or {}))
    summary = tofu.summarise(ours, theirs)
    return {**summary.values, "reasons": summary.reasons}


def report(folder: Place, *, recipe: Place | None = None, overrides: Overrides = ()) -> Path:
    """Write `report.html` again from the tables of a run or an audit. Returns its path."""
    load_recipe(recipe, overrides)
    from llm_unlearn.reporting.page import REPORT, write_report
    from llm_unlearn.runtime.progress import speaks

    return write_report(Path(folder)) if speaks() else Path(folder) / REPORT


def fetch(recipe: Place, *, overrides: Overrides = ()) -> None:
    """Download and check a recipe's models and data, so that it can run with no network."""
    settings = load_recipe(recipe, overrides)
    from llm_unlearn.stages.job import Job
    from llm_unlearn.stages.pipeline import check_inputs

    check_inputs(Job(settings, Path(), keeps_downloads=True), stages=())


def trials(recipe: Place, *, overrides: Overrides = ()) -> list[tuple[str, int]]:
    """The (method, seed) pairs that `run` unlearns with, in the order that `trial` counts."""
    return list(load_recipe(recipe, overrides).trials)


def _written(table: pd.DataFrame, out: Place | None) -> pd.DataFrame:
    from llm_unlearn.data.tables import write_table
    from llm_unlearn.runtime.processes import on_main

    if out:
        on_main(lambda: write_table(table, Path(out)))
    return table
