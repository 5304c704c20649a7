"""Turning signals into a request to stop at the next safe point."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any


@contextmanager
def keeping_handler(name: str) -> Iterator[signal.Signals | None]:
    """Yield the named signal, or None if it cannot be handled here; then restore its handler."""
    number = getattr(signal, name, None)
    if number is None or threading.current_thread() is not threading.main_thread():
        yield None
        return
    before = signal.getsignal(number)
    try:
        yield number
    finally:
        signal.signal(number, before)


@contextmanager
def handling_stop_signals(
    handler: Callable[[int, Any], object],
    names: Sequence[str] = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP"),
) -> Iterator[None]:
    with ExitStack() as stack:
        for name in names:
            number = stack.enter_context(keeping_handler(name))
            # nohup asks for the run to go on when its terminal closes.
            if number and not (name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN):
                signal.signal(number, handler)
        yield


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """Let SIGTERM and the like end a command by an exception, so that it removes partial files."""
    stopped = False

    def leave(number: int, _frame: object) -> None:
        nonlocal stopped
        if not stopped:  # a launcher may pass the same signal on again
            stopped = True
            raise SystemExit(128 + number)

    with handling_stop_signals(leave, ("SIGTERM", "SIGUSR1", "SIGHUP")):
        yield


def _is_new_press(earlier: float) -> bool:
    """Tell a further Ctrl-C from the `earlier` one, which a launcher may have passed on again."""
    return time.monotonic() - earlier > 2


def interrupt_once() -> None:
    """Let a Ctrl-C that arrives twice, directly and through a launcher, interrupt only once."""
    last = float("-inf")

    def interrupt(_number: int, _frame: object) -> None:
        nonlocal last
        if _is_new_press(last):
            last = time.monotonic()
            raise KeyboardInterrupt

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, interrupt)


class StopRequest:
    """A flag that is true once a signal has come or, with `follow_parent`, the launcher is gone."""

    def __init__(self, follow_parent: bool = False) -> None:
        self._since: float | None = None
        self._parent = os.getppid() if follow_parent else None

    def receive(self, number: int, _frame: object) -> None:
        if self._since is None:
            self._since = time.monotonic()
        elif number == signal.SIGINT and _is_new_press(self._since):
            raise KeyboardInterrupt

    def __bool__(self) -> bool:
        return self._since is not None or self._parent not in (None, os.getppid())
