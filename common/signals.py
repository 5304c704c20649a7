"""Turning signals into a request to stop at the next safe point."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

STOP_SIGNALS = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, n)]


@contextmanager
def handling_stop_signals(handler: Callable[[int, Any], object]) -> Iterator[None]:
    # Python lets only the main thread set handlers.
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


class StopRequest:
    """True once a signal has come or, with `follow_parent`, once the launcher is gone."""

    def __init__(self, follow_parent: bool = False) -> None:
        self.signal: int | None = None
        self._parent = os.getppid() if follow_parent else None

    def receive(self, number: int, _frame: object) -> None:
        self.signal = number

    def __bool__(self) -> bool:
        return self.signal is not None or self._parent not in (None, os.getppid())
