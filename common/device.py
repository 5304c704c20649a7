"""Choosing the device and the precision, getting tensors onto it, and minding its memory."""

import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import copy
from dataclasses import dataclass, is_dataclass, replace
from functools import lru_cache, wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor

from rangeseg.common.errors import RunError, UserError
from rangeseg.common.exportable import exporting

P = ParamSpec("P")
T = TypeVar("T")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
NO_CUDA = (
    "This build of torch is for CPUs only. For an NVIDIA GPU, install its cu130 build "
    "(cu126 for a V100, a GTX 10xx or a driver before 580), as pytorch.org describes."
)


class UnusableGpu(UserError):
    """The machine has a GPU, but the installed torch cannot compute on it."""


@dataclass(frozen=True)
class Compute:
    """Where the network runs, and in which precision."""

    device: torch.device
    precision: str

    def autocast(self) -> AbstractContextManager[object]:
        if exporting():  # always in fp32, and torch 2.6's tracing would swallow an error in there
            return nullcontext()
        dtype = DTYPES[self.precision]
        return torch.autocast(self.device.type, dtype, enabled=self.precision != "fp32")

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def synchronize(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize(self.device)

    def __str__(self) -> str:
        name = torch.cuda.get_device_name(self.device) if self.on_gpu else "CPU"
        return f"{name}, {self.precision}"


def has_bf16(device: torch.device) -> bool:
    """Tell whether the device has bf16 in hardware; emulated bf16 is far slower than fp32."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    # Only oneDNN uses a CPU's bf16 instructions, and torch for macOS is built without it.
    if not torch.backends.mkldnn.is_available():
        return False
    if hasattr(torch.cpu, "get_capabilities"):  # from torch 2.11
        capabilities = torch.cpu.get_capabilities()
        return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return bool(getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)())


def _unusable(index: int) -> str | None:
    """Return why this build of torch cannot run on that GPU and what to install, or None."""
    if not torch.cuda.is_available():
        return (
            f"torch {torch.__version__} cannot start the GPU, most likely since the driver is too "
            f"old for CUDA {torch.version.cuda}. Update the driver, or install torch's cu126 build"
        )
    built_for = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    major, minor = torch.cuda.get_device_capability(index)
    capability = 10 * major + minor
    # Machine code (sm) runs within its generation; portable code (compute) on all later ones too.
    runs = (
        int(number) <= capability and (kind == "compute" or int(number) // 10 == major)
        for kind, number in built_for
    )
    if any(runs) or not built_for:  # AMD's builds name their GPUs otherwise
        return None
    build = "cu126 build" if major < 10 else "cu130 build or a later one"
    return (
        f"torch {torch.__version__} has no code for the {torch.cuda.get_device_name(index)} "
        f"(sm_{capability}). Install torch's {build}"
    )


def choose_device(wanted: str | torch.device | None = None) -> torch.device:
    """Return the wanted device, by default a GPU if there is one. Refuse an unusable one."""
    gpus = [f"cuda:{i}" for i in range(torch.cuda.device_count())]
    name = str(wanted or ("cuda" if gpus else "cpu")).lower()
    known = ["cpu", *(["cuda"] if gpus else []), *gpus]
    if name not in known:
        hint = f" {NO_CUDA}" if name.startswith("cuda") and _lacks_cuda() else ""
        raise UserError(f"there is no device '{name}' here. Choose from: {', '.join(known)}.{hint}")
    device = torch.device(name)
    if device.type == "cuda" and (problem := _unusable(device.index or 0)):
        raise UnusableGpu(f"{problem}, as pytorch.org describes, or pass --device cpu.")
    return device


def _lacks_cuda() -> bool:
    return not torch.backends.cuda.is_built()


def idle_gpu_note() -> str | None:
    """Return advice if the machine has NVIDIA's driver but torch is built for CPUs only."""
    return NO_CUDA if _lacks_cuda() and shutil.which("nvidia-smi") else None


def has_precision(device: torch.device, precision: str) -> bool:
    if precision == "bf16":
        return has_bf16(device)
    return precision != "fp16" or device.type == "cuda"


def choose_compute(precision: str = "auto", device: str | torch.device | None = None) -> Compute:
    chosen = choose_device(device)
    if precision == "auto":
        precision = next(p for p in ("bf16", "fp16", "fp32") if has_precision(chosen, p))
    elif precision == "fp16" and chosen.type == "cpu":
        raise UserError("train.precision: fp16 needs a GPU. Use auto, fp32 or bf16.")
    return Compute(chosen, precision)


def kept_on_device(make: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Decorate a function of hashable arguments, so that its tensor is made once and then shared.

    The callers must not change that tensor. A compiler sees the function itself.
    """
    # A tensor that was made in inference mode could never take part in training.
    cached = lru_cache(256)(torch.inference_mode(False)(make))

    @wraps(make)
    def kept(*arguments: P.args, **keywords: P.kwargs) -> Tensor:
        function: Any = make if torch.compiler.is_compiling() else cached
        return function(*arguments, **keywords)

    return kept


def constant(values: Any, like: Tensor) -> Tensor:
    """Return `values` as a read-only tensor like `like`. A GPU gets each table just once."""
    if like.is_cpu or torch.compiler.is_compiling():
        return torch.as_tensor(values, dtype=like.dtype, device=like.device)
    table = np.asarray(values)
    return _table_on(like.device, like.dtype, table.shape, tuple(table.ravel().tolist()))


@kept_on_device
def _table_on(
    device: torch.device, dtype: torch.dtype, shape: tuple[int, ...], values: tuple[float, ...]
) -> Tensor:
    return torch.tensor(values, dtype=dtype).view(shape).to(device, non_blocking=True)


def map_tensors(function: Callable[[Tensor], Tensor], tree: T) -> T:
    """Apply `function` to each tensor in nested dicts, lists, tuples and dataclasses."""

    def mapped(node: Any) -> Any:
        if isinstance(node, Tensor):
            return function(node)
        if isinstance(node, dict):
            result = copy(node)  # a state dict has attributes beside its entries
            result.update({key: mapped(child) for key, child in node.items()})
            return result
        if isinstance(node, tuple) and hasattr(node, "_fields"):
            return type(node)(*map(mapped, node))
        if isinstance(node, list | tuple):
            return type(node)(map(mapped, node))
        if is_dataclass(node) and not isinstance(node, type):
            return replace(node, **mapped(vars(node)))
        return node

    return mapped(tree)


def to_device(tree: T, device: torch.device) -> T:
    """Move each tensor of `tree` from the CPU to `device`, without waiting for it."""
    return map_tensors(lambda tensor: tensor.to(device, non_blocking=True), tree)


def takes_cpu_kernels(tensor: Tensor) -> bool:
    """Tell whether to use the code that is tuned for a CPU, in which shapes follow the data.

    A GPU and a compiler need fixed shapes and few operations instead.
    """
    return tensor.is_cpu and not torch.compiler.is_compiling()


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
