"""Training state on disk, written on a timer and on SIGTERM."""

import io
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from llm_unlearn.errors import Interrupted
from llm_unlearn.model.full_weights import FullWeights
from llm_unlearn.model.trainable import Trainable
from llm_unlearn.runtime import distributed
from llm_unlearn.runtime.files import atomic
from llm_unlearn.runtime.signals import on_sigterm
from llm_unlearn.training import distributed_checkpoints
from llm_unlearn.training.phases import History


class Checkpoint:
    """An adapter's state in one file, or that of all weights in a folder.

    Any number of processes can resume from it.
    """

    def __init__(self, path: Path, every_seconds: float) -> None:
        self.path = path
        self.terminated = False
        self._every_seconds = every_seconds
        self._saved_at = time.monotonic()

    def load(self, weights: Trainable) -> History:
        """Restore the weights and their optimizer, if there is a file. Returns the steps done."""
        if not distributed.on_rank_zero(self.path.exists):
            return []
        if isinstance(weights, FullWeights):
            return distributed_checkpoints.load(self.path, weights)
        state = torch.load(self.path, map_location="cpu", weights_only=True)
        if isinstance(state["weights"], torch.Tensor):
            state = _from_format_1(state, weights)
        weights.load_state_dict(state)
        return state["history"]

    def is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= self._every_seconds

    def save_if_due(self, weights: Trainable, history: History) -> None:
        """Save if any process finds it time or has had SIGTERM. After SIGTERM, stop them all."""
        votes = torch.tensor([self.terminated, self.is_due()], device=weights.like.device)
        stop, due = distributed.all_reduce(votes.int()).tolist()
        if stop or due:
            if isinstance(weights, FullWeights):
                distributed_checkpoints.save(self.path, weights, history)
            else:
                state = weights.state_dict() | {"history": history}
                distributed.on_rank_zero(lambda: self._write(state))
            self._saved_at = time.monotonic()
        if stop:
            raise Interrupted(
                f"Stopped by TERM with a checkpoint after step {len(history)}. "
                "Run the same command to resume."
            )

    @contextmanager
    def deferring_sigterm(self) -> Iterator[None]:
        """Within the block SIGTERM only sets `terminated`, so that the step in hand can finish."""
        with on_sigterm(lambda: setattr(self, "terminated", True)):
            yield
        if self.terminated:  # it came after the last step's vote
            signal.raise_signal(signal.SIGTERM)

    def _write(self, state: dict[str, Any]) -> None:
        buffer = io.BytesIO()  # torch's own writer does not say that the disk is full
        torch.save(state, buffer)
        with atomic(self.path) as scratch:
            scratch.write_bytes(buffer.getbuffer())


def _from_format_1(state: dict[str, Any], weights: Trainable) -> dict[str, Any]:
    """Format 1 had one phase, and kept the weights and AdamW's moments as flat vectors."""
    optimizer = weights.optimizer.state_dict()
    if flat := state["optimizer"]:
        first, second = (weights.unflatten(flat[x]).values() for x in ("exp_avg", "exp_avg_sq"))
        optimizer["state"] = {
            number: {"step": flat["step"].clone(), "exp_avg": mean, "exp_avg_sq": square}
            for number, (mean, square) in enumerate(zip(first, second, strict=True))
        }
    return {
        "weights": weights.unflatten(state["weights"]),
        "optimizer": optimizer,
        "history": [{"step": x["step"], "phase": 0, **x} for x in state["history"]],
    }
