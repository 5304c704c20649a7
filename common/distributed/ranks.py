"""The processes of one job, and the values that they exchange."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from rangeseg.common.errors import RunError, UserError, describe
from rangeseg.common.streams import cores

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """This process's place among those of the job. Alone, it is rank 0 of 1."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    # A Gloo group even on GPUs: messages through it never wait for the device.
    control: Any = None
    cores: int = field(default_factory=cores)  # this rank's share of the machine's

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum(self, values: Tensor) -> Tensor:
        """Return the sum of `values` over all ranks, on the CPU."""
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
            except Exception as error:
                outcome[1] = error if isinstance(error, UserError) else RunError(describe(error))
                dist.broadcast_object_list(outcome, group=self.control)
                raise
        dist.broadcast_object_list(outcome, group=self.control)
        if outcome[1]:
            outcome[1].quiet = True
            raise outcome[1]
        return outcome[0]

    def share(self, tensors: list[Tensor]) -> None:
        """Broadcast rank 0's values of `tensors` to all other ranks, in place."""
        if self.size > 1:
            for tensor in tensors:
                dist.broadcast(tensor, 0)
