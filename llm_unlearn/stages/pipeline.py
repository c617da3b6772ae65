"""A whole run: the stages in order, each asking for what it needs from those before it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import pandas as pd

from llm_unlearn.data.tables import write_table
from llm_unlearn.errors import InputError, suggest
from llm_unlearn.metrics.evaluator import evaluate
from llm_unlearn.metrics.outcome import Outcome
from llm_unlearn.model.source import Source, reference_for
from llm_unlearn.recipe.settings import MethodName, Recipe
from llm_unlearn.reporting.page import trial_name, write_report
from llm_unlearn.runtime.files import write_json
from llm_unlearn.stages.audit import audit, require_passed
from llm_unlearn.stages.curvature import require_room
from llm_unlearn.stages.examination import Examination
from llm_unlearn.stages.finetune import finetune
from llm_unlearn.stages.folder import RunFolder
from llm_unlearn.stages.job import Job
from llm_unlearn.stages.measure import shifts
from llm_unlearn.stages.planning import Planner
from llm_unlearn.stages.protection import named_rows
from llm_unlearn.stages.rank import Ranker, ranking
from llm_unlearn.stages.steps import Steps
from llm_unlearn.stages.subject import Subject
from llm_unlearn.stages.unlearn import faults_of, unlearn


@dataclass
class RunResult:
    """What a run produced. A table is None if its stage was not asked for.

    Attributes:
        outcomes: Of each unlearning, under a name such as "npo, seed 0".
        audits: The same for the audits, and one for "original".
        faults: A sentence for each unlearning that forgot nothing, diverged or collapsed.
    """

    folder: Path
    ranking: pd.DataFrame | None = None
    scores: pd.DataFrame | None = None
    shifts: pd.DataFrame | None = None
    correlations: pd.DataFrame | None = None
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    audits: dict[str, dict] = field(default_factory=dict)
    report: Path | None = None
    faults: list[str] = field(default_factory=list)


class Run:
    def __init__(self, recipe: Recipe, out: Path, stages: Sequence[str], trial: int | None) -> None:
        self.recipe, self.out = recipe, out
        self.job = Job(recipe, out, Steps(allowed=stages))
        self.trials = recipe.trials if trial is None else [recipe.trials[trial]]
        self.result = RunResult(out)
        self.folder = RunFolder(out, recipe, check_inputs(self.job, stages))
        self.job.steps.before_building = self.folder.open

    @cached_property
    def original(self) -> Source:
        if not self.recipe.finetune.enabled:
            return self.job.source
        rows = self.job.request.retain + self.job.request.forget
        return finetune(self.job, rows, self.recipe.seed, self.out / "original")

    @cached_property
    def retrained(self) -> list[Source]:
        """The reference first. Empty if the recipe has no way to get one."""
        recipe, retain = self.recipe, self.job.request.retain
        if given := given_retrained(self.job):
            return [given]
        seeds = [recipe.seed] if recipe.retrain.seeds is None else recipe.retrain.seeds
        return [
            finetune(self.job, retain, seed, self.out / "retrained" / f"seed{seed}", "retrain")
            for seed in (seeds if recipe.finetune.enabled else [])
        ]

    def unlearned(self, method: MethodName, seed: int) -> Source:
        out = self.out / "unlearned" / trial_name(method, seed)
        source, outcome = unlearn(self.job, self.original, method, seed, out, merge=False)
        self.result.outcomes[f"{method}, seed {seed}"] = outcome
        return source

    @cached_property
    def scores(self) -> dict[MethodName, pd.DataFrame]:
        ranker = Ranker(self.job, self.original)
        return {method: ranker.scores(method) for method in self.recipe.run_methods}

    @cached_property
    def shifts(self) -> pd.DataFrame:
        reference = next(iter(self.retrained), None)
        tables = {
            trial: shifts(self.job, self.original, self.unlearned(*trial), reference)
            for trial in self.trials
        }
        return _stacked(tables, ["method", "seed"])

    @property
    def is_whole(self) -> bool:
        """One task of a sweep sees only its own trial, so it writes nothing about the whole run."""
        return self.trials == self.recipe.trials

    def publish(self, name: str, table: pd.DataFrame) -> None:
        setattr(self.result, name, table)
        if self.is_whole:
            self.folder.add(lambda: write_table(table, self.out / f"{name}.csv"))


def _rank(run: Run) -> None:
    rankings = {method: ranking(run.job, table) for method, table in run.scores.items()}
    run.publish("ranking", _stacked(rankings, ["method"]))
    run.publish("scores", _stacked(run.scores, ["method"]))


def _correlate(run: Run) -> None:
    run.publish("correlations", evaluate(_stacked(run.scores, ["method"]), run.shifts))


def _audited(recipe: Recipe, trials: list[tuple[MethodName, int]]) -> list[tuple[MethodName, int]]:
    methods, seeds = recipe.audit.methods, recipe.audit.seeds
    return [(m, seed) for m, seed in trials if m in (methods or [m]) and seed in (seeds or [seed])]


def _audit(run: Run) -> None:
    if not run.recipe.audit.enabled:
        return
    exam, audits = Examination(run.job), run.result.audits
    audits["original"] = audit(exam, run.original, run.retrained, run.out / "audits" / "original")
    for method, seed in _audited(run.recipe, run.trials):
        out, source = run.out / "audits" / trial_name(method, seed), run.unlearned(method, seed)
        audits[f"{method}, seed {seed}"] = audit(exam, source, run.retrained, out)
    if run.is_whole:
        run.folder.add(lambda: write_json(run.out / "audits.json", audits))


def _report(run: Run) -> None:
    if run.is_whole:
        run.result.report = run.folder.add(lambda: write_report(run.out))


STAGES: dict[str, Callable[[Run], object]] = {
    "data": lambda run: run.job.request,
    "finetune": lambda run: run.original,
    "retrain": lambda run: run.retrained,
    "rank": _rank,
    "unlearn": lambda run: [run.unlearned(*trial) for trial in run.trials],
    "measure": lambda run: run.publish("shifts", run.shifts),
    "correlate": _correlate,
    "audit": _audit,
    "report": _report,
}


def run_stages(
    recipe: Recipe, out: Path, stages: Sequence[str] | None, trial: int | None
) -> RunResult:
    stages = list(STAGES) if stages is None else stages
    for name in stages:
        if name not in STAGES:
            raise InputError(f"There is no stage {name!r}. {suggest(name, STAGES)}")
    if trial is not None and not 0 <= trial < len(recipe.trials):
        raise InputError(f"There is no trial {trial}. Give 0 to {len(recipe.trials) - 1}.")
    run = Run(recipe, out.resolve(), stages, trial)
    for name, stage in STAGES.items():
        if name in stages:
            stage(run)
            run.folder.record(run.job.steps.met)
    run.result.faults = faults_of(recipe, run.result.outcomes)
    unlearned = {name: found for name, found in run.result.audits.items() if name != "original"}
    require_passed(recipe, unlearned)
    return run.result


def given_retrained(job: Job) -> Source | None:
    name = job.recipe.retrain.model
    return reference_for(job.source, name) if name else None


def check_inputs(job: Job, stages: Sequence[str]) -> dict[str, object]:
    """Fetch and check all that a run reads, before any slow work. Returns the hashes."""
    request = job.request
    subjects = {"model": Subject(job.recipe, job.source)}
    if given := given_retrained(job):
        subjects["retrained"] = Subject(job.recipe, given)
        subjects["model"].require_comparable(subjects["retrained"], request.forget + request.retain)
    if job.recipe.audit.enabled:
        if "audit" in stages and not _audited(job.recipe, job.recipe.trials):
            raise InputError(
                "audit.methods and audit.seeds match none of the run's unlearnings. "
                "Set both to null to audit all, or set audit.enabled=false."
            )
        Examination(job).sets(subjects["model"])
    if "rank" in stages:
        require_room(subjects["model"], job.recipe.curvature)
    named_rows(job)
    planner = Planner(job, subjects["model"], "unlearn", job.recipe.finetune.enabled)
    for plan in map(job.unlearning, job.recipe.run_methods):
        planner.check(plan, with_room="unlearn" in stages)
    return {
        "data": request.digests,
        "weights": {name: subject.identity for name, subject in subjects.items()},
    }


def _stacked(tables: dict, labels: list[str]) -> pd.DataFrame:
    return pd.concat(tables, names=labels).reset_index(labels).reset_index(drop=True)
