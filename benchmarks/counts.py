"""Counts the work that training gives a GPU and its loader, on the stand-in device of the tests.

SCANS is a folder in SemanticKITTI's layout with the sequences 0 to 5, 7, 8 and 10. Each --checkout
is another working tree of rangeseg, whose counts are printed beside this one's. The stand-in
measures no time. The loader's CPU time is real, so keep the machine idle.
"""

import argparse
import json
from collections import Counter
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import torch

from benchmarks.checkouts import CHECKOUT, KITTI_90_SPLIT, answer_of, with_trainer
from rangeseg.common.text import table
from rangeseg.modules.configure import configure
from rangeseg.modules.networks import voxel_unet
from rangeseg.modules.training import devices
from rangeseg.modules.training.trainer import Trainer

STAND_IN = CHECKOUT / "tests/stand_in/stand_in_device.py"
PRESETS = ("large", "res", "small", "hardnet", "fid")
LOADED_STEPS = 40
VOXEL_EPOCHS = 16  # of those steps, since few steps drop any voxel
QUARTER = 64 * 512  # the pixels in a quarter of a 64-beam scan


def totals(launches: list[Any]) -> dict[str, Any]:
    """Sum up a recording of the stand-in device. Copies between host and device count too."""
    by_operator: Counter[str] = Counter()
    for launch in launches:
        by_operator[launch.name] += launch.launches
    return {
        "launches": by_operator.total(),
        "waits": sum(launch.kind.endswith("sync") for launch in launches),
        "pageable": sum(launch.kind == "h2d-pageable" for launch in launches),
        "gflop": sum(launch.flops for launch in launches) / 1e9,
        "traffic": sum(launch.bytes for launch in launches) / 1e9,
        "rows": sum(launch.rows for launch in launches),
        "operators": dict(by_operator.most_common()),
    }


def count_step(trainer: Trainer) -> dict[str, Any]:
    """Count the second step, from what the loader hands over to the updated weights."""
    from stand_in_device import recording

    steps = trainer.remaining_steps()
    trainer.step(next(steps))
    loaded = next(steps)
    torch.cuda.reset_peak_memory_stats()
    with recording() as launches:
        trainer.step(loaded)
    return totals(launches) | {"peak": torch.cuda.max_memory_allocated() / 1e9}


def count_voxels(trainer: Trainer, epochs: int) -> dict[str, list[int]]:
    """Count each level's `rows`, the voxels that are `kept` in them, and `all` that there are.

    The batches are those of later epochs, so the room was not measured on them.
    """
    network, plain = trainer.train_step.network, voxel_unet.octree
    counts = {name: torch.zeros(4, dtype=torch.long) for name in ("rows", "kept", "all")}

    def counting(xyz: torch.Tensor, occupied: torch.Tensor, room: Any, **_: Any) -> None:
        xyz, occupied = xyz.cpu(), occupied.cpu()
        for name, wanted in (("all", None), ("kept", room)):
            result = plain(xyz, occupied, wanted)
            levels = result[0] if isinstance(result, tuple) else result  # in 0.2.0, just those
            counts[name] += torch.stack([level.parents.max() for level in levels])
        counts["rows"] += torch.tensor([len(level.neighbours) for level in levels])

    for epoch in range(10, 10 + epochs):
        for passes in trainer.plan.remaining(epoch, 0):
            groups = voxel_unet.ColumnGroups(
                trainer.samples.batch(passes[0]).images, network.stride
            )
            with patch.object(voxel_unet, "octree", counting):
                network._octree(groups.nearest(), groups.any_occupied(), network.room)
    return {name: by_level.tolist() for name, by_level in counts.items()}


def count_validation(trainer: Trainer) -> dict[str, Any]:
    """Count a whole validation, with the frozen copy of the network that it begins with."""
    from stand_in_device import recording

    with recording() as launches:
        scans = trainer.validate().scans
    return totals(launches) | {"scans": scans}


def measure_loader(trainer: Trainer) -> dict[str, float]:
    """Return the workers' CPU seconds and the bytes that they read, for each pixel trained on."""

    def spent_after_an_epoch() -> tuple[float, int]:
        for _ in trainer.remaining_steps():
            pass
        workers = psutil.Process().children()
        seconds = sum(sum(worker.cpu_times()[:2]) for worker in workers)
        return seconds, sum(worker.io_counters().read_chars for worker in workers)

    seconds_before, read_before = spent_after_an_epoch()
    trainer.state.epoch += 1
    seconds, read = spent_after_an_epoch()

    shapes = []
    trainer.train_step.network.register_forward_pre_hook(lambda _, i: shapes.append(i[0].shape))
    trainer.step(next(trainer.remaining_steps()))
    pixels = trainer.plan.steps * sum(count * height * width for count, _, height, width in shapes)
    return {"seconds": (seconds - seconds_before) / pixels, "bytes": (read - read_before) / pixels}


