"""`run`: the stages of a recipe in order, each asking for what it needs from those before it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from llm_unlearn.auditing.verdict import failures
from llm_unlearn.commands.job import Job
from llm_unlearn.commands.run_part import RunPart, checked_parts
from llm_unlearn.commands.trials import all_trials, plan
from llm_unlearn.data.tables import write_table
from llm_unlearn.errors import InputError, OutcomeError, suggest
from llm_unlearn.metrics.score_evaluation import evaluate
from llm_unlearn.reporting.page import write_report
from llm_unlearn.runtime.files import write_json
from llm_unlearn.runtime.progress import log
from llm_unlearn.store.run_folder import RunFolder
from llm_unlearn.unlearning.outcome import Outcome


@dataclass
class RunResult:
    """What a run produced. A table is None if its stage was not asked for.

    Attributes:
        outcomes: Each unlearning's outcome, under a name such as "npo, seed 0" or, in a sweep,
            "npo unlearn.lr=0.0001, seed 0".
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
    stages = list(STAGES) if stages is None else stages
    if unknown := [name for name in stages if name not in STAGES]:
        raise InputError(f"There is no stage {unknown[0]!r}. {suggest(unknown[0], STAGES)}")

    state = Run(job, stages, trial)
    for name, stage in STAGES.items():
        if name in stages:
            stage(state)
            state.folder.record({k: v for x in state.parts for k, v in x.job.store.met.items()})

    result = state.result
    result.outcomes = {name: x for part in state.parts for name, x in part.outcomes.items()}
    result.faults = [f"{name}: {x.fault}" for name, x in result.outcomes.items() if x.fault]
    unlearned = {name: audit for name, audit in result.audits.items() if name in result.outcomes}
    failed = [line for name, audit in unlearned.items() for line in failures(name, audit)]
    if job.recipe.outcome.strict and (result.faults or failed):
        raise OutcomeError("\n".join(result.faults + failed), result)
    for fault in result.faults:
        log.warning("WARNING: %s", fault)
    return result


class Run:
    """A run's folder and result, and a part for each combination that has trials to run."""

    def __init__(self, job: Job, stages: Sequence[str], number: int | None) -> None:
        planned = plan(job.recipe, job.stated)
        trials = all_trials(planned)
        if number is not None and not 0 <= number < len(trials):
            raise InputError(f"There is no trial {number}. Give 0 to {len(trials) - 1}.")
        chosen = trials if number is None else [trials[number]]
        # One task of an array sees only its own trial, so it writes nothing about the whole run.
        self.is_whole, self.is_sweep = chosen == trials, bool(job.recipe.sweep)
        self.out, self.result = job.home, RunResult(job.home)

        parts = checked_parts(job, planned, stages)
        inputs = [(part.job.request.digests, part.header) for part in parts]
        index = [part.index_entry(trial) for part in parts for trial in part.trials]
        self.folder = RunFolder(self.out, job.recipe, inputs, index)
        for part in parts:
            part.start(self.folder, stages, chosen)
        self.parts = [part for part in parts if part.trials]

    def each[T](self, work: Callable[[RunPart], T]) -> list[T]:
        """Do a stage's work in every part, with no more than one part's model in memory."""
        found = []
        for part in self.parts:
            found.append(work(part))
            if len(self.parts) > 1:
                part.unload()
        return found

    def stacked(self, table_of: Callable[[RunPart], pd.DataFrame]) -> pd.DataFrame:
        table = pd.concat(self.each(table_of), ignore_index=True)
        return table if self.is_sweep else table.drop(columns="settings")

    def publish(self, name: str, table: pd.DataFrame) -> None:
        setattr(self.result, name, table)
        if self.is_whole:
            self.folder.add(lambda: write_table(table, self.out / f"{name}.csv"))


def _rank(run: Run) -> None:
    run.publish("ranking", run.stacked(RunPart.ranking))
    run.publish("scores", run.stacked(RunPart.scores))


def _correlate(run: Run) -> None:
    run.publish("correlations", evaluate(run.stacked(RunPart.scores), run.stacked(RunPart.shifts)))


def _audit(run: Run) -> None:
    audits = run.result.audits = {
        name: x for own in run.each(RunPart.audits) for name, x in own.items()
    }
    if audits and run.is_whole:
        run.folder.add(lambda: write_json(run.out / "audits.json", audits))


def _report(run: Run) -> None:
    if run.is_whole:
        run.result.report = run.folder.add(lambda: write_report(run.out))


STAGES: dict[str, Callable[[Run], object]] = {
    "data": lambda run: None,  # every run has read and checked its rows by now
    "finetune": lambda run: run.each(lambda part: part.original),
    "retrain": lambda run: run.each(lambda part: part.retrained),
    "rank": _rank,
    "unlearn": lambda run: run.each(lambda part: part.unlearned),
    "measure": lambda run: run.publish("shifts", run.stacked(RunPart.shifts)),
    "correlate": _correlate,
    "audit": _audit,
    "report": _report,
}
