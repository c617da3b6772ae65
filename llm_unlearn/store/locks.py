"""File locks, which keep two jobs from writing the same folder."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from llm_unlearn.errors import InputError
from llm_unlearn.runtime import distributed
from llm_unlearn.runtime.progress import log


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other jobs away from `path`. The system frees the lock of a job that is killed."""

    def acquire() -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path.with_name(f".{path.name}.lock"), fallback_to_soft=False)
        try:
            held.enter_context(lock.acquire(timeout=3))
        except Timeout:
            log.info("Waiting for another job that is writing %s", path)
            held.enter_context(lock.acquire())
        except (OSError, NotImplementedError) as error:
            raise InputError(
                f"Cannot take a lock in {path.parent}: {error}. Put --out and curvature.dir on a "
                "writable disk with file locks (on Lustre, one mounted with `flock`)."
            ) from error

    with ExitStack() as held:
        distributed.on_rank_zero(acquire)
        yield
