"""Cooperation between the processes of `accelerate launch`. One process is the trivial case."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import TypeVar

import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from accelerate.utils import broadcast_object_list, gather_object
from safetensors import SafetensorError
from torch import Tensor

from llm_unlearn.errors import InputError, UnlearnError

T = TypeVar("T")

# The others wait while the main process queues for a stage that another job is writing.
# Noticing a dead process does not depend on this: the launcher stops its peers.
PATIENCE = timedelta(days=2)


@cache
def accelerator() -> Accelerator:
    """Join the process group, on CUDA where there is one and otherwise on the CPU."""
    return Accelerator(
        cpu=not torch.cuda.is_available(),
        kwargs_handlers=[InitProcessGroupKwargs(timeout=PATIENCE)],
    )


def device() -> torch.device:
    found = accelerator().device
    return torch.device("cpu") if found.type == "cpu" else found


def count() -> int:
    return accelerator().num_processes


def index() -> int:
    return accelerator().process_index


def is_main() -> bool:
    return index() == 0


def add_up(tensor: Tensor) -> Tensor:
    """Sum a tensor over the processes, in place."""
    if count() > 1:
        torch.distributed.all_reduce(tensor)
    return tensor


def collect(items: list[T]) -> list[T]:
    """Every process's items, joined, on every process."""
    return gather_object(items)


def on_main(action: Callable[[], T]) -> T:
    """Run `action` on the main process alone. All get its result, or its error."""
    outcome: list = [None, None]
    if is_main():
        try:
            outcome[0] = action()
        except (UnlearnError, OSError) as error:
            outcome[1] = error
        except SafetensorError as error:  # which is how its writer reports a full disk
            outcome[1] = OSError(str(error))
    result, failure = broadcast_object_list(outcome)
    if failure is not None:
        raise failure
    return result


@contextmanager
def shared_scratch() -> Iterator[Path]:
    """A temporary folder that every process sees, and that lasts until all are done with it."""
    with tempfile.TemporaryDirectory() as own:
        folder = Path(on_main(lambda: own))
        if not all(collect([folder.is_dir()])):
            raise InputError("The machines share no temporary folder. Give `out` on a shared disk.")
        yield folder
        collect([])
