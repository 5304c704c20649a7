"""A scan as cells of a few points each, with its ground and its objects."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from typing_extensions import Self

from rangeseg.dataset.geometry import (
    AXIS_BITS,
    FreeSpace,
    connected,
    distinct,
    heights_above_ground,
    sums_by,
    voxel_keys,
)
from rangeseg.dataset.image.cloud import Cloud
from rangeseg.dataset.poses.levelling import Levelling

CELL = 0.2
GROUND_THICKNESS = 0.15
# Cells of one object lie in voxels of this size that touch. They are tall, to span the beams' gaps.
OBJECT_VOXEL = (0.3, 0.3, 0.6)
# What is lower joins no two objects, or grass and kerbs would tie a person to the next bush.
LOW = 0.4
NO_OBJECT = -1


@dataclass(frozen=True)
class Objects:
    """K clusters of a frame's M cells. All but `of_cell` have a value for each of them."""

    of_cell: np.ndarray  # (M,), and NO_OBJECT for a cell that is in none
    sizes: np.ndarray  # in cells
    centres: np.ndarray  # (3, K): of their boxes
    lengths: np.ndarray  # the diagonals of their boxes, from above
    bottoms: np.ndarray  # above the ground
    tops: np.ndarray

    @classmethod
    def of(cls, frame: "Frame", of_cell: np.ndarray) -> Self:
        """Measure the clusters into which `of_cell` (M,) sorts the frame's cells."""
        cells = np.flatnonzero(of_cell != NO_OBJECT)
        cells = cells[np.argsort(of_cell[cells], kind="stable")]
        sizes = np.bincount(of_cell[cells])
        values, starts = np.vstack([frame.xyz, frame.heights])[:, cells], sizes.cumsum() - sizes
        low, high = (extreme.reduceat(values, starts, 1) for extreme in (np.minimum, np.maximum))
        lengths = np.hypot(*(high - low)[:2])
        return cls(of_cell, sizes, (low + high)[:3] / 2, lengths, low[3], high[3])

    def cells(self, number: int) -> np.ndarray:
        return np.flatnonzero(self.of_cell == number)

    def means(self, values: np.ndarray) -> np.ndarray:
        """Average `values` (M, C) over each object, as (K + 1, C). The last row is 0.

        So `of_cell` looks up each cell's row, and zeros for a cell that is in no object.
        """
        count = len(self.sizes)
        means = sums_by(self.of_cell % (count + 1), values, count + 1)
        means[:count] /= self.sizes[:, None]
        means[count] = 0
        return means


@dataclass(frozen=True)
class Frame:
    """A scan of N slots, whose n valid points lie in M cells. No cell is partly ground."""

    xyz: np.ndarray  # (3, M): the means of their points, levelled
    heights: np.ndarray  # (M,): above the ground
    ground: np.ndarray  # (M,)
    sizes: np.ndarray  # (M,): in points
    valid: np.ndarray  # (N,)
    cell_of: np.ndarray  # (n,)

    @classmethod
    def of(cls, cloud: Cloud, levelling: Levelling) -> Self:
        xyz = levelling.points(cloud)
        heights = heights_above_ground(xyz)
        keys = 2 * voxel_keys(xyz / CELL) + (heights < GROUND_THICKNESS)
        keys, cell_of = distinct(keys)
        sizes = np.bincount(cell_of).astype(np.int32)
        sums = np.stack([np.bincount(cell_of, values, len(keys)) for values in (*xyz, heights)])
        means = (sums / sizes).astype(np.float32)
        cell_of = cell_of.astype(np.min_scalar_type(len(keys)))  # many frames wait in a window
        valid = cloud.valid.numpy().copy()  # a view would keep the tensor alive
        return cls(means[:3], means[3], keys % 2 == 1, sizes, valid, cell_of)

    def __len__(self) -> int:
        return len(self.sizes)

    @cached_property
    def objects(self) -> Objects:
        """The clusters of the cells above `LOW`, each with the low cells right under it."""
        voxels, of_cell = self.xyz / np.c_[[*OBJECT_VOXEL]], np.full(len(self), NO_OBJECT, np.int32)
        high = np.flatnonzero(~self.ground & (self.heights > LOW))
        of_cell[high] = connected(voxels.take(high, 1))

        column_of = voxel_keys(voxels) >> AXIS_BITS
        above = high[self.heights[high] < LOW + OBJECT_VOXEL[2]]
        columns, first = np.unique(column_of[above], return_index=True)
        low = np.flatnonzero(~self.ground & (self.heights <= LOW))
        low = low[np.isin(column_of[low], columns)]
        of_cell[low] = of_cell[above[first]][np.searchsorted(columns, column_of[low])]
        return Objects.of(self, of_cell)

    @cached_property
    def free_space(self) -> FreeSpace:
        return FreeSpace(self.xyz)

    def shares(self, classes: np.ndarray, count: int) -> np.ndarray:
        """Return the share (M, count) of each cell's points that has each of the classes (N,)."""
        places = self.cell_of.astype(np.int64) * count + classes[self.valid]
        counts = np.bincount(places, minlength=len(self) * count).reshape(len(self), count)
        return (counts / self.sizes[:, None]).astype(np.float32)

    def to_points(self, values: np.ndarray, elsewhere: float) -> np.ndarray:
        """Give each of the N slots its cell's value of `values` (M,), or else `elsewhere`."""
        of_slots = np.full(len(self.valid), elsewhere, values.dtype)
        of_slots[self.valid] = values[self.cell_of]
        return of_slots
