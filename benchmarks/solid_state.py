"""Scores `init`'s image for a solid-state sensor against a sweep of sizes, on simulated streets.

The sensor draws a rosette that does not repeat. For each size, `small` is trained and then labels
the validation scans. Runs go side by side, and the labelling is timed afterwards, alone.
"""

import argparse
import json
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean, median
from time import perf_counter

import numpy as np
import torch

from benchmarks.runs import rangeseg
from rangeseg import Segmenter
from rangeseg.common.streams import cores
from rangeseg.common.text import table
from rangeseg.config.load import load_config
from rangeseg.dataset.simulate.rays import distances
from rangeseg.dataset.simulate.streets import Street

SCANS = {"train": range(24), "val": range(100, 116)}
RAYS, LASERS, HEIGHT = 24_000, 6, 1.7


def rosette_scan(seed: int, radius: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the points (N, 4) and labels of a street, in a round view of `radius` degrees."""
    rng = np.random.default_rng(seed)
    turn = 2 * np.pi * (np.arange(RAYS) / RAYS + rng.random())
    place = radius / 2 * (np.exp(12.16j * turn) + np.exp(-7.77j * turn))
    left, up = np.radians([place.real, place.imag + 0.3 * (np.arange(RAYS) % LASERS)])
    rays = np.column_stack([np.cos(up) * np.cos(left), np.cos(up) * np.sin(left), np.sin(up)])
    solids = Street(rng, hard=True).solids
    ranges = np.array([distances(solid, np.array([0, 0, HEIGHT]), rays) for solid in solids])
    seen = ranges.min(0) < 80
    hit, count = ranges.argmin(0)[seen], seen.sum()
    xyz = rays[seen] * (ranges.min(0)[seen] + rng.normal(0, 0.02, count))[:, None]
    intensity = np.array([solid.intensity for solid in solids])[hit] + rng.normal(0, 0.05, count)
    labels = np.array([solid.label for solid in solids], np.uint32)[hit]
    return np.column_stack([xyz, intensity]).astype(np.float32), labels


def write_scans(root: Path, radius: float) -> None:
    for split, seeds in SCANS.items():
        for seed in seeds:
            for kind, values in zip(("points", "labels"), rosette_scan(seed, radius), strict=True):
                (root / split / kind).mkdir(parents=True, exist_ok=True)
                np.save(root / split / kind / f"{seed}.npy", values)


def trained(output: Path, size: tuple[int, int], seed: int, steps: int) -> tuple[Path, float]:
    run = output / f"{size[0]}x{size[1]}-{steps}-steps-seed{seed}"
    settings = [f"dataset.sensor.img_prop={{height: {size[0]}, width: {size[1]}}}"]
    settings += ["dataset.sensor={img_means: [], img_stds: []}", f"train.seed={seed}"]
    settings += [f"train={{workers: 0, max_epochs: 1, epoch_steps: {steps}}}"]
    files = ["-c", output / "own/arch.yaml", "-d", output / "own/data.yaml"]
    if not (run / "best.pt").exists():
        rangeseg("train", *files, "-l", output, "-n", run.name, "--set", *settings)
    return run, json.loads((run / "metrics.jsonl").read_text())["valid_iou_present"]


def milliseconds(run: Path, scans: list[np.ndarray]) -> float:
    label, times = Segmenter.load(run, device="cpu"), []
    for scan in scans * 2:
        began = perf_counter()
        label(scan)
        times.append(perf_counter() - began)
    return 1000 * median(times[len(scans) :])  # the first turn only warms up


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("-o", "--output", type=lambda text: Path(text).resolve(), default="logs/solid-state")
    add("--radius", type=float, default=35, help="of the view, in degrees")
    add("--factors", type=float, nargs="+", default=[0.25, 0.5, 2, 4], help="on init's pixels")
    add("--seeds", nargs="+", type=int, default=[0, 1])
    add("--steps", type=int, default=400)
    flags = parser.parse_args()
    output = flags.output
    if not (output / "own").exists():
        write_scans(output / "scans", flags.radius)
        rangeseg("init", output / "scans", "-o", output / "own")
    chosen = load_config(output / "own/arch.yaml", output / "own/data.yaml").sensor.img_prop

    runs = {}
    with ThreadPoolExecutor(cores()) as pool:
        for factor in sorted({1, *flags.factors}):
            height, width = (round(n * math.sqrt(factor)) for n in (chosen.height, chosen.width))
            name = f"{height} x {width}{' (init)' if factor == 1 else ''}"
            jobs = [(output, (height, width), seed, flags.steps) for seed in flags.seeds]
            runs[name] = [pool.submit(trained, *job) for job in jobs]

    torch.set_num_threads(1)
    scans, rows = list(map(np.load, output.glob("scans/val/points/*"))), []
    for name, jobs in runs.items():
        folders, scores = zip(*(job.result() for job in jobs), strict=True)
        by_seed = ", ".join(f"{score:.3f}" for score in scores)
        rows.append(
            (name, f"{fmean(scores):.3f}", by_seed, f"{milliseconds(folders[0], scans):.1f}")
        )
    print(table(("image", "mIoU", "by seed", "ms for a scan"), rows))


if __name__ == "__main__":
    main()
