"""Times every command and every Python call, on a small and on a large input.

The inputs are links to the scans of kitti-90, so all files come from the page cache. Each command
has a process of its own and all cores. With --checkout, another working tree takes turns with this.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.checkouts import CHECKOUT
from benchmarks.runs import DATA, unpacked
from rangeseg.common.text import table

# The scans of each input in its training and its validation sequence.
SIZES = {"4": (2, 2), "80": (70, 10), "2,200": (2000, 200), "23,201": (19_130, 4071)}
FILES = "-c small -d semantic-kitti --root {scans} --set split.train=0 split.test="
FEW_STEPS = "train.max_epochs=1 train.epoch_steps=20"
# By its title, each command's arguments and its two inputs. MODEL was trained on the 80 scans.
COMMANDS = {
    "init": ("init {scans} -o out", "4", "80"),
    "check": (f"check {FILES}", "4", "2,200"),
    "stats": (f"stats -o out.png {FILES}", "4", "80"),
    "preview": (f"preview -o out {FILES}", "4", "80"),
    "train, to the end of its first step": (f"train -l out -n run {FILES}", "4", "23,201"),
    "train --resume, likewise": ("train --resume out/run", "4", "23,201"),
    "predict": ("predict {model} {scans} -o out", "4", "80"),
    "evaluate": ("evaluate {model} --root {scans} --split train", "4", "80"),
    "compare": ("compare {model}", "4", None),
    "export": ("export {model} -o out.onnx", "4", None),
    "export --int8": ("export {model} -o out.onnx --int8 --root {scans}", "4", "80"),
    "bench": ("bench {model} {scans} --steps 20", "4", None),
    "extract": ("extract {bag} -o out", "4", None),
    "suggest": ("suggest {scans} --count 2 -o out", "4", "80"),
    "propagate": ("propagate {drive} --labelled {labelled} --model {model} -o out", "80", None),
    "accept": ("accept {labelled}/000002.label", "4", None),
}
TO_FIRST_STEP = """
import sys
from rangeseg.cli import main
from rangeseg.modules.training.trainer import Trainer
step = Trainer.step
Trainer.step = lambda *arguments: sys.exit(step(*arguments))
sys.exit(main(sys.argv[1:]))
"""
# By its title, what a Python call needs beforehand, the call, and how often it is repeated.
LOAD = "from rangeseg import Segmenter, evaluate, train\n"
SCAN = "points = np.fromfile('{scans}/sequences/08/velodyne/000000.bin', '<f4').reshape(-1, 4)\n"
SEGMENTER = LOAD + SCAN + "segmenter = Segmenter.load('{model}', overrides=%r); segmenter(points)"
CALLS = {
    "import": ("", LOAD, 1),
    "Segmenter.load": (LOAD, "Segmenter.load('{model}')", 5),
    "a scan": (SEGMENTER % [], "segmenter(points)", 40),
    "a scan with post.mirror": (SEGMENTER % ["post.mirror=true"], "segmenter(points)", 40),
    "evaluate(), 10 scans": (LOAD, "evaluate('{model}', root='{scans}')", 3),
    "train(), 20 steps": (
        LOAD,
        "train('small', 'semantic-kitti', root='{scans}', logs='out', overrides=%r)"
        % ["split.train=0", *FEW_STEPS.split()],
        1,
    ),
}
TIMING = """
import statistics, timeit, numpy as np
{before}
print(statistics.median(timeit.repeat({call!r}, repeat={repeats}, number=1, globals=globals())))
"""


def linked(source: Path, folder: Path, counts: tuple[int, int]) -> Path:
    """Make sequences 00 and 08 of so many scans, out of links to kitti-90's places in turn."""
    for sequence, places, count in zip(("00", "08"), ("0[0-7]", "08"), counts, strict=True):
        scans = sorted(source.glob(f"sequences/{places}/velodyne/*.bin"))
        for kind, suffix in (("velodyne", "bin"), ("labels", "label")):
            (target := folder / "sequences" / sequence / kind).mkdir(parents=True)
            for frame in range(count):
                scan = scans[frame % len(scans)]
                original = scan.parents[1] / kind / f"{scan.stem}.{suffix}"
                (target / f"{frame:06d}.{suffix}").symlink_to(original)
    return folder


