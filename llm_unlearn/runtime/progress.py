"""Logs and progress bars, on standard error and from the main process only."""

import logging
import os
import sys

from tqdm import tqdm

log = logging.getLogger("llm_unlearn")


def speaks() -> bool:
    """Whether this process is the one that talks to the user. Needs no process group."""
    return os.environ.get("RANK", "0") == "0"


def progress(label: str, total: int, unit: str, done: int = 0) -> tqdm:
    """A bar with a time estimate. In a log file it updates twice a minute."""
    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm(
        desc=label,
        total=total,
        initial=done,
        unit=unit,
        mininterval=interval,
        maxinterval=max(interval, 10),
        delay=1,
        leave=False,
        disable=not speaks() or not label,
    )
