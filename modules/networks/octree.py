"""Sorts the pixels' points into voxels of several sizes, and finds each voxel's neighbours.

Only the voxels that hold a point get a row. The largest ones are found axis by axis: one table has
the images' horizontal planes, each plane that holds a point has a table of its lines, and each such
line one of its voxels. A voxel is then halved along every axis into eight slots, which are the
table of the next level (as in O-CNN, Wang et al. 2017). So all is done by lookups, with no sort and
no compiled extension.

Row 0 of every level stands for empty space. Any rows after the last voxel are copies of it.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rangeseg.common.device import constant, kept_on_device
from rangeseg.common.exportable import exporting, finite, look_up

LEVELS = 4
SLOTS, NEIGHBOURS = 8, 27
# The slots of a table along one axis. They reach 4,088 of the finest voxels to either side of the
# sensor, which is 1.2 km with `large`. A point beyond that has no voxel.
AXIS_SLOTS = 1024
SLOT_STRIDES = (4, 2, 1)
# From a voxel to its neighbours and itself. The reverse of this order gives the opposite steps.
STEPS = np.array(list(product((-1, 0, 1), repeat=3)))
# Where those steps lead from each slot (8, 27), among the 27 x 8 slots round its parent.
_REACHED = np.array(list(product((0, 1), repeat=3)))[:, None] + STEPS
STEPS_IN_SLOTS = ((_REACHED // 2 + 1) @ (9, 3, 1) * SLOTS + _REACHED % 2 @ SLOT_STRIDES).tolist()
# Rounded coordinates would else often lie on a border, where two devices may disagree.
OFF_THE_BORDERS = 0.3183
# A CPU compiles its matrix products anew for each shape, so the rows come in multiples of this.
ROW_BLOCK = 128
# `torch.arange`, whose results are kept and must not be changed.
counting = kept_on_device(torch.arange)


class Level(NamedTuple):
    """The M rows of one size of voxels. The level below has m rows; at first, they are pixels."""

    neighbours: Tensor  # (M, 27); (M, 0) in the finest level, unless they are asked for
    children: Tensor  # (M * 8,): the row of the level below that fills each slot, or 0
    slots: Tensor  # (m,): the slot that each row of the level below fills, or 0
    parents: Tensor  # (m,): the row that holds each row of the level below


def octree(
    xyz: Tensor,
    occupied: Tensor,
    room: Sequence[float] | None = None,
    *,
    across_finest: bool = False,
) -> tuple[list[Level], list[int]]:
    """Return the levels, finest first, of points (3, B, n) in units of the finest voxel.

    `occupied` (B, n) is 1 for a point and else 0. Pixel i of all B * n is row i + 1 of the level
    below the finest, and of several pixels in one slot the last fills it.

    The second result is the number of rows of the planes, of the lines and of each level, largest
    first. `room` fixes these as shares of the pixels, so that a GPU need not report how many it
    has found. Voxels beyond that count as empty space.
    """
    (x, y, z), in_parent, in_reach = _slots_of(xyz)
    # Rows go by height first, so that the highest voxels, which hold few points, lack room first.
    images = len(occupied)
    planes = counting(images, device=xyz.device)[:, None].add(z.view(images, -1), alpha=images)
    # All begins with row 0 for empty space, and row 1 for every point.
    rows = (occupied.flatten() * in_reach).int()
    neighbours = counting(2, device=xyz.device)[:, None]
    levels: list[Level] = []
    sizes: list[int] = []

    def split(slot: Tensor, count: int, block: int) -> tuple[Tensor, Tensor, Tensor]:
        """Split each row into `count` slots, and number those that a pixel has as its `slot`."""
        places = slot.add(rows, alpha=count)
        limit = (int(room[len(sizes)] * len(places)) // block + 1) * block if room else None
        table, slots = _numbered(places, rows, neighbours.shape[0] * count, limit)
        sizes.append(slots.shape[0])
        if slots.is_cpu and not room and not exporting():
            slots = F.pad(slots, (0, -len(slots) % block))
        return look_up(table, places), table, slots

    for slot, step, block in ((planes.flatten(), images, 1), (y, 1, 1), (x, 1, ROW_BLOCK)):
        rows, table, slots = split(slot, AXIS_SLOTS * step, block)
        neighbours = _neighbours_along_axis(neighbours, table, slots, step)
    for level in reversed(range(1, LEVELS)):
        rows, table, slots = split(in_parent[level], SLOTS, ROW_BLOCK)
        levels.append(Level(_as_index(neighbours), _as_index(table), slots, slots // SLOTS))
        if level > 1 or across_finest:
            neighbours = _neighbours_of_children(table, levels[-1])
        else:
            neighbours = table.new_empty(slots.shape[0], 0)
    levels.append(_of_pixels(neighbours, rows.long(), in_parent[0]))
    return levels[::-1], sizes


def look_up_rows(table: Tensor, rows: Tensor) -> Tensor:
    """Return the `rows` (n,) of a `table` (M, C), as (n, C). A GPU passes no gradient back."""
    if torch.compiler.is_compiling() or not table.is_cuda or table[0].nbytes % 16:
        return table.index_select(0, rows)
    # Given one index, CUDA starts a block of threads for each row, which is slow for short ones.
    # Given two, it takes one thread for each element, and complex128 is the widest type.
    wide = table.contiguous().view(torch.complex128)
    return wide[rows[:, None], counting(wide.shape[1], device=table.device)].view(table.dtype)


def _as_index(rows: Tensor) -> Tensor:
    """Return the 32-bit `rows` in the type by which they are looked up fastest."""
    return rows if exporting() else rows.long()


def _slots_of(xyz: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the N points' slots (3, N) along the axes, and (LEVELS, N) in each level's voxel.

    The third result (N,) tells which points the tables reach, with all their neighbours.
    """
    scales = constant([2.0 ** (1 - level) for level in range(LEVELS + 1)], xyz)[:, None]
    voxels = ((finite(xyz).contiguous().flatten(1) + OFF_THE_BORDERS)[:, None] * scales).floor()
    x, y, z = voxels.unbind()
    # Both sums are linear, so the slot is what the finer voxel has beyond twice the coarser one.
    sums = z.add(y, alpha=SLOT_STRIDES[1]).add(x, alpha=SLOT_STRIDES[0])
    in_parent = sums[:-1].sub(sums[1:], alpha=2).clamp(0, SLOTS - 1).long()
    largest, middle = voxels[:, -1], AXIS_SLOTS // 2
    along_axes = (largest + middle).clamp(0, AXIS_SLOTS - 1).long()
    return along_axes, in_parent, largest.abs().amax(0) < middle - 1


