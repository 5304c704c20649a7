"""Kill a run at random moments. It must end with the bits of the same run unbroken."""

import argparse
import contextlib
import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch

from rangeseg.dataset.simulate.streets import write_streets

# A checkpoint at every step, so that many kills land inside a write.
SETTINGS = [
    "network.channels=4",
    "train.batch_size=2",
    "train.workers=1",
    "logging.save_minutes=0.0001",
    "logging.report_steps=1",
    "dataset.sensor.img_prop={width: 64, height: 16}",
]


def kill_tree(process: "subprocess.Popen[str]") -> None:
    """By id: ranks and loader workers may have process groups of their own."""
    parent = psutil.Process(process.pid)
    for each in [parent, *parent.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            each.kill()
    process.wait()


def outcome(run: Path) -> tuple[list[bytes], list[dict[str, object]], list[str]]:
    weights = torch.load(run / "last.pt", weights_only=True)["state_dict"].values()
    rows = [
        json.loads(line) | {"train_seconds": 0}
        for line in (run / "metrics.jsonl").read_text().splitlines()
    ]
    steps = [
        line.partition(":")[0]
        for line in (run / "log.txt").read_text().splitlines()
        if ", batch " in line
    ]
    return [tensor.numpy().tobytes() for tensor in weights], rows, steps


def survive(folder: Path, kills: int, ranks: int = 1, seed: int = 0) -> bool:
    data, luck = write_streets(folder / "scans", 6, 2, columns=128), random.Random(seed)

    def start(name: str, epochs: int) -> "subprocess.Popen[str]":
        flags = ["-c", "res", "-d", str(data), "-l", str(folder), "-n", name, "--resume", "auto"]
        flags += ["--devices", str(ranks), "--set", *SETTINGS, f"train.max_epochs={epochs}"]
        return subprocess.Popen(
            [sys.executable, "-m", "rangeseg", "train", *flags],
            stdout=subprocess.PIPE,
            text=True,
            cwd=Path(__file__).parent.parent,
            env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        )

    startup = 0.0
    for kill in range(kills):
        process, began = start("killed", 10_000), time.monotonic()
        assert process.stdout
        if startup and luck.random() < 0.2:
            time.sleep(luck.uniform(0.7, 1) * startup)  # while it opens the run
        else:
            process.stdout.readline()
            startup = time.monotonic() - began
            time.sleep(luck.uniform(0, 1))
        if process.poll() is not None:
            print(f"the run could not go on after {kill} kills")
            return False
        kill_tree(process)
    epochs = len((folder / "killed/metrics.jsonl").read_text().splitlines()) + 2
    for name in ("killed", "whole"):
        start(name, epochs).communicate()
    same = outcome(folder / "killed") == outcome(folder / "whole")
    verdict = "equal" if same else "DIFFER"
    print(f"{kills} kills over {epochs} epochs: weights, scores and logged steps {verdict}")
    return same


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder for the scans and the two runs")
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--ranks", type=int, default=1)
    options = parser.parse_args()
    sys.exit(not survive(options.folder.resolve(), options.kills, options.ranks))
