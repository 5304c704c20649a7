"""A scan as voxels of a few points each, with its ground and its objects."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from typing_extensions import Self

from rangeseg.dataset.geometry import connected, distinct, heights_above_ground, sums_by, voxel_keys

VOXEL = 0.2
GROUND_THICKNESS = 0.15
# Voxels are one object if they lie in boxes of this size that touch. Beams lie far apart in z.
OBJECT_BOX = np.array([[0.3], [0.3], [0.6]])
NO_OBJECT = -1


@dataclass(frozen=True)
class Objects:
    """K clusters of a frame's M voxels. All fields but `of_voxel` have a value for each cluster."""

    of_voxel: np.ndarray  # (M,), and NO_OBJECT for the ground
    sizes: np.ndarray  # in voxels
    centres: np.ndarray  # (3, K): of their bounding boxes
    lengths: np.ndarray  # the diagonals of their bounding boxes, from above
    bottoms: np.ndarray  # above the ground
    tops: np.ndarray

    def means(self, values: np.ndarray) -> np.ndarray:
        """Average the voxels' `values` (M, C) over each object, as (K + 1, C).

        The last row is 0, so that indexing with `of_voxel` gives 0 for the ground.
        """
        count = len(self.sizes)
        means = sums_by(self.of_voxel % (count + 1), values, count + 1)
        means[:count] /= self.sizes[:, None]
        means[count] = 0
        return means


@dataclass(frozen=True)
class Frame:
    """A scan of N points, whose n valid ones lie in M voxels. No voxel is partly ground."""

    xyz: np.ndarray  # (3, M): the means of their points, levelled
    heights: np.ndarray  # (M,): above the ground
    ground: np.ndarray  # (M,): a mask
    sizes: np.ndarray  # (M,): in points
    valid: np.ndarray  # (N,)
    voxel_of: np.ndarray  # (n,)

    @classmethod
    def of(cls, xyz: np.ndarray, valid: np.ndarray) -> Self:
        """Voxelise a scan's upright points (3, n). The mask `valid` (N,) says which those are."""
        heights = heights_above_ground(xyz)
        keys, voxel_of = distinct(2 * voxel_keys(xyz / VOXEL) + (heights < GROUND_THICKNESS))
        sizes = np.bincount(voxel_of).astype(np.int32)
        sums = np.stack([np.bincount(voxel_of, values, len(keys)) for values in (*xyz, heights)])
        means = (sums / sizes).astype(np.float32)
        # A view of `valid` would keep its tensor alive while the frame waits in a window.
        return cls(means[:3], means[3], keys % 2 == 1, sizes, valid.copy(), voxel_of)

    def __len__(self) -> int:
        return len(self.sizes)

    @cached_property
    def objects(self) -> Objects:
        """The clusters of the voxels that are not ground."""
        standing, of_voxel = np.flatnonzero(~self.ground), np.full(len(self), NO_OBJECT, np.int32)
        of_voxel[standing] = clusters = connected(self.xyz.take(standing, 1) / OBJECT_BOX)
        sizes, in_order = np.bincount(clusters), standing[np.argsort(clusters, kind="stable")]
        values, starts = np.vstack([self.xyz, self.heights])[:, in_order], sizes.cumsum() - sizes
        low, high = (extreme.reduceat(values, starts, 1) for extreme in (np.minimum, np.maximum))
        lengths = np.hypot(*(high - low)[:2])
        return Objects(of_voxel, sizes, (low + high)[:3] / 2, lengths, low[3], high[3])

    def shares(self, classes: np.ndarray, count: int, weights: np.ndarray) -> np.ndarray:
        """Return a weighted histogram (M, count) of the classes in each voxel, over its size.

        The scan's points have `classes` (N,), and `weights` (N,) from 0 to 1.
        """
        counted = np.flatnonzero(weights[self.valid])
        voxels, slots = self.voxel_of[counted], np.flatnonzero(self.valid)[counted]
        shares = np.zeros(len(self) * count, np.float32)
        parts = (weights[slots] / self.sizes[voxels]).astype(np.float32)
        np.add.at(shares, voxels.astype(np.int64) * count + classes[slots], parts)
        return shares.reshape(len(self), count)


def class_prior(counts: np.ndarray, power: float) -> np.ndarray:
    """Return a prior (bands, C) of each class, given an object's size or a voxel's height.

    It is the share of the class's voxel `counts` (bands, C) that falls into each bin, to a `power`.
    So a class is not penalised for being rare.
    """
    return ((counts + 1) / (counts + 1).sum(0)).astype(np.float32) ** power
