"""A scan in the network's frame and units, with its no-return points marked."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor
from typing_extensions import Self

from rangeseg.common.device import constant, map_tensors, to_device
from rangeseg.common.errors import UserError, did_you_mean
from rangeseg.common.exportable import exporting, finite
from rangeseg.config.sensor import Mount, Sensor
from rangeseg.dataset.image.features import FEATURES, file_fields
from rangeseg.dataset.image.rows import given_rows, rows_by_angle, rows_of_beams
from rangeseg.dataset.scan import Scan, check_point_limit

# No spinning LiDAR has half of its returns further away than this.
MAX_MEDIAN_RANGE = 250
# A point nearer than this is at the origin, even after the rounding of a mounting transform.
ORIGIN = 1e-6
# A point within this share of a placeholder point is one too, which a text file has rounded.
SAME_VALUE = 1e-5


@dataclass(frozen=True)
class Cloud:
    """A scan's N points as tensors. In a batch of B scans, each (N,) is (B, N); see `stacked`."""

    points: Tensor  # (4 + F, N): x, y, z, intensity, then the F `file_fields`; all finite
    valid: Tensor  # (N,): the returns within the range limits
    rows: Tensor | None = None  # (N,): the image row, where it does not follow from the angle
    classes: Tensor | None = None  # (N,)
    returned: Tensor | None = None  # (N,): false for a slot without a return, which is no point
    columns: Tensor | None = None  # (N,): the image column, once `with_places` has found it
    rows_were_wrong: bool = False  # the scan's rings or order contradict its points' elevation

    @property
    def truth(self) -> Tensor:
        """Each point's true class (N,). The cloud must have been read with its labels."""
        assert self.classes is not None
        return self.classes

    def to(self, device: torch.device) -> Self:
        return to_device(self, device)

    def pin_memory(self) -> Self:
        """Pin the tensors for the loader, so that their copy to a GPU runs in the background."""
        return map_tensors(Tensor.pin_memory, self)


def stacked(clouds: Sequence[Cloud], void: int) -> Cloud:
    """Stack clouds into one with a batch axis before the points' axis, and without `returned`.

    The shorter scans are padded with points that are not valid and have the class `void`.
    """
    longest = max(1, *(len(cloud.valid) for cloud in clouds))

    def stack(name: str, padding: int = 0) -> Any:
        parts = [getattr(cloud, name) for cloud in clouds]
        if parts[0] is None:
            return None
        batch = parts[0].new_empty(*parts[0].shape[:-1], len(parts), longest)
        for row, part in zip(batch.unbind(-2), parts, strict=True):
            row[..., : part.shape[-1]] = part
            row[..., part.shape[-1] :] = padding
        return batch

    parts = {name: stack(name) for name in ("points", "valid", "rows", "columns")}
    return Cloud(**parts, classes=stack("classes", void))


def norm(xyz: Tensor) -> Tensor:
    """Return the ranges (...) of points (3 or more, ...)."""
    return (xyz[0] * xyz[0]).add_(xyz[1] * xyz[1]).add_(xyz[2] * xyz[2]).sqrt_()


def rotation(roll: float, pitch: float, yaw: float) -> np.ndarray:
    """Return the matrix (3, 3) that turns about x, then y, then z, by these angles in degrees."""
    return Rotation.from_euler("xyz", [roll, pitch, yaw], degrees=True).as_matrix()


def transform(points: Tensor, matrix: np.ndarray, shift: np.ndarray) -> Tensor:
    """Rotate and shift x, y, z of points (4 + F, N), rounding alike on any number of threads."""
    moved = []
    for factors, offset in zip(matrix.tolist(), shift.tolist(), strict=True):
        first, *rest = (points[i] * f for i, f in enumerate(factors) if f)
        moved.append(sum(rest, first + offset))
    return torch.stack([*moved, *points[3:]])


def _are_returns(points: Tensor, distance: Tensor, sensor: Sensor) -> Tensor:
    """Return a mask (N,) that is false for NaN, infinity, the origin and placeholder points."""
    returned = (distance > 0) & (distance < torch.inf)
    for filler in sensor.fillers:
        offsets = points[:3] - constant(filler, points)[:, None]
        returned = returned & (norm(offsets) > SAME_VALUE * math.hypot(*filler))
    if sensor.filler_range:
        tolerance = SAME_VALUE * sensor.filler_range
        returned = returned & ((distance - sensor.filler_range).abs() > tolerance)
    return returned


def beside_body(xyz: Tensor, boxes: Sequence[Sequence[float]]) -> Tensor:
    """Mask the points (3 or more, N) that lie in none of the carrier's `boxes`."""

    def beyond(box: Sequence[float]) -> Tensor:
        sides = [(box[axis], box[axis + 3]) for axis in range(3)]
        x, y, z = ((xyz[i] - (a + b) / 2).abs() - (b - a) / 2 for i, (a, b) in enumerate(sides))
        return x.maximum(y).maximum(z)

    return reduce(torch.minimum, map(beyond, boxes)) > 0


