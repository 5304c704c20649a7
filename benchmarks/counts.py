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

import psutil

from benchmarks.checkouts import CHECKOUT, KITTI_90_SPLIT, answer_of, with_trainer
from rangeseg.common.text import table
from rangeseg.modules.training.trainer import Trainer

STAND_IN = CHECKOUT / "tests/stand_in/stand_in_device.py"
PRESETS = ("large", "res", "small")
LOADED_STEPS = 40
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
        "operators": dict(by_operator.most_common()),
    }


def count_step(trainer: Trainer) -> dict[str, Any]:
    """Count the second step, from what the loader hands over to the updated weights."""
    from stand_in_device import recording

    steps = trainer.remaining_steps()
    trainer.step(next(steps))
    loaded = next(steps)
    with recording() as launches:
        trainer.step(loaded)
    return totals(launches)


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
    return with_trainer([*files, "--device", "cuda:0", "--set", *settings], count_all)


def count_all(trainer: Trainer) -> dict[str, Any]:
    return {
        "loader": measure_loader(trainer),
        "step": count_step(trainer),
        "validation": count_validation(trainer),
    }


def count_in(checkout: Path, preset: str, flags: argparse.Namespace) -> dict[str, Any]:
    arguments = [STAND_IN, "-m", "benchmarks.counts", flags.scans, "--inside", preset]
    return answer_of(checkout, arguments + (["--set", *flags.set] if flags.set else []))


def figures(counts: dict[str, Any]) -> dict[str, str]:
    step, validation, loader = counts["step"], counts["validation"], counts["loader"]
    return {
        "launches of a step": f"{step['launches']:,}",
        "its GFLOP": f"{step['gflop']:,.0f}",
        "launches for each GFLOP": f"{step['launches'] / step['gflop']:.2f}",
        "its traffic in the device's memory, GB": f"{step['traffic']:.1f}",
        "its waits for the device": str(step["waits"]),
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
