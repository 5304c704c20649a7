"""Running a function over planned tasks in persistent worker processes."""

import os
import pickle
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info

from rangeseg.common.device import map_tensors
from rangeseg.common.distributed.signals import keeping_handler
from rangeseg.common.errors import RunError, UserError, describe, first_line
from rangeseg.common.text import warn

Task = TypeVar("Task")
Result = TypeVar("Result")


@dataclass(frozen=True)
class _Failure:
    """An error that a worker raised, with its traceback as text, which pickling would lose."""

    error: UserError
    trace: str


@dataclass(frozen=True)
class _Copied:
    """A result that shared memory had no room for, and why."""

    pickled: bytes
    cause: str


class _Work(Dataset[Any]):
    """The workers' side of the loader: it does a task, and makes sure that some answer arrives."""

    def __init__(self, work: Callable[[Any], Any]) -> None:
        self.work = work
        self._packed: Tensor | None = None

    def __getitem__(self, task: Any) -> Any:
        if get_worker_info() is None:
            return self.work(task)
        try:
            result = self.work(task)
        except UserError as error:
            return _Failure(error, traceback.format_exc())
        except Exception as error:
            return _Failure(RunError(f"loading failed: {describe(error)}"), traceback.format_exc())
        # Left to the queue, this would happen in a thread that drops the result if it fails, and
        # the trainer would wait for good.
        try:
            map_tensors(Tensor.share_memory_, result)
        except RuntimeError as error:
            return _Copied(pickle.dumps(result), first_line(error))
        return result

    def __getstate__(self) -> Tensor:
        """Pack the work into a tensor for a spawned worker, so that it cannot fill the pipe.

        Python would wait for good at a full pipe if the worker died while it started.
        """
        if self._packed is None:
            self._packed = torch.frombuffer(bytearray(pickle.dumps(self.work)), dtype=torch.uint8)
        return self._packed

    def __setstate__(self, packed: Tensor) -> None:
        self.work = pickle.loads(packed.numpy().tobytes())


def _leave_process_group(_worker: int) -> None:
    """Take a worker out of the process group, so that a signal to the group spares it."""
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)


def _unchanged(result: Any) -> Any:
    return result


@contextmanager
def _hiding_the_script() -> Iterator[None]:
    """Hide the main script while workers are spawned, so that they do not run it again."""
    script, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = script


class Loader(Generic[Task, Result]):
    """The trainer's side of the loader, which hands out tasks and yields their results."""

    def __init__(self, work: Callable[[Task], Result], workers: int, pin: bool = False) -> None:
        self.workers = workers
        self._tasks: list[Task] = []
        self._warned = False
        self._loader = DataLoader(
            _Work(work),
            batch_size=None,
            sampler=self._tasks,
            num_workers=workers,
            persistent_workers=workers > 0,
            collate_fn=_unchanged,
            worker_init_fn=_leave_process_group,
            pin_memory=pin,
            generator=torch.Generator(),  # leaves the global generator alone
        )

    def __call__(self, tasks: Sequence[Task]) -> Iterator[Result]:
        """Yield the result of each task, in order."""
        self._tasks[:] = tasks
        try:
            # The loader installs a handler that raises at any line of the trainer when a worker
            # dies. Without it, the death is noticed here, where the trainer can still save.
            with keeping_handler("SIGCHLD"), _hiding_the_script():
                answers = iter(self._loader)
            for answer in answers:
                yield self._unpack(answer)
        except (RuntimeError, OSError, EOFError) as error:
            if not self.workers:
                raise
            raise RunError(
                f"a loader worker has died or could not start ({first_line(error)}). If memory "
                "or /dev/shm ran out, lower train.workers; 0 needs no shared memory."
            ) from error

    def _unpack(self, answer: Any) -> Result:
        if isinstance(answer, _Failure):
            raise answer.error from RuntimeError(f"in a loader worker:\n{answer.trace}")
        if not isinstance(answer, _Copied):
            return answer
        if not self._warned:
            self._warned = True
            warn(
                f"shared memory is full ({answer.cause}), so batches are copied, which is slower. "
                "Enlarge /dev/shm (in Docker, with --shm-size) or lower train.workers."
            )
        return pickle.loads(answer.pickled)
