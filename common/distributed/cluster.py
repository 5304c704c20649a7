"""Finding this process's place in a job of torchrun or srun, and meeting the other ranks."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from rangeseg.common.device import LESS_IN_TRAINING, advising_on_memory, choose_device
from rangeseg.common.distributed.ranks import Ranks
from rangeseg.common.distributed.signals import StopRequest, handling_stop_signals
from rangeseg.common.errors import RunError, UserError, add_note

GLOO_SETTLING_SECONDS = 0.3
MEETING_TIMEOUT = timedelta(minutes=10)
WORK_TIMEOUT = timedelta(minutes=30)
ON_MEETING = (
    "Check that MASTER_ADDR is rank 0's machine and MASTER_PORT is free there. If a host's name "
    "resolves to 127.0.1.1, set GLOO_SOCKET_IFNAME to the interface that links the machines."
)
ON_GPU_BINDING = "With SLURM, ask for --gpus-per-node, not --gpus-per-task."


def launched_as() -> Ranks | None:
    """Return this process's rank if torchrun, srun or rangeseg has started it, and else None."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        rank, size = int(env["RANK"]), int(env["WORLD_SIZE"])
        return Ranks(rank, size, int(env.get("LOCAL_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 1)))
    # A batch script's own shell has SLURM_NTASKS too; only a step that srun started has this.
    size = int(env.get("SLURM_STEP_NUM_TASKS", 1))
    if size == 1 or _typed_into_srun_shell():
        return None
    per_node = -(-size // int(env.get("SLURM_STEP_NUM_NODES", 1)))
    return Ranks(int(env["SLURM_PROCID"]), size, int(env["SLURM_LOCALID"]), per_node)


def launched_despite(devices: int | None) -> Ranks | None:
    """Return this process's rank, unless --devices says to work without the launcher's others."""
    place = launched_as()
    # Tasks cannot meet without an address, so this one is meant to work alone.
    if devices and place and place.size > 1 and "MASTER_ADDR" not in os.environ:
        for name in ("RANK", "SLURM_STEP_NUM_TASKS"):
            os.environ.pop(name, None)
        return None
    return place


def _typed_into_srun_shell() -> bool:
    """Tell whether this command was typed into `srun --pty bash`, where it runs only once."""
    task = os.environ.get("SLURM_TASK_PID")
    if "SLURM_PTY_PORT" not in os.environ or task == str(os.getpid()):
        return False
    # The tasks of a further srun from that shell inherit the variable, but have no terminal.
    try:
        return os.readlink(f"/proc/{task}/fd/0").startswith("/dev/pts/")
    except OSError:
        return True


def device_of(place: Ranks, wanted: str | torch.device | None) -> torch.device:
    """Return the device of this rank. Of several ranks on GPUs, each takes that of its number."""
    device = choose_device(wanted)
    if device.type == "cpu" or place.size == 1:
        return device
    if device.index is not None and place.local_size > 1:
        raise UserError(
            f"--device {device} is one GPU, and {place.local_size} ranks run on this machine. "
            "Choose their GPUs with CUDA_VISIBLE_DEVICES."
        )
    if device.index is not None:
        return device
    # A scheduler may show each task one GPU only.
    return choose_device(f"cuda:{place.local_rank % torch.cuda.device_count()}")


@dataclass(frozen=True)
class Seat:
    """The hardware that one rank uses."""

    host: str
    cpus: frozenset[int]
    gpu: str | None  # its UUID, since each task may number its GPUs from 0

    @classmethod
    def taken(cls, device: torch.device) -> "Seat":
        bound = hasattr(os, "sched_getaffinity")
        cpus = os.sched_getaffinity(0) if bound else range(os.cpu_count() or 1)
        gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
        return cls(socket.gethostname(), frozenset(cpus), gpu)


def share_of_cores(this: Seat, seats: list[Seat]) -> int:
    """Return how many cores a rank may use: its own, divided among the ranks that share them."""
    rivals = sum(seat.host == this.host and bool(seat.cpus & this.cpus) for seat in seats)
    return max(1, len(this.cpus) // rivals)


def refuse_shared_gpus(seats: list[Seat]) -> None:
    for rank, seat in enumerate(seats):
        first = [(other.host, other.gpu) for other in seats].index((seat.host, seat.gpu))
        if seat.gpu and first < rank:
            raise UserError(
                f"the ranks {first} and {rank} would share one GPU of {seat.host}. "
                "Start at most one rank for each GPU."
            )


def _meet(place: Ranks, backend: str, timeout: timedelta) -> Any:
    """Join the process group of the job, and return a Gloo group of all its ranks."""
    store, _, _ = next(dist.rendezvous("env://", place.rank, place.size, timeout=MEETING_TIMEOUT))
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        # torchrun's own store outlives a restart, with the addresses of the dead ranks.
        store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
    dist.init_process_group(
        backend, store=store, rank=place.rank, world_size=place.size, timeout=timeout
    )
    return dist.group.WORLD if backend == "gloo" else dist.new_group(backend="gloo")


def _whole_text(error: Exception) -> str:
    """Return an error's whole message in one line, without any native stack trace."""
    return " ".join(str(error).partition("Exception raised from")[0].split()).rstrip(".")


@contextmanager
def joined(
    place: Ranks, device: torch.device, timeout: timedelta = WORK_TIMEOUT
) -> Iterator[Ranks]:
    """Join the job's process group, if there is more than one rank."""
    if place.size == 1:
        yield Ranks()
        return
    for name in ("MASTER_ADDR", "MASTER_PORT"):
        if name not in os.environ:
            raise UserError(
                f"this is one of {place.size} tasks, and {name} is not set. Export it for all of "
                "them, as docs/train.sbatch does. To work without the others, pass --devices."
            )
    if device.type == "cuda":
        torch.cuda.set_device(device)
    seat = Seat.taken(device)
    seats = [seat] * place.size
    try:
        # Windows has no NCCL.
        use_nccl = device.type == "cuda" and dist.is_nccl_available()
        control = _meet(place, "nccl" if use_nccl else "gloo", timeout)
        dist.all_gather_object(seats, seat, group=control)
    except (RuntimeError, ValueError) as error:
        raise RunError(
            f"rank {place.rank} cannot reach the others: {_whole_text(error)}. {ON_MEETING}"
        ) from error
    refuse_shared_gpus(seats)
    ranks = replace(place, control=control, cores=share_of_cores(seat, seats))
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(ranks.cores, torch.get_num_threads()))
    try:
        yield ranks
        # Gloo's threads free a finished exchange's tensors later, and abort the process if Python
        # is exiting by then. This last exchange has no tensors, and gives them the time.
        dist.barrier(group=control)
    except RuntimeError as error:
        text = _whole_text(error)
        if not (isinstance(error, dist.DistError) or "gloo" in text.lower()):
            raise
        hint = "If another rank has failed, its own message gives the cause."
        if "invalid device ordinal" in text:
            hint = ON_GPU_BINDING
        lost = RunError(f"rank {place.rank} lost contact with another rank: {text}. {hint}")
        for note in getattr(error, "__notes__", []):
            add_note(lost, note)
        raise lost from error
    dist.destroy_process_group()
    # On a busy machine one of those threads may still wait for a core. Torch can keep the group
    # alive, so they cannot be joined.
    time.sleep(GLOO_SETTLING_SECONDS)


@dataclass(frozen=True)
class Job:
    """The ranks, the device and the stop request, which all runs of one process share."""

    ranks: Ranks
    device: torch.device
    stop: StopRequest


@contextmanager
def joining_job(wanted_device: str | torch.device | None) -> Iterator[Job]:
    """Take a device, listen for stop signals, and meet the other ranks if there are any."""
    place = launched_as()
    stop = StopRequest(follow_parent=place is not None)
    device = device_of(place or Ranks(), wanted_device)
    with (
        # Pinned memory and the loader's threads would otherwise go to GPU 0.
        torch.cuda.device(device) if device.type == "cuda" else nullcontext(),
        handling_stop_signals(stop.receive),
        joined(place or Ranks(), device) as ranks,
        advising_on_memory(LESS_IN_TRAINING),
    ):
        yield Job(ranks, device, stop)
