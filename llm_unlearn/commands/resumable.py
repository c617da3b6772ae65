"""Training within a step, with a checkpoint and trackers, for `finetune` and `unlearn`."""

from collections.abc import Callable, Sequence
from pathlib import Path

import pandas as pd

from llm_unlearn.commands.job import Job
from llm_unlearn.commands.monitor import monitor, set_aside
from llm_unlearn.data.tables import write_table
from llm_unlearn.model.forward import Model
from llm_unlearn.model.trainable import Trainable
from llm_unlearn.runtime import distributed
from llm_unlearn.runtime.trackers import tracking
from llm_unlearn.store.steps import Workspace
from llm_unlearn.training.checkpoints import Checkpoint
from llm_unlearn.training.loop import train
from llm_unlearn.training.phases import HISTORY_FILE, History, Phase
from llm_unlearn.unlearning.outcome import to_two_digits


def train_resumably(
    job: Job,
    work: Workspace,
    model: Model,
    weights: Trainable,
    phases: Sequence[Phase],
    stage: str,
    save: Callable[[Path], None],
) -> History:
    """Train from the workspace's checkpoint, if it has one, and leave the curve in its folder.

    Args:
        save: Writes the model as it is now into a folder.
    """
    checkpoint = Checkpoint(work.checkpoint, job.recipe.checkpoint_seconds)
    logs, name = job.home / "logs", f"{stage}-{work.name}"
    if not distributed.on_rank_zero(work.checkpoint.exists):
        distributed.on_rank_zero(lambda: set_aside(logs / name))
    with tracking(job.recipe.trackers, logs, name) as track:
        after_epoch = monitor(job, model, logs / name, save, track)
        history = train(model, weights, phases, stage, checkpoint, track, after_epoch)
    distributed.on_rank_zero(lambda: write_table(_public_table(history), work.out / HISTORY_FILE))
    return history


def _public_table(history: History) -> pd.DataFrame:
    """The curve, less the exact figures against which a guessed forget row could be checked."""
    table = pd.DataFrame(history).filter(regex="^(?!earlier_|phrases_)")
    if "forget_nll" in table:
        private = table.filter(regex="^forget_|^gradient_")
        table[private.columns] = private.map(to_two_digits)
    return table
