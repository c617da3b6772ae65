"""Logs and progress bars, on standard error and from the first process only."""

import logging
import os
import sys
from functools import cache

from tqdm import tqdm

log = logging.getLogger("llm_unlearn")


def is_rank_zero() -> bool:
    """Whether this is the first process, which alone prints. Needs no torch."""
    return os.environ.get("RANK", "0") == "0"


@cache
def warn_once(message: str) -> None:
    log.warning(message)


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
        disable=not is_rank_zero() or not label,
    )
