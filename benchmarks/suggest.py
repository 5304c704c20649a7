"""What a model learns from the frames that `suggest` picks, beside as many random ones.

The pool is kitti-90's 70 training scans under random names. Each seed renames them, draws the
random frames and seeds the training. The score is the mIoU-11 on the two test places.
"""

import argparse
import csv
import json
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

from benchmarks import runs
from rangeseg.common.streams import cores
from rangeseg.common.text import table


def renamed_scans(data: Path, output: Path, seed: int) -> dict[str, Path]:
    """Links them into `output`/renamed-SEED. Gives the scans by their new names."""
    sequences = runs.unpacked("kitti-90", data, output) / "sequences"
    scans = [p for s in runs.TRAINING_PLACES for p in sorted(sequences.glob(f"{s:02d}/*/*.bin"))]
    random.Random(seed).shuffle(scans)
    names = {f"{number:02d}": scan for number, scan in enumerate(scans)}
    for name, scan in names.items():
        link(output / f"renamed-{seed}/{name}.bin", scan)
    return names


def link(path: Path, target: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        path.symlink_to(target)


def frames(how: str, seed: int, flags: argparse.Namespace) -> list[Path]:
    scans = renamed_scans(flags.data, flags.output, seed)
    if how == "random":
        return list(scans.values())[: flags.count]
    pool, folder = flags.output / f"renamed-{seed}", flags.output / f"suggested-{seed}"
    runs.rangeseg("suggest", pool, "--count", flags.count, "-o", folder, "--overwrite")
    with (folder / "ranking.csv").open(newline="") as file:
        return [scans[row["scan"]] for row in csv.DictReader(file) if row["status"] == "chosen"]


def score(name: str, scans: list[Path], seed: int, flags: argparse.Namespace) -> float:
    root = flags.output / f"{name}-scans"
    for scan in scans:
        labels = scan.parent.with_name("labels") / f"{scan.stem}.label"
        for path in (scan, labels):
            link(root.joinpath(*path.parts[-4:]), path)
    for place in runs.TEST_PLACES:
        link(root / f"sequences/{place:02d}", scans[0].parents[2] / f"{place:02d}")
    split = {"train": sorted({scan.parts[-3] for scan in scans}), "valid": runs.TEST_PLACES}
    arguments = ["-c", "small", "-d", "semantic-kitti", "--root", root, "--set", *runs.SETTINGS]
    arguments += [f"split={json.dumps(split)}", f"train.seed={seed}", *runs.length(flags.steps)]
    return fmean(runs.ious([runs.trained(flags.output / name, arguments)], runs.ELEVEN_CLASSES))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, default=runs.DATA, help="holds kitti-90")
    add("-o", "--output", type=Path, default=Path("logs/suggest"))
    add("--count", type=int, default=7)
    add("--steps", type=int, default=600)
    add("--seeds", nargs="+", type=int, default=[0, 1, 2])
    add("--jobs", type=int, default=cores(), help="runs side by side")
    flags = parser.parse_args()
    flags.data, flags.output = flags.data.resolve(), flags.output.resolve()

    rows = []
    with ThreadPoolExecutor(flags.jobs) as pool:
        for how in ("suggested", "random"):
            sets = {seed: frames(how, seed, flags) for seed in flags.seeds}
            places = [len({scan.parts[-3] for scan in scans}) for scans in sets.values()]
            jobs = [pool.submit(score, f"{how}-seed{s}", sets[s], s, flags) for s in flags.seeds]
            rows.append((how, ", ".join(map(str, places)), jobs))
    cells = [(how, n, runs.summary([job.result() for job in jobs], 3)) for how, n, jobs in rows]
    print(table(("frames", "places", "mIoU-11"), cells))


if __name__ == "__main__":
    main()
