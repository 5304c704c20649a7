"""Running a benchmark on the rangeseg of another working tree, such as an earlier release's."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from rangeseg.common.distributed.ranks import Ranks
from rangeseg.common.distributed.signals import StopRequest
from rangeseg.modules.training.build import build
from rangeseg.modules.training.job import Job
from rangeseg.modules.training.observers.records import Observer
from rangeseg.modules.training.request import Request
from rangeseg.modules.training.resolve import resolve
from rangeseg.modules.training.run import build_trainer
from rangeseg.modules.training.trainer import Trainer

CHECKOUT = Path(__file__).resolve().parent.parent
KITTI_90_SPLIT = "split={train: [0, 1, 2, 3, 4, 5, 7], valid: [8, 10]}"


def trainer_for(
    preset: str, data: Path | str, root: Path | None, settings: list[str], device: torch.device
) -> Trainer:
    """Return the trainer that `train` would run on that device, without a run folder."""
    with tempfile.TemporaryDirectory() as logs:
        start = resolve(Request(preset, data, root, logs, "run", settings), [], ExitStack())
    job = Job(Ranks(), device, StopRequest())
    return build_trainer(build(start, [], job), Observer(), job)


def answer_of(checkout: Path, arguments: Sequence[object]) -> Any:
    """Run Python on one thread, with that tree's rangeseg and this tree's benchmarks.

    Returns the JSON of the last line that it prints.
    """
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rangeseg").symlink_to(checkout / "rangeseg")
        paths = os.pathsep.join([folder, str(CHECKOUT)])
        environment = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
        command = [sys.executable, *map(str, arguments)]
        output = subprocess.check_output(command, cwd=folder, env=environment)
    return json.loads(output.splitlines()[-1])
