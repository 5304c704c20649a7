"""Each class's IoU after a given time on one thread, for presets of this tree and of others.

A recipe is PRESET, or TREE:PRESET for another working tree. On kitti-90 it is scored on the test
places, and on nuscenes-199 on drive 6. First the recipes' steps are timed alone, in turns, and each
then gets as many as fit into the time. So the runs can go side by side, whatever else computes.
A run that is finished is not repeated, so the same command continues after an interruption.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

from benchmarks import runs, steps
from benchmarks.runs import SETS
from benchmarks.steps import Recipe
from rangeseg.common.streams import cores
from rangeseg.config.load import load_config


def schedule_in_one_epoch(recipe: Recipe) -> list[str]:
    """Return the values of `--set` that shrink CENet's schedule, which counts in epochs."""
    arch = load_config(recipe.preset, "semantic-kitti").arch
    if arch.optimizer.schedule != "cosine":
        return []
    cosine, epochs = arch.optimizer.cosine, arch.train.max_epochs
    keys = ("first_cycle", "warmup_epochs")
    return [f"optimizer.cosine.{key}={getattr(cosine, key) / epochs}" for key in keys]


def measure(name: str, flags: argparse.Namespace) -> str:
    data_set, root = SETS[name], runs.unpacked(name, flags.data, flags.output)
    counts = dict.fromkeys(flags.recipes, flags.steps)
    if not flags.steps:
        rates = steps.kept_rates(flags.recipes, root, flags.turns, flags.output)
        counts = {recipe: round(60 * flags.minutes * rate) for recipe, rate in rates.items()}
    jobs = {}
    with ThreadPoolExecutor(cores()) as pool:
        for (recipe, count), seed in product(counts.items(), flags.seeds):
            settings = [*data_set.settings(data_set.folds[-1], seed), *runs.length(count)]
            settings += schedule_in_one_epoch(recipe)
            arguments = ["-c", recipe.preset, *steps.data_flags(root), "--set", *settings]
            run = flags.output / f"{name}-{recipe}-{count}-steps-seed{seed}"
            job = pool.submit(runs.trained, run, arguments, recipe.tree)
            jobs[f"{recipe}, seed {seed}"] = [job]
    return runs.scores(name, jobs)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("recipes", nargs="+", type=Recipe.named, metavar="[TREE:]PRESET")
    add("--data", type=Path, default=runs.DATA, help="holds the data sets")
    add("-o", "--output", type=Path, default=Path("logs/timed"))
    add("--sets", nargs="+", choices=SETS, default=list(SETS))
    add("--seeds", nargs="+", type=int, default=[0, 1])
    add("--minutes", type=int, default=30)
    add("--steps", type=int, help="in the place of --minutes")
    add("--turns", type=int, default=3, help="of timing the steps")
    flags = parser.parse_args()
    flags.data, flags.output = flags.data.resolve(), flags.output.resolve()
    flags.output.mkdir(parents=True, exist_ok=True)
    for name in flags.sets:
        print(measure(name, flags), flush=True)


if __name__ == "__main__":
    main()
