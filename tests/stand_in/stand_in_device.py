"""A stand-in CUDA device for a machine without a GPU (torch 2.6 or 2.13, Linux and g++).

    python tests/stand_in/stand_in_device.py -m pytest tests/test_gpu.py
    STAND_IN_GPUS=2 python tests/stand_in/stand_in_device.py train.py -c large ... --devices 2

It runs a script or a module as `python` would, but `torch.cuda.is_available()` is true, in child
processes too. The first run compiles the C++ beside it into STAND_IN_CACHE (default: a folder under
~/.cache). STAND_IN_CAPABILITY below 8 gives a GPU without bf16, so that `auto` means fp16.

Every build of torch holds CUDA's dispatch, and this file gives it kernels: a tensor on `cuda:N`
lies in host memory, and each operator checks the devices, runs the CPU's kernel on the same bytes
and labels its result. docs/clusters.md lists what that shows and what it cannot. It measures no
time. It leans on torch's internals, so CI pins torch.

In Python, call `install()` first. Then `with recording() as launches:` lists the device's work.
"""

import contextlib
import ctypes
import hashlib
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

SOURCE = Path(__file__).with_suffix(".cpp")

METADATA_ONLY = {"as_strided", "view", "_reshape_alias", "unfold", "resize_", "set_", "is_set_to"}
METADATA_ONLY |= {"view_as_real", "view_as_complex"}
# Their shared code would look for cuDNN, or for a table of kernels that this build lacks.
ALSO = {"convolution", "convolution_backward", "copy_"}
_library = None


class Launch(NamedTuple):
    """One operator that reached the device."""

    name: str
    kind: str  # kernel, sync, h2d-pinned, h2d-pageable or d2h; a blocking copy ends in -sync
    launches: int  # at least this many kernels
    bytes: float  # of its tensors on the device
    flops: float  # of convolutions and matrix products
    rows: int  # that it looks up with a block of threads for each, which is slow for short ones
    types: str  # of its first tensors


