"""The four ways in which a point gets its image row. Each gives rows (N,), with 0 at the top."""

import math

import numpy as np
import torch
from torch import Tensor

from rangeseg.common.device import constant
from rangeseg.common.errors import UserError
from rangeseg.common.exporting import exporting, finite
from rangeseg.config.sensor import Sensor

# A beam that was silent when the config was written may speak up. More than this share of unknown
# rings means another sensor.
MAX_UNKNOWN_RINGS = 0.2


def rows_by_angle(z: Tensor, distance: Tensor, sensor: Sensor) -> Tensor:
    height = sensor.img_prop.height
    up, down = math.radians(sensor.fov_up), math.radians(sensor.fov_down)
    elevation = torch.asin((z / distance.clamp(min=1e-30)).clamp(-1, 1))
    return ((up - elevation) * (height / (up - down))).floor().clamp(0, height - 1)


def rows_of_beams(z: Tensor, distance: Tensor, sensor: Sensor) -> Tensor:
    """The row of the beam that is nearest in elevation."""
    beams = np.sort(sensor.beams)
    borders = constant(np.sin(np.radians((beams[:-1] + beams[1:]) / 2)).tolist(), z)
    sine = finite(z / distance)
    if exporting():  # ONNX has no binary search
        return (sine <= borders[:, None]).float().sum(0)
    return (len(borders) - torch.bucketize(sine, borders)).float()


def ring_order(sensor: Sensor) -> list[int]:
    """The ring of each row."""
    if sensor.rows == "ring" and sensor.rings:
        return sensor.rings
    return list(range(sensor.img_prop.height))


def ring_table(sensor: Sensor) -> np.ndarray:
    """The row of each ring. It is -1 for an unknown one, which the last entry always is."""
    order = ring_order(sensor)
    table = np.full(max(order) + 2, -1, np.float32)
    table[order] = range(len(order))
    return table


def rows_of_rings(ring: np.ndarray, sensor: Sensor) -> np.ndarray:
    table = ring_table(sensor)
    if ring.dtype.kind == "f":
        ring = np.nan_to_num(ring, nan=-1).clip(-1, len(table))
    return table[ring.astype(np.int64).clip(-1, len(table) - 1)]


def check_rings(ring: np.ndarray, valid: np.ndarray, rows: np.ndarray, source: object) -> None:
    unknown = valid & (rows < 0)
    if unknown.sum() > MAX_UNKNOWN_RINGS * valid.sum():
        raise UserError(
            f"{source} has the ring {ring[unknown][0]:g} and others that have no image row. "
            "Check dataset.sensor.rings and img_prop.height, or run `rangeseg init` on it."
        )


def beam_starts(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The index at which each beam after the first begins, if the points are in KITTI's order."""
    # A beam ends where the turn passes straight ahead. It may jitter across that line, so a
    # crossing counts only if the beam has been behind the sensor since the last one.
    crossings = np.flatnonzero((y[:-1] < 0) & (y[1:] >= 0) & (x[:-1] + x[1:] > 0)) + 1
    behind = np.searchsorted(np.flatnonzero(x < 0), crossings, "right")
    return crossings[np.diff(behind, prepend=0) > 0]


def unfold(
    points: np.ndarray, valid: np.ndarray, returned: np.ndarray, height: int, source: object
) -> np.ndarray:
    """Rows from KITTI's order: top beam first, each turning left from straight ahead."""
    # The range limits may be what keeps fillers out, so the valid points come first. But a beam
    # that lies beyond the limits must keep its row, or all below it would move up.
    for used in (valid, returned):
        x, y = points[0][used], points[1][used]
        starts = beam_starts(x, y)
        if len(starts) + 1 >= height or np.array_equal(used, returned):
            break
    if len(x) and not height * 0.75 <= len(starts) + 1 <= height + 1:
        raise UserError(
            f"{source}: the order of its points gives {len(starts) + 1} beams for {height} rows, "
            "so it is not KITTI's. Set dataset.sensor.rows to angle or ring."
        )
    rows = np.zeros(len(used), np.int64)
    lengths = np.diff(starts, prepend=0, append=len(x))
    rows[used] = np.arange(len(lengths)).clip(max=height - 1).repeat(lengths)
    return rows