def _numbered(
    places: Tensor, parents: Tensor, size: int, limit: int | None
) -> tuple[Tensor, Tensor]:
    """Give a row to each of the pixels' `places` (N,) in a table, unless their `parents` are 0.

    Return the table (size,) of each place's row, and the place (M,) of each row. M is the `limit`.
    """
    if exporting():  # ONNX allows an index twice only with a reduction
        taken = parents.new_zeros(size).scatter_reduce(0, places, parents, "amax")
    else:
        taken = parents.new_zeros(size).scatter_(0, places, parents)
    if limit is not None and exporting():  # which has no operator for a search
        counts = taken.sign().cumsum(0, dtype=torch.int32)
        table = counts * (taken.sign() * (counts < limit))
        own = torch.arange(size) * table.sign()
        return table, own.new_zeros(limit).scatter_reduce(0, table.long(), own, "amax")
    if limit is not None:
        rows = counting(limit, dtype=torch.int32, device=places.device)
        # A row's place is where the count reaches it. For padding, that is one beyond the table.
        slots = torch.searchsorted((taken > 0).cumsum(0, dtype=torch.int32), rows)
        return rows.new_zeros(size + 1).scatter_(0, slots, rows)[:size], slots % size
    slots = taken.nonzero()[:, 0]
    if exporting():  # this keeps all, but shows a runtime that the pixels bound their number
        slots = look_up(slots, (torch.arange(len(places)) < slots.shape[0]).nonzero()[:, 0])
    slots = F.pad(slots, (1, 0))
    rows = torch.arange(slots.shape[0], dtype=torch.int32, device=places.device)
    return taken.scatter_(0, slots, rows), slots


def _neighbours_along_axis(neighbours: Tensor, table: Tensor, slots: Tensor, step: int) -> Tensor:
    """Return the neighbours (m, 3 * k) of the rows in `slots` (m,), given their parents' (M, k).

    Along the axis, neighbours lie `step` slots apart.
    """
    count = AXIS_SLOTS * step
    beside_parent = neighbours.index_select(0, slots // count)[:, None]
    along = (slots[:, None, None] + constant([[-step], [0], [step]], slots)) % count
    return look_up(table, along.add(beside_parent, alpha=count)).flatten(1)


def _neighbours_of_children(table: Tensor, level: Level) -> Tensor:
    """Return the neighbours (m, 27) of the level below. They are children of this level's."""
    around = look_up_rows(table.view(-1, SLOTS), level.neighbours.flatten())
    steps = constant(STEPS_IN_SLOTS, table).index_select(0, level.slots % SLOTS)
    return look_up(around, steps.add(level.parents.int()[:, None], alpha=NEIGHBOURS * SLOTS))


def _of_pixels(neighbours: Tensor, voxels: Tensor, slot: Tensor) -> Level:
    """Return the finest level, given its `neighbours`, and each pixel's voxel and slot (N,)."""
    places = slot.add(voxels, alpha=SLOTS)
    rows = counting(1, len(places) + 1, device=places.device) * voxels.sign()
    children = places.new_zeros(neighbours.shape[0] * SLOTS)
    children.scatter_reduce_(0, places, rows, "amax")
    slots = places[:0]
    if torch.is_grad_enabled():  # nothing but the gradient reads them
        # Row 0 gets any empty slot, and its gradient is thrown away.
        slots = rows.new_zeros(len(rows) + 1)
        slots.scatter_(0, children, torch.arange(len(children), device=rows.device))
    return Level(_as_index(neighbours), children, slots, voxels)
