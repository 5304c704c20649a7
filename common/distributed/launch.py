"""Starting one rank for each device of this machine, and ending them together.

torchrun is not used for this, since its own traceback and exit code replace those of the ranks. In
older versions of torch, SIGUSR1 also kills it, and it kills ranks that are still saving 30 seconds
after any other stop signal.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout
from datetime import timedelta
from importlib.resources import files
from pathlib import Path

import torch
import torch.distributed as dist

from rangeseg.common.distributed.cluster import joined, launched_despite
from rangeseg.common.distributed.ranks import Ranks, is_known_to_all
from rangeseg.common.distributed.signals import handling_stop_signals, interrupt_once
from rangeseg.common.streams import cores

# After one rank has failed, the others get this long to notice, save and leave by themselves.
GRACE_SECONDS = 30
# In labelling, rank 0 may work alone for hours, as on a long drive's poses. A rank that dies is
# noticed at once all the same, since its connections close.
LABELLING_TIMEOUT = timedelta(days=1)


def on_ranks(work: Callable[[Ranks], None], arguments: Sequence[str], devices: int | None) -> int:
    """Do the `work` of `rangeseg ARGUMENTS` alone, as one rank of a job, or in `devices` new ranks.

    Return the exit code. Only rank 0 prints, but for the error of a rank that fails.
    """
    place = None if devices == 1 else launched_despite(devices)
    if devices and devices > 1 and not place:
        return launch(arguments, devices)
    if place:
        interrupt_once()
    failure = None
    # No tensor passes between the GPUs, so the ranks meet as CPUs do.
    with joined(place or Ranks(), torch.device("cpu"), LABELLING_TIMEOUT) as ranks:
        try:
            with nullcontext() if ranks.is_main else _silenced(), ranks.failing_together():
                work(ranks)
        except Exception as error:
            if not is_known_to_all(error):
                raise
            failure = error  # Gloo may abort a process that has not left its group in order
    if failure:
        raise failure
    return 0


@contextmanager
def _silenced() -> Iterator[None]:
    """Print nothing, not even of Ctrl-C."""
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):
        try:
            yield
        except KeyboardInterrupt:
            sys.exit(130)


def launch(arguments: Sequence[str], count: int) -> int:
    """Run `rangeseg ARGUMENTS` as `count` ranks, and return the highest of their exit codes."""
    # Holding the store here lets the system pick a port that no other job can take meanwhile.
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    # The ranks must find the package in a checkout that is not installed, from any folder.
    home = str(Path(str(files("rangeseg"))).parent)
    shared = {
        "OMP_NUM_THREADS": str(max(1, cores() // count)),
        **os.environ,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), home])),
    }
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "rangeseg", *arguments],
            env={**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)},
        )
        for rank in range(count)
    ]

    def forward(number: int, _frame: object) -> None:
        if sys.platform == "win32":
            return  # the console has told every rank, and a signal from here would kill them
        for rank in ranks:
            rank.send_signal(number)

    deadline = float("inf")
    with handling_stop_signals(forward):
        while None in (codes := [rank.poll() for rank in ranks]):
            if any(codes):
                deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
            if time.monotonic() > deadline:
                for rank in ranks:
                    rank.kill()
            time.sleep(0.05)
    return max((rank.returncode for rank in ranks if rank.returncode > 0), default=int(any(codes)))