def calibrate(points: Tensor, sensor: Sensor, rows: Tensor | None = None) -> Cloud:
    """Apply the sensor's scales and mount to a file's values (4 + F, N), and mask the returns.

    `rows` (N,) are the image rows that came with the scan, and -1 where they are not known.
    """
    distance = norm(points)
    returned = _are_returns(points, distance, sensor)
    mount = sensor.mount
    if any(mount.translation) or any(mount.rotation) or sensor.xyz_scale != 1:
        matrix = rotation(*mount.rotation) * sensor.xyz_scale
        points = transform(points, matrix, np.array(mount.translation))
        distance = norm(points)
    if sensor.body:
        returned = returned & beside_body(points, sensor.body)
    valid = returned & (distance >= max(sensor.min_range, ORIGIN)) & (distance <= sensor.max_range)
    if sensor.intensity_scale != 1:
        points = torch.cat([points[:3], points[3:4] * sensor.intensity_scale, points[4:]])
    points = finite(points.float())

    if sensor.rows == "beams":
        rows = rows_of_beams(points[2], distance.float(), sensor)
    elif rows is not None and sensor.rows == "ring":
        rows = _with_unknown_rings(rows, points, sensor)
    return Cloud(points, valid, rows, returned=returned)


def _with_unknown_rings(rows: Tensor, points: Tensor, sensor: Sensor) -> Tensor:
    """Return `rows` (N,) with each -1 replaced by the row of that point's elevation."""
    if not (exporting() or (rows.numpy() < 0).any()):  # numpy compares much faster
        return rows
    return torch.where(rows < 0, rows_by_angle(points[2], norm(points), sensor), rows)


def to_cloud(scan: Scan, sensor: Sensor, source: object) -> Cloud:
    check_point_limit(len(scan), source)
    # Map coordinates need their 64 bits until the mount has moved them.
    wide = scan.xyz.dtype == np.float64 and any(sensor.mount.translation)
    fields = file_fields(sensor)
    points = np.empty((4 + len(fields), len(scan)), np.float64 if wide else np.float32)
    points[:3] = scan.xyz.T
    points[3] = 0 if scan.intensity is None else scan.intensity
    for row, name in enumerate(fields, 4):
        points[row] = _feature_field(scan, name, source)

    cloud = calibrate(torch.from_numpy(points), sensor)
    _refuse_far_points(cloud, sensor, source)
    if not sensor.rows_are_given:
        return cloud
    frames = [cloud.points[:3].numpy()]
    if sensor.mount != Mount() and rotation(*sensor.mount.rotation)[2, 2] > 0:
        frames.append(points[:3] * sensor.xyz_scale)
    masks = cloud.valid.numpy(), np.asarray(cloud.returned)
    ring = scan.ring if sensor.rows == "ring" else None
    rows, were_wrong = given_rows(frames, *masks, ring, sensor, source)
    placed = _with_unknown_rings(torch.from_numpy(rows), cloud.points, sensor)
    return replace(cloud, rows=placed, rows_were_wrong=were_wrong)


def _feature_field(scan: Scan, name: str, source: object) -> np.ndarray:
    """Return the values (N,) of a field that is one of the features, or refuse the scan."""
    if name not in scan.fields:
        raise UserError(
            f"{source} has no field '{name}' (dataset.sensor.features; the fields of a bare array "
            f"are named by dataset.sensor.columns). {did_you_mean(name, [*FEATURES, *scan.fields])}"
        )
    if scan.fields[name].shape != (len(scan),) or scan.fields[name].dtype.kind not in "fiub":
        raise UserError(f"{source}: the feature '{name}' must be one number for each point.")
    return scan.fields[name]


def _refuse_far_points(cloud: Cloud, sensor: Sensor, source: object) -> None:
    assert cloud.returned is not None
    step = max(1, len(cloud.valid) // 256) | 1
    xyz = cloud.points[:3, ::step].numpy()[:, cloud.returned[::step].numpy()].astype(float)
    ranges = np.sqrt(np.square(xyz).sum(0))
    if len(ranges) < 16 or 2 * np.count_nonzero(ranges > MAX_MEDIAN_RANGE) <= len(ranges):
        return
    place = f"{source}: the points lie about {np.median(ranges):,.0f} m from the origin"
    extent = np.median(np.linalg.norm(xyz - np.median(xyz, 1, keepdims=True), axis=0))
    if extent > MAX_MEDIAN_RANGE / 5:
        raise UserError(
            f"{place}, so they are not in metres. Set dataset.sensor.xyz_scale to "
            f"{sensor.xyz_scale / 1000:g} for millimetres, or {sensor.xyz_scale / 100:g} for "
            "centimetres."
        )
    raise UserError(
        f"{place}, so they are in map coordinates, or all are placeholders. "
        "A range image needs single "
        "scans in the sensor's frame; see dataset.sensor.mount and fillers."
    )
