"""Times `large` and `res` on a GPU, runs the GPU tests, and writes one report as it goes.

It needs only the working tree, since the timed scans are simulated. The parts run in the order of
their value, each in a process of its own and with a share of the time that is left. So the whole
takes under 9 minutes on any machine, and one that is cut off has still reported what it found.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from benchmarks.gpu_sides import CASES, FULL, SMALL, write_scans
from benchmarks.kills import kill_tree
from benchmarks.runs import TEN_CLASSES
from rangeseg.common import files
from rangeseg.common.device import choose_compute
from rangeseg.common.errors import UserError
from rangeseg.common.streams import cores
from rangeseg.common.text import table

CHECKOUT = Path(__file__).resolve().parent.parent
SECONDS = 520
# In their order. Each part may take this share of the time that is left when it starts.
PARTS = {
    "large": 0.3,
    "nuscenes": 0.25,
    "res": 0.25,
    "baseline": 0.3,
    "tests": 0.5,
    "large-compiled": 0.7,
    "res-compiled": 0.8,
    "baseline-compiled": 1.0,
}
RES_GOALS = {"training": 2.5, "labelling": 3.0}
BUSY_GOAL, EPOCH_GOAL = 0.9, 20
LOG_LINES = 40  # of a part that has failed


@dataclass
class Report:
    """All that the parts have found so far."""

    heading: str
    small: bool  # then the figures mean nothing, and are not held against the goals
    timings: dict[str, dict[str, Any]] = field(default_factory=dict)
    findings: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        rows = [
            (part, *(f"{rates[case]:.1f}" if case in rates else "-" for case in CASES))
            for part, rates in self.timings.items()
        ]
        sections = [self.heading, table(("scans/s", *CASES), rows)]
        sections.append("\n".join([*([] if self.small else self.goals()), *self.findings]))
        return "\n\n".join([*sections, *self.failures])

    def goals(self) -> list[str]:
        """Every ratio is to the baseline as it is usually run, without the compiler."""
        lines, plain, size = [], self.timings.get("baseline", {}), FULL["large"]
        for part, rates in self.timings.items():
            if part.startswith("large") and "validation" in rates:
                training = size.train_scans / rates["training"]
                validation = size.valid_scans / rates["validation"]
                lines.append(
                    f"{part}: an epoch of SemanticKITTI's size takes {training:.1f} s and "
                    f"{validation:.1f} s to validate (goal on an H100: {EPOCH_GOAL} s in all)"
                )
            if part.startswith("res"):
                lines += [
                    f"{part}: {case} is {rates[case] / plain[case]:.2f} times as fast as the "
                    f"plain baseline (goal {goal})"
                    for case, goal in RES_GOALS.items()
                    if case in rates and case in plain
                ]
            if "busy" in rates:
                lines.append(f"{part}: the GPU is busy {rates['busy']:.0%} (goal {BUSY_GOAL:.0%})")
        return lines

    def with_profiles(self) -> str:
        profiles = (
            f"The costliest operations of {part}:\n{rates['profile']}"
            for part, rates in self.timings.items()
            if "profile" in rates
        )
        return "\n\n".join([str(self), *profiles]) + "\n"


def run(arguments: list[object], log: Path, seconds: float) -> str:
    """Run a module of the checkout. Gives "passed", "failed" or "out of time"."""
    command = [sys.executable, "-m", *map(str, arguments)]
    with log.open("w") as file:
        process = subprocess.Popen(command, cwd=CHECKOUT, stdout=file, stderr=file, text=True)
        try:
            return "failed" if process.wait(max(seconds, 1)) else "passed"
        except subprocess.TimeoutExpired:
            kill_tree(process)
            return "out of time"


def arguments_of(part: str, scratch: Path, flags: argparse.Namespace) -> list[object]:
    """Return the module and the flags that do that part."""
    if part == "tests":
        return ["pytest", "-q", "-p", "no:cacheprovider", "tests/test_gpu.py"]
    if part == "nuscenes":
        root = flags.data
        if not (root / "sequences").is_dir():
            subprocess.run([sys.executable, root / "unpack.py", scratch / "unpacked"], check=True)
            root = scratch / "unpacked"
        arguments = ["rangeseg", "train", "-c", "large", "-d", root / "data.yaml"]
        arguments += ["-l", scratch, "-n", part, "--device", flags.device, "--devices", 1]
        shortened = ["--set", *SMALL, "train.max_epochs=1", "train.epoch_steps=2"]
        return arguments + (shortened if flags.small else [])
    name, _, compiled = part.partition("-")
    side = ["baseline", "res"] if name == "baseline" else ["product", name]
    options = ["--compile"] * bool(compiled) + ["--small"] * flags.small
    return [
        "benchmarks.gpu_sides",
        *side,
        scratch,
        flags.device,
        scratch / f"{part}.json",
        *options,
    ]


def do_part(
    part: str, seconds: float, scratch: Path, flags: argparse.Namespace, report: Report
) -> bool:
    """Enter what the part finds into the report. Returns false if it has failed."""
    log, timings = scratch / f"{part}.log", scratch / f"{part}.json"
    arguments = arguments_of(part, scratch, flags)
    began = time.monotonic()
    end = run(arguments, log, seconds)
    lines = log.read_text().strip().splitlines()
    if timings.exists():
        report.timings[part] = json.loads(timings.read_text())
    if end != "passed":
        report.failures.append("\n".join([f"{part}: {end}", *lines[-LOG_LINES:]]))
    elif part == "tests":
        report.findings.append(f"GPU tests: {lines[-1]}")
    elif part == "nuscenes":
        last = json.loads((scratch / part / "metrics.jsonl").read_text().splitlines()[-1])
        score = fmean(last["valid_class_iou"][name] for name in TEN_CLASSES)
        report.findings.append(
            f"large on nuscenes-199: mIoU-10 {score:.3f} after {last['step']:,} steps and "
            f"{time.monotonic() - began:.0f} s"
        )
    return end == "passed"


def main() -> int:
    deadline = time.monotonic() + SECONDS
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", default="cuda", help="cuda, cuda:N, or cpu, which implies --small")
    add("--data", type=Path, help="the folder nuscenes-199, packed or not, to train `large` on")
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    add("--small", action="store_true", help="a tiny size, which only checks this script")
    add("-o", "--output", type=Path, help="for report.txt; default: a new logs/gpu-benchmark*")
    flags = parser.parse_args()
    try:
        compute = choose_compute("auto", flags.device)
    except UserError as error:
        parser.error(str(error))
    flags.small |= not compute.on_gpu
    if flags.data:
        places = (flags.data.resolve(), flags.data.resolve() / "nuscenes-199")
        if not (found := [place for place in places if (place / "data.yaml").is_file()]):
            parser.error(f"--data {flags.data} is not nuscenes-199: it holds no data.yaml.")
        flags.data = found[0]
    path = (flags.output or files.unused(Path("logs/gpu-benchmark"))) / "report.txt"
    if path.exists():
        parser.error(f"{path} exists already. Choose another -o.")

    heading = f"{compute}, {cores()} cores, torch {torch.__version__}\n"
    heading += "Times are for simulated scans, which are read anew each time, from the page cache."
    if flags.small:
        heading += "\nA small size, traced but not compiled: this checks the code only."
    report, passed = Report(heading, flags.small), True
    with tempfile.TemporaryDirectory() as folder:
        write_scans(Path(folder), flags.small)
        for part, share in PARTS.items():
            if part in flags.parts and (flags.data or part != "nuscenes"):
                print(f"running {part}", flush=True)
                seconds = share * (deadline - time.monotonic())
                passed &= do_part(part, seconds, Path(folder), flags, report)
                files.write(path, report.with_profiles())
    print(f"{report}\n\nThis and the profiles are in {path}")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
