"""Making the CPU's memory cheap to allocate."""

import ctypes
import os
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def tune_allocator(small_bytes: int = 4 << 20) -> None:
    """Call before the first tensor. It affects the whole process, so the Python API does not.

    By default every layer faults in fresh pages. Here small blocks stay in the heap for reuse,
    and large ones, which would fragment it, are mapped as huge pages.
    """
    if platform.libc_ver()[0] == "glibc":
        if os.path.exists("/sys/kernel/mm/transparent_hugepage"):
            os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, small_bytes)
        libc.mallopt(M_TRIM_THRESHOLD, 256 << 20)
