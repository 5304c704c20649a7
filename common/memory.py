"""How much memory there is, how much was used, and what to say when it runs out."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from rangeseg.common.errors import RunError

LESS_IN_TRAINING = (
    "Raise train.accumulate, which keeps the batch and works on resume, "
    "or lower train.batch_size, train.sectors, train.crop or dataset.sensor.img_prop.width."
)
LESS_IN_LABELLING = (
    "Lower post.interleave or dataset.sensor.img_prop.width, or choose another --device."
)


def is_out_of_memory(error: BaseException) -> bool:
    # torch's CPU allocator raises a plain RuntimeError.
    on_cpu = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return on_cpu or isinstance(error, torch.OutOfMemoryError | MemoryError)


@contextmanager
def advising_on_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise RunError(f"out of memory. {advice}") from error


def total_memory(device: torch.device) -> int | None:
    """Return the device's memory in bytes, or None for a CPU under Windows."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if sys.platform == "win32":
        return None
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def peak_memory(device: torch.device) -> int | None:
    """Return the most bytes that the GPU's tensors, or on a CPU this process, have taken."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    # On Linux, getrusage would include the peak of the process that started this one.
    if (status := Path("/proc/self/status")).exists():
        return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
    if sys.platform == "win32":
        return None
    import resource  # Windows lacks it

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
