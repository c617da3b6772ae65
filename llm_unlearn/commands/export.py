"""`export`: an adapter merged into its model, as a checkpoint that needs no peft."""

from pathlib import Path

from llm_unlearn.commands.job import Job
from llm_unlearn.errors import InputError, OutcomeError
from llm_unlearn.model.merging import WholeModel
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
        merged = WholeModel(loader, folder)
        merged.save(merged.load())
        ledger.write(folder)

    def build(work: Workspace) -> None:
        distributed.on_rank_zero(lambda: save(work.out))

    inputs = {"model": loader.identity, "export_dtype": job.recipe.model.export_dtype}
    return job.store.ensure("export", out, inputs, build)
