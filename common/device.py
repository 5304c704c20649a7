"""Choosing the device and the precision."""

import re
import shutil
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rangeseg.common.errors import UserError
from rangeseg.common.exporting import exporting

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
NO_CUDA = (
    "This build of torch is for CPUs only. For an NVIDIA GPU, install its cu128 build "
    "(cu126 for a V100, GTX 10xx or older), as pytorch.org describes."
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
    """Only hardware counts: emulated bf16 is several times slower than fp32."""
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
    """Why this build of torch cannot run on a GPU that the driver lists, and what to install."""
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
    build = "cu126 build" if major < 10 else "cu128 build or a later one"
    return (
        f"torch {torch.__version__} has no code for the {torch.cuda.get_device_name(index)} "
        f"(sm_{capability}). Install torch's {build}"
    )


def choose_device(wanted: str | torch.device | None = None) -> torch.device:
    """By default a GPU, if the machine has one. One that torch cannot use is refused."""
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
    """For a machine with NVIDIA's driver and a CPU-only torch, which is pip's choice on Windows."""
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


def constant(values: Any, like: Tensor) -> Tensor:
    """`like.new_tensor(values)`, without waiting for a GPU's queue."""
    return torch.tensor(values, dtype=like.dtype).to(like.device, non_blocking=True)
