"""The epoch plan: which scan goes into which step, as a pure function of the seed and the epoch."""

import math
from dataclasses import dataclass

import numpy as np

from rangeseg.common.errors import UserError
from rangeseg.config.arch import Train

MAX_PADDED_BATCH = 256


@dataclass(frozen=True)
class MicroBatch:
    """The scans that one rank feeds the network at once. Only the first `real` enter the loss."""

    epoch: int
    positions: tuple[int, ...]  # in the epoch's order; each seeds its sample
    scans: tuple[int, ...]
    real: int
    weight: float  # its share of the step's loss
    is_padding: bool = False  # it only keeps this rank in step with the others


def balanced_chances(counts: np.ndarray, scored: np.ndarray) -> np.ndarray:
    """Return each scan's chance of being drawn, from its points of each class (scans, C).

    Half of the draws are uniform, so that no scan starves. The others pick a class, then a scan
    in proportion to its points of that class.
    """
    present = counts[:, scored][:, counts[:, scored].any(0)]
    by_class = (present / present.sum(0)).sum(1) + 1e-12
    return (by_class / by_class.sum() + 1 / len(counts)) / 2


class EpochPlan:
    """Deals an epoch's scans out to steps, ranks and passes."""

    def __init__(self, scans: int, config: Train, chances: np.ndarray | None = None) -> None:
        self.scans, self.config, self.chances = scans, config, chances
        if config.epoch_steps:
            self.samples = config.epoch_steps * config.batch_size
        elif config.last_batch == "drop":
            self.samples = scans - scans % config.batch_size
        else:
            self.samples = scans
        self.steps = math.ceil(self.samples / config.batch_size)

    def position(self, epoch: int, done: int) -> int:
        """Return the step in the learning rate's schedule after `done` steps of `epoch`."""
        return epoch * self.steps + min(done, self.steps)

    def order(self, epoch: int) -> np.ndarray:
        """Return the scans of an epoch in order. With `epoch_steps`, a pass may span two epochs."""
        if not self.config.epoch_steps:
            return self._one_pass(epoch)
        first, begun = divmod(epoch * self.samples, self.scans)
        passes = range(first, first + math.ceil((begun + self.samples) / self.scans))
        chain = np.concatenate([self._one_pass(number) for number in passes])
        return chain[begun : begun + self.samples]

    def _one_pass(self, number: int) -> np.ndarray:
        rng = np.random.default_rng([self.config.seed, number])
        if self.chances is None:
            return rng.permutation(self.scans)
        # Evenly spaced draws give each scan its expected number of turns, rounded up or down.
        draws = (np.arange(self.scans) + rng.random()) / self.scans
        return rng.permutation(np.searchsorted(self.chances.cumsum()[:-1], draws))

    def remaining(
        self, epoch: int, done: int, rank: int = 0, ranks: int = 1
    ) -> list[list[MicroBatch]]:
        """Return this rank's micro-batches for each step of the epoch after the first `done`.

        All ranks have equally many, whatever the sizes. One with no sample of its own gets a
        padding scan: a real scan of weight 0, since an image of zeros would spoil batch norm.
        """
        order, size = self.order(epoch), self.config.batch_size
        steps = []
        for start in range(done * size, self.samples, size):
            end = min(start + size, self.samples)
            padded = start + size if self.config.last_batch == "pad" else end
            # A short batch needs fewer passes: none consists of padding scans alone.
            each = min(self.config.accumulate, math.ceil((padded - start) / ranks))
            # Dealing the shares out in turn spreads an uneven batch evenly over the ranks.
            shares = np.array_split(np.arange(start, padded), ranks * each)[rank::ranks]
            micro_batches = []
            for share in shares:
                positions = tuple(share.tolist()) or (start,)
                real = int((share < end).sum())
                scans = tuple(int(order[p % len(order)]) for p in positions)
                weight = real / (end - start)
                micro_batches.append(
                    MicroBatch(epoch, positions, scans, real, weight, is_padding=not len(share))
                )
            steps.append(micro_batches)
        return steps

    def scans_of(self, epoch: int, step: int) -> list[int]:
        """Return the scans of one step of the epoch, over all ranks."""
        size = self.config.batch_size
        return self.order(epoch)[step * size : (step + 1) * size].tolist()


def check_accumulation(train: Train) -> None:
    if train.accumulate > train.batch_size:
        raise UserError(
            f"train.accumulate: a batch of {train.batch_size} cannot be split into "
            f"{train.accumulate} passes. Lower it, or raise train.batch_size, which counts "
            "them all."
        )


def check_last_batch(train: Train, scans: int) -> None:
    if train.epoch_steps:
        return  # every batch is full
    if train.last_batch == "drop" and scans < train.batch_size:
        raise UserError(
            f"train.last_batch: drop leaves nothing of {scans} scans at batch_size "
            f"{train.batch_size}. Use keep, or a smaller batch."
        )
    if train.last_batch == "pad" and train.batch_size > max(scans, MAX_PADDED_BATCH):
        raise UserError(
            f"train.last_batch: pad would repeat {scans} scans to fill a batch_size of "
            f"{train.batch_size:,}. Use keep, or a smaller batch."
        )
