"""What poses give: labels carried along a drive, fused predictions, and what both cost.

The models are trained first, and kept in the output folder for the next call. The settings of
modules/drive were chosen on drives 1 and 2 of nuscenes-199, and on kitti-90's training places.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from statistics import fmean

import numpy as np

from benchmarks.checkouts import CHECKOUT
from benchmarks.runs import DATA, ELEVEN_CLASSES, SETTINGS, TEST_PLACES, TRAINING_PLACES
from rangeseg.common.streams import cores
from rangeseg.common.text import table
from rangeseg.config.load import load_config
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.simulate.drive import drive_scans, write_drive

DRIVES, LABELLED, KITTI_LABELLED = (1, 2, 4, 5, 6), (10, 30), (2, 7)
SEEDS, MIN_POINTS, SURE = (0, 1, 2), 1000, 0.9
MOVING = (
    *("car", "truck", "bus", "other-vehicle", "trailer", "construction_vehicle", "bicycle"),
    *("motorcycle", "person", "pedestrian", "bicyclist", "motorcyclist"),
)
PARTS = ("propagate", "fuse", "cost")


class Bench:
    """The data sets and models in one folder, each made when it is first needed."""

    def __init__(self, data: Path, folder: Path) -> None:
        self.data, self.folder = data, folder
        folder.mkdir(parents=True, exist_ok=True)
        self.scratch = tempfile.TemporaryDirectory(dir=folder)
        # With a cache folder of its own, no poses of an earlier call are found.
        self.environment = os.environ | {
            "OMP_NUM_THREADS": "1",
            "XDG_STATE_HOME": self.scratch.name,
            "XDG_CACHE_HOME": self.scratch.name,
        }

    def fresh(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch.name))

    def run(self, *arguments: object) -> tuple[str, float, float]:
        """Run a command. Return what it printed, its seconds, and its peak memory in MB."""
        line, began = [sys.executable, "-m", "rangeseg", *map(str, arguments)], time.monotonic()
        with subprocess.Popen(
            line,
            cwd=CHECKOUT,
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process:
            text = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(text)
        return text, time.monotonic() - began, usage.ru_maxrss / 1024

    def unpacked(self, name: str, *sets: str) -> Path:
        if not (self.folder / name).exists():
            for own in sets:
                script = self.data / own / "unpack.py"
                subprocess.run([sys.executable, script, self.folder / name], check=True)
        return self.folder / name

    @cached_property
    def kitti(self) -> Path:
        return self.unpacked("kitti-90", "kitti-90")

    @cached_property
    def nuscenes(self) -> Path:
        return self.unpacked("nuscenes-199", "nuscenes-199")

    def model(self, name: str, steps: int, *arguments: object) -> Path:
        """Return the last checkpoint of a run of `small`. The arguments must end in a --set."""
        if not (self.folder / name).exists():
            length = ["train.max_epochs=1", f"train.epoch_steps={steps}"]
            self.run(
                "train",
                "-c",
                "small",
                "-l",
                self.folder,
                "-n",
                name,
                *arguments,
                *SETTINGS,
                *length,
            )
        return self.folder / name / "best.pt"

    def kitti_model(self, seed: int) -> Path:
        split = json.dumps({"train": TRAINING_PLACES, "valid": TEST_PLACES})
        data = ["-d", "semantic-kitti", "--root", self.kitti]
        return self.model(
            f"kitti-{seed}", 1000, *data, "--set", f"split={split}", f"train.seed={seed}"
        )

    @cached_property
    def ten_frames_model(self) -> Path:
        root = self.folder / "ten-frames"
        for drive in DRIVES:
            picked(sequence(self.nuscenes, drive), LABELLED, sequence(root, drive))
        # Validation only has to run: there is one epoch, so it picks nothing.
        split = json.dumps({"train": DRIVES, "valid": DRIVES[-1:]})
        data = ["-d", self.nuscenes / "data.yaml", "--root", root]
        return self.model("ten", 1500, *data, "--set", f"split={split}", "allow_overlap=true")


def sequence(root: Path, number: int) -> Path:
    return root / "sequences" / f"{number:02d}"


def picked(drive: Path, frames, target: Path, kinds=("velodyne", "labels")) -> Path:
    """Copy some of a drive's frames into the folder `target`."""
    for kind in kinds:
        (target / kind).mkdir(parents=True, exist_ok=True)
        for frame in frames:
            shutil.copy(next((drive / kind).glob(f"{frame:06d}.*")), target / kind)
    return target


