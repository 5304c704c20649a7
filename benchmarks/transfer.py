"""What `starter` scores on real scans, what `small` gains from it, and what faults cost `small`.

`coarse` scores `starter` without a flag. `fine` trains `small` from it and from random weights, on
all training places and on two frames of each drive. `faults` spoils the test scans of those models.
"""

import argparse
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from statistics import fmean

import numpy as np

from benchmarks import runs, steps
from benchmarks.runs import SETS
from rangeseg import Segmenter
from rangeseg.common.streams import cores
from rangeseg.common.text import table
from rangeseg.config.load import load_config

# Each coarse class's ids in SemanticKITTI and in nuScenes.
COARSE = {
    "ground": ([40, 44, 48, 49, 60, 72], [24, 25, 26, 27]),
    "vegetation": ([70, 71], [30]),
    "structure": ([50, 51, 80, 81], [9, 12, 28]),
    "vehicle": ([10, 13, 18, 20, 252, 257, 258, 259], [15, 16, 17, 18, 22, 23]),
    "person": ([30, 31, 32, 253, 254, 255], [2, 3, 4, 6]),
}
TEST_PLACES = {"kitti-90": [8, 10], "nuscenes-199": [5, 6]}
STEPS = {"kitti-90": 1000, "nuscenes-199": 1300}
FEW_FRAMES, FEW_STEPS = ("000010", "000030"), 1500
Frame = tuple[np.ndarray, np.ndarray]  # the points (N, 4 or 5), and their ids (N,)


def frames(root: Path, places: Sequence[int], every: int = 1) -> Iterator[Frame]:
    for place in places:
        for scan in sorted(root.glob(f"sequences/{place:02d}/velodyne/*.bin"))[::every]:
            ids = np.fromfile(scan.parents[1] / f"labels/{scan.stem}.label", "<u4") & 0xFFFF
            yield np.fromfile(scan, "<f4").reshape(len(ids), -1), ids


def ious(
    pairs: Iterator[Frame], true_ids: list[list[int]], given_ids: list[list[int]]
) -> list[float]:
    """Return the IoU of each class with 500 points, from pairs of true and of given ids (N,)."""
    truth, given = map(np.concatenate, zip(*pairs, strict=True))
    masks = [
        (np.isin(truth, a), np.isin(given, b)) for a, b in zip(true_ids, given_ids, strict=True)
    ]
    return [(a & b).sum() / (a | b).sum() for a, b in masks if a.sum() >= 500]


def coarse(name: str, root: Path, model: str) -> list[str]:
    """Score the points of the five classes that lie beyond 3 m."""
    of_kitti, of_nuscenes = map(list, zip(*COARSE.values(), strict=True))
    true_ids, segmenter = of_kitti if name == "kitti-90" else of_nuscenes, Segmenter.load(model)

    def pairs() -> Iterator[Frame]:
        for points, ids in frames(root, TEST_PLACES[name]):
            is_far = np.linalg.norm(points[:, :3], axis=1) > 3
            scored = is_far & np.isin(ids, np.concatenate(true_ids))
            yield ids[scored], segmenter(points)[scored]

    scores = ious(pairs(), true_ids, of_kitti)
    return [name, f"{fmean(scores):.3f}", *(f"{score:.2f}" for score in scores)]


def spoilt(fault: str, frame: Frame, rng: np.random.Generator) -> Frame:
    """Return a frame with one of `FAULTS`. A false return gets the id 0."""
    points, ids = frame[0].copy(), frame[1]
    ranges, lots = np.linalg.norm(points[:, :3], axis=1) + 1e-3, rng.random(len(ids))
    is_paved = np.isin(ids, [40, 44, 48, 49, 60] if points.shape[1] == 4 else [24, 25, 26])
    is_vehicle = np.isin(ids, COARSE["vehicle"][points.shape[1] == 5])
    is_false, kept, new = np.zeros(len(ids), bool), lots >= 0, ranges
    if fault == "strays":
        is_false = lots < 0.001
        points[is_false, 2] -= np.abs(rng.normal(0, 3, is_false.sum()))
    elif fault == "noise":
        new = ranges + rng.normal(0, 0.03, len(ids))
    elif fault == "snow":
        flakes = rng.uniform(1, 15, len(ids))
        is_false = (lots < 0.03) & (flakes < ranges)
        new = np.where(is_false, flakes, ranges)
    elif fault == "fog":
        points[:, 3] /= 1 + ranges / 25
        kept = lots < 30 / ranges
    elif fault == "wet road":
        points[is_paved, 3] /= 2
        kept = ~is_paved | (lots < 0.5)
    elif fault == "black cars":
        kept = ~is_vehicle | (lots < 0.25)
    elif fault == "gain":
        points[:, 3] /= 2
    points[:, :3] *= (new / ranges)[:, None]
    return points[kept], np.where(is_false, 0, ids)[kept]


FAULTS = ("none", "strays", "noise", "snow", "fog", "wet road", "black cars", "gain")


