"""Train `starter` on simulated scans. The same command goes on after an interruption.

With `--scans 0` no scene is seen twice, which takes about ten workers for each trainer's core, or
for a GPU as many as there are. Otherwise the scans are simulated first, and kept in the folder.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

from benchmarks.starter.scans import Scans
from benchmarks.starter.training import recipe, train
from rangeseg.common.cpu import tune_allocator
from rangeseg.common.device import choose_compute, choose_device
from rangeseg.common.streams import progress
from rangeseg.config.load import Config
from rangeseg.dataset.classes import ClassMap
from rangeseg.modules.checkpoint import Checkpoint

SCANS = 3000
# Real streets have fewer of these than the simulated ones, so their logits are lowered.
PRIORS = {"person": -1.25, "bicyclist": -1.0, "truck": -1.5, "other-object": -1.5}


def published(trained: Checkpoint, config: Config, scans: int) -> Checkpoint:
    """Return the weights alone, in 16 bits, as those of a model that has seen so many sensors."""
    weights = {name: tensor.clone() for name, tensor in trained.weights.items()}
    for name, change in PRIORS.items():
        weights["semantic_output.bias"][ClassMap(config.data).names.index(name)] += change
    weights = {name: w.half() if w.is_floating_point() else w for name, w in weights.items()}
    facts = replace(trained.facts, config=config.plain(), profile={"sensors": scans})
    return Checkpoint(facts, weights, trained.width, None, None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="gets the scans, last.pt and starter.pt")
    parser.add_argument("--scans", type=int, default=SCANS, help="each with a sensor of its own")
    parser.add_argument("--workers", type=int, default=0, help="that build the batches")
    parser.add_argument("--device")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    flags = parser.parse_args()
    tune_allocator()

    scans, config = Scans(flags.folder / "scans", flags.scans), recipe(flags.set)
    scans.folder.mkdir(parents=True, exist_ok=True)
    if wanted := scans.all():
        with ProcessPoolExecutor() as pool:
            list(
                progress(
                    pool.map(scans.keep, *zip(*wanted, strict=True)), len(wanted), "simulating"
                )
            )
    compute = choose_compute(config.arch.train.precision, choose_device(flags.device))
    trained = train(scans, config, flags.folder / "last.pt", compute, flags.workers)
    seen = flags.scans or config.arch.train.epoch_steps
    published(trained, config, seen).save(flags.folder / "starter.pt")
    print(f"wrote {flags.folder / 'starter.pt'}, which belongs into config/")


if __name__ == "__main__":
    main()