class Score:
    """Counts written labels against the true ones, without the package's own scoring."""

    def __init__(self, classes: ClassMap) -> None:
        self.classes, self.sure = classes, np.zeros(2)
        self.counts = np.zeros((classes.count + 1,) * 2)

    def add(self, output: Path, drive: Path, left_out=()) -> "Score":
        for path in sorted(output.rglob("*.label")):
            if int(path.stem) not in left_out:
                truth, given = (
                    self.classes.to_classes(np.fromfile(own, "<u4") & 0xFFFF, own)
                    for own in (drive / "labels" / path.name, path)
                )
                scored = np.isin(truth, self.classes.scored)
                np.add.at(self.counts, (truth[scored], given[scored]), 1)
                sure = scored & (np.load(path.with_suffix(".confidence.npy")) > SURE)
                self.sure += (truth == given)[sure].sum(), sure.sum()
        return self

    @property
    def iou(self) -> dict[str, float]:
        """The IoU of each class that has `MIN_POINTS` true points."""
        hits, true = self.counts.diagonal(), self.counts.sum(1)
        union = true + self.counts.sum(0) - hits
        return {
            self.classes.names[i]: hits[i] / union[i] for i in np.flatnonzero(true >= MIN_POINTS)
        }

    @property
    def accuracy(self) -> float:
        """The share of right labels among the points that have got one."""
        return self.counts.trace() / self.counts[:, self.classes.scored].sum()

    def row(self) -> list[str]:
        total = self.counts.sum()
        shares = (self.counts[:, self.classes.scored].sum() / total, self.accuracy)
        shares += (self.sure[1] / total, self.sure[0] / max(self.sure[1], 1))
        return [f"{fmean(self.iou.values()):.3f}", *(f"{share:.1%}" for share in shares)]


def in_parallel(work, jobs) -> list:
    with ThreadPoolExecutor(cores()) as pool:
        return list(pool.map(work, jobs))


def propagate(bench: Bench) -> None:
    """Label each drive from two of its frames, and score the other frames."""
    nuscenes = bench.nuscenes / "data.yaml", [sequence(bench.nuscenes, n) for n in DRIVES]
    kitti = "semantic-kitti", [sequence(bench.kitti, n) for n in TEST_PLACES]
    rows, by_class = [], {}
    for (data, drives), frames, model in (
        (nuscenes, LABELLED, bench.ten_frames_model),
        (kitti, KITTI_LABELLED, bench.kitti_model(0)),
    ):
        classes = ClassMap(load_config(None, data).data)
        cases = {
            "the model alone": ["predict", model, "--confidence"],
            "fused": ["predict", model, "--confidence", "--fuse", "--poses", "poses.txt"],
            "propagated": ["propagate", "--model", model, "--poses", "poses.txt"],
            "... with no poses given": ["propagate", "--model", model],
            "... with no model": ["propagate", "-d", data, "--poses", "poses.txt"],
        }
        for name, line in cases.items():

            def label(drive: Path, line=line, frames=frames) -> tuple[Path, str]:
                output, more = bench.fresh(), []
                if line[0] == "propagate":
                    more = ["--labelled", picked(drive, frames, bench.fresh())]
                return output, bench.run(*line, drive, *more, "-o", output)[0]

            total, errors = Score(classes), []
            for drive, (output, text) in zip(drives, in_parallel(label, drives), strict=True):
                total.add(output, drive, frames)
                own = Score(classes).add(output, drive, frames)
                if found := re.search(r"estimated accuracy: ([\d.]+)%", text):
                    errors.append(f"{float(found[1]) - 100 * own.accuracy:+.1f}")
                if name == "propagated" and data is nuscenes[0]:
                    by_class[f"drive {drive.name}"] = own.iou
            rows.append([f"{drives[0].parents[1].name}, {name}", *total.row(), " ".join(errors)])
            if data is nuscenes[0]:
                by_class[name] = total.iou
    header = ("", "mIoU", "labelled", "right", f"over {SURE}", "right", "estimate - true, by drive")
    print(table(header, rows), end="\n\n")
    names = list(by_class["propagated"])
    rows = [
        [case, f"{fmean(iou.values()):.3f}", *(f"{iou[n]:.2f}" if n in iou else "" for n in names)]
        for case, iou in by_class.items()
    ]
    print(table(("nuscenes-199", "mIoU", *(name[:7] for name in names)), rows), end="\n\n")


