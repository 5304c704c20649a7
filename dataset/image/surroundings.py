"""The features that describe a point's surroundings: steps to its neighbours, and the ground.

These say what a surface is like and not where it lies, so a network that has seen few places can
use them in others. They are in metres and along `dataset.sensor.up`, whatever the sensor.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rangeseg.common.device import constant
from rangeseg.common.exportable import look_up, look_up_by_scan
from rangeseg.config.sensor import Sensor

# Lengths count in proportion up to about this many metres, and by their logarithm beyond.
FINE_ROUGHNESS, FINE_STEP, FINE_HEIGHT = 0.005, 0.025, 0.1
# The ground is a square of so many cells a side. They are a metre wide near the sensor and grow
# with the distance, as the gaps between the points do, so that the square holds any range.
GROUND_CELLS = 128
NOTHING = 1e9
# A point counts as at most this many metres below the ground, as it does where none is known.
DEEPEST = 0.5


def softened(metres: Tensor, fine: float) -> Tensor:
    """Compress lengths to sign * log(1 + |metres| / `fine`), so that kerbs and houses both show."""
    length = softened_length(metres, fine)
    return length.mul_(metres.sign()) if metres.is_cpu else length.copysign_(metres)


def softened_length(metres: Tensor, fine: float) -> Tensor:
    """Compress lengths to log(1 + |metres| / `fine`), without their sign."""
    scaled = metres.abs().mul_(1 / fine)
    return scaled.add_(1).log_() if metres.is_cpu else scaled.log1p_()  # a GPU saves a launch


def levelling_matrix(sensor: Sensor) -> np.ndarray:
    """Return the rotation (3, 3) that turns `sensor.up` onto the z axis, keeping the heading."""
    up = np.array(sensor.up) / np.linalg.norm(sensor.up)
    ahead = np.array([1, 0, 0]) - up[0] * up
    ahead /= np.linalg.norm(ahead)
    return np.stack([ahead, np.cross(up, ahead), up])


def places_of(shape: Sequence[int], columns: Tensor) -> Tensor:
    """Return the flat indices of each row's `columns` (H, w) in a tensor of `shape` (H, W)."""
    starts = torch.arange(0, math.prod(shape), shape[-1], device=columns.device)
    return starts.view(*shape[:-1], 1) + columns


