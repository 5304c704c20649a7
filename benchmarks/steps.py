"""Steps a second of a preset on one CPU core, with its loader, beside other working trees.

SCANS is a folder in SemanticKITTI's layout with the sequences 0 to 5, 7, 8 and 10. The trees take
turns, each in a process of its own, and the figures are the medians of the turns.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import torch

from benchmarks.counts import CHECKOUT, SPLIT, trainer_for
from rangeseg.common.allocator import tune_allocator
from rangeseg.common.text import table

WARM_UP_STEPS, TIMED_STEPS = 50, 150


def steps_a_second(flags: argparse.Namespace) -> float:
    """Runs with the rangeseg of the working folder. The loader's workers share the one core."""
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    tune_allocator()
    settings = [SPLIT, f"train.epoch_steps={WARM_UP_STEPS + TIMED_STEPS}", *flags.set]
    trainer = trainer_for(
        flags.preset, "semantic-kitti", flags.scans, settings, torch.device("cpu")
    )
    for step, loaded in enumerate(trainer.remaining_steps()):
        if step == WARM_UP_STEPS:
            began = time.perf_counter()
        trainer.step(loaded)
    return TIMED_STEPS / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("scans", type=lambda text: Path(text).resolve(), metavar="SCANS")
    add("--checkout", type=Path, nargs="+", default=[])
    add("--preset", default="small")
    add("--turns", type=int, default=5)
    add("--set", nargs="+", default=[], metavar="KEY=VALUE")
    add("--inside", action="store_true", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.inside:
        print(steps_a_second(flags))
        return
    command = [sys.executable, __file__, flags.scans, "--inside", "--preset", flags.preset]
    command += ["--set", *flags.set] if flags.set else []
    rates: dict[Path, list[float]] = {path.resolve(): [] for path in [*flags.checkout, CHECKOUT]}
    for _ in range(flags.turns):
        for checkout, own in rates.items():
            environment = os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
            own.append(float(subprocess.check_output(command, cwd=checkout, env=environment)))
    rows = [
        (path.name, f"{median(own):.2f}", f"{min(own):.2f} to {max(own):.2f}")
        for path, own in rates.items()
    ]
    print(table(("tree", "steps/s", "range"), rows))


if __name__ == "__main__":
    main()