def fuse(bench: Bench) -> None:
    """Score models with and without --fuse, on poses that are estimated."""

    def both(model_and_flags: list[object]) -> list[dict]:
        scores = []
        for flags in ([], ["--fuse"]):
            file = bench.fresh() / "score.json"
            bench.run("evaluate", *model_and_flags, *flags, "--json", file)
            scores.append(json.loads(file.read_text()))
        return scores

    def moving(title: str, pairs: list[list[dict]]) -> None:
        points = pairs[0][0]["points"]
        rows = [
            [
                name,
                f"{points[name]:,}",
                *(f"{fmean(p[i]['iou'][name] for p in pairs):.4f}" for i in (0, 1)),
            ]
            for name in MOVING
            if points.get(name)
        ]
        print(table((title, "points", "alone", "fused"), rows), end="\n\n")

    pairs = in_parallel(both, [[model] for model in in_parallel(bench.kitti_model, SEEDS)])
    means = np.array([[fmean(s["iou"][n] for n in ELEVEN_CLASSES) for s in own] for own in pairs])
    rows = [
        [name, f"{alone:.4f}", f"{fused:.4f}", f"{100 * (fused - alone):+.2f}"]
        for name, (alone, fused) in zip([*SEEDS, "mean"], [*means, means.mean(0)], strict=True)
    ]
    print(table(("kitti-90, mIoU-11, seed", "alone", "fused", "points"), rows), end="\n\n")
    moving("kitti-90, mean of the seeds", pairs)

    all_drives = ["--root", bench.nuscenes, "--set", f"split.valid={list(DRIVES)}"]
    unseen = bench.model("nuscenes", 1500, "-d", bench.nuscenes / "data.yaml", "--set")
    ten, scene_six = in_parallel(both, [[bench.ten_frames_model, *all_drives], [unseen]])
    moving("nuscenes-199, the model of ten frames", [ten])
    moving("scene 6, a model of the other scenes", [scene_six])


def _replayed(drive: Path, frames: int, target: Path) -> Path:
    """Make a drive of so many frames, which goes to and fro along `drive` if that is shorter."""
    lines = (drive / "poses.txt").read_text().splitlines(keepends=True)
    order = np.resize([*range(len(lines)), *range(len(lines) - 2, 0, -1)], frames)
    (target / "velodyne").mkdir()
    for number, own in enumerate(order):
        (target / f"velodyne/{number:06d}.bin").symlink_to(drive / f"velodyne/{own:06d}.bin")
    (target / "poses.txt").write_text("".join(lines[own] for own in order))
    if (drive / "calib.txt").exists():
        shutil.copy(drive / "calib.txt", target)
    return target


def cost(bench: Bench) -> None:
    """Time the commands on drives that are each ten times as long as the one before."""
    run = sequence(bench.unpacked("kitti-08-run", "kitti-90", "kitti-08-run"), 8)
    simulated = bench.folder / "simulated"
    if not simulated.exists():
        write_drive(simulated, drive_scans(0, 400, hard=True, columns=2048))
    model, rows = bench.kitti_model(0), []
    for name, drive, lengths in (
        ("kitti-08-run", run, (6, 60, 600)),
        ("simulated", simulated, (40, 400)),
    ):
        for frames in lengths:
            folder = _replayed(drive, frames, bench.fresh())
            poses = ["--poses", folder / "poses.txt"]
            lines = [["predict", model, folder], ["predict", model, folder, "--fuse", *poses]]
            if drive is simulated:  # of which every 40th frame is labelled
                labelled = picked(drive, range(20, frames, 40), bench.fresh())
                lines.append(
                    ["propagate", folder, "--model", model, "--labelled", labelled, *poses]
                )
            rows.append([name, frames])
            for line in lines:
                runs = [
                    bench.run(*line, "-o", bench.fresh())[1:] for _ in range(1 + 2 * (frames < 100))
                ]
                rows[-1].append("{:.1f} s, {:.0f} MB".format(*np.min(runs, 0)))
            rows[-1] += [""] * (3 - len(lines))
    print(table(("drive", "frames", "predict", "predict --fuse", "propagate"), rows))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, default=DATA, help="holds the data sets")
    parser.add_argument("-o", "--output", type=Path, default=Path("logs/drive"))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    flags = parser.parse_args()
    if not (flags.data / "nuscenes-199").is_dir():
        parser.error(f"{flags.data} has no nuscenes-199. Name its folder with --data.")
    bench = Bench(flags.data.resolve(), flags.output.resolve())
    with bench.scratch:
        for part in flags.parts:
            {"propagate": propagate, "fuse": fuse, "cost": cost}[part](bench)


if __name__ == "__main__":
    main()
