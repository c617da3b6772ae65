"""`finetune`, which also makes a run's original model and its retrained ones."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from llm_unlearn.commands.job import Job
from llm_unlearn.commands.resumable import train_resumably
from llm_unlearn.data.rows import Row, rows_digest
from llm_unlearn.errors import InputError
from llm_unlearn.model.memory_plan import require_room
from llm_unlearn.model.saving import save_trained
from llm_unlearn.runtime import distributed
from llm_unlearn.runtime.progress import log
from llm_unlearn.store.steps import Workspace
from llm_unlearn.training.phases import finetuning


def finetune(job: Job, out: Path) -> Path:
    """Train on the job's table, less the rows that the model was made to forget."""
    job.require_known_past()
    if job.recipe.monitor.every_epoch and not job.recipe.data.selectors:
        raise InputError(
            "monitor.every_epoch needs the rows to forget. Set data.forget_ids, data.forget_where "
            "or data.forget_containing, or use `run`."
        )
    earlier = job.rows(job.recipe.data.earlier) if job.recipe.data.earlier else []
    if forgotten := job.ledger.plus(earlier, job.table).find(job.table):
        log.warning("%d rows were forgotten earlier, and are left out.", len(forgotten))
    if not (rows := [row for row in job.table if row not in forgotten]):
        raise InputError("All of these rows were forgotten earlier. Give others to train on.")
    return finetune_step(job, job.loader.fitted(rows), job.recipe.seed, out, "finetune")


def finetune_step(job: Job, rows: list[Row], seed: int, out: Path, stage: str) -> Path:
    """Have `out` hold an adapter, or a whole model, that was trained on `rows`."""
    loader, ledger = job.loader, replace(job.ledger, last_request={})
    settings = job.recipe.finetune.training() | {"seed": seed}

    def build(work: Workspace) -> None:
        phases = [finetuning(loader.examples(rows), **settings)]
        require_room(loader, "training")
        model, adapter = loader.trainable(seed)
        save = partial(save_trained, model.network, loader, merge=loader.trains_all)
        train_resumably(job, work, model, adapter, phases, stage, save)
        save(work.out)
        distributed.on_rank_zero(lambda: ledger.write(work.out))

    inputs = {"model": loader.training_identity(seed), "rows": rows_digest(rows), **settings}
    return job.store.ensure(stage, out, inputs, build)