class Surroundings:
    """Derives channels (H, W) from one image's pixels, or (B, H, W) from a batch of images.

    Their values at an empty pixel mean nothing.
    """

    def __init__(self, xyz: Tensor, occupied: Tensor, sensor: Sensor) -> None:
        """Take the pixels' points `xyz` (3, H, W), in the sensor's frame."""
        if any(sensor.up[:2]):
            turn = constant(levelling_matrix(sensor), xyz)
            xyz = (turn.view(3, 3, *[1] * occupied.dim()) * xyz).sum(1)
        self.xyz, self.x, self.y, self.z = xyz, xyz[0], xyz[1], xyz[2]
        self.filled, self.sensor = occupied.float(), sensor
        self.horizontal = (self.x * self.x + self.y * self.y).sqrt()  # the horizontal distance
        across = sensor.coarse_columns
        # In rows and columns.
        self._directions = {
            "up": (-1, 0),
            "down": (1, 0),
            "left": (0, -across),
            "right": (0, across),
        }
        self._border = (2, across + 1)
        self._bordered: dict[str, Tensor] = {}
        self._steps: dict[tuple[str, int, int], Tensor] = {}

    def at(self, xyz: Tensor, occupied: Tensor, columns: Tensor) -> "Surroundings":
        """Return the neighbourhood features of only the pixels in `columns` (H, w)."""
        return _OfSomePixels(self, xyz, occupied, columns)

    def _with_border(self, name: str) -> Tensor:
        """Return the channel `name` with a border of empty pixels all round.

        "filled" is 1 at a point and "empty" is 1 elsewhere. "horizontal" and "z" are 0 where empty.
        """
        if name not in self._bordered:
            if name == "empty":
                self._bordered[name] = 1 - self._with_border("filled")
                return self._bordered[name]
            top, side = self._border
            channel = self.filled if name == "filled" else getattr(self, name) * self.filled
            if self.sensor.wraps:
                channel, side = (
                    torch.cat([channel[..., -side:], channel, channel[..., :side]], -1),
                    0,
                )
            self._bordered[name] = F.pad(channel, (side, side, top, top))
        return self._bordered[name]

    def _shifted(self, name: str, rows: int, columns: int) -> Tensor:
        height, width = self.filled.shape[-2:]
        top, left = self._border[0] + rows, self._border[1] + columns
        return self._with_border(name)[..., top : top + height, left : left + width]

    def _step(self, name: str, rows: int, columns: int) -> Tensor:
        """Return the change in horizontal distance or in z, in metres, to the pixel at that offset.

        A wide image has single holes all over, so the pixel beyond an empty one stands in for it.
        If that is empty too, the step is 0.
        """
        if (name, rows, columns) not in self._steps:
            wanted = (rows, columns)
            beyond = (rows + _sign(rows), columns + _sign(columns))
            is_hole = self._shifted("empty", *wanted)
            neighbour = self._shifted(name, *wanted).addcmul(self._shifted(name, *beyond), is_hole)
            change = neighbour.sub_(getattr(self, name))
            near, far = (self._shifted("filled", *place) for place in (wanted, beyond))
            self._steps[name, rows, columns] = change.mul_(near.maximum(far))
        return self._steps[name, rows, columns]

    def horizontal_step(self, direction: str) -> Tensor:
        return softened(self._step("horizontal", *self._directions[direction]), FINE_STEP)

    def z_step(self, direction: str) -> Tensor:
        return softened(self._step("z", *self._directions[direction]), FINE_STEP)

    def slope(self, direction: str) -> Tensor:
        """Return the sine of the slope to that neighbour: 0 along the ground, and 1 up a wall."""
        horizontal, z = (
            self._step(name, *self._directions[direction]) for name in ("horizontal", "z")
        )
        return z / (horizontal * horizontal + z * z + FINE_ROUGHNESS**2).sqrt()

    def recession(self, direction: str) -> Tensor:
        """Return the sine of the angle at which the surface recedes to the left or to the right.

        It is 0 on a wall that faces the sensor. Unlike a step, it is the same at any range.
        """
        rows, columns = self._directions[direction]
        angle = math.radians(self.sensor.span) * abs(columns) / self.sensor.img_prop.width
        away, along = self._step("horizontal", rows, columns), self.horizontal * angle
        return away / (away * away).addcmul_(along, along).add_(FINE_ROUGHNESS**2).sqrt_()

    def roughness(self) -> Tensor:
        """Return the second difference of distance along each row, on a logarithmic scale."""
        bend = self._step("horizontal", 0, -1) + self._step("horizontal", 0, 1)
        return softened_length(bend, FINE_ROUGHNESS)

    def height_above_ground(self) -> Tensor:
        """Return each pixel's height over the lowest point nearby, on a logarithmic scale."""
        cells = self._ground_cells()
        ground = look_up_by_scan(self._ground(cells, robust=False), cells)
        return softened(self.z - ground.view_as(self.z), FINE_HEIGHT)

    def robust_height(self) -> Tensor:
        """Return `height_above_ground`, for a ground that stray returns below it cannot lower."""
        cells = self._ground_cells()
        ground = look_up_by_scan(self._ground(cells, robust=True), cells)
        return softened((self.z - ground.view_as(self.z)).clamp_(min=-DEEPEST), FINE_HEIGHT)

    def _supported_z(self) -> Tensor:
        """Return the highest z among each point and the two pixels on either side of it.

        A stray return lies lower than those. It is `NOTHING` without a point or any neighbour.
        """
        (top, side), width = self._border, self.z.shape[-1]
        z_or_low = self._with_border("z").sub(self._with_border("empty"), alpha=NOTHING)
        rows = z_or_low[..., top:-top, side - 2 : side + width + 2]
        pairs, own = rows[..., :-1].maximum(rows[..., 1:]), rows[..., 2:-2]
        beside = pairs[..., :-3].maximum(pairs[..., 3:])
        return own.maximum(beside).where(own.minimum(beside) > -NOTHING / 2, constant(NOTHING, own))

    def _ground_cells(self) -> Tensor:
        """Return the cell (H * W,) that each pixel's point lies in, in a grid from above."""
        middle = GROUND_CELLS / 2
        shrink = 1 / (1 + self.horizontal / middle)
        row, column = (
            (axis * shrink + middle).floor().clamp(0, GROUND_CELLS - 1) for axis in (self.x, self.y)
        )
        return (row * GROUND_CELLS + column).long().flatten(-2)

    def _ground(self, cells: Tensor, *, robust: bool) -> Tensor:
        """Return the lowest z in each cell of a grid from above and in its eight neighbours."""
        z = self._supported_z() if robust else self.z.add(1 - self.filled, alpha=NOTHING)
        z = z.flatten(-2)
        lowest = z.new_full((*z.shape[:-1], GROUND_CELLS**2), NOTHING)
        lowest = lowest.scatter_reduce(-1, cells, z, "amin")
        return _lowest_neighbour(lowest.unflatten(-1, (GROUND_CELLS, GROUND_CELLS))).flatten(-2)


class _OfSomePixels(Surroundings):
    """The surroundings of some of an image's pixels, which look their neighbours up in it."""

    def __init__(self, whole: Surroundings, xyz: Tensor, occupied: Tensor, columns: Tensor) -> None:
        super().__init__(xyz, occupied, whole.sensor)
        self._whole, (top, side) = whole, self._border
        self._shape = shape = whole._with_border("filled").shape
        rows = places_of(shape, constant(side, columns))[..., top:-top, :]
        self._places = rows + columns
        self._looked_up: dict[tuple[str, int, int], Tensor] = {}

    def _shifted(self, name: str, rows: int, columns: int) -> Tensor:
        if name == "empty":
            return 1 - self._shifted("filled", rows, columns)
        if (name, rows, columns) not in self._looked_up:
            places = self._places + (rows * self._shape[-1] + columns)
            self._looked_up[name, rows, columns] = look_up(self._whole._with_border(name), places)
        return self._looked_up[name, rows, columns]

    def _ground(self, cells: Tensor, *, robust: bool) -> Tensor:
        return self._whole._ground(self._whole._ground_cells(), robust=robust)


def _sign(number: int) -> int:
    return (number > 0) - (number < 0)


def _lowest_neighbour(grid: Tensor) -> Tensor:
    """Return the 3 x 3 minimum of `grid`, as two minima of three, which is faster than pooling."""
    padded = F.pad(grid, (1, 1, 1, 1), value=NOTHING)
    rows = padded[..., :-2, :].minimum(padded[..., 1:-1, :]).minimum(padded[..., 2:, :])
    return rows[..., :-2].minimum(rows[..., 1:-1]).minimum(rows[..., 2:])
