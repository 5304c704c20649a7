"""What a point's surroundings look like: the steps to its neighbours, and the ground under it.

These say what a surface is like and not where it lies, so a network that has seen few places can
use them in others. They are in metres and along `dataset.sensor.up`, whatever the sensor.
"""

from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rangeseg.common.device import constant
from rangeseg.config.sensor import Sensor

# Lengths count in proportion up to about this many metres, and by their logarithm beyond.
FINE_ROUGHNESS, FINE_STEP, FINE_HEIGHT = 0.005, 0.025, 0.1
# The ground is a square of so many cells a side. They are a metre wide near the sensor and grow
# with the distance, as the gaps between the points do, so that the square holds any range.
GROUND_CELLS = 128
NOTHING = 1e9


def softened(metres: Tensor, fine: float) -> Tensor:
    """A kerb and a house both get values that a network can tell apart."""
    return metres.abs().mul_(1 / fine).add_(1).log_().mul_(metres.sign())


def levelling_matrix(sensor: Sensor) -> np.ndarray:
    """The turn (3, 3) that brings `sensor.up` onto the z axis, and keeps what is ahead."""
    up = np.array(sensor.up) / np.linalg.norm(sensor.up)
    ahead = np.array([1, 0, 0]) - up[0] * up
    ahead /= np.linalg.norm(ahead)
    return np.stack([ahead, np.cross(up, ahead), up])


class Surroundings:
    """Of the pixels of one image. All results are (H, W), and hold anything where it is empty."""

    def __init__(self, xyz: Tensor, occupied: Tensor, sensor: Sensor) -> None:
        """`xyz` (3, H, W) is in the sensor's frame."""
        if any(sensor.up[:2]):
            turn = constant(levelling_matrix(sensor), xyz)
            xyz = (turn[..., None, None] * xyz).sum(1)
        self.x, self.y, self.z = xyz.unbind()
        self.occupied, self.wraps = occupied, sensor.wraps
        self.reach = (self.x * self.x + self.y * self.y).sqrt()  # the distance along the ground
        across = sensor.coarse_columns
        # In rows and columns.
        self._directions = {
            "up": (-1, 0),
            "down": (1, 0),
            "left": (0, -across),
            "right": (0, across),
        }
        self._border = (2, across + 1)
        self._steps: dict[tuple[int, int], Tensor] = {}

    @cached_property
    def _profile(self) -> Tensor:
        """Reach, z and whether there is a point, (3, H, W) with a border all round."""
        maps = torch.stack([self.reach, self.z, torch.ones_like(self.z)])
        maps *= self.occupied.float()
        top, side = self._border
        if self.wraps:
            maps, side = torch.cat([maps[..., -side:], maps, maps[..., :side]], -1), 0
        return F.pad(maps, (side, side, top, top))

    def _shifted(self, rows: int, columns: int) -> Tensor:
        height, width = self.occupied.shape
        top, left = self._border[0] + rows, self._border[1] + columns
        return self._profile[:, top : top + height, left : left + width]

    def _step(self, rows: int, columns: int) -> Tensor:
        """(2, H, W): the change in reach and in z on the way to that pixel, in metres.

        A wide image has single holes all over, so the pixel beyond an empty one stands in for it.
        If that is empty too, the step is 0.
        """
        if (rows, columns) not in self._steps:
            wanted = self._shifted(rows, columns)
            beyond = self._shifted(rows + int(np.sign(rows)), columns + int(np.sign(columns)))
            neighbour = wanted.addcmul(beyond, 1 - wanted[2])
            change = neighbour[:2] - self._shifted(0, 0)[:2]
            self._steps[rows, columns] = change.mul_(neighbour[2])
        return self._steps[rows, columns]

    def reach_step(self, direction: str) -> Tensor:
        return softened(self._step(*self._directions[direction])[0], FINE_STEP)

    def z_step(self, direction: str) -> Tensor:
        return softened(self._step(*self._directions[direction])[1], FINE_STEP)

    def slope(self, direction: str) -> Tensor:
        """The sine of the way to that neighbour: 0 along the ground, and 1 up a wall."""
        reach, z = self._step(*self._directions[direction])
        return z / (reach * reach + z * z + FINE_ROUGHNESS**2).sqrt()

    def roughness(self) -> Tensor:
        """Softened: how far the row bends here. A wall is smooth at any angle, and a bush never."""
        bend = self._step(0, -1)[0] + self._step(0, 1)[0]
        return softened(bend.abs(), FINE_ROUGHNESS)

    def height_above_ground(self) -> Tensor:
        """Softened, and above the lowest point in the 3 x 3 cells of ground round the point's."""
        middle = GROUND_CELLS / 2
        shrink = 1 / (1 + self.reach / middle)
        row, column = (
            (axis * shrink + middle).floor().clamp(0, GROUND_CELLS - 1) for axis in (self.x, self.y)
        )
        cell = (row * GROUND_CELLS + column).long().flatten()
        z = (self.z + (~self.occupied).float() * NOTHING).flatten()
        lowest = z.new_full((GROUND_CELLS**2,), NOTHING).scatter_reduce(0, cell, z, "amin")
        ground = _lowest_neighbour(lowest.view(GROUND_CELLS, GROUND_CELLS)).flatten()
        return softened(self.z - ground.index_select(0, cell).view_as(self.z), FINE_HEIGHT)


def _lowest_neighbour(grid: Tensor) -> Tensor:
    """The 3 x 3 minimum, as two minima of three. That is many times faster than pooling."""
    padded = F.pad(grid, (1, 1, 1, 1), value=NOTHING)
    rows = padded[:-2].minimum(padded[1:-1]).minimum(padded[2:])
    return rows[:, :-2].minimum(rows[:, 1:-1]).minimum(rows[:, 2:])
