"""What `split.assisted` gives, and from how far two clouds show that they are of one place.

The drives 1, 2, 4 and 5 of nuscenes-199 become one bag with /tf. `suggest` picks ten frames, which
get their true labels. `small` trains on those alone, and then anew with the labels that `propagate`
gives the other frames. Both are scored on drive 6.
"""

import argparse
import json
from itertools import combinations, product
from pathlib import Path
from statistics import fmean

import numpy as np
import yaml

from benchmarks.bags import START, name_at, write_drive_bag
from benchmarks.drive import DRIVES, SEEDS, Bench, in_parallel, sequence
from benchmarks.runs import DATA, SETTINGS, TEN_CLASSES
from rangeseg.common.text import table
from rangeseg.config.load import load_config
from rangeseg.dataset.layouts import find_scans
from rangeseg.dataset.poses.locating import locate
from rangeseg.dataset.poses.meeting import meeting_pose
from rangeseg.dataset.reader import Reader

PAUSE, PERIOD = 600 * 10**9, 10**9 // 2
# What a robot may want to know, by nuScenes' ids.
SIX_CLASSES = {
    "drivable": [24],
    "other ground": [25, 26, 27],
    "vegetation": [30],
    "person": [2, 3, 4, 6],
    "vehicle": [14, 15, 16, 17, 18, 21, 22, 23],
    "structure": [9, 12, 28],
}


def labelled_project(bench: Bench, folder: Path) -> None:
    """Write the bag, and ten of its frames with their true labels."""
    frames, poses = {}, []
    for drive in DRIVES[:-1]:
        scans = sorted((sequence(bench.nuscenes, drive) / "velodyne").iterdir())
        frames |= {START + drive * PAUSE + k * PERIOD: scan for k, scan in enumerate(scans)}
        rows = np.loadtxt(sequence(bench.nuscenes, drive) / "poses.txt")
        poses += [np.append(row, [0, 0, 0, 1]).reshape(4, 4) for row in rows]
    points = [np.fromfile(scan, "<f4").reshape(-1, 5) for scan in frames.values()]
    write_drive_bag(folder / "bag", points, poses, list(frames))
    bench.run("suggest", folder / "bag", "--count", 10, "-o", folder / "scans")
    for stamp, scan in frames.items():
        if (folder / f"scans/{name_at(stamp)}.pcd").exists():
            truth = scan.parents[1] / "labels" / f"{scan.stem}.label"
            (folder / f"scans/{name_at(stamp)}.label").write_bytes(truth.read_bytes())


def assisted(bench: Bench) -> None:
    folder, fine = bench.fresh(), bench.nuscenes / "data.yaml"
    labelled_project(bench, folder)
    keys, coarse = yaml.safe_load(fine.read_text()), folder / "coarse.yaml"
    keys["classes"][1:] = [{"name": name, "ids": ids} for name, ids in SIX_CLASSES.items()]
    coarse.write_text(yaml.safe_dump(keys | {"root": str(bench.nuscenes)}))
    cases = {
        "mIoU-10, 4,000 steps": (fine, TEN_CLASSES, 4000),
        "six classes, 400 steps": (coarse, SIX_CLASSES, 400),
    }

    def scores_of(job: tuple[str, int]) -> list[float]:
        (classes, scored, steps), seed, own = cases[job[0]], job[1], bench.fresh()
        init = ["init", folder / "scans", "-o", own]

        def score(name: str) -> float:
            keys = [f"train.seed={seed}", "train.max_epochs=1", f"train.epoch_steps={steps}"]
            files = ["-c", own / "arch.yaml", "-d", own / "data.yaml", "-l", own, "-n", name]
            bench.run("train", *files, "--set", *SETTINGS, *keys)
            result = own / f"{name}.json"
            columns = "dataset.sensor.columns=[x,y,z,intensity,ring]"
            bench.run("evaluate", own / name, "-d", classes, "--json", result, "--set", columns)
            return fmean(json.loads(result.read_text())["iou"][c] for c in scored)

        bench.run(*init, "--classes", classes)
        alone, labels = score("alone"), ["--labelled", folder / "scans"]
        bench.run("propagate", folder / "bag", *labels, "--model", own / "alone", "-o", own / "out")
        bench.run(*init, "--update", "--assisted", own / "out")
        return [alone, score("assisted")]

    scores = np.reshape(in_parallel(scores_of, product(cases, SEEDS)), (len(cases), -1, 2))
    rows = [
        [name, *(f"{seeds.mean():.3f} {seeds.round(3)}" for seeds in pairs.T)]
        for name, pairs in zip(cases, scores, strict=True)
    ]
    print(table(("on drive 6", "ten frames", "with assisted labels"), rows))


def meetings(bench: Bench) -> None:
    """Compare every third frame of the five drives with every other such one, without poses."""
    config = load_config(None, bench.nuscenes / "data.yaml", {"split.train": list(DRIVES)})
    refs = find_scans(config.data, "train")
    locator, recordings = locate(refs, Reader(config), Path("poses.txt"), every=3)
    outlines = [locator.outline(ref) for recording in recordings for ref in recording.refs]
    places = np.concatenate([recording.poses[:, :3, 3] for recording in recordings])
    pairs = list(combinations(range(len(places)), 2))
    metres = np.array([np.linalg.norm(places[a] - places[b]) for a, b in pairs])
    meets = np.array([meeting_pose(outlines[a], outlines[b]) is not None for a, b in pairs])
    bands = {"to 25": (0, 25), "25 to 30": (25, 30), "over 60": (60, np.inf)}
    masks = {name: (low < metres) & (metres <= high) for name, (low, high) in bands.items()}
    rows = [(name, mask.sum(), meets[mask].sum()) for name, mask in masks.items()]
    print(table(("metres apart", "pairs", "found to meet"), rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA, help="holds the data sets")
    parser.add_argument("-o", "--output", type=Path, default=Path("logs/drive"))
    flags = parser.parse_args()
    bench = Bench(flags.data.resolve(), flags.output.resolve())
    with bench.scratch:
        assisted(bench)
        meetings(bench)


if __name__ == "__main__":
    main()
