"""Unlearning with one method and one seed."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from llm_unlearn.data.rows import sample
from llm_unlearn.errors import InputError, OutcomeError
from llm_unlearn.metrics.outcome import Outcome
from llm_unlearn.model.adapter import Adapter
from llm_unlearn.model.forward import row_nll
from llm_unlearn.model.loading import load_network
from llm_unlearn.model.saving import save_adapter, save_merged
from llm_unlearn.model.source import Source
from llm_unlearn.recipe.settings import MethodName, Recipe
from llm_unlearn.runtime import processes
from llm_unlearn.runtime.files import write_json
from llm_unlearn.runtime.progress import log
from llm_unlearn.scores.stability import largest_stable_weight
from llm_unlearn.stages.curvature import require_room
from llm_unlearn.stages.job import Job
from llm_unlearn.stages.planning import Planner
from llm_unlearn.stages.protection import named_rows
from llm_unlearn.stages.rank import Ranker
from llm_unlearn.stages.resumable import train_in
from llm_unlearn.stages.steps import Workspace, require_replaceable
from llm_unlearn.stages.subject import Subject
from llm_unlearn.training.unlearning import Unlearning

STAGE = "unlearn"
OUTCOME = "outcome.json"
DAMPING = 0.1  # of the curvature in the stability number
WATCHED_ROWS = 16  # enough retain rows to tell a collapse


def unlearn(
    job: Job, source: Source, method: MethodName, seed: int, out: Path, merge: bool
) -> tuple[Source, Outcome]:
    """Write an adapter for the source's model or, with `merge`, a whole model."""
    planner, plan = Planner(job, Subject(job.recipe, source), STAGE), job.unlearning(method)
    planner.check(plan)
    protected = _protected(job, source, method, out)

    def build(work: Workspace) -> None:
        outcome = _train(planner, plan, seed, protected, work)
        processes.on_main(lambda: _save(planner, outcome, work.out, merge))

    inputs = planner.inputs(plan) | {"seed": seed, "protected": protected, "merged": merge}
    if _wants_stability(job, plan):
        inputs["stability"] = job.recipe.curvature.model_dump(exclude={"dir", "damping"})
    folder = job.steps.ensure(STAGE, out, inputs, build)
    outcome = Outcome(**json.loads((folder / OUTCOME).read_text()))
    return source.other(str(folder)) if merge else replace(source, adapter=str(folder)), outcome


def _protected(job: Job, source: Source, method: MethodName, out: Path) -> list[int]:
    settings, rows = job.recipe.protect, named_rows(job)
    if settings.rows and not settings.ranking:
        processes.on_main(lambda: require_replaceable(out.resolve(), STAGE))
        risk = Ranker(job, source).forecast(method)["forecast"][len(job.request.forget) :]
        rows += torch.tensor(list(risk)).argsort(descending=True)[: settings.rows].tolist()
    return list(dict.fromkeys(rows))


def _train(
    planner: Planner, plan: Unlearning, seed: int, protected: list[int], work: Workspace
) -> Outcome:
    job, subject, cut = planner.job, planner.subject, len(planner.forget)
    watched = planner.forget + subject.examples(sample(job.request.retain, WATCHED_ROWS))
    estimates = _wants_stability(job, plan) and _allows_curvature(planner)
    model, adapter = planner.loaded_for(plan)
    before = row_nll(model, watched, "before")
    stable = _stable_weight(planner, plan) if estimates else None
    objective = planner.objective(plan, seed, before[:cut], protected=protected)
    history = train_in(job, work, model, adapter, objective, f"{plan.method}, seed {seed}")
    after, goal = row_nll(model, watched, "after"), objective.terms[0].goal
    return Outcome(
        forget_before=before[:cut].mean().item(),
        forget_after=after[:cut].mean().item(),
        retain_before=before[cut:].mean().item(),
        retain_after=after[cut:].mean().item(),
        vocabulary=len(subject.encoder.tokenizer),
        steps=len(history),
        stopped_by=objective.stopped_by(history) or "",
        goal=None if goal is None else goal.mean().item(),
        judge=planner.goals.judge or None,
        largest_stable_weight=stable,
    )


def _wants_stability(job: Job, plan: Unlearning) -> bool:
    return plan.method == "graddiff" and plan.trains_on_retain and job.recipe.unlearn.stability


def _allows_curvature(planner: Planner) -> bool:
    try:
        require_room(planner.subject, planner.job.recipe.curvature)
    except InputError as error:
        log.warning("The stability number is left out. %s", error)
        return False
    return True


def _stable_weight(planner: Planner, plan: Unlearning) -> float:
    ratio = largest_stable_weight(*planner.loaded, planner.curvature(), DAMPING, planner.forget)
    weight = ratio * plan.retain_weight
    log.info(
        "GradDiff's stability number is %.3g; it is under 1 up to a forget weight of %.3g",
        plan.forget_weight / weight,
        weight,
    )
    return weight


def _save(planner: Planner, outcome: Outcome, out: Path, merge: bool) -> None:
    subject, (model, adapter) = planner.subject, planner.loaded
    write_json(out / OUTCOME, asdict(outcome))
    planner.job.ledger.plus(planner.request.forget + planner.request.earlier).write(out)
    network = _exact(subject, adapter) if merge else model.network
    (save_merged if merge else save_adapter)(network, subject.encoder.tokenizer, out)


def faults_of(recipe: Recipe, outcomes: dict[str, Outcome]) -> list[str]:
    """Warn of each bad outcome, or raise if the recipe is strict."""
    limits = recipe.outcome
    faults = [
        f"{name}: {fault}"
        for name, outcome in outcomes.items()
        if (fault := outcome.fault(limits.min_forget_shift, limits.max_retain_shift))
    ]
    if faults and limits.strict:
        raise OutcomeError("\n".join(faults))
    for fault in faults:
        log.warning("WARNING: %s", fault)
    return faults


def _exact(subject: Subject, adapter: Adapter) -> Any:
    """The adapter on the checkpoint's own weights: those in memory may be rounded to bfloat16."""
    network = load_network(subject.source, torch.float32, torch.device("cpu"))
    network = subject.with_adapter(network, seed=0)
    Adapter(network).weights.copy_(adapter.weights)
    return network
