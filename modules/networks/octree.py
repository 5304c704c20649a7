"""Sorts the pixels' points into voxels of several sizes, and finds each voxel's neighbours.

Only the voxels that hold a point get a row. The largest ones are found in a dense table, and each
is then halved along every axis into eight slots, which are the table of the next level (as in
O-CNN, Wang et al. 2017). So all is done by lookups, with no sort and no compiled extension.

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
# The dense table has 64 x 64 x 8 voxels, and wraps round. With `small` that is 230 x 230 x 19 m.
TABLE_SIZE, TABLE_STRIDES = 64 * 64 * 8, (64 * 8, 8, 1)
SLOT_STRIDES = (4, 2, 1)
# From a voxel to its neighbours and itself. The reverse of this order gives the opposite steps.
STEPS = np.array(list(product((-1, 0, 1), repeat=3)))
STEPS_IN_TABLE = (STEPS @ TABLE_STRIDES).tolist()
# Where those steps lead from each slot (8, 27), among the 27 x 8 slots round its parent.
_REACHED = np.array(list(product((0, 1), repeat=3)))[:, None] + STEPS
STEPS_IN_SLOTS = ((_REACHED // 2 + 1) @ (9, 3, 1) * SLOTS + _REACHED % 2 @ SLOT_STRIDES).tolist()
# Rounded coordinates would else often lie on a border, where two devices may disagree.
OFF_THE_BORDERS = 0.3183
# A CPU compiles its matrix products anew for each shape, so the rows come in multiples of this.
ROW_BLOCK = 128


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
) -> list[Level]:
    """Return the levels, finest first, of points (3, B, n) in units of the finest voxel.

    `occupied` (B, n) is 1 for a point and else 0. Pixel i of all B * n is row i + 1 of the level
    below the finest, and of several pixels in one slot the last fills it.

    `room` fixes each level's rows as a share of the pixels, so that a GPU need not report how many
    it has found. Voxels beyond that count as empty space.
    """
    in_table, in_parent = _places(xyz)
    pixels, filled = len(in_table), occupied.flatten().long()
    most = [None if room is None else _in_blocks(room[i] * pixels + 1) for i in range(LEVELS)]

    places = in_table * filled
    table, slots = _numbered(places, filled, 1 + xyz.shape[1] * TABLE_SIZE, most[-1])
    neighbours = _neighbours_in_table(table, slots)
    levels = []
    for level in reversed(range(LEVELS)):
        voxels = look_up(table, places).long()
        places, filled = in_parent[level].add(voxels, alpha=SLOTS), voxels.sign()
        if level == 0:
            levels.append(_of_pixels(neighbours, voxels, places, filled))
            break
        table, slots = _numbered(places, filled, slots.shape[0] * SLOTS, most[level - 1])
        levels.append(Level(_as_index(neighbours), _as_index(table), slots, slots // SLOTS))
        if level > 1 or across_finest:
            neighbours = _neighbours_of_children(neighbours, table, levels[-1])
        else:
            neighbours = table.new_empty(slots.shape[0], 0)
    return levels[::-1]


def _as_index(rows: Tensor) -> Tensor:
    """Return the 32-bit `rows` in the type by which they are looked up fastest."""
    return rows.long() if rows.is_cpu and not exporting() else rows


@kept_on_device
def _counting(count: int, device: torch.device) -> Tensor:
    return torch.arange(count, device=device)


def _in_blocks(rows: float) -> int:
    return -int(-rows // ROW_BLOCK) * ROW_BLOCK


def _places(xyz: Tensor) -> tuple[Tensor, Tensor]:
    """Return each point's place (N,) in the dense tables, and its slot (LEVELS, N) in each voxel.

    Each image has a table of its own, and place 0 is in none.
    """
    scales = constant([2.0 ** (1 - level) for level in range(LEVELS + 1)], xyz)[:, None]
    x, y, z = ((finite(xyz).flatten(1) + OFF_THE_BORDERS)[:, None] * scales).floor().unbind()
    # Both sums are linear, so the slot is what the finer cell has beyond twice the coarser one.
    sums = z.add(y, alpha=SLOT_STRIDES[1]).add(x, alpha=SLOT_STRIDES[0])
    in_parent = sums[:-1].sub(sums[1:], alpha=2).clamp(0, SLOTS - 1).long()
    largest = z[-1].add(y[-1], alpha=TABLE_STRIDES[1]).add(x[-1], alpha=TABLE_STRIDES[0])
    starts = torch.arange(1, 1 + xyz.shape[1] * TABLE_SIZE, TABLE_SIZE, device=xyz.device)
    in_table = (largest.long() % TABLE_SIZE).view(xyz.shape[1:]) + starts[:, None]
    return in_table.flatten(), in_parent


def _numbered(places: Tensor, filled: Tensor, size: int, most: int | None) -> tuple[Tensor, Tensor]:
    """Give a row to each place of a table that a `filled` pixel has. Both are (N,).

    Return the table (size,) of each place's row, and the place (M,) of each row.
    """
    taken = places.new_zeros(size).scatter_(0, places, filled)
    if most is not None:
        table = taken.cumsum(0, dtype=torch.int32).mul_(taken)
        table *= table < most
        found = places.new_zeros(most).scatter_(0, table.long(), _counting(size, places.device))
        found[:1].zero_()  # every place without a voxel has written there
        return table, found
    found = F.pad(taken.nonzero()[:, 0], (1, 0))
    rows = torch.arange(found.shape[0], dtype=torch.int32, device=places.device)
    table = rows.new_zeros(size).scatter_(0, found, rows)
    return table, found if exporting() else F.pad(found, (0, -len(found) % ROW_BLOCK))


def _neighbours_in_table(table: Tensor, places: Tensor) -> Tensor:
    """Return the neighbours (M, 27) of the largest voxels, which have `places` (M,) in `table`."""
    steps = constant(STEPS_IN_TABLE, places)
    own = places[:, None]
    in_own_table = (own + (TABLE_SIZE - 1)) % TABLE_SIZE
    beside = own - in_own_table + (in_own_table + steps) % TABLE_SIZE
    return look_up(table, beside * own.sign())


def _neighbours_of_children(neighbours: Tensor, table: Tensor, level: Level) -> Tensor:
    """Return the neighbours (m, 27) of the level below. They are children of the `neighbours`."""
    around = table.view(-1, SLOTS).index_select(0, neighbours.flatten())
    steps = constant(STEPS_IN_SLOTS, table).index_select(0, level.slots % SLOTS)
    return look_up(around, steps + (level.parents * (NEIGHBOURS * SLOTS)).int()[:, None])


def _of_pixels(neighbours: Tensor, voxels: Tensor, places: Tensor, filled: Tensor) -> Level:
    """Return the finest level, given its `neighbours`, and each pixel's voxel and slot (N,)."""
    rows = torch.arange(1, len(places) + 1, device=places.device) * filled
    children = places.new_zeros(neighbours.shape[0] * SLOTS)
    if exporting():  # the same in a runtime that writes in order, and it suits an older opset
        children = children.scatter(0, places, rows)
    else:
        children.scatter_reduce_(0, places, rows, "amax")
    slots = places[:0]
    if torch.is_grad_enabled():  # nothing but the gradient reads them
        slots = F.pad(places * (look_up(children, places) == rows), (1, 0))
    return Level(_as_index(neighbours), children, slots, voxels)
