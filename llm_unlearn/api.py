"""The Python functions, one a command.

Each takes `recipe`, a YAML file or a shipped recipe's name, and `overrides`, either a mapping from
dotted keys to values or a list of `key=value` strings. Its own arguments win over both.

The stages are imported late, so that `--help` and a mistake in a recipe need no torch.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llm_unlearn.recipe.reading import Overrides, load_recipe
from llm_unlearn.stages.outputs import inputs_of, require_apart, require_table_path

if TYPE_CHECKING:
    import pandas as pd

    from llm_unlearn.metrics.outcome import Outcome
    from llm_unlearn.recipe.settings import Recipe
    from llm_unlearn.stages.pipeline import RunResult

Place = str | Path

KEY_OF = {
    "model": "model.name",
    "adapter": "model.adapter",
    "forget": "data.forget",
    "retain": "data.retain",
    "method": "unlearn.method",
    "strict": "outcome.strict",
}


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
        strict: Raise `OutcomeError` if an unlearning forgot nothing, diverged or collapsed.
    """
    settings = _settings(recipe, overrides, strict=strict)
    require_apart(Path(out), inputs_of(settings))
    from llm_unlearn.stages.pipeline import run_stages

    return run_stages(settings, Path(out), stages, trial)


def finetune(
    model: Place | None,
    data: Place,
    out: Place,
    *,
    recipe: Place | None = None,
    overrides: Overrides = (),
) -> Path:
    """Fine-tune a LoRA adapter on `data`. Returns its folder, which has its tokenizer too."""
    settings = _settings(recipe, overrides, model=model)
    require_apart(Path(out), [*inputs_of(settings), data])
    from llm_unlearn.stages import finetune as stage
    from llm_unlearn.stages.job import Job

    job = Job(settings, Path(out).parent)
    stage.finetune(job, job.rows(str(data)), settings.seed, Path(out))
    return Path(out)


def rank(
    model: Place | None = None,
    forget: Place | None = None,
    retain: Place | None = None,
    out: Place | None = None,
    *,
    adapter: Place | None = None,
    method: str | None = None,
    recipe: Place | None = None,
    overrides: Overrides = (),
) -> pd.DataFrame:
    """Rank rows by how much unlearning is expected to raise their NLL. Changes no model."""
    given = {"adapter": adapter, "forget": forget, "retain": retain, "method": method}
    settings = _settings(recipe, overrides, model=model, **given)
    if out:
        require_table_path(Path(out), inputs_of(settings))
    from llm_unlearn.runtime.processes import shared_scratch
    from llm_unlearn.stages.job import Job
    from llm_unlearn.stages.rank import Ranker, ranking

    with nullcontext(Path(out).parent) if out else shared_scratch() as home:
        job = Job(settings, home)
        scores = Ranker(job, job.source).scores(settings.unlearn.method)
        return _written(ranking(job, scores), out)


def unlearn(
    model: Place | None = None,
    forget: Place | None = None,
    retain: Place | None = None,
    *,
    out: Place,
    adapter: Place | None = None,
    method: str | None = None,
    strict: bool = False,
    recipe: Place | None = None,
    overrides: Overrides = (),
) -> Outcome:
    """Unlearn `forget`. With an adapter `out` is an adapter; without, a merged model."""
    given = {"adapter": adapter, "forget": forget, "retain": retain, "method": method}
    settings = _settings(recipe, overrides, model=model, strict=strict, **given)
    require_apart(Path(out), inputs_of(settings))
    from llm_unlearn.stages import unlearn as stage
    from llm_unlearn.stages.job import Job

    job, chosen = Job(settings, Path(out).parent), settings.unlearn.method
    merge = not settings.model.adapter  # a separate adapter could simply be taken off again
    _, outcome = stage.unlearn(job, job.source, chosen, settings.seed, Path(out), merge)
    stage.faults_of(settings, {chosen: outcome})
    return outcome


def measure(
    model: Place | None,
    data: Place,
    out: Place | None = None,
    *,
    adapter: Place | None = None,
    recipe: Place | None = None,
    overrides: Overrides = (),
) -> pd.DataFrame:
    """Each row's mean NLL, in nats, over its answer and the end-of-turn token."""
    settings = _settings(recipe, overrides, model=model, adapter=adapter)
    if out:
        require_table_path(Path(out), [*inputs_of(settings), data])
    from llm_unlearn.stages import measure as stage
    from llm_unlearn.stages.job import Job
    from llm_unlearn.stages.subject import Subject

    job = Job(settings, Path())
    rows, subject = job.rows(str(data)), Subject(settings, job.source)
    return _written(stage.measure(subject, rows), out)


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
        require_table_path(Path(out), [t for t in (scores, shifts) if isinstance(t, Place)])
    from llm_unlearn.data.tables import read_table
    from llm_unlearn.metrics.evaluator import evaluate

    tables = (read_table(Path(t)) if isinstance(t, Place) else t for t in (scores, shifts))
    return _written(evaluate(*tables), out)


def audit(
    model: Place | None = None,
    forget: Place | None = None,
    retain: Place | None = None,
    *,
    out: Place,
    adapter: Place | None = None,
    reference: Place | Sequence[Place] = (),
    strict: bool = False,
    recipe: Place | None = None,
    overrides: Overrides = (),
) -> dict[str, Any]:
    """Judge a model, whoever unlearned it. Returns what `out/audit.json` holds.

    Args:
        reference: A model or adapter retrained without the forget rows; with several, the
            distance between them is the yardstick.
        strict: Raise `OutcomeError` if a question fails.
    """
    given = {"adapter": adapter, "forget": forget, "retain": retain, "strict": strict}
    settings = _settings(recipe, overrides, model=model, **given)
    names = [reference] if isinstance(reference, Place) else list(reference)
    names = names or list(filter(None, [settings.retrain.model]))
    require_apart(Path(out), [*inputs_of(settings), *names])
    from llm_unlearn.stages import audit as stage
    from llm_unlearn.stages.examination import Examination
    from llm_unlearn.stages.job import Job

    job = Job(settings, Path(out).parent)
    exam = Examination(job)
    retrained = [stage.reference_for(job.source, str(name)) for name in names]
    result = stage.audit(exam, job.source, retrained, Path(out))
    stage.require_passed(settings, {"The model": result})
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

    check_inputs(Job(settings, Path()), ranks=False)


def trials(recipe: Place, *, overrides: Overrides = ()) -> list[tuple[str, int]]:
    """The (method, seed) pairs that `run` unlearns with, in the order that `trial` counts."""
    return list(load_recipe(recipe, overrides).trials)


def _settings(recipe: Place | None, overrides: Overrides, **arguments: object) -> Recipe:
    given = {KEY_OF[name]: value for name, value in arguments.items() if value not in (None, False)}
    return load_recipe(recipe, overrides, given)


def _written(table: pd.DataFrame, out: Place | None) -> pd.DataFrame:
    from llm_unlearn.data.tables import write_table
    from llm_unlearn.runtime.processes import on_main

    if out:
        on_main(lambda: write_table(table, Path(out)))
    return table
