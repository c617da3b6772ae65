"""What happens on SIGTERM, which schedulers send before they kill a job."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def on_sigterm(action: Callable[[], object]) -> Iterator[None]:
    """Within the block, call `action` on SIGTERM. Only the main thread can receive signals."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda *_: action())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


@contextmanager
def cleanup_on_sigterm(cleanup: Callable[[], object]) -> Iterator[None]:
    """Within the block, call `cleanup` before SIGTERM does what it would have done anyway."""
    previous = signal.getsignal(signal.SIGTERM)

    def clean_up_and_pass_on() -> None:
        cleanup()
        signal.signal(signal.SIGTERM, previous)
        signal.raise_signal(signal.SIGTERM)

    with on_sigterm(clean_up_and_pass_on):
        yield
