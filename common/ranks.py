"""The processes of one job, and what they tell each other."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from rangeseg.common.errors import RunError, UserError

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    # A Gloo group even on GPUs: messages through it never wait for the device.
    control: Any = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum(self, values: Tensor) -> Tensor:
        """The sum over all ranks, on the CPU."""
        total = values.to("cpu", copy=True)
        if self.size > 1:
            dist.all_reduce(total, group=self.control)
        return total

    def any(self, *flags: bool) -> list[bool]:
        return (self.sum(torch.tensor(flags, dtype=torch.int32)) > 0).tolist()

    def on_main(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0. Every rank gets its result, or fails with it."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None, None]
        if self.is_main:
            try:
                outcome[0] = work()
            except UserError as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, group=self.control)
        if outcome[1]:
            outcome[1].quiet = not self.is_main
            raise outcome[1]
        return outcome[0]

    def share(self, tensors: list[Tensor]) -> None:
        """Overwrite `tensors` with rank 0's."""
        if self.size > 1:
            for tensor in tensors:
                dist.broadcast(tensor, 0)


def launched_as() -> Ranks | None:
    """This process's place in a job that torchrun, srun or rangeseg itself has started."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        rank, size = int(env["RANK"]), int(env["WORLD_SIZE"])
        return Ranks(rank, size, int(env.get("LOCAL_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 1)))
    # A batch script's own shell has SLURM_NTASKS too; only a step that srun started has this.
    size = int(env.get("SLURM_STEP_NUM_TASKS", 1))
    if size == 1:
        return None
    per_node = -(-size // int(env.get("SLURM_STEP_NUM_NODES", 1)))
    return Ranks(int(env["SLURM_PROCID"]), size, int(env["SLURM_LOCALID"]), per_node)


def device_of(ranks: Ranks) -> str:
    # A scheduler may show each task one GPU only.
    count = torch.cuda.device_count()
    return f"cuda:{ranks.local_rank % count}" if count else "cpu"


@contextmanager
def joined() -> Iterator[Ranks]:
    """Join the job's process group, if there is more than one rank."""
    place = launched_as()
    if place is None or place.size == 1:
        yield Ranks()
        return
    for name in ("MASTER_ADDR", "MASTER_PORT"):
        if name not in os.environ:
            raise UserError(
                f"{name} is not set. Export it for all tasks, as docs/train.sbatch does."
            )
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        torch.cuda.set_device(device_of(place))
    try:
        store, _, _ = next(dist.rendezvous("env://", place.rank, place.size))
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            # torchrun's own store outlives a restart, with the addresses of the dead ranks.
            store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=store,
            rank=place.rank,
            world_size=place.size,
            timeout=timedelta(minutes=30),
        )
        control = dist.new_group(backend="gloo") if on_gpu else dist.group.WORLD
        yield Ranks(place.rank, place.size, place.local_rank, place.local_size, control)
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or "gloo" in str(error).lower():
            raise RunError(
                f"rank {place.rank} lost contact with another rank, whose own message gives the "
                "cause. The run continues from its last checkpoint with --resume."
            ) from None
        raise
    dist.destroy_process_group()
