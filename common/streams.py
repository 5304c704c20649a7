"""Parallel work over many files in bounded memory, and its progress."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from tqdm import tqdm

from rangeseg.common.text import interactive, report

A = TypeVar("A")
B = TypeVar("B")


def cores() -> int:
    """Return the number of cores that this process may use, which a scheduler may have limited."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def in_threads(
    work: Callable[[A], B], items: Iterable[A], threads: int = 2, ahead: int = 0
) -> Iterator[B]:
    """Yield `work` of each item, in order, computing only a few items ahead in threads."""
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[B]] = deque()
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > max(ahead, 2 * threads):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def in_batches(work: Callable[[A], B], items: Sequence[A], threads: int) -> Iterator[B]:
    """Do as `in_threads` does, but hand the items out in batches, for very quick work."""
    size = max(1, min(64, len(items) // (4 * threads)))
    batches = (items[first : first + size] for first in range(0, len(items), size))
    for results in in_threads(lambda batch: list(map(work, batch)), batches, threads):
        yield from results


def progress(items: Iterable[A], total: int | None, title: str, unit: str = "scan") -> Iterator[A]:
    """Yield the items while showing progress: a bar on a terminal, else a line every 30 s."""
    if interactive():
        yield from tqdm(items, title, total, leave=False, unit=unit)
        return
    last = time.monotonic()
    of_total = "" if total is None else f" of {total}"
    for done, item in enumerate(items, 1):
        yield item
        if time.monotonic() - last > 30:
            last = time.monotonic()
            report(f"{title}: {done}{of_total} {unit}s")


def spread(items: list[A], count: int) -> list[A]:
    """Return at most `count` of `items`, evenly spaced."""
    count = min(count, len(items))
    return [items[i * len(items) // count] for i in range(count)]
