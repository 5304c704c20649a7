"""Steps a second of a preset on one CPU core, with its loader, beside other working trees.

SCANS is a folder with a data.yaml, or else kitti-90 in SemanticKITTI's layout. The trees take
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

WARM_UP_STEPS, TIMED_STEPS = 100, 100


def data_flags(scans: Path) -> list[object]:
    if (scans / "data.yaml").exists():
        return ["-d", scans / "data.yaml"]
    return ["-d", "semantic-kitti", "--root", scans, "--set", KITTI_90_SPLIT]


def steps_a_second(flags: argparse.Namespace) -> float:
    """Time the preset in this process. The loader's workers share the one core."""
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    settings = [f"train.epoch_steps={WARM_UP_STEPS + TIMED_STEPS}", *flags.set]
    files = ["-c", flags.preset, *data_flags(flags.scans)]
    return with_trainer([*files, "--device", "cpu", "--set", *settings], time_steps)


def time_steps(trainer: Trainer) -> float:
    for step, loaded in enumerate(trainer.remaining_steps()):
        if step == WARM_UP_STEPS:
            began = time.perf_counter()
        trainer.step(loaded)
    return TIMED_STEPS / (time.perf_counter() - began)


def in_turns(
    trees: list[Path], scans: Path, turns: int, settings: list[str], preset: str = "small"
) -> dict[Path, list[float]]:
    """Return each tree's steps a second, for each turn."""
    command = ["-m", "benchmarks.steps", scans, "--inside", "--preset", preset]
    command += ["--set", *settings] if settings else []
    rates: dict[Path, list[float]] = {tree: [] for tree in trees}
    for _ in range(turns):
        for tree, own in rates.items():
            own.append(answer_of(tree, command))
    return rates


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
    trees = [path.resolve() for path in [*flags.checkout, CHECKOUT]]
    rates = in_turns(trees, flags.scans, flags.turns, flags.set, flags.preset)
    rows = [
        (path.name, f"{median(own):.2f}", f"{min(own):.2f} to {max(own):.2f}")
        for path, own in rates.items()
    ]
    print(table(("tree", "steps/s", "range"), rows))


if __name__ == "__main__":
    main()
