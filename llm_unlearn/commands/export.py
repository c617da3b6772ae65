"""`export`: an adapter merged into its model, as a checkpoint that needs no peft."""

from pathlib import Path

import torch

from llm_unlearn.commands.job import Job
from llm_unlearn.errors import InputError, OutcomeError
from llm_unlearn.model.loading import load_network
from llm_unlearn.model.saving import save_merged
from llm_unlearn.model.source import locate
from llm_unlearn.runtime import distributed
from llm_unlearn.store.steps import Workspace
from llm_unlearn.unlearning.outcome import recorded_fault


def export(job: Job, out: Path) -> Path:
    loader, ledger = job.loader, job.ledger
    if not (adapter := loader.source.adapter):
        raise InputError("There is no adapter to merge. Give --adapter.")
    if (fault := recorded_fault(locate(adapter))) and job.recipe.outcome.strict is not False:
        raise OutcomeError(f"{adapter} is a failed unlearning, and is not exported. {fault}")
    job.require_record()
    ledger.require_covers(out)

    def save(folder: Path) -> None:
        network = load_network(loader.source, torch.float32, torch.device("cpu"))
        save_merged(network, loader, folder)
        ledger.write(folder)

    def build(work: Workspace) -> None:
        distributed.on_rank_zero(lambda: save(work.out))

    return job.store.ensure("export", out, {"model": loader.identity}, build)
