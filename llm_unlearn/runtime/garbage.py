"""Keeps Python's garbage collector off the objects that torch and transformers are made of.

Each load of a model collects garbage, and walking those objects takes a third of a second. Only the
command line opts in: in a caller's process, the caller's own objects would be frozen with them.
"""

import atexit
import gc

_usual_threshold: tuple[int, int, int] | None = None


def expect_imports() -> None:
    """Collect rarely until `freeze_imports`. Imports make many objects and little garbage."""
    global _usual_threshold
    _usual_threshold = _usual_threshold or gc.get_threshold()
    gc.set_threshold(500_000)


def freeze_imports() -> None:
    """After `expect_imports`, exempt every object so far from collection. Otherwise do nothing.

    A frozen cycle is never freed, so this must precede anything that will refer to a model.
    """
    global _usual_threshold
    if _usual_threshold:
        gc.freeze()
        atexit.register(gc.unfreeze)  # or triton's bindings print a list of leaks
        gc.set_threshold(*_usual_threshold)
        _usual_threshold = None
