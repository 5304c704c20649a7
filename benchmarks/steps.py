"""Steps a second of a preset on one CPU core, with its loader, beside other working trees.

SCANS is a folder with a data.yaml, or else kitti-90 in SemanticKITTI's layout. The trees take
turns, each in a process of its own, and the figures are the medians of the turns.
"""

import argparse
import json
import os
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.checkouts import CHECKOUT, KITTI_90_SPLIT, answer_of, with_trainer
from benchmarks.runs import SETTINGS
from rangeseg.common import files
from rangeseg.common.text import table
from rangeseg.modules.training.trainer import Trainer

# The warm-up ends at the first of these limits, and so does the timing after it.
STEPS, SECONDS = 100, 12


class Recipe(NamedTuple):
    """A preset of a working tree."""

    tree: Path
    preset: str

    @classmethod
    def named(cls, text: str) -> "Recipe":
        """Read PRESET, or TREE:PRESET."""
        folder, _, preset = text.rpartition(":")
        return cls(Path(folder).resolve() if folder else CHECKOUT, preset)

    def __str__(self) -> str:
        return self.preset if self.tree == CHECKOUT else f"{self.tree.name}-{self.preset}"


def data_flags(scans: Path) -> list[object]:
    if (scans / "data.yaml").exists():
        return ["-d", scans / "data.yaml"]
    return ["-d", "semantic-kitti", "--root", scans, "--set", KITTI_90_SPLIT]


def steps_a_second(flags: argparse.Namespace) -> float:
    """Time the preset in this process. The loader's workers share the one core."""
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    settings = [f"train.epoch_steps={2 * STEPS}", *flags.set]
    given = ["-c", flags.preset, *data_flags(flags.scans)]
    return with_trainer([*given, "--device", "cpu", "--set", *settings], time_steps)


def time_steps(trainer: Trainer) -> float:
    remaining = trainer.remaining_steps()

    def rate() -> float:
        began, count = time.perf_counter(), 0
        while count < STEPS and time.perf_counter() - began < SECONDS:
            trainer.step(next(remaining))
            count += 1
        return count / (time.perf_counter() - began)

    rate()  # the warm-up
    return rate()


def in_turns(
    recipes: Sequence[Recipe], scans: Path, turns: int, settings: Sequence[str]
) -> dict[Recipe, list[float]]:
    """Return each recipe's steps a second, for each turn."""
    command = ["-m", "benchmarks.steps", scans, "--inside"]
    command += ["--set", *settings] if settings else []
    rates: dict[Recipe, list[float]] = {recipe: [] for recipe in recipes}
    for _ in range(turns):
        for recipe, own in rates.items():
            own.append(answer_of(recipe.tree, [*command, "--preset", recipe.preset]))
    return rates


def kept_rates(
    recipes: Sequence[Recipe], scans: Path, turns: int, output: Path
) -> dict[Recipe, float]:
    """Return each recipe's steps a second under `SETTINGS`. They are kept in `output`.

    If one is missing there, all are timed again, since a machine's speed drifts.
    """
    file = output / f"{scans.name}-rates.json"
    kept = json.loads(file.read_text()) if file.exists() else {}
    if not all(str(recipe) in kept for recipe in recipes):
        rates = in_turns(recipes, scans, turns, SETTINGS)
        kept = {str(recipe): median(own) for recipe, own in rates.items()}
        files.write(file, json.dumps(kept))
    return {recipe: kept[str(recipe)] for recipe in recipes}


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
    recipes = [Recipe(tree.resolve(), flags.preset) for tree in [*flags.checkout, CHECKOUT]]
    rates = in_turns(recipes, flags.scans, flags.turns, flags.set)
    rows = [
        (recipe.tree.name, f"{median(own):.2f}", f"{min(own):.2f} to {max(own):.2f}")
        for recipe, own in rates.items()
    ]
    print(table(("tree", "steps/s", "range"), rows))


if __name__ == "__main__":
    main()
