"""An adapter merged into its model, as a checkpoint that needs no peft."""

from pathlib import Path

import torch

from llm_unlearn.errors import InputError
from llm_unlearn.model.loading import load_network
from llm_unlearn.model.saving import save_merged
from llm_unlearn.runtime import processes
from llm_unlearn.stages.job import Job
from llm_unlearn.stages.steps import Workspace
from llm_unlearn.stages.subject import Subject


def export(job: Job, out: Path) -> Path:
    subject = Subject(job.recipe, job.source)
    if not job.source.adapter:
        raise InputError("There is no adapter to merge. Give --adapter.")
    tokenizer = subject.encoder.tokenizer

    def save(work: Workspace) -> None:
        network = load_network(job.source, torch.float32, torch.device("cpu"))
        save_merged(network, tokenizer, work.out)
        job.ledger.write(work.out)

    inputs = {"model": subject.identity}
    return job.steps.ensure("export", out, inputs, lambda w: processes.on_main(lambda: save(w)))
