"""Each class's IoU under `small`, beside another working tree's `small` after the same CPU time.

The other tree trains for 1,500 steps on nuscenes-199 and for 1,000 on kitti-90. First both trees'
steps are timed alone, in turns, and this tree then gets as many as fit into the same time.
On nuscenes-199 each drive is left out once, and the confusion matrices are added up.
A run that is finished is not repeated, so the same command continues after an interruption.
"""

import argparse
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

from benchmarks import runs, steps
from benchmarks.checkouts import CHECKOUT
from benchmarks.runs import SETS
from benchmarks.steps import Recipe
from rangeseg.common.streams import cores

THEIR_STEPS = {"nuscenes-199": 1500, "kitti-90": 1000}


def measure(name: str, flags: argparse.Namespace) -> str:
    data_set, root = SETS[name], runs.unpacked(name, flags.data, flags.output)
    recipes = [Recipe(tree, "small") for tree in (flags.checkout, CHECKOUT)]
    rates = steps.kept_rates(recipes, root, flags.turns, flags.output)
    seconds, jobs = THEIR_STEPS[name] / rates[recipes[0]], defaultdict(list)
    with ThreadPoolExecutor(cores()) as pool:
        for recipe, seed, valid in product(recipes, flags.seeds, data_set.folds):
            count = round(seconds * rates[recipe])
            settings = [*data_set.settings(valid, seed), *runs.length(count)]
            arguments = ["-c", recipe.preset, *steps.data_flags(root), "--set", *settings]
            run = flags.output / f"{name}-{recipe}-{count}-steps-seed{seed}-{valid[0]}"
            job = pool.submit(runs.trained, run, arguments, recipe.tree)
            jobs[f"{recipe}, seed {seed}"].append(job)
    return runs.scores(name, jobs)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("checkout", type=Path, help="the other working tree")
    add("--data", type=Path, default=runs.DATA, help="holds the data sets")
    add("-o", "--output", type=Path, default=Path("logs/objects"))
    add("--sets", nargs="+", choices=SETS, default=list(SETS))
    add("--seeds", nargs="+", type=int, default=[0, 1])
    add("--turns", type=int, default=5, help="of timing the steps")
    flags = parser.parse_args()
    for name in ("checkout", "data", "output"):
        setattr(flags, name, getattr(flags, name).resolve())
    flags.output.mkdir(parents=True, exist_ok=True)
    for name in flags.sets:
        print(measure(name, flags), flush=True)


if __name__ == "__main__":
    main()
