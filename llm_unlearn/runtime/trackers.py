"""Training curves, sent to accelerate's trackers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

from llm_unlearn.errors import InputError
from llm_unlearn.runtime import distributed


def require_installed(names: Sequence[str]) -> None:
    """accelerate would pass over a missing tracker in silence."""
    if missing := set(names) - set(map(str, get_available_trackers())):
        raise InputError(
            f"The trackers {sorted(missing)} are unknown or not installed. "
            f"Install one of {', '.join(LOGGER_TYPE_TO_CLASS)}, and name it in `trackers`."
        )


@contextmanager
def tracking(
    names: Sequence[str], folder: Path, run: str
) -> Iterator[Callable[[dict[str, float]], None]]:
    """Yield the function that logs one step. Trackers that write files do so in `folder`/`run`."""
    trackers = []
    for name in names if distributed.rank() == 0 else []:
        kind = LOGGER_TYPE_TO_CLASS[name]
        trackers.append(kind(run, folder) if kind.requires_logging_directory else kind(run))
        trackers[-1].start()

    def track(figures: dict[str, float]) -> None:
        for tracker in trackers:
            tracker.log(figures, step=int(figures["step"]))

    try:
        yield track
    finally:
        for tracker in trackers:
            tracker.finish()
