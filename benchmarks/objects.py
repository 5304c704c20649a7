"""Each class's IoU under `small`, beside another working tree's `small` after the same CPU time.

The other tree trains for 1,500 steps on nuscenes-199 and for 1,000 on kitti-90. First both trees'
steps are timed alone, in turns, and this tree then gets as many as fit into the same time.
On nuscenes-199 each drive is left out once, and the confusion matrices are added up.
A run that is finished is not repeated, so the same command continues after an interruption.
"""

import argparse
import json
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import fmean, median

import numpy as np

from benchmarks import accuracy, steps
from benchmarks.accuracy import CHECKOUT
from rangeseg.common import files
from rangeseg.common.streams import cores
from rangeseg.common.text import table


@dataclass(frozen=True)
class DataSet:
    """A labelled set, and how it is scored."""

    steps: int  # of the other tree
    places: tuple[int, ...]
    folds: tuple[tuple[int, ...], ...]  # the places that are left out together
    classes: tuple[str, ...]

    def settings(self, valid: tuple[int, ...], seed: int) -> list[str]:
        """Return the values of `--set` for a run that leaves out the places `valid`."""
        split = {"train": [place for place in self.places if place not in valid], "valid": valid}
        return [*accuracy.SETTINGS, f"train.seed={seed}", f"split={json.dumps(split)}"]


SETS = {
    # Drives 2 and 4 come within 6 m of each other.
    "nuscenes-199": DataSet(
        1500, (1, 2, 4, 5, 6), ((1,), (2, 4), (5,), (6,)), accuracy.TEN_CLASSES
    ),
    "kitti-90": DataSet(
        1000,
        (*accuracy.TRAINING_PLACES, *accuracy.TEST_PLACES),
        (tuple(accuracy.TEST_PLACES),),
        accuracy.ELEVEN_CLASSES,
    ),
}


def lengths(name: str, root: Path, flags: argparse.Namespace) -> dict[Path, int]:
    """Return each tree's number of steps."""
    kept = flags.output / f"{name}-speeds.json"
    if not kept.exists():
        rates = steps.in_turns([flags.checkout, CHECKOUT], root, flags.turns, ["train.workers=0"])
        files.write(kept, json.dumps([median(own) for own in rates.values()]))
    theirs, ours = json.loads(kept.read_text())
    return {flags.checkout: SETS[name].steps, CHECKOUT: round(SETS[name].steps * ours / theirs)}


def trained(tree: Path, run: Path, arguments: list[object]) -> dict:
    """Train and score a model. Return its confusion matrix, its steps, and their seconds."""
    kept = run.with_suffix(".json")
    if not kept.exists():
        folder = files.unused(run)
        accuracy.rangeseg("train", *arguments, "-l", run.parent, "-n", folder.name, tree=tree)
        accuracy.rangeseg("evaluate", folder / "last.pt", "--json", folder / "score", tree=tree)
        epochs = list(map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()))
        last, seconds = epochs[-1], sum(epoch["train_seconds"] for epoch in epochs)
        confusion = json.loads((folder / "score").read_text())["confusion"]
        files.write(kept, json.dumps(confusion | {"steps": last["step"], "seconds": seconds}))
    return json.loads(kept.read_text())


def pooled(results: list[dict], classes: tuple[str, ...]) -> list[float]:
    """Return the IoU of each of `classes` in the sum of the results' confusion matrices."""
    counts, names = sum(np.array(result["counts"]) for result in results), results[0]["classes"]
    own = [names.index(name) for name in classes]
    return [counts[i, i] / (counts[i].sum() + counts[:, i].sum() - counts[i, i]) for i in own]


def scores(name: str, jobs: dict[str, list[Future[dict]]]) -> str:
    """Return a table with a column for each title of `jobs`, whose results are pooled."""
    classes, columns = SETS[name].classes, []
    for own in jobs.values():
        results = [job.result() for job in own]
        ious = pooled(results, classes)
        work = (fmean(result[key] for result in results) for key in ("steps", "seconds"))
        columns.append([*(f"{n:,.0f}" for n in work), *(f"{n:.3f}" for n in (fmean(ious), *ious))])
    titles = ("steps", "their seconds", "mIoU", *classes)
    return table((name, *jobs), list(zip(titles, *columns, strict=True)))


def measure(name: str, flags: argparse.Namespace) -> str:
    data_set, root = SETS[name], accuracy.unpacked(name, flags.data, flags.output)
    counts, jobs = lengths(name, root, flags), defaultdict(list)
    with ThreadPoolExecutor(cores()) as pool:
        for (tree, count), seed, valid in product(counts.items(), flags.seeds, data_set.folds):
            length = ["train.max_epochs=1", f"train.epoch_steps={count}"]
            settings = ["--set", *data_set.settings(valid, seed), *length]
            run = flags.output / f"{name}-{tree.name}-{count}-seed{seed}-{valid[0]}"
            arguments = ["-c", "small", *steps.data_flags(root), *settings]
            jobs[f"{tree.name}, seed {seed}"].append(pool.submit(trained, tree, run, arguments))
    return scores(name, jobs)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("checkout", type=Path, help="the other working tree")
    add("--data", type=Path, default=accuracy.DATA, help="holds the data sets")
    add("-o", "--output", type=Path, default=Path("logs/objects"))
    add("--sets", nargs="+", choices=SETS, default=list(SETS))
    add("--seeds", nargs="+", type=int, default=[0, 1])
    add("--turns", type=int, default=5, help="of timing the steps")
    flags = parser.parse_args()
    for name in ("checkout", "data", "output"):
        setattr(flags, name, getattr(flags, name).resolve())
    flags.output.mkdir(parents=True, exist_ok=True)
    for name in flags.sets:
        print(measure(name, flags), flush=True)


if __name__ == "__main__":
    main()
