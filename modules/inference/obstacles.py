"""Which returns a robot must not drive into. Prediction and the exported graph both run this code.

A return is free only if the model calls it ground, and it does not stand out of the ground round
it. That ground is a morphological opening of a map of heights, which keeps kerbs as they are, and
levels whatever is narrower than its window. The terrain's slope is taken out first, since a low
thing on a ramp stands no higher than the ground just behind it.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rangeseg.common.device import constant, kept_on_device
from rangeseg.common.exportable import exporting, look_up
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.image.cloud import Cloud, transform
from rangeseg.dataset.image.surroundings import levelling_matrix

# The map has cells of this many metres at the sensor. They grow with the distance, as the gaps
# between the points do, so that it holds any range.
CELL, CELLS = 0.2, 192
# In cells: the opening's window, and how far the higher side of a kerb reaches over the lower.
WINDOW, KERB = 7, 1
# A point stands out by this many metres, and by this share of its distance more.
RISE, RISE_BY_DISTANCE = 0.07, 0.002
# The terrain has a plane for each block of so many cells, fitted to so many blocks across. Ground
# that spreads over less than about `LEAST_SPREAD` metres counts as level.
BLOCK, BLOCKS, LEAST_SPREAD = 12, 5, 1.0
# In cells from the middle, or about 200 m. Further ones count as so far, to keep the fit's digits.
FURTHEST = 88
NOTHING = 1e4


def _highest(grid: Tensor, size: int) -> Tensor:
    """Return the maximum (1, 1, S, S) in each square of an odd `size`."""
    if not exporting():  # torch pools along the last axis alone ten times as fast
        along_y = F.max_pool1d(grid[0], size, 1, size // 2)
        return F.max_pool1d(along_y.mT, size, 1, size // 2).mT[None]
    along_x = F.max_pool2d(grid, (size, 1), 1, (size // 2, 0))
    return F.max_pool2d(along_x, (1, size), 1, (0, size // 2))


@kept_on_device
def _cell_centres(*, device: torch.device) -> Tensor:
    """Return each cell's x and y (2, S, S), in metres."""
    steps = torch.arange(CELLS, device=device) - (CELLS - 1) / 2
    radius = (steps[:, None] * steps[:, None] + steps * steps).sqrt().clamp(max=FURTHEST)
    metres_per_step = CELL / (1 - radius * (2 / CELLS))
    return torch.stack([steps[:, None] * metres_per_step, steps * metres_per_step])


def _terrain(tops: Tensor, filled: Tensor) -> Tensor:
    """Return a blend (1, 1, S, S) of least-squares planes through the `tops` with `filled` 1."""
    x, y = _cell_centres(device=tops.device)
    firsts = [x * filled, y * filled, tops * filled]
    moments = [filled, *firsts, *(x * each for each in firsts), *(y * each for each in firsts[1:])]
    sums = F.avg_pool2d(F.avg_pool2d(torch.cat(moments, 1), BLOCK), BLOCKS, 1, BLOCKS // 2)
    mean_x, mean_y, mean_z, xx, xy, xz, yy, yz = (sums[:, 1:] / (sums[:, :1] + 1e-9)).split(1, 1)
    xx, yy = xx - mean_x * mean_x + LEAST_SPREAD**2, yy - mean_y * mean_y + LEAST_SPREAD**2
    xy, xz, yz = xy - mean_x * mean_y, xz - mean_x * mean_z, yz - mean_y * mean_z
    determinant = xx * yy - xy * xy
    slope_x, slope_y = (xz * yy - yz * xy) / determinant, (yz * xx - xz * xy) / determinant
    planes = torch.cat([slope_x, slope_y, mean_z - slope_x * mean_x - slope_y * mean_y], 1)
    slope_x, slope_y, height = F.interpolate(planes, (CELLS, CELLS), mode="bilinear").split(1, 1)
    return slope_x * x + slope_y * y + height


def stands_out(xyz: Tensor, is_ground: Tensor) -> Tensor:
    """Mask the upright points (3, N) that rise above the surface of those with `is_ground` 1."""
    x, y, z = xyz[0], xyz[1], xyz[2]
    distance, middle = (x * x + y * y).sqrt(), CELLS / 2
    shrink = 1 / (distance * (1 / middle) + CELL)
    row, column = ((axis * shrink + middle).floor().clamp(0, CELLS - 1) for axis in (x, y))
    cells = (row * CELLS + column).long()
    # A cell's highest point is that of a kerb's upper side, and no reflection under the ground.
    heights = z.clamp(max=NOTHING) + (is_ground - 1) * (2 * NOTHING)
    tops = z.new_full((CELLS**2,), -NOTHING).scatter_reduce(0, cells, heights, "amax")
    tops = tops.view(1, 1, CELLS, CELLS)
    is_filled = tops > -NOTHING / 2
    terrain = _terrain(tops, is_filled.float())
    eroded = -_highest((terrain - tops).where(is_filled, -NOTHING), WINDOW)
    # A window round an empty cell, as in a thing's shadow, may hold nothing but that thing.
    ground = _highest(eroded.where(is_filled, -NOTHING), WINDOW + 2 * KERB) + terrain
    return z - look_up(ground, cells) > distance * RISE_BY_DISTANCE + RISE


def upright(cloud: Cloud, sensor: Sensor) -> Tensor:
    """Return the cloud's points (3, N) with z along `sensor.up`."""
    xyz = cloud.points[:3]
    return transform(xyz, levelling_matrix(sensor), np.zeros(3)) if any(sensor.up[:2]) else xyz


def obstacles(cloud: Cloud, predicted: Tensor, classes: ClassMap, sensor: Sensor) -> Tensor:
    """Mask the returns (N,) that are not free ground, given each one's `predicted` class (N,)."""
    assert cloud.returned is not None
    is_ground = look_up(constant([*classes.is_ground.tolist(), 0], cloud.points), predicted)
    return cloud.returned & ((is_ground < 0.5) | stands_out(upright(cloud, sensor), is_ground))
