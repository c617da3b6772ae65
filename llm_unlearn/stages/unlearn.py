"""Unlearning with one method and one seed."""

import json
from dataclasses import asdict
from pathlib import Path

import torch

from llm_unlearn.data.rows import Request, rows_digest, sample
from llm_unlearn.errors import OutcomeError
from llm_unlearn.metrics.outcome import Outcome
from llm_unlearn.model.adapter import Adapter
from llm_unlearn.model.forward import Model, row_nll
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
    job: Job, source: Source, request: Request, method: MethodName, seed: int, out: Path
) -> tuple[Source, Outcome]:
    """From an adapter, write an adapter. From a plain model, write a merged model."""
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
        processes.on_main(lambda: _save(subject, model, adapter, outcome, work.out))

    inputs = {
        "model": subject.training_identity(job.recipe.seed),
        "forget": rows_digest(request.forget),
        "retain": rows_digest(request.retain),
        "seed": seed,
        **asdict(plan),
    }
    folder = job.steps.ensure("unlearn", out, inputs, build)
    outcome = Outcome(**json.loads((folder / OUTCOME).read_text()))
    return Source(source.name, str(folder)) if source.adapter else Source(str(folder)), outcome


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


def _save(subject: Subject, model: Model, adapter: Adapter, outcome: Outcome, out: Path) -> None:
    write_json(out / OUTCOME, asdict(outcome))
    if subject.source.adapter:
        save_adapter(model.network, subject.encoder.tokenizer, out)
        return
    # Merge into the checkpoint's own weights: those in memory may have been rounded to bfloat16.
    exact = subject.with_adapter(
        load_network(subject.source, torch.float32, torch.device("cpu")), 0
    )
    Adapter(exact).weights.copy_(adapter.weights)
    save_merged(exact, subject.encoder.tokenizer, out)
