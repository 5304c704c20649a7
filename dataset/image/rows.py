"""The four ways in which a point gets its image row. Each gives rows (N,), with 0 at the top."""

import math

import numpy as np
import torch
from torch import Tensor

from rangeseg.common.device import constant
from rangeseg.common.errors import UserError
from rangeseg.common.exportable import exporting, finite
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.image.beam_rows import MAX_UNKNOWN_RINGS, checked_rows

# The share of a scan's points that its rings or its order must sort into beams.
MIN_IN_BEAMS = 0.6
ON_WRONG_RINGS = (
    "the ring field '{}' does not fit the points' elevations. Check dataset.sensor.ring_field, "
    "and list the rings from the top beam down in dataset.sensor.rings"
)


def rows_by_angle(z: Tensor, distance: Tensor, sensor: Sensor) -> Tensor:
    height = sensor.img_prop.height
    up, down = math.radians(sensor.fov_up), math.radians(sensor.fov_down)
    elevation = torch.asin((z / distance.clamp(min=1e-30)).clamp(-1, 1))
    return ((up - elevation) * (height / (up - down))).floor().clamp(0, height - 1)


def rows_of_beams(z: Tensor, distance: Tensor, sensor: Sensor) -> Tensor:
    """Return for each point the row (N,) of the beam that is nearest in elevation."""
    beams = np.sort(sensor.beams)
    borders = constant(np.sin(np.radians((beams[:-1] + beams[1:]) / 2)).tolist(), z)
    sine = finite(z / distance)
    if exporting():  # ONNX has no binary search
        return (sine <= borders[:, None]).float().sum(0)
    return (len(borders) - torch.bucketize(sine, borders)).float()


def row_elevations(sensor: Sensor) -> np.ndarray:
    """Return each row's elevation (H,) in degrees: its beam's if known, or else its middle's."""
    if sensor.knows_beams and sensor.rows != "angle":
        return np.sort(sensor.beams)[::-1]
    return np.linspace(sensor.fov_up, sensor.fov_down, 2 * sensor.img_prop.height + 1)[1::2]


def ring_order(sensor: Sensor) -> list[int]:
    """Return the ring of each image row, from the top down."""
    if sensor.rows == "ring" and sensor.rings:
        return sensor.rings
    return list(range(sensor.img_prop.height))


def ring_table(sensor: Sensor) -> np.ndarray:
    """Return a table of each ring's row. An unknown ring, as the last entry is, has -1."""
    order = ring_order(sensor)
    table = np.full(max(order) + 2, -1, np.float32)
    table[order] = range(len(order))
    return table


def rows_of_rings(ring: np.ndarray, sensor: Sensor) -> np.ndarray:
    table = ring_table(sensor)
    if ring.dtype.kind == "f":
        ring = np.nan_to_num(ring, nan=-1).clip(-1, len(table))
    return table[ring.astype(np.int64).clip(-1, len(table) - 1)]


def given_rows(
    frames: list[np.ndarray],
    valid: np.ndarray,
    returned: np.ndarray,
    ring: np.ndarray | None,
    sensor: Sensor,
    source: object,
) -> tuple[np.ndarray, bool]:
    """Return the points' rows (N,) by their ring or order, and whether those had to be mended.

    Rows that contradict the elevations are replaced by those of the elevations.
    `beam_rows.checked_rows` describes the arguments. Without the beams' angles, a scan in which no
    beams can be told apart is refused.
    """
    beams = row_elevations(sensor)
    ring_rows = None if ring is None else rows_of_rings(ring, sensor)
    rows, in_beams = checked_rows(
        frames, valid, returned, ring_rows, beams, measured=sensor.knows_beams
    )
    if in_beams is None or sensor.knows_beams:
        return rows, in_beams is not None
    if ring_rows is None:
        if in_beams < MIN_IN_BEAMS:
            raise UserError(
                f"{source}: its points are not in KITTI's order, one beam after the other. "
                "Set dataset.sensor.rows to angle or ring."
            )
    elif in_beams < MIN_IN_BEAMS or np.mean(ring_rows[valid] < 0) > MAX_UNKNOWN_RINGS:
        raise UserError(
            f"{source}: the values of its field '{sensor.ring_field}' are not one beam for each "
            "image row. Check dataset.sensor.ring_field, rings and img_prop.height, or run "
            "`rangeseg init` on it."
        )
    elif not sensor.rings:
        # Nothing says which way up these rings were in training, and the weights may rely on it.
        return ring_rows, True
    return rows, True
