"""How good a preset's model is on places that it has not seen, after a short run on one thread.

With --folds, the test places stay unseen: each seed trains on five of kitti-90's seven training
places and scores two others, to choose a recipe.
A run that is finished is not repeated, so the same command continues after an interruption.
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from statistics import fmean

from benchmarks import runs
from benchmarks.runs import ELEVEN_CLASSES, TEST_PLACES, TRAINING_PLACES, Result, summary
from rangeseg.common.streams import cores
from rangeseg.common.text import table

# Each has houses and cars. The motorway, 01, has next to none, and is always trained on.
FOLDS = ([0, 4], [2, 3], [5, 7])
SCORES = {"kitti-90": "mIoU-11", "nuscenes-thin": "mIoU of present"}


def score(data_set: str, result: Result) -> float:
    if data_set == "kitti-90":
        return fmean(runs.ious([result], ELEVEN_CLASSES))
    return result.miou_present


def data_flags(data_set: str, preset: str, seed: int, flags: argparse.Namespace) -> list[object]:
    """What `train` needs to know of the scans. Makes the files that this takes."""
    if data_set == "nuscenes-thin":
        folder = flags.output / f"{data_set}-{Path(preset).stem}-config"
        if not folder.exists():
            runs.rangeseg("init", flags.data / data_set, "-o", folder, "--ignore", 10, "-c", preset)
        return ["-c", folder / "arch.yaml", "-d", folder / "data.yaml"]

    root = runs.unpacked("kitti-90", flags.data, flags.output)
    valid = FOLDS[seed % len(FOLDS)] if flags.folds else TEST_PLACES
    train = [place for place in TRAINING_PLACES if place not in valid]
    split = f"split={json.dumps({'train': train, 'valid': valid})}"
    return ["-c", preset, "-d", "semantic-kitti", "--root", root, "--set", split]


def measure(data_set: str, preset: str, flags: argparse.Namespace) -> list[Result]:
    name = f"{data_set}-{Path(preset).stem}"
    length: list[object] = ["--minutes", flags.minutes]
    if not flags.minutes:
        name += f"-{flags.steps}-steps"
        length = ["--set", *runs.length(flags.steps)]
    jobs = []
    for seed in flags.seeds:
        settings = ["--set", *runs.SETTINGS, f"train.seed={seed}", *flags.set]
        arguments = [*data_flags(data_set, preset, seed, flags), *length, *settings]
        jobs.append((flags.output / f"{name}-seed{seed}", arguments))
    # A timed run must have the machine to itself.
    with ThreadPoolExecutor(1 if flags.minutes else cores()) as pool:
        return list(pool.map(lambda job: runs.trained(*job), jobs))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--data", type=Path, default=runs.DATA, help="holds the data sets")
    add("-o", "--output", type=Path, default=Path("logs/accuracy"))
    add("--sets", nargs="+", choices=SCORES, default=list(SCORES))
    add("--presets", nargs="+", default=["small"], help="names or files")
    add("--seeds", nargs="+", type=int, default=[0, 1, 2])
    add("--steps", type=int, default=1000)
    add("--minutes", type=float, help="in the place of --steps; such runs go one after the other")
    add("--folds", action="store_true", help="cross-validate on kitti-90's training places")
    add("--set", nargs="+", default=[], metavar="KEY=VALUE", help="for every run")
    flags = parser.parse_args()
    flags.data, flags.output = flags.data.resolve(), flags.output.resolve()
    data_sets = ["kitti-90"] if flags.folds else flags.sets
    if missing := [name for name in data_sets if not (flags.data / name).is_dir()]:
        parser.error(f"{flags.data} has no {missing[0]}. Name its folder with --data.")

    rows = []
    for data_set, preset in product(data_sets, flags.presets):
        results = measure(data_set, preset, flags)
        rows.append(
            (
                f"{data_set}, {SCORES[data_set]}, {preset}",
                summary([score(data_set, result) for result in results], 3),
                summary([result.steps for result in results], 0),
                summary([result.seconds for result in results], 0),
            )
        )
    print(table(("data, score, preset", "score", "steps", "seconds"), rows))


if __name__ == "__main__":
    main()