def _compiled(torch) -> Path:
    home = Path(torch.__file__).parent
    cache = Path(os.environ.get("STAND_IN_CACHE", Path.home() / ".cache/stand-in-device"))
    digest = hashlib.sha256(SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()
    built = cache / f"{digest[:16]}.so"
    if not built.exists():
        cache.mkdir(parents=True, exist_ok=True)
        partial = built.with_suffix(f".{os.getpid()}")
        abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
        flags = ["-std=c++20", "-shared", "-fPIC", "-w", abi, f"-I{home}/include", "-o", partial]
        linked = [f"-L{home}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run(["g++", *flags, SOURCE, *linked], check=True)
        partial.rename(built)
    return built


def _adopt_operators(torch, gpus: int) -> None:
    """Those for which a CUDA build has a kernel of its own, as the shipped headers tell."""
    headers = os.listdir(Path(torch.__file__).parent / "include/ATen/ops")
    on_cuda = {h.removesuffix("_cuda_dispatch.h").strip("_") for h in headers if "_cuda_d" in h}
    for full in torch._C._dispatch_get_all_op_names():
        space, _, name = full.partition("::")
        base = name.partition(".")[0]
        on_cpu = torch._C._dispatch_has_kernel_for_dispatch_key(full, "CPU")
        usual = base.strip("_") in on_cuda and (on_cpu or base.startswith("_foreach_"))
        exchange = space == "c10d" and on_cpu and gpus > 1  # through Gloo; torch warns once of this
        if (space == "aten" and (usual or name in ALSO)) or exchange:
            _library.adopt(space.encode(), name.encode(), base in METADATA_ONLY)


def _patch_python(torch, gpus: int) -> None:
    """What `torch.cuda` would ask of the driver."""
    major, minor = map(int, os.environ.get("STAND_IN_CAPABILITY", "9.0").split("."))
    cuda, accelerator = torch.cuda, torch.accelerator

    def index_of(device=None) -> int:
        index = device if isinstance(device, int | None) else torch.device(device).index
        return accelerator.current_device_index() if index is None else index

    def properties(device=None):
        return SimpleNamespace(
            name="stand-in GPU", major=major, minor=minor, total_memory=24 << 30,
            uuid=index_of(device), multi_processor_count=128,
        )  # fmt: skip

    def exchange(index: int) -> int:
        before = accelerator.current_device_index()
        if index >= 0:
            accelerator.set_device_index(index)
        return before

    idle = ["_lazy_init", "synchronize", "empty_cache", "set_rng_state", "manual_seed"]
    idle += ["manual_seed_all"]
    modes = {"default": 0, "warn": 1, "error": 2}
    for name, function in {
        "is_available": lambda: True,
        "device_count": lambda: gpus,
        "current_device": lambda: index_of(),
        "set_device": lambda device: exchange(index_of(device)),
        "_exchange_device": exchange,
        "_maybe_exchange_device": lambda index: exchange(index),
        "get_device_properties": properties,
        "get_arch_list": lambda: [f"sm_{major}{minor}"],
        "is_bf16_supported": lambda including_emulation=True: including_emulation or major >= 8,
        "set_sync_debug_mode": lambda mode: _library.set_sync_mode(modes.get(mode, mode)),
        "is_current_stream_capturing": lambda: False,
        "current_stream": lambda device=None: accelerator.current_stream(index_of(device)),
        "max_memory_allocated": lambda device=None: _library.allocated_bytes(True),
        "memory_allocated": lambda device=None: _library.allocated_bytes(False),
        "reset_peak_memory_stats": lambda device=None: _library.reset_peak(),
        "get_rng_state": lambda device=None: torch.zeros(16, dtype=torch.uint8),
        **{name: lambda *_, **__: None for name in idle},  # dynamo wants each to be its own
    }.items():
        setattr(cuda, name, function)

    # The CPU's build cannot make a bare CUDA storage, which `deepcopy` and `torch.load` do.
    def copied(storage, *, device, non_blocking=False):
        fresh = torch.empty(storage.nbytes(), dtype=torch.uint8, device=device)
        return fresh.untyped_storage().copy_(storage)

    torch.UntypedStorage.to = copied
    torch.UntypedStorage.clone = lambda storage: copied(storage, device=storage.device)
    torch.distributed.is_nccl_available = lambda: False
    torch.distributed.Logger.set_runtime_stats_and_log = lambda _: None  # DDP's, by CUDA events


def install() -> None:
    global _library
    if _library:
        return
    import warnings

    import torch

    if torch.cuda.is_available():
        raise SystemExit("The stand-in cannot run beside a real GPU. Set CUDA_VISIBLE_DEVICES=''.")
    gpus = int(os.environ.get("STAND_IN_GPUS", 1))
    _library = ctypes.CDLL(str(_compiled(torch)))
    _library.read_journal.restype = ctypes.c_char_p
    _library.allocated_bytes.restype = ctypes.c_int64
    _library.start(gpus)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        _adopt_operators(torch, gpus)
    _patch_python(torch, gpus)


@contextlib.contextmanager
def recording():
    """Gives a list, which holds a `Launch` for each operator once the block has ended."""
    launches: list[Launch] = []
    _library.set_recording(1)
    try:
        yield launches
    finally:
        _library.set_recording(0)
        for line in _library.read_journal().decode().splitlines():
            name, kind, count, size, flops, rows, types = line.split("\t")
            launches.append(
                Launch(name, kind, int(count), float(size), float(flops), int(rows), types.strip())
            )


def main() -> None:
    sys.modules["stand_in_device"] = sys.modules["__main__"]
    install()
    with tempfile.TemporaryDirectory() as hook:
        Path(hook, "sitecustomize.py").write_text("import stand_in_device as s; s.install()\n")
        paths = [hook, str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        if sys.argv[1] == "-m":
            sys.argv, sys.path[0] = sys.argv[2:], os.getcwd()
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            sys.argv, sys.path[0] = sys.argv[1:], str(Path(sys.argv[1]).resolve().parent)
            runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
