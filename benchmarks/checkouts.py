"""Running a benchmark on the rangeseg of another working tree, such as an earlier release's."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar
from unittest.mock import patch

from rangeseg.cli import main
from rangeseg.modules.training.trainer import Trainer

CHECKOUT = Path(__file__).resolve().parent.parent
T = TypeVar("T")
KITTI_90_SPLIT = "split={train: [0, 1, 2, 3, 4, 5, 7], valid: [8, 10]}"


def with_trainer(arguments: Sequence[object], work: Callable[[Trainer], T]) -> T:
    """Start `rangeseg train ARGUMENTS`, and call `work` with its trainer in the place of the run.

    This goes through the command, which every release has, whatever its modules are called.
    """
    results = []
    with (
        tempfile.TemporaryDirectory() as logs,
        patch.object(Trainer, "run", lambda trainer: results.append(work(trainer))),
    ):
        main(["train", "-l", logs, *map(str, arguments)])
    return results[0]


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
