"""This process's part in a training job."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch

from rangeseg.common.distributed.cluster import device_of, joined, launched_as
from rangeseg.common.distributed.ranks import Ranks
from rangeseg.common.distributed.signals import StopRequest, handling_stop_signals
from rangeseg.common.memory import LESS_IN_TRAINING, advising_on_memory


@dataclass(frozen=True)
class Job:
    """What all runs of one process share."""

    ranks: Ranks
    device: torch.device
    stop: StopRequest


@contextmanager
def joining_job(wanted_device: str | torch.device | None) -> Iterator[Job]:
    """Take a device, listen for stop signals, and meet the other ranks if there are any."""
    place = launched_as()
    stop = StopRequest(follow_parent=place is not None)
    device = device_of(place or Ranks(), wanted_device)
    with (
        # Pinned memory and the loader's threads would otherwise go to GPU 0.
        torch.cuda.device(device) if device.type == "cuda" else nullcontext(),
        handling_stop_signals(stop.receive),
        joined(place or Ranks(), device) as ranks,
        advising_on_memory(LESS_IN_TRAINING),
    ):
        yield Job(ranks, device, stop)
