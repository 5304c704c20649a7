"""Tunes the process for a CPU: its allocator, its garbage collector, and OpenMP's waiting.

Between operations torch's threads wait by spinning, which is fastest on an idle machine. On a busy
one they spin away their turn on the core while the thread that they wait for has none, and work
takes up to 15 times as long. OMP_WAIT_POLICY cannot decide this: it is read once, when torch is
imported, and its passive setting slows an idle machine by a third.

GNU OpenMP, which torch uses on Linux, stops spinning whenever it manages more threads than there
are cores. So while the machine is busy, one more team of threads is kept asleep. The number of
threads that compute stays the same, and so does every bit of the results.
"""

import atexit
import ctypes
import gc
import os
import platform
import threading
import time
from contextlib import suppress
from pathlib import Path

TASKS = Path("/proc/self/task")
LOOK_SECONDS = 0.2
# A thread's wait for a core, as a share of the busiest thread's running time. The gap between the
# two keeps the choice from flapping.
BUSY, IDLE = 0.15, 0.05


def _thread_times() -> dict[str, tuple[int, int]]:
    """Return for each thread of this process its nanoseconds on a core and waiting for one."""
    times = {}
    for task in TASKS.iterdir():
        with suppress(OSError):  # the thread has just ended, or the kernel keeps no such figures
            ran, waited, _ = map(int, (task / "schedstat").read_text().split())
            times[task.name] = ran, waited
    return times


def _keep_team(ready: threading.Event, release: threading.Event) -> None:
    """Start a team of OpenMP threads, and keep it alive, asleep, until `release` is set."""
    process = ctypes.CDLL(None)
    # Any function that ignores its argument serves as the team's work.
    process.GOMP_parallel(process.getpid, None, (os.cpu_count() or 1) + 1, 0)
    ready.set()
    release.wait()


class SpinControl:
    """A switch that turns OpenMP's spinning off while this process's threads wait for cores."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._looked_at = 0.0
        self._allowed = False
        self._times: dict[str, tuple[int, int]] = {}
        self._release: threading.Event | None = None

    @property
    def spinning(self) -> bool:
        return self._release is None

    def allow(self) -> None:
        """Let `adapt` take effect. Only the commands do so, as a host program owns its threads."""
        self._allowed = True

    def adapt(self) -> None:
        """Turn spinning off or on to suit the machine's load. It looks only every 0.2 seconds."""
        with self._lock:
            if not self._allowed or time.monotonic() - self._looked_at < LOOK_SECONDS:
                return
            self._looked_at = time.monotonic()
            if not (TASKS.is_dir() and hasattr(ctypes.CDLL(None), "GOMP_parallel")):
                return
            waiting = self._waiting()
            if self._release is None and waiting > BUSY:
                ready, self._release = threading.Event(), threading.Event()
                threading.Thread(
                    target=_keep_team, args=(ready, self._release), daemon=True
                ).start()
                ready.wait()
            elif self._release is not None and waiting < IDLE:
                self._release.set()
                self._release = None

    def _waiting(self) -> float:
        """Return a thread's longest wait since the last call, as a share of the longest run."""
        before, self._times = self._times, _thread_times()
        ran = waited = 0
        for thread, (total_ran, total_waited) in self._times.items():
            ran_before, waited_before = before.get(thread, (0, 0))
            ran = max(ran, total_ran - ran_before)
            waited = max(waited, total_waited - waited_before)
        return waited / max(ran, 1)


_control = SpinControl()
allow_spin_control, adapt_spinning = _control.allow, _control.adapt


M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -3, -8


def tune_allocator(small_bytes: int = 4 << 20) -> None:
    """Make glibc's allocator reuse memory, for the whole process. Call it before any tensor.

    By default every layer faults in fresh pages. With these settings small blocks stay in the heap
    for reuse, and large ones, which would fragment it, are mapped as huge pages.
    """
    if platform.libc_ver()[0] == "glibc":
        if os.path.exists("/sys/kernel/mm/transparent_hugepage"):
            os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, small_bytes)
        libc.mallopt(M_TRIM_THRESHOLD, 256 << 20)


def share_one_heap() -> None:
    """Keep glibc from giving each thread a heap, since each of those grows to its own peak."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)


def tune_collector() -> None:
    """Make Python's full garbage collections rare, for the whole process, and skip the last one.

    Each walks through the million objects of torch's modules, which adds up to a third of the time
    that a short command takes. Young garbage is collected as often as before.
    """
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)
