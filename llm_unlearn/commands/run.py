"""`run`: the stages of a recipe in order, each asking for what it needs from those before it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import pandas as pd

from llm_unlearn.auditing.verdict import failures
from llm_unlearn.commands.audit import audit_data, audit_step
from llm_unlearn.commands.finetune import finetune_step
from llm_unlearn.commands.job import Job
from llm_unlearn.commands.measure import shifts
from llm_unlearn.commands.methods import runner_for
from llm_unlearn.commands.rank import ranking, score_rows
from llm_unlearn.commands.run_checks import check_run, is_audited
from llm_unlearn.commands.unlearn import unlearn_step
from llm_unlearn.data.tables import write_table
from llm_unlearn.errors import InputError, OutcomeError, suggest
from llm_unlearn.metrics.score_evaluation import evaluate
from llm_unlearn.model.loader import ModelLoader
from llm_unlearn.reporting.page import write_report
from llm_unlearn.runtime.files import write_json
from llm_unlearn.runtime.progress import log
from llm_unlearn.store.run_folder import RunFolder, trial_name
from llm_unlearn.unlearning.outcome import Outcome, holds_good_result
from llm_unlearn.unlearning.runner import MethodRunner


@dataclass
class RunResult:
    """What a run produced. A table is None if its stage was not asked for.

    Attributes:
        outcomes: Each unlearning's outcome, under a name such as "npo, seed 0".
        audits: Each audit, under the same names and "original".
        faults: A sentence for each unlearning that failed.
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


def run(job: Job, stages: Sequence[str] | None, trial: int | None) -> RunResult:
    stages, trials = list(STAGES) if stages is None else stages, job.recipe.trials
    if unknown := [name for name in stages if name not in STAGES]:
        raise InputError(f"There is no stage {unknown[0]!r}. {suggest(unknown[0], STAGES)}")
    if trial is not None and not 0 <= trial < len(trials):
        raise InputError(f"There is no trial {trial}. Give 0 to {len(trials) - 1}.")

    state = Run(job, stages, trials if trial is None else [trials[trial]])
    for name, stage in STAGES.items():
        if name in stages:
            stage(state)
            state.folder.record(job.store.met)

    result = state.result
    result.faults = [f"{name}: {x.fault}" for name, x in result.outcomes.items() if x.fault]
    unlearned = {name: audit for name, audit in result.audits.items() if name != "original"}
    failed = [line for name, audit in unlearned.items() for line in failures(name, audit)]
    if job.recipe.outcome.strict and (result.faults or failed):
        raise OutcomeError("\n".join(result.faults + failed), result)
    for fault in result.faults:
        log.warning("WARNING: %s", fault)
    return result


class Run:
    """The models and tables of a run, each made when a stage first asks for it."""

    def __init__(self, job: Job, stages: Sequence[str], trials: list[tuple[str, int]]) -> None:
        self.job, self.recipe, self.out = job, job.recipe, job.home
        # One task of a sweep sees only its own trial, so it writes nothing about the whole run.
        self.is_whole = trials == job.recipe.trials
        self.result = RunResult(self.out)
        self.configs, header = check_run(job, stages)
        labels = dict(zip(job.recipe.run_methods, self.configs, strict=True))
        self.trials = [(labels[method], seed) for method, seed in trials]
        self.folder = RunFolder(self.out, job.recipe, job.request.digests, header)
        job.store.allowed, job.store.before_building = stages, self.folder.open

    @cached_property
    def original(self) -> ModelLoader:
        job = self.job
        if not self.recipe.finetune.enabled:
            return job.loader
        rows, out = job.request.retain + job.request.forget, self.out / "original"
        return job.trained(finetune_step(job, rows, self.recipe.seed, out, "finetune"))

    @cached_property
    def retrained(self) -> list[ModelLoader]:
        """The retrained models, the reference first. Empty if the recipe has no way to get one."""
        job, settings = self.job, self.recipe.retrain
        if settings.model:
            return [job.loader.reference(settings.model)]
        seeds = [self.recipe.seed] if settings.seeds is None else settings.seeds
        outs = {seed: self.out / "retrained" / f"seed{seed}" for seed in seeds}
        return [
            job.trained(finetune_step(job, job.request.retain, seed, outs[seed], "retrain"))
            for seed in (seeds if self.recipe.finetune.enabled else [])
        ]

    @cached_property
    def runner(self) -> MethodRunner:
        job, finetunes = self.job, self.recipe.finetune.enabled
        return runner_for(job, self.original if finetunes else job.split_loader, finetunes)

    @cached_property
    def scores(self) -> dict[str, pd.DataFrame]:
        return {name: score_rows(self.runner, config) for name, config in self.configs.items()}

    @cached_property
    def unlearned(self) -> dict[tuple[str, int], ModelLoader]:
        loaders, job, merge = (
            {},
            self.job,
            bool(self.recipe.model.base or self.job.loader.trains_all),
        )
        for method, seed in self.trials:
            out, config = self.out / "unlearned" / trial_name(method, seed), self.configs[method]
            step = unlearn_step(job, self.runner, config, seed, out, merge, self._make_room)
            self.result.outcomes[f"{method}, seed {seed}"] = step[1]
            loaders[method, seed] = job.loader.reference(str(out)) if merge else job.trained(out)
        self.runner.unload()
        return loaders

    @cached_property
    def shifts(self) -> pd.DataFrame:
        reference = next(iter(self.retrained), None)
        tables = {
            trial: shifts(self.job, self.original, unlearned, reference)
            for trial, unlearned in self.unlearned.items()
        }
        return _stacked(tables, ["method", "seed"])

    def publish(self, name: str, table: pd.DataFrame) -> None:
        setattr(self.result, name, table)
        if self.is_whole:
            self.folder.add(lambda: write_table(table, self.out / f"{name}.csv"))

    def _make_room(self, new: Path, out: Path) -> Path:
        """Set aside the audit of the model in `out`, and that model if the new one is worse."""
        is_worse = holds_good_result(out) and not holds_good_result(new)
        outdated = [self.out / "audits" / out.name, *[out] * is_worse]
        self.folder.set_aside(list(filter(Path.exists, outdated)))
        return out


def _rank(run: Run) -> None:
    rankings = {method: ranking(run.job, table) for method, table in run.scores.items()}
    run.publish("ranking", _stacked(rankings, ["method"]))
    run.publish("scores", _stacked(run.scores, ["method"]))


def _correlate(run: Run) -> None:
    run.publish("correlations", evaluate(_stacked(run.scores, ["method"]), run.shifts))


def _audit(run: Run) -> None:
    if not run.recipe.audit.enabled:
        return
    job, unlearned, audits = run.job, run.unlearned, run.result.audits
    data, folder = audit_data(job, run.original), run.out / "audits"
    audits["original"] = audit_step(
        job, data, run.original, run.retrained, None, folder / "original"
    )
    for (method, seed), loader in unlearned.items():
        if is_audited(run.recipe, method, seed):
            out = folder / trial_name(method, seed)
            found = audit_step(job, data, loader, run.retrained, run.original, out)
            audits[f"{method}, seed {seed}"] = found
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
    "unlearn": lambda run: run.unlearned,
    "measure": lambda run: run.publish("shifts", run.shifts),
    "correlate": _correlate,
    "audit": _audit,
    "report": _report,
}


def _stacked(tables: dict, labels: list[str]) -> pd.DataFrame:
    return pd.concat(tables, names=labels).reset_index(labels).reset_index(drop=True)