class Tree:
    """A working tree, with a folder of its own for its outputs and its model."""

    def __init__(self, checkout: Path, folder: Path, inputs: dict[str, Path]) -> None:
        (folder / "path").mkdir(parents=True)
        (folder / "path/rangeseg").symlink_to(checkout.resolve() / "rangeseg")
        self.folder, self.inputs = folder, inputs | {"model": folder / "logs/model"}
        self.environment = os.environ | {"PYTHONPATH": "path", "XDG_STATE_HOME": f"{folder}/state"}
        self.command(f"train -n model {FILES} {FEW_STEPS}", "80")

    def python(self, *arguments: str) -> str:
        line = [sys.executable, *arguments]
        return subprocess.check_output(line, cwd=self.folder, env=self.environment, text=True)

    def command(self, line: str, size: str) -> float:
        """Return the seconds that a command takes, without the outputs of any earlier one."""
        if "--resume" in line:
            self.command(COMMANDS["train, to the end of its first step"][0], size)
        else:
            for path in [*self.folder.glob("out*"), self.folder / "state"]:
                shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        arguments = [w.format(scans=self.inputs[size], **self.inputs) for w in line.split()]
        start = (
            ["-c", TO_FIRST_STEP] if "out/run" in line or "-n run" in line else ["-m", "rangeseg"]
        )
        began = time.perf_counter()
        self.python(*start, *arguments)
        return time.perf_counter() - began

    def call(self, before: str, call: str, repeats: int) -> float:
        shutil.rmtree(self.folder / "out", ignore_errors=True)
        places = {"scans": self.inputs["80"], "model": self.inputs["model"]}
        before, call = before.format(**places), call.format(**places)
        script = TIMING.format(before=before, call=call, repeats=repeats)
        return float(self.python("-c", script).splitlines()[-1])


def rows(trees: list[Tree], only: list[str], turns: int) -> Iterator[tuple[str, ...]]:
    """Yield each case's title, its scans, and each tree's median time."""
    cases = [
        (title, size, Tree.command, (line, size))
        for title, (line, *sizes) in COMMANDS.items()
        for size in filter(None, sizes)
    ]
    cases += [(title, "", Tree.call, arguments) for title, arguments in CALLS.items()]
    for title, size, timed, arguments in cases:
        if not only or title.startswith(tuple(only)):
            times = [[timed(tree, *arguments) for tree in trees] for _ in range(turns)]
            scans = size if "{scans}" in arguments[0] or "resume" in title else ""
            yield title, scans, *(f"{median(column):.3g}" for column in zip(*times, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument(
        "--checkout", type=Path, nargs="*", default=[], help="further working trees"
    )
    parser.add_argument("--only", nargs="+", default=[], help="the starts of some rows' titles")
    parser.add_argument("--turns", type=int, default=3)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        source = unpacked("kitti-90", flags.data, folder)
        inputs = {size: linked(source, folder / size, counts) for size, counts in SIZES.items()}
        drive, labelled = source / "sequences/08", folder / "labelled"
        labelled.mkdir()
        for file in (drive / "velodyne/000002.bin", drive / "labels/000002.label"):
            shutil.copy(file, labelled)
        inputs |= {"drive": drive, "labelled": labelled, "bag": flags.data / "bags/ouster.mcap"}
        checkouts = [CHECKOUT, *flags.checkout]
        trees = [Tree(path, folder / f"tree{n}", inputs) for n, path in enumerate(checkouts)]
        header = ("seconds", "scans", *(path.resolve().name for path in checkouts))
        print(table(header, list(rows(trees, flags.only, flags.turns))))


if __name__ == "__main__":
    main()
