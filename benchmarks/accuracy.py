"""How good each preset's model is on places that it has not seen, after minutes on one thread.

Without --presets, this makes the manual's table. With --folds, the test places stay unseen: each
seed trains on five of kitti-90's seven training places and scores two others, to choose a recipe.
A run that is finished is not repeated, so the same command continues after an interruption.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean, stdev

from rangeseg.common import files
from rangeseg.common.streams import cores
from rangeseg.common.text import table

CHECKOUT = Path(__file__).resolve().parent.parent
DATA = CHECKOUT.parent / "shared/data"
SETTINGS = ["train.batch_size=2", "train.workers=0"]
TRAINING_PLACES, TEST_PLACES = [0, 1, 2, 3, 4, 5, 7], [8, 10]
# Each has houses and cars. The motorway, 01, has next to none, and is always trained on.
FOLDS = ([0, 4], [2, 3], [5, 7])
# Those of which both kitti-90's training and its test places have enough.
ELEVEN_CLASSES = (
    *("car", "road", "parking", "sidewalk", "building", "fence"),
    *("vegetation", "trunk", "terrain", "pole", "traffic-sign"),
)
# Likewise for nuscenes-199.
TEN_CLASSES = (
    *("barrier", "car", "construction_vehicle", "pedestrian", "truck"),
    *("driveable_surface", "sidewalk", "terrain", "manmade", "vegetation"),
)
SCORES = {"kitti-90": "mIoU-11", "nuscenes-thin": "mIoU of present"}
# The manual's rows: a data set and a preset.
TABLE = [(name, preset) for name in SCORES for preset in ("small", "res")]


@dataclass(frozen=True)
class Result:
    """Of one run's last epoch, so that no validation score has picked a checkpoint."""

    score: float
    steps: int
    seconds: float  # of the whole command


def rangeseg(*arguments: object, tree: Path = CHECKOUT) -> None:
    command = [sys.executable, "-m", "rangeseg", *map(str, arguments)]
    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
    subprocess.run(command, cwd=tree, env=one_thread, stdout=subprocess.DEVNULL, check=True)


def unpacked(name: str, data: Path, output: Path) -> Path:
    root = output / name
    if not root.exists():
        subprocess.run([sys.executable, data / name / "unpack.py", root], check=True)
    return root


def data_flags(data_set: str, preset: str, seed: int, flags: argparse.Namespace) -> list[object]:
    """What `train` needs to know of the scans. Makes the files that this takes."""
    if data_set == "nuscenes-thin":
        folder = flags.output / f"{data_set}-{Path(preset).stem}-config"
        if not folder.exists():
            rangeseg("init", flags.data / data_set, "-o", folder, "--ignore", 10, "-c", preset)
        return ["-c", folder / "arch.yaml", "-d", folder / "data.yaml"]

    root = unpacked("kitti-90", flags.data, flags.output)
    valid = FOLDS[seed % len(FOLDS)] if flags.folds else TEST_PLACES
    train = [place for place in TRAINING_PLACES if place not in valid]
    split = f"split={json.dumps({'train': train, 'valid': valid})}"
    return ["-c", preset, "-d", "semantic-kitti", "--root", root, "--set", split]


def run(data_set: str, name: str, arguments: list[object], output: Path) -> Result:
    """`arguments` are kept with the result, so that one of other settings is never reused."""
    kept, asked = output / f"{name}.json", list(map(str, arguments))
    if kept.exists():
        earlier = json.loads(kept.read_text())
        if earlier["arguments"] != asked:
            sys.exit(f"{kept} is of a run with other settings. Choose another -o.")
        return Result(**earlier["result"])

    folder = files.unused(output / name)  # a run that was cut off has no time worth reporting
    began = time.monotonic()
    rangeseg("train", *arguments, "-l", output, "-n", folder.name)
    seconds = time.monotonic() - began
    last = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])
    score = last["valid_iou_present"]
    if data_set == "kitti-90":
        score = fmean(last["valid_class_iou"][name] for name in ELEVEN_CLASSES)
    result = Result(score, last["step"], seconds)
    files.write(kept, json.dumps({"arguments": asked, "result": asdict(result)}))
    print(f"{name}: {score:.3f} after {result.steps:,} steps and {seconds:.0f} s", flush=True)
    return result


def summary(values: list[float], digits: int) -> str:
    spread = f" +- {stdev(values):.{digits}f}" if len(values) > 1 else ""
    return f"{fmean(values):.{digits}f}{spread}"


def measure(
    data_set: str, preset: str, steps: int | None, flags: argparse.Namespace
) -> list[Result]:
    name = f"{data_set}-{Path(preset).stem}"
    length: list[object] = ["--minutes", flags.minutes]
    if steps:
        name += f"-{steps}-steps"
        length = ["--set", "train.max_epochs=1", f"train.epoch_steps={steps}"]
    jobs = []
    for seed in flags.seeds:
        settings = ["--set", *SETTINGS, f"train.seed={seed}", *flags.set]
        arguments = [*data_flags(data_set, preset, seed, flags), *length, *settings]
        jobs.append((f"{name}-seed{seed}", arguments))
    # A timed run must have the machine to itself.
    with ThreadPoolExecutor(cores() if steps else 1) as pool:
        return list(pool.map(lambda job: run(data_set, *job, flags.output), jobs))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--data", type=Path, default=DATA, help="holds the data sets")
    add("-o", "--output", type=Path, default=Path("logs/accuracy"))
    add("--sets", nargs="+", choices=SCORES, default=list(SCORES))
    add("--presets", nargs="+", help="names or files; each runs on each data set")
    add("--seeds", nargs="+", type=int, default=[0, 1, 2])
    add("--minutes", type=float, default=3)
    add("--steps", type=int, help="in the place of --minutes; such runs go side by side")
    add("--folds", action="store_true", help="cross-validate on kitti-90's training places")
    add("--set", nargs="+", default=[], metavar="KEY=VALUE", help="for every run")
    flags = parser.parse_args()
    flags.data, flags.output = flags.data.resolve(), flags.output.resolve()
    data_sets = ["kitti-90"] if flags.folds else flags.sets
    if missing := [name for name in data_sets if not (flags.data / name).is_dir()]:
        parser.error(f"{flags.data} has no {missing[0]}. Name its folder with --data.")

    cases = [case for case in TABLE if case[0] in data_sets]
    if flags.presets:
        cases = [(data_set, preset) for data_set in data_sets for preset in flags.presets]

    rows = []
    for data_set, preset in cases:
        results = measure(data_set, preset, flags.steps, flags)
        rows.append(
            (
                f"{data_set}, {SCORES[data_set]}, {preset}",
                summary([result.score for result in results], 3),
                summary([result.steps for result in results], 0),
                summary([result.seconds for result in results], 0),
            )
        )
    print(table(("data, score, preset", "score", "steps", "seconds"), rows))


if __name__ == "__main__":
    main()
