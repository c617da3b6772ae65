"""Unlearning with one method and one seed."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from llm_unlearn.data.rows import rows_digest, sample
from llm_unlearn.errors import OutcomeError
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
from llm_unlearn.stages.job import Job
from llm_unlearn.stages.resumable import train_in
from llm_unlearn.stages.steps import Workspace
from llm_unlearn.stages.subject import Subject

OUTCOME = "outcome.json"
WATCHED_ROWS = 16  # enough retain rows to tell a collapse


def unlearn(
    job: Job, source: Source, method: MethodName, seed: int, out: Path, merge: bool
) -> tuple[Source, Outcome]:
    """Write an adapter for the source's model or, with `merge`, a whole model."""
    request = job.request
    subject, plan = Subject(job.recipe, source), job.unlearning(method)

    def build(work: Workspace) -> None:
        forget, retain = subject.examples(request.forget), subject.examples(request.retain)
        watched = forget + subject.examples(sample(request.retain, WATCHED_ROWS))
        model, adapter = subject.trainable(job.recipe.seed)
        before, cut = row_nll(model, watched, "before"), len(forget)
        objective = plan.objective(forget, retain, before[:cut], seed)
        train_in(job, work, model, adapter, objective, f"{method}, seed {seed}")
        after = row_nll(model, watched, "after")
        outcome = Outcome(
            forget_before=before[:cut].mean().item(),
            forget_after=after[:cut].mean().item(),
            retain_before=before[cut:].mean().item(),
            retain_after=after[cut:].mean().item(),
            vocabulary=len(subject.encoder.tokenizer),
        )

        def save() -> None:
            write_json(work.out / OUTCOME, asdict(outcome))
            network = _exact(subject, adapter) if merge else model.network
            (save_merged if merge else save_adapter)(network, subject.encoder.tokenizer, work.out)

        processes.on_main(save)

    inputs = {
        "model": subject.training_identity(job.recipe.seed),
        "forget": rows_digest(request.forget),
        "retain": rows_digest(request.retain),
        "seed": seed,
        **asdict(plan),
        **({"merged": True} if merge else {}),
    }
    folder = job.steps.ensure("unlearn", out, inputs, build)
    outcome = Outcome(**json.loads((folder / OUTCOME).read_text()))
    return Source(str(folder)) if merge else Source(source.name, str(folder)), outcome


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