def under_faults(name: str, root: Path, run: Path) -> list[float]:
    classes = load_config(None, run / "data.yaml").data.classes
    wanted = [entry.ids for entry in classes if entry.name in SETS[name].classes]
    ignored = [raw_id for entry in classes if entry.ignore for raw_id in entry.ids]
    segmenter, clean = Segmenter.load(run), list(frames(root, SETS[name].folds[-1], every=2))

    def pairs(fault: str) -> Iterator[Frame]:
        rng = np.random.default_rng(0)
        for points, ids in (spoilt(fault, frame, rng) for frame in clean):
            yield ids[scored := ~np.isin(ids, ignored)], segmenter(points)[scored]

    return [fmean(ious(pairs(fault), wanted, wanted)) for fault in FAULTS]


def few_frames(root: Path, output: Path) -> list[str]:
    """Write lists of two frames of each drive and of all others, and return them for `--set`."""
    scans = sorted(root.glob("sequences/*/velodyne/*.bin"))
    for split, is_few in (("train", True), ("valid", False)):
        lines = [f"{s.relative_to(root)}\n" for s in scans if (s.stem in FEW_FRAMES) == is_few]
        (output / f"{split}.txt").write_text("".join(lines))
    return [f"split.{split}={output / split}.txt" for split in ("train", "valid")]


def fine_tuned(flags: argparse.Namespace, start: str) -> dict[str, list[float]]:
    """Train all runs from `start`, and return each seed's scores."""
    pool, jobs = ThreadPoolExecutor(cores()), {}

    def submit(name: str, title: str, seed: int, settings: list[str]) -> None:
        root = runs.unpacked(name, flags.data, flags.output)
        run = flags.output / f"{title}-{Path(start).stem}-{seed}"
        arguments = ["-c", "small", *steps.data_flags(root), "-p", start, "--set", *settings]
        jobs[name, title, seed] = pool.submit(runs.trained, run, arguments + flags.set)

    for seed, (name, data_set) in product(flags.seeds, SETS.items()):
        for valid in data_set.folds:
            settings = [*data_set.settings(valid, seed), *runs.length(STEPS[name])]
            submit(name, f"{name}-{valid[0]}", seed, settings)
        if name == "nuscenes-199":
            lists = few_frames(runs.unpacked(name, flags.data, flags.output), flags.output)
            settings = [*runs.SETTINGS, f"train.seed={seed}", *lists, *runs.length(FEW_STEPS)]
            submit(name, "few", seed, settings)

    def pooled(name: str, titles: Sequence[str], classes: Sequence[str] = ()) -> list[float]:
        results = ([jobs[name, title, seed].result() for title in titles] for seed in flags.seeds)
        return [fmean(runs.ious(each, classes or SETS[name].classes)) for each in results]

    drives = [f"nuscenes-199-{valid[0]}" for valid in SETS["nuscenes-199"].folds]
    few = jobs["nuscenes-199", "few", flags.seeds[0]].result()
    common = [c for c, row in zip(few.classes, few.confusion, strict=True) if sum(row) >= 1000]
    return {
        "kitti-90": pooled("kitti-90", ["kitti-90-8"]),
        "nuscenes-199, pooled": pooled("nuscenes-199", drives),
        "its drives 5 and 6": pooled("nuscenes-199", drives[2:]),
        "two frames of each drive": pooled("nuscenes-199", ["few"], common),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add, parts = parser.add_argument, ["coarse", "fine", "faults"]
    add("--data", type=Path, default=runs.DATA, help="holds the data sets")
    add("-o", "--output", type=Path, default=Path("logs/transfer"))
    add("--parts", nargs="+", choices=parts, default=parts)
    add("--starts", nargs="+", default=["starter", "none"], help="`coarse` scores the first")
    add("--seeds", nargs="+", type=int, default=[0, 1])
    add("--set", nargs="+", default=[], metavar="KEY=VALUE")
    flags = parser.parse_args()
    flags.output = flags.output.resolve()
    flags.output.mkdir(parents=True, exist_ok=True)
    roots = {name: runs.unpacked(name, flags.data, flags.output) for name in SETS}
    warnings.simplefilter("ignore")  # spoilt scans are unlike the training data

    if "coarse" in flags.parts:
        rows = [coarse(name, root, flags.starts[0]) for name, root in roots.items()]
        print(table(("", "mIoU-5", *COARSE), rows), flush=True)
    for start in flags.starts if "fine" in flags.parts else ():
        rows = [(title, runs.summary(s, 3)) for title, s in fine_tuned(flags, start).items()]
        print(table((f"from {start}", "mIoU"), rows), flush=True)
    if "faults" in flags.parts:
        rows = []
        for name, root in roots.items():
            prefix = f"{name}-{SETS[name].folds[-1][0]}-{Path(flags.starts[0]).stem}"
            scores = [under_faults(name, root, flags.output / f"{prefix}-{s}") for s in flags.seeds]
            rows.append([name, *(f"{score:.3f}" for score in np.mean(scores, 0))])
        print(table(("", *FAULTS), rows))


if __name__ == "__main__":
    main()
