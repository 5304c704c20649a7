"""The time from points to labels on one core, for a checkpoint and its exported files.

    small  a run of `small` or `large` and its point forms, also in the trees of --checkout
    res    `res` at 64 x 2048 in int8, beside the plain baseline in fp32

Each side has a process of its own, and they take turns. Linux only.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import median

from benchmarks import runs
from benchmarks.checkouts import CHECKOUT
from benchmarks.runs import ELEVEN_CLASSES
from rangeseg.common.text import table

# `label` is made by a side's own lines. Each line that comes in names a scan to time it on.
TIMER = """
import sys, time, warnings
import numpy as np
warnings.simplefilter("ignore")
{}
for path in sys.stdin:
    points = np.fromfile(path.strip(), "<f4").reshape(-1, 4)
    began = time.perf_counter()
    label(points)
    print(time.perf_counter() - began, flush=True)
"""
SEGMENTER = "from rangeseg import Segmenter; label = Segmenter.load({!r}, **{!r})"
BASELINE = """
from benchmarks.baseline import Res, label_scan
network = Res().eval()
label = lambda points: label_scan(network, points, 2048)
"""


def segmenter(model: Path, **keywords: object) -> str:
    return SEGMENTER.format(str(model), keywords)


def in_turns(sides: dict[str, tuple[Path, str]], scans: list[Path], burst: int) -> dict[str, float]:
    """Median ms. A side takes `burst` scans at a time, of which the first only warms it up."""
    pinned = ["taskset", "-c", str(max(os.sched_getaffinity(0))), sys.executable, "-c"]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    options["env"] = os.environ | {"OMP_NUM_THREADS": "1"}
    processes = {
        name: subprocess.Popen([*pinned, TIMER.format(lines)], cwd=folder, **options)
        for name, (folder, lines) in sides.items()
    }

    def seconds(process: subprocess.Popen, scan: Path) -> float:
        print(scan, file=process.stdin)
        return float(process.stdout.readline())

    times: dict[str, list[float]] = {name: [] for name in sides}
    for process in processes.values():
        seconds(process, scans[0])
    for first in range(0, len(scans), burst):
        for name, process in processes.items():
            own = [seconds(process, scan) for scan in scans[first : first + burst]]
            times[name] += own[1:] or own
    for process in processes.values():
        process.communicate()
    return {name: 1000 * median(own) for name, own in times.items()}


def eleven(model: Path, output: Path, *flags: object, tree: Path) -> float:
    """Return the mIoU-11 that the rangeseg of `tree` gives the model."""
    file = output / "scores.json"
    runs.rangeseg("evaluate", model, "--json", file, "--overwrite", *flags, tree=tree)
    ious = json.loads(file.read_text())["iou"]
    return sum(ious[name] for name in ELEVEN_CLASSES) / len(ELEVEN_CLASSES)


def exported(model: Path, file: Path, *flags: object, tree: Path = CHECKOUT) -> Path:
    if not file.exists():
        runs.rangeseg("export", model, "-o", file, *flags, tree=tree)
    return file


def small(flags: argparse.Namespace) -> None:
    root = runs.unpacked("kitti-90", flags.data, flags.output)
    scans = [p for s in runs.TEST_PLACES for p in sorted(root.glob(f"*/{s:02d}/*/*.bin"))]
    model, output, sides, scores = flags.model, flags.output, {}, {}
    for tree in [CHECKOUT, *map(Path.resolve, flags.checkout)]:
        name = f"{tree.name}: checkpoint"
        sides[name] = (tree, segmenter(model))
        scores[name] = eleven(model, output, "--root", root, tree=tree)
        for precision, more in (("fp32", []), ("int8", ["--int8", "--root", root])):
            file = output / f"{tree.name}-{model.parent.name}-{model.name}-{precision}.onnx"
            exported(model, file, *more, tree=tree)
            for runtime in ("onnxruntime", "openvino"):
                name = f"{tree.name}: {precision}, {runtime}"
                sides[name] = (tree, segmenter(file, runtime=runtime))
                scores[name] = eleven(file, output, "--root", root, "--runtime", runtime, tree=tree)
    for method in ("obstacles", "objects"):
        name = f"{CHECKOUT.name}: int8, onnxruntime"
        sides[f"{name}, with {method}"] = (CHECKOUT, f"{sides[name][1]}.{method}")
    report(in_turns(sides, scans * 5, burst=5), scores)


def res(flags: argparse.Namespace) -> None:
    """The weights are all but untrained, which changes no convolution's time."""
    root, run = flags.data / "kitti", flags.output / "res"
    line = ["-c", "res", "-d", "semantic-kitti", "--root", root, "-l", run.parent, "-n", run.name]
    line += ["--resume", "auto", "--set", "split.train=0", "train.batch_size=2", "train.crop=0.1"]
    runs.rangeseg("train", *line, "train.max_epochs=1", "train.epoch_steps=60", "train.workers=0")
    wide = ["--set", "dataset.sensor.img_prop.width=2048"]
    file = exported(run, flags.output / "res-int8.onnx", "--int8", "--max-loss", 100, *wide)
    sides = {"plain baseline, fp32": (CHECKOUT, BASELINE)}
    for runtime in ("onnxruntime", "openvino"):
        sides[f"int8, {runtime}"] = (CHECKOUT, segmenter(file, runtime=runtime))
    report(in_turns(sides, sorted(root.glob("sequences/00/velodyne/*")), burst=1), {})


def report(times: dict[str, float], scores: dict[str, float]) -> None:
    first = next(iter(times.values()))
    rows = [
        (name, f"{ms:,.1f}", f"{first / ms:.2f}", f"{scores[name]:.4f}" if name in scores else "")
        for name, ms in times.items()
    ]
    print(table(("", "ms", "times as fast", "mIoU-11"), rows))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("case", choices=("small", "res"))
    parser.add_argument("model", nargs="?", type=Path, help="for small: one trained on kitti-90")
    parser.add_argument("--checkout", type=Path, nargs="+", default=[], help="other working trees")
    parser.add_argument("--data", type=Path, default=runs.DATA, help="holds the data sets")
    parser.add_argument("-o", "--output", type=Path, default=Path("logs/robot"))
    flags = parser.parse_args()
    flags.data, flags.output = flags.data.resolve(), flags.output.resolve()
    flags.output.mkdir(parents=True, exist_ok=True)
    if flags.case == "res":
        res(flags)
    elif flags.model:
        flags.model = flags.model.resolve()
        small(flags)
    else:
        parser.error("small needs a model")


if __name__ == "__main__":
    main()
