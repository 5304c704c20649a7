"""Each class's IoU after a given time on one thread, for presets of this tree and of others.

A recipe is PRESET, or TREE:PRESET for another working tree. On kitti-90 it is scored on the test
places, and on nuscenes-199 on drive 6. The runs go side by side, one on each core.
A run that is finished is not repeated, so the same command continues after an interruption.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import accuracy, objects, steps
from benchmarks.accuracy import CHECKOUT
from rangeseg.common.streams import cores


def measure(name: str, flags: argparse.Namespace) -> str:
    data_set, root = objects.SETS[name], accuracy.unpacked(name, flags.data, flags.output)
    length: list[object] = ["--minutes", flags.minutes]
    if flags.steps:
        length = ["--set", "train.max_epochs=1", f"train.epoch_steps={flags.steps}"]
    jobs = {}
    with ThreadPoolExecutor(cores()) as pool:
        for recipe in flags.recipes:
            folder, _, preset = recipe.rpartition(":")
            tree = Path(folder).resolve() if folder else CHECKOUT
            for seed in flags.seeds:
                settings = data_set.settings(data_set.folds[-1], seed)
                arguments = ["-c", preset, *steps.data_flags(root), *length, "--set", *settings]
                title = f"{tree.name} {preset}" if folder else preset
                how_long = f"{flags.steps}-steps" if flags.steps else f"{flags.minutes}-minutes"
                run = flags.output / f"{name}-{title.replace(' ', '-')}-{how_long}-seed{seed}"
                jobs[f"{title}, seed {seed}"] = [pool.submit(objects.trained, tree, run, arguments)]
    return objects.scores(name, jobs)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("recipes", nargs="+", metavar="[TREE:]PRESET")
    add("--data", type=Path, default=accuracy.DATA, help="holds the data sets")
    add("-o", "--output", type=Path, default=Path("logs/timed"))
    add("--sets", nargs="+", choices=objects.SETS, default=list(objects.SETS))
    add("--seeds", nargs="+", type=int, default=[0, 1])
    add("--minutes", type=int, default=30)
    add("--steps", type=int, help="in the place of --minutes")
    flags = parser.parse_args()
    flags.data, flags.output = flags.data.resolve(), flags.output.resolve()
    flags.output.mkdir(parents=True, exist_ok=True)
    for name in flags.sets:
        print(measure(name, flags), flush=True)


if __name__ == "__main__":
    main()
