"""The labelled sets on which the benchmarks train, and their training runs on one thread."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean, stdev

import numpy as np

from benchmarks.checkouts import CHECKOUT
from rangeseg.common import files
from rangeseg.common.text import table

DATA = CHECKOUT.parent / "shared/data"
SETTINGS = ["train.batch_size=2", "train.workers=0"]
TRAINING_PLACES, TEST_PLACES = [0, 1, 2, 3, 4, 5, 7], [8, 10]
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


@dataclass(frozen=True)
class DataSet:
    """A labelled set, and how it is scored."""

    places: Sequence[int]
    folds: Sequence[Sequence[int]]  # the places that are left out together; the usual ones last
    classes: Sequence[str]

    def settings(self, valid: Sequence[int], seed: int) -> list[str]:
        """Return the values of `--set` for a run that leaves out the places `valid`."""
        split = {"train": [place for place in self.places if place not in valid], "valid": valid}
        return [*SETTINGS, f"train.seed={seed}", f"split={json.dumps(split)}"]


SETS = {
    # Drives 2 and 4 come within 6 m of each other.
    "nuscenes-199": DataSet([1, 2, 4, 5, 6], [[1], [2, 4], [5], [6]], TEN_CLASSES),
    "kitti-90": DataSet(TRAINING_PLACES + TEST_PLACES, [TEST_PLACES], ELEVEN_CLASSES),
}


@dataclass(frozen=True)
class Result:
    """Of one run's last checkpoint, so that no validation score has picked it."""

    classes: list[str]
    confusion: list[list[int]]  # the true classes in rows
    miou_present: float
    steps: int
    step_seconds: float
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


def length(steps: int) -> list[str]:
    """Return the values of `--set` for a run of so many steps, with one validation."""
    return ["train.max_epochs=1", f"train.epoch_steps={steps}"]


def trained(run: Path, arguments: Sequence[object], tree: Path = CHECKOUT) -> Result:
    """Train and score a model, unless that has been done with the same `arguments`."""
    kept, asked = run.with_name(f"{run.name}.json"), list(map(str, arguments))
    if kept.exists():
        earlier = json.loads(kept.read_text())
        if earlier["arguments"] != asked:
            sys.exit(f"{kept} is of a run with other settings. Choose another -o.")
        return Result(**earlier["result"])

    folder = files.unused(run)  # a run that was cut off has no time worth reporting
    began = time.monotonic()
    rangeseg("train", *arguments, "-l", run.parent, "-n", folder.name, tree=tree)
    seconds = time.monotonic() - began
    rangeseg("evaluate", folder / "last.pt", "--json", folder / "score.json", tree=tree)
    score = json.loads((folder / "score.json").read_text())
    epochs = list(map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()))
    result = Result(
        classes=score["confusion"]["classes"],
        confusion=score["confusion"]["counts"],
        miou_present=score["miou_present"],
        steps=epochs[-1]["step"],
        step_seconds=sum(epoch["train_seconds"] for epoch in epochs),
        seconds=seconds,
    )
    files.write(kept, json.dumps({"arguments": asked, "result": asdict(result)}))
    print(f"{run.name}: {result.steps:,} steps in {seconds:.0f} s", flush=True)
    return result


def ious(results: Sequence[Result], classes: Sequence[str]) -> list[float]:
    """Return the IoU of each of `classes` in the sum of the results' confusion matrices."""
    counts = np.sum([result.confusion for result in results], 0)
    own = map(results[0].classes.index, classes)
    return [counts[i, i] / (counts[i].sum() + counts[:, i].sum() - counts[i, i]) for i in own]


def scores(name: str, jobs: Mapping[str, Sequence[Future[Result]]]) -> str:
    """Return the table of a set, with a column for each title of `jobs`, whose runs are pooled."""
    classes, columns = SETS[name].classes, []
    for own in jobs.values():
        results = [job.result() for job in own]
        by_class = ious(results, classes)
        work = np.mean([(result.steps, result.step_seconds) for result in results], 0)
        shares = (fmean(by_class), *by_class)
        columns.append([*(f"{n:,.0f}" for n in work), *(f"{n:.3f}" for n in shares)])
    titles = ("steps", "their seconds", "mIoU", *classes)
    return table((name, *jobs), list(zip(titles, *columns, strict=True)))


def summary(values: Sequence[float], digits: int) -> str:
    """Return the mean of `values` and their standard deviation, as text."""
    spread = f" +- {stdev(values):.{digits}f}" if len(values) > 1 else ""
    return f"{fmean(values):.{digits}f}{spread}"
