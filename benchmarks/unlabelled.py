"""What `small` gains from `split.unlabelled`, where few scans are labelled.

The gain depends on what the unlabelled scans show that the labelled ones do not. So there are
several cases, each of which deals the frames of a labelled set out to the three splits.
A run that is finished is not repeated, so the same command continues after an interruption.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import NamedTuple

from benchmarks import runs
from benchmarks.runs import TEST_PLACES
from rangeseg.common.streams import cores

TWO_FOLDS = ([1, 5], [2, 4, 6])
LABELLED_FRAMES = (10, 30)


def more_places(place: int, frame: int, scored: Sequence[int]) -> str | None:
    """Three of the training places are labelled, and the other four are not."""
    if place in scored:
        return "valid"
    return "train" if place in (0, 2, 5) else "unlabelled"


def same_drives(place: int, frame: int, scored: Sequence[int]) -> str | None:
    """Two frames of each training drive are labelled, and its others are not."""
    if place in scored:
        return "valid"
    return "train" if frame in LABELLED_FRAMES else "unlabelled"


def new_drives(place: int, frame: int, scored: Sequence[int]) -> str | None:
    """With the same labels, a new drive's start is unlabelled, and its second half is scored."""
    if place in scored:
        return "unlabelled" if frame < 15 else "valid" if frame >= 20 else None
    return "train" if frame in LABELLED_FRAMES else None


def own_drives(place: int, frame: int, scored: Sequence[int]) -> str | None:
    """Two frames of every drive are labelled, and its last quarter is scored."""
    if frame >= 27:
        return "valid" if frame >= 30 else None
    return "train" if frame in (5, 20) else "unlabelled"


class Case(NamedTuple):
    """A set, the places that each fold scores, and the split of a place's frame in a fold."""

    data_set: str
    folds: Sequence[Sequence[int]]
    split_of: Callable[[int, int, Sequence[int]], str | None]


CASES = {
    "more-places": Case("kitti-90", [TEST_PLACES], more_places),
    "same-drives": Case("nuscenes-199", TWO_FOLDS, same_drives),
    "new-drives": Case("nuscenes-199", TWO_FOLDS, new_drives),
    "own-drives": Case("nuscenes-199", [[1, 2, 4, 5, 6]], own_drives),
}


def linked(case: Case, scored: Sequence[int], root: Path, tree: Path) -> None:
    """Link the scans into `tree`, with one sequence for each split."""
    for scan in root.glob("sequences/*/velodyne/*.bin"):
        place = scan.parts[-3]
        if split := case.split_of(int(place), int(scan.stem), scored):
            folder, name = tree / "sequences" / split, f"{place}-{scan.stem}"
            runs.link(folder / f"velodyne/{name}.bin", scan)
            if split != "unlabelled":
                label = scan.parent.with_name("labels") / f"{scan.stem}.label"
                runs.link(folder / f"labels/{name}.label", label)


def measure(name: str, flags: argparse.Namespace) -> str:
    case, jobs = CASES[name], defaultdict(list)
    root = runs.unpacked(case.data_set, flags.data, flags.output)
    kinds = [("alone", count) for count in flags.alone]
    kinds += [("unlabelled", count) for count in flags.steps]
    with ThreadPoolExecutor(cores()) as pool:
        for seed, (kind, count), scored in product(flags.seeds, kinds, case.folds):
            tree = flags.output / f"{name}-{scored[0]}"
            linked(case, scored, root, tree)
            split = {"train": ["train"], "valid": ["valid"]}
            split |= {"unlabelled": ["unlabelled"]} if kind == "unlabelled" else {}
            settings = [*runs.SETTINGS, *runs.length(count), f"train.seed={seed}"]
            settings += [f"split={json.dumps(split)}", *flags.set]
            data = root / "data.yaml" if (root / "data.yaml").exists() else "semantic-kitti"
            arguments = ["-c", "small", "-d", data, "--root", tree, "--set", *settings]
            run = flags.output / f"{tree.name}-{kind}-{count}-steps-seed{seed}"
            jobs[f"{kind}, {count}, seed {seed}"].append(pool.submit(runs.trained, run, arguments))
    return f"{name}\n{runs.scores(case.data_set, jobs)}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--data", type=Path, default=runs.DATA, help="holds the data sets")
    add("-o", "--output", type=Path, default=Path("logs/unlabelled"))
    add("--cases", nargs="+", choices=CASES, default=list(CASES))
    add("--seeds", nargs="+", type=int, default=[0, 1])
    add("--steps", nargs="*", type=int, default=[3000], help="of the runs with unlabelled scans")
    add("--alone", nargs="*", type=int, default=[4000], help="the steps of the runs without them")
    add("--set", nargs="+", default=[], metavar="KEY=VALUE", help="for every run")
    flags = parser.parse_args()
    flags.data, flags.output = flags.data.resolve(), flags.output.resolve()
    flags.output.mkdir(parents=True, exist_ok=True)
    for name in flags.cases:
        print(measure(name, flags), flush=True)


if __name__ == "__main__":
    main()