def count_here(preset: str, flags: argparse.Namespace) -> dict[str, Any]:
    """Return all counts of a preset. This process must have the stand-in device."""
    settings = [KITTI_90_SPLIT, f"train.epoch_steps={LOADED_STEPS}", *flags.set]
    files = ["-c", preset, "-d", "semantic-kitti", "--root", flags.scans]
    counts = with_trainer([*files, "--device", "cuda:0", "--set", *settings], count_all)
    config = configure(preset, "semantic-kitti", settings)
    counts["gpus"] = devices.useful_gpus(config)
    if hasattr(devices, "StepCost"):
        counts["estimate"] = devices.StepCost(config, config.arch.train.batch_size).memory / 1e9
    return counts


def count_all(trainer: Trainer) -> dict[str, Any]:
    has_voxels = isinstance(trainer.train_step.network, voxel_unet.VoxelUNet)
    return {
        "voxels": count_voxels(trainer, VOXEL_EPOCHS) if has_voxels else None,
        "loader": measure_loader(trainer),
        "step": count_step(trainer),
        "validation": count_validation(trainer),
    }


def count_in(checkout: Path, preset: str, flags: argparse.Namespace) -> dict[str, Any]:
    arguments = [STAND_IN, "-m", "benchmarks.counts", flags.scans, "--inside", preset]
    return answer_of(checkout, arguments + (["--set", *flags.set] if flags.set else []))


def voxel_figures(voxels: dict[str, list[int]]) -> dict[str, str]:
    by_level = (1 - kept / rows for kept, rows in zip(voxels["kept"], voxels["rows"], strict=True))
    return {
        "padding among its voxel rows": f"{1 - sum(voxels['kept']) / sum(voxels['rows']):.1%}",
        "by level, finest first": ", ".join(f"{share:.0%}" for share in by_level),
        "voxels dropped": f"{1 - sum(voxels['kept']) / sum(voxels['all']):.3%}",
    }


def figures(counts: dict[str, Any]) -> dict[str, str]:
    step, validation, loader = counts["step"], counts["validation"], counts["loader"]
    estimate = counts.get("estimate")
    return {
        "launches of a step": f"{step['launches']:,}",
        "its GFLOP": f"{step['gflop']:,.0f}",
        "launches for each GFLOP": f"{step['launches'] / step['gflop']:.2f}",
        "its traffic in the device's memory, GB": f"{step['traffic']:.1f}",
        "its waits for the device": str(step["waits"]),
        "its rows that take a block of threads each": f"{step['rows']:,}",
        "its peak of tensors, GB": f"{step['peak']:.3f}",
        "the memory check's estimate, GB": f"{estimate:.3f}" if estimate else "",
        "GPUs taken by default": str(counts["gpus"]),
        **(voxel_figures(counts["voxels"]) if counts["voxels"] else {}),
        "launches for each validated scan": f"{validation['launches'] / validation['scans']:.0f}",
        "loader, CPU ms for 64 x 512 pixels": f"{loader['seconds'] * QUARTER * 1e3:.2f}",
        "loader, MB read for 64 x 512 pixels": f"{loader['bytes'] * QUARTER / 1e6:.2f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("scans", type=lambda text: Path(text).resolve(), metavar="SCANS")
    add("--checkout", type=Path, nargs="+", default=[])
    add("--presets", nargs="+", default=PRESETS)
    add("--set", nargs="+", default=[], metavar="KEY=VALUE")
    add("--operators", action="store_true", help="list the launches by operator too")
    add("--inside", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.inside:
        print(json.dumps(count_here(flags.inside, flags)))
        return
    checkouts = [*(path.resolve() for path in flags.checkout), CHECKOUT]
    for preset in flags.presets:
        counts = [count_in(checkout, preset, flags) for checkout in checkouts]
        columns = list(map(figures, counts))
        rows = [(name, *(column[name] for column in columns)) for name in columns[0]]
        print(table((preset, *(path.name for path in checkouts)), rows), end="\n\n", flush=True)
        if flags.operators:
            for part in ("step", "validation"):
                print(f"{part}: {counts[-1][part]['operators']}\n")


if __name__ == "__main__":
    main()
