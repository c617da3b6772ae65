"""Checkpoints of all weights, by torch.distributed.checkpoint.

Each process writes its own part, a tensor at a time, into a folder for the step. The history is
written last, and names the folder that is whole.
"""

import json
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from llm_unlearn.errors import InputError
from llm_unlearn.model.trainable import Trainable
from llm_unlearn.runtime import distributed
from llm_unlearn.runtime.files import file_digest, write_json
from llm_unlearn.store.key import keyed_digest, secret_key
from llm_unlearn.training.phases import History

HISTORY = "history.json"


def save(path: Path, weights: Trainable, history: History) -> None:
    folder = path / f"step-{len(history)}"
    secret_key()  # on all processes at once, before the first needs it
    distributed.on_rank_zero(lambda: shutil.rmtree(folder, ignore_errors=True))
    _call(dcp.save, weights, folder)

    def finish() -> None:
        write_json(path / HISTORY, {"history": history, "signature": _signature(folder)})
        for older in set(path.glob("step-*")) - {folder}:
            shutil.rmtree(older)

    distributed.on_rank_zero(finish)


def load(path: Path, weights: Trainable) -> History:
    """Restore the weights and their optimizer, if a checkpoint is whole. Returns the steps done."""
    file = path / HISTORY
    if not (saved := distributed.on_rank_zero(lambda: file.exists() and file.read_bytes())):
        return []
    record = json.loads(saved)
    folder = path / f"step-{len(record['history'])}"
    if record["signature"] != _signature(folder):
        raise InputError(
            f"The checkpoint {path} is damaged, or was written with another key. Set "
            "LLM_UNLEARN_KEY_FILE to that key, or delete the checkpoint."
        )
    _call(dcp.load, weights, folder)
    return record["history"]


def _signature(folder: Path) -> str:
    """torch unpickles a checkpoint's metadata, so a stranger's must not be read."""
    return keyed_digest(file_digest(folder / ".metadata"))


def _call(function: Callable, weights: Trainable, folder: Path) -> None:
    try:
        with warnings.catch_warnings(action="ignore"):  # that there is only one process
            function(_state(weights), checkpoint_id=folder)
    except dcp.CheckpointException as error:
        causes = [cause for cause, _ in error.failures.values()]
        # A full disk is behind torch's own error.
        causes += [cause.__context__ or cause for cause in causes]
        raise next((x for x in causes if isinstance(x, OSError)), causes[0]) from None


def _state(weights: Trainable) -> dict[str, Any]:
    """The very tensors of the weights and of AdamW, which makes its own only at its first step."""
    state = {}
    for name, weight in weights.parameters.items():
        if not (moments := weights.optimizer.state[weight]):
            moments["step"] = torch.zeros((), device=weight.device)
            moments.update(exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
        state[name] = {"weight": weight.detach(), **moments}
    return state
