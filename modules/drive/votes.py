"""Votes for classes in voxels, which can be added up and taken back without a rounding error."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rangeseg.dataset.geometry import distinct

# A tally's key is its voxel's, followed by so many bits for the class.
CLASS_BITS = 11
# A vote is one integer. Its upper bits hold its weight, and its lower ones its weight times its
# confidence, each in so many steps to a cell.
STEPS, LOWER_BITS = 1024, 26


def as_votes(weights: np.ndarray, sure: np.ndarray) -> np.ndarray:
    """Pack the `weights` (n,) of up to 1, and the parts of them that are `sure`, into votes."""
    upper, lower = (np.round(own * STEPS).astype(np.int64) for own in (weights, sure))
    return (upper << LOWER_BITS) + lower


class Tally(NamedTuple):
    """The sum of the votes for each voxel and class that has any, sorted by their keys."""

    keys: np.ndarray
    votes: np.ndarray

    @classmethod
    def empty(cls) -> "Tally":
        return cls(np.zeros(0, np.int64), np.zeros(0, np.int64))

    @classmethod
    def of(
        cls, voxels: np.ndarray, rows: np.ndarray, classes: np.ndarray, votes: np.ndarray
    ) -> "Tally":
        """Add up `votes` (n,) for `classes` (n,), in these `rows` of the sorted `voxels`."""
        pairs, pair_of = distinct((rows.astype(np.int64) << CLASS_BITS) + classes)
        rows, classes = np.divmod(pairs, 2**CLASS_BITS)
        totals = np.bincount(pair_of, votes).astype(np.int64)
        return cls((voxels[rows] << CLASS_BITS) + classes, totals)

    def plus(self, others: Sequence["Tally"]) -> "Tally":
        keys, votes = (np.concatenate(parts) for parts in zip(self, *others, strict=True))
        order = np.argsort(keys, kind="stable")  # which only merges the runs that are sorted
        keys = keys[order]
        lasts = np.flatnonzero(np.diff(keys, append=-1) != 0)
        totals = np.diff(votes[order].cumsum()[lasts], prepend=0)
        left = np.flatnonzero(totals != 0)
        return Tally(keys[lasts[left]], totals[left])

    def negated(self) -> "Tally":
        return Tally(self.keys, -self.votes)

    def shares(self, voxels: np.ndarray, count: int) -> np.ndarray:
        """Return each class's sure share (V, count) of all votes in each of the `voxels` (V,)."""
        firsts, ends = (np.searchsorted(self.keys, (voxels + i) << CLASS_BITS) for i in (0, 1))
        lengths = ends - firsts
        rows = np.repeat(np.arange(len(voxels)), lengths)
        entries = np.arange(len(rows)) + (ends - lengths.cumsum())[rows]
        votes = self.votes[entries]
        weights = np.bincount(rows, votes >> LOWER_BITS).clip(min=1)
        shares = np.zeros((len(voxels), count), np.float32)
        classes = self.keys[entries] & (2**CLASS_BITS - 1)
        shares[rows, classes] = (votes & (2**LOWER_BITS - 1)) / weights[rows]
        return shares
