"""Fine-tuning: the original model on all rows, and the retrained one without the forget rows."""

from dataclasses import replace
from pathlib import Path

from llm_unlearn.data.rows import Row, rows_digest
from llm_unlearn.model.saving import save_adapter
from llm_unlearn.model.source import Source
from llm_unlearn.runtime import processes
from llm_unlearn.stages.job import Job
from llm_unlearn.stages.resumable import train_in
from llm_unlearn.stages.steps import Workspace
from llm_unlearn.stages.subject import Subject
from llm_unlearn.training.objectives import finetuning


def finetune(job: Job, rows: list[Row], seed: int, out: Path, stage: str = "finetune") -> Source:
    subject = Subject(job.recipe, job.source)
    settings = job.recipe.finetune.model_dump(exclude={"enabled"}) | {"seed": seed}

    def build(work: Workspace) -> None:
        objective = finetuning(subject.examples(rows), **settings)
        model, adapter = subject.trainable(seed)
        train_in(job, work, model, adapter, objective, stage)
        processes.on_main(lambda: save_adapter(model.network, subject.encoder.tokenizer, work.out))
        processes.on_main(lambda: job.ledger.write(work.out))

    inputs = {"model": subject.training_identity(seed), "rows": rows_digest(rows), **settings}
    return replace(job.source, adapter=str(job.steps.ensure(stage, out, inputs, build)))
