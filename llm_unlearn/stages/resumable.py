"""Training within a step, as fine-tuning and unlearning both do it."""

import pandas as pd

from llm_unlearn.data.tables import write_table
from llm_unlearn.model.adapter import Adapter
from llm_unlearn.model.forward import Model
from llm_unlearn.runtime import processes
from llm_unlearn.runtime.trackers import tracking
from llm_unlearn.stages.job import Job
from llm_unlearn.stages.steps import Workspace
from llm_unlearn.training.checkpoints import Checkpoint
from llm_unlearn.training.loop import train
from llm_unlearn.training.objectives import History, Objective

HISTORY = "history.csv"


def train_in(
    job: Job, work: Workspace, model: Model, adapter: Adapter, objective: Objective, label: str
) -> History:
    """Train from the workspace's checkpoint, if it has one, and leave the curve in its folder."""
    checkpoint = Checkpoint(work.checkpoint, job.recipe.checkpoint_seconds)
    with tracking(job.recipe.trackers, job.home, label) as track:
        history = train(model, adapter, objective, label, checkpoint, track)
    processes.on_main(lambda: write_table(pd.DataFrame(history), work.out / HISTORY))
    return history
