"""Running a function over planned jobs in persistent worker processes."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from rangeseg.common.errors import RunError, UserError, first_line
from rangeseg.common.signals import keeping_handler

Job = TypeVar("Job")
Result = TypeVar("Result")


class _Work(Dataset[Any]):
    def __init__(self, work: Callable[[Any], Any]) -> None:
        self.work = work

    def __getitem__(self, job: Any) -> Any:
        try:
            return self.work(job)
        except UserError as error:
            return error  # raised in a worker, it would arrive wrapped in a traceback


def _leave_process_group(_worker: int) -> None:
    """A signal to the whole group must not kill the workers before the trainer has saved."""
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)


def _unchanged(result: Any) -> Any:
    return result


class Loader(Generic[Job, Result]):
    def __init__(self, work: Callable[[Job], Result], workers: int, pin: bool = False) -> None:
        self._jobs: list[Job] = []
        self._loader = DataLoader(
            _Work(work),
            batch_size=None,
            sampler=self._jobs,
            num_workers=workers,
            persistent_workers=workers > 0,
            collate_fn=_unchanged,
            worker_init_fn=_leave_process_group,
            pin_memory=pin,
            generator=torch.Generator(),  # leaves the global generator alone
        )

    def __call__(self, jobs: Sequence[Job]) -> Iterator[Result]:
        """The results, in the order of `jobs`."""
        self._jobs[:] = jobs
        try:
            # The loader installs a handler that raises at any line of the trainer when a worker
            # dies. Without it, the death is noticed here, where the trainer can still save.
            with keeping_handler("SIGCHLD"):
                results = iter(self._loader)
            for result in results:
                if isinstance(result, UserError):
                    raise result
                yield result
        except (RuntimeError, ConnectionError, EOFError, FileNotFoundError) as error:
            if not self._loader.num_workers:
                raise
            raise RunError(
                f"a loader worker failed ({first_line(error)}). "
                "If memory or /dev/shm ran out, lower train.workers."
            ) from None
