"""Communication between the processes of `accelerate launch`. One process is the trivial case.

This uses torch.distributed directly. An `Accelerator` would fix settings for the whole process,
and break the caller's own `Trainer` or `Accelerator`.
"""

import atexit
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate.utils import parse_flag_from_env
from safetensors import SafetensorError
from torch import Tensor

from llm_unlearn.errors import InputError, UnlearnError
from llm_unlearn.runtime.files import temporary_folder

# Long, because the other ranks wait while rank zero queues for a step that another job is writing.
# A dead process is noticed without it: the launcher stops its peers.
TIMEOUT = timedelta(days=2)


@cache
def device() -> torch.device:
    """This process's GPU if there is one, and otherwise the CPU."""
    if not torch.cuda.is_available() or parse_flag_from_env("ACCELERATE_USE_CPU"):
        return torch.device("cpu")
    if "LOCAL_RANK" in os.environ:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def world_size() -> int:
    """The number of processes. The first call joins their group, unless the caller has."""
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        dist.init_process_group("nccl" if device().type == "cuda" else "gloo", timeout=TIMEOUT)
        if device().type == "cpu":  # or a thread of gloo's may abort the process as Python exits
            atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
    return dist.get_world_size() if dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def own_part[T](items: Sequence[T]) -> Sequence[T]:
    """This process's run of neighbouring items, when they are dealt out evenly."""
    return items[rank() * len(items) // world_size() : (rank() + 1) * len(items) // world_size()]


def has_group() -> bool:
    """Whether there is a process group, be it of one process."""
    return world_size() > 1 or dist.is_initialized()


def all_reduce(tensor: Tensor) -> Tensor:
    """Sum a tensor over the processes, in place."""
    if world_size() > 1:
        dist.all_reduce(tensor)
    return tensor


def all_gather[T](items: list[T]) -> list[T]:
    """Return the items of all processes, in the order of their ranks, on every process."""
    if world_size() == 1:
        return items
    gathered: list = [None] * world_size()
    dist.all_gather_object(gathered, items)
    return [item for part in gathered for item in part]


def on_rank_zero[T](action: Callable[[], T]) -> T:
    """Run `action` on the first process alone. All processes get its result, or its error."""
    outcome: list = [None, None]
    if rank() == 0:
        try:
            outcome[0] = action()
        except (UnlearnError, OSError) as error:
            outcome[1] = error
        except SafetensorError as error:  # which is how its writer reports a full disk
            outcome[1] = OSError(str(error))
    if world_size() > 1:
        dist.broadcast_object_list(outcome)
    result, failure = outcome
    if failure is not None:
        raise failure
    return result


@contextmanager
def shared_temporary_folder() -> Iterator[Path]:
    """A temporary folder that every process sees, and that lasts until all are done with it."""
    with temporary_folder() as own:
        folder = on_rank_zero(lambda: own)
        if not all(all_gather([folder.is_dir()])):
            raise InputError("The machines share no temporary folder. Give `out` on a shared disk.")
        yield folder
        all_gather([])
