"""The processes of one job, and the values that they exchange."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from rangeseg.common.errors import RunError, UserError, describe
from rangeseg.common.streams import cores

T = TypeVar("T")
Item = TypeVar("Item")
# A rank takes at most this many items at a time, and holds their results until all are done.
BLOCK = 64


def is_known_to_all(error: BaseException | None) -> bool:
    """Tell whether `failing_together` has told all ranks of this error, and who prints it."""
    return error is not None and "quiet" in vars(error)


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

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Fail on all ranks if the block fails on any. Only the first of those prints its error.

        Blocks may be nested: the others then learn of a failure at the end of their next block.
        """

        def failures(error: UserError | None) -> list[Any]:
            of_all = [error] * self.size
            if self.size > 1:
                dist.all_gather_object(of_all, error, group=self.control)
            return of_all

        try:
            yield
        except Exception as error:
            if is_known_to_all(error.__cause__):  # it has only been put into other words
                vars(error)["quiet"] = vars(error.__cause__)["quiet"]
            if not is_known_to_all(error):
                sent = error if isinstance(error, UserError) else RunError(describe(error))
                vars(error)["quiet"] = any(failures(sent)[: self.rank])
            raise
        if failure := next(filter(None, failures(None)), None):
            failure.quiet = True
            raise failure

    def on_main(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0. Every rank gets its result, or fails with it."""
        with self.failing_together():
            result: list[Any] = [work() if self.is_main else None]
        if self.size > 1:
            dist.broadcast_object_list(result, group=self.control)
        return result[0]

    def gather(self, work: Callable[[], Iterable[T]]) -> Iterable[T]:
        """Run `work` on every rank. Rank 0 gets all results, rank by rank, and the others none."""
        if self.size == 1:
            return work()
        with self.failing_together():
            results = list(work())
        of_all = [results] * self.size if self.is_main else None
        dist.gather_object(results, of_all, group=self.control)
        return chain.from_iterable(of_all or ())

    def share_out(
        self, work: Callable[[Sequence[Item]], Iterable[T]], items: Sequence[Item]
    ) -> Iterator[T]:
        """Let the ranks do `work` on blocks of `items`. Rank 0 yields all results, in order."""
        at_once = BLOCK * self.size if self.size > 1 else max(len(items), 1)
        for first in range(0, len(items), at_once):
            batch = items[first : first + at_once]
            start, end = (-(-len(batch) * rank // self.size) for rank in (self.rank, self.rank + 1))
            yield from self.gather(partial(work, batch[start:end]))

    def share(self, tensors: list[Tensor]) -> None:
        """Broadcast rank 0's values of `tensors` to all other ranks, in place."""
        if self.size > 1:
            for tensor in tensors:
                dist.broadcast(tensor, 0)
