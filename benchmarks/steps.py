"""Steps a second of a preset on one CPU core, with its loader, beside other working trees.

SCANS is a folder in SemanticKITTI's layout with the sequences 0 to 5, 7, 8 and 10. The trees take
turns, each in a process of its own, and the figures are the medians of the turns.
"""

import argparse
import os
import time
from pathlib import Path
from statistics import median

from benchmarks.checkouts import CHECKOUT, KITTI_90_SPLIT, answer_of, with_trainer
from rangeseg.common.text import table
from rangeseg.modules.training.trainer import Trainer

WARM_UP_STEPS, TIMED_STEPS = 50, 150


def steps_a_second(flags: argparse.Namespace) -> float:
    """Time the preset in this process. The loader's workers share the one core."""
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    settings = [KITTI_90_SPLIT, f"train.epoch_steps={WARM_UP_STEPS + TIMED_STEPS}", *flags.set]
    files = ["-c", flags.preset, "-d", "semantic-kitti", "--root", flags.scans]
    return with_trainer([*files, "--device", "cpu", "--set", *settings], time_steps)


def time_steps(trainer: Trainer) -> float:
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
    command = ["-m", "benchmarks.steps", flags.scans, "--inside", "--preset", flags.preset]
    command += ["--set", *flags.set] if flags.set else []
    rates: dict[Path, list[float]] = {path.resolve(): [] for path in [*flags.checkout, CHECKOUT]}
    for _ in range(flags.turns):
        for checkout, own in rates.items():
            own.append(answer_of(checkout, command))
    rows = [
        (path.name, f"{median(own):.2f}", f"{min(own):.2f} to {max(own):.2f}")
        for path, own in rates.items()
    ]
    print(table(("tree", "steps/s", "range"), rows))


if __name__ == "__main__":
    main()
