"""Settings of the C libraries that make work on a CPU faster and smaller."""

import ctypes
import os
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
KERNELS_KEPT = "256"  # one for each shape of a product; the usual 1,024 take up to 0.8 GB


def keep_freed_memory() -> None:
    """Have glibc reuse freed tensors' pages, instead of faulting in new ones at every step.

    It holds for the whole process, so the command line sets it and the Python functions do not.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, KERNELS_KEPT)
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(M_MMAP_THRESHOLD, 2**26)  # larger blocks would fragment the heap
