"""How much memory the device has, and how much of it a stage uses."""

import gc
import os
import threading
from typing import Self

import psutil
import torch

from llm_unlearn.runtime import distributed


def free_bytes() -> int:
    """What every process could still allocate on its device."""
    gc.collect()
    device = distributed.device()
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + cached
    else:
        neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # which share the machine's
        free = psutil.virtual_memory().available // neighbours
    return min(distributed.all_gather([free]))


class PeakMemory:
    """This process's peak within a block: reserved on a GPU, else resident. It is sampled."""

    def __init__(self) -> None:
        self.bytes = 0
        self._done = threading.Event()
        self._sampler = threading.Thread(target=self._sample, daemon=True)

    def __enter__(self) -> Self:
        self._sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._sampler.join()

    def _sample(self) -> None:
        device, process = distributed.device(), psutil.Process()
        while True:
            on_gpu = device.type == "cuda"
            used = torch.cuda.memory_reserved(device) if on_gpu else process.memory_info().rss
            self.bytes = max(self.bytes, used)
            if self._done.wait(0.1):
                return
