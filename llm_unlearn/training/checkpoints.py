"""Training state on disk, written on a timer and on TERM."""

import io
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from llm_unlearn.runtime import processes
from llm_unlearn.runtime.files import atomic


class Checkpoint:
    """One file of state. All processes hold the same state, so any number can resume from it."""

    def __init__(self, path: Path, every_seconds: float) -> None:
        self.path = path
        self.terminated = False
        self._every_seconds = every_seconds
        self._saved_at = time.monotonic()

    def load(self) -> dict[str, Any] | None:
        if not processes.on_main(self.path.exists):
            return None
        return torch.load(self.path, map_location="cpu", weights_only=True)

    def is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= self._every_seconds

    def save(self, state: dict[str, Any]) -> None:
        def write() -> None:
            buffer = io.BytesIO()  # torch's own writer does not say that the disk is full
            torch.save(state, buffer)
            with atomic(self.path) as scratch:
                scratch.write_bytes(buffer.getbuffer())

        processes.on_main(write)
        self._saved_at = time.monotonic()

    @contextmanager
    def deferring_term(self) -> Iterator[None]:
        """Within the block TERM only sets `terminated`, so that the step in hand can finish."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "terminated", True))
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, before)
        if self.terminated:  # it came after the last step's vote
            signal.raise_signal(signal.SIGTERM)
