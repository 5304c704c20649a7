"""From a cloud's fields to the input of an exported model, by the same rules as `predict`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from rangeseg_ros.beam_rows import MAX_UNKNOWN_RINGS, checked_rows

# The share of a scan's points that its rings or its order must sort into beams.
MIN_IN_BEAMS = 0.6


class Cloud(NamedTuple):
    """A cloud's N points in metres, with zeros before the mount where there is no return."""

    xyz: np.ndarray  # (3, N), in the sensor's frame
    as_given: np.ndarray  # (3, N), in the cloud's own frame
    returned: np.ndarray  # (N,): the returns, but for those of the carrier's body
    valid: np.ndarray  # (N,): those within the range limits


def calibrated(fields: dict[str, np.ndarray], sensor: dict) -> Cloud:
    """Apply the sensor's unit and mount to the values (N,), and mask the returns."""
    given = np.array([fields[axis] for axis in "xyz"], np.float32)
    returned = are_returns(given, sensor)
    xyz = given = np.where(returned, given, 0) * np.float32(sensor.get("xyz_scale", 1))
    mount = sensor["mount"]
    if any(mount["rotation"]) or any(mount["translation"]):
        turned = rotation(*np.radians(mount["rotation"])) @ given
        xyz = (turned + np.array(mount["translation"])[:, None]).astype(np.float32)
    for box in sensor.get("body") or ():
        least, most = np.float32(box).reshape(2, 3, 1)
        returned &= ((xyz < least) | (xyz > most)).any(0)
    distance = np.sqrt(np.square(xyz).sum(0))
    nearest = max(sensor["min_range"], 1e-6)  # nearer than this is the sensor itself
    return Cloud(
        xyz, given, returned, returned & (distance >= nearest) & (distance <= sensor["max_range"])
    )


def model_input(fields: dict[str, np.ndarray], about: dict, cloud: Cloud) -> np.ndarray:
    """Return (N, columns) for values (N,) by their names. `about` is the model's metadata."""
    sensor = about["sensor"]
    if sensor["rows"] == "unfold":
        fields = {**fields, "image row": image_rows(fields, sensor, cloud)}
    elif sensor["rows"] == "ring":
        # The model looks a ring's row up, so a point gets the ring of the row that it should have.
        rings = np.array([*ring_order(sensor), -1])[image_rows(fields, sensor, cloud).astype(int)]
        fields = {**fields, sensor["ring_field"].lower(): rings}
    points = np.zeros((len(fields["x"]), len(about["fields"])), np.float32)
    # Each column has a list of the fields that may hold it. One with none is not read.
    for column, names in enumerate(about["fields"]):
        present = [name for name in names if name in fields]
        if present:
            points[:, column] = fields[present[0]]
        elif names:
            raise ValueError(f"it has no field '{names[0]}'")
    return points


def ring_order(sensor: dict) -> list[int]:
    return sensor["rings"] or list(range(sensor["img_prop"]["height"]))


def image_rows(fields: dict[str, np.ndarray], sensor: dict, cloud: Cloud) -> np.ndarray:
    """Return each point's row (N,): that of its ring or its order, if its elevation agrees."""
    mounted, xyz, returned, valid = cloud
    height = sensor["img_prop"]["height"]
    measured = len(sensor.get("beams", ())) == height
    beams = np.linspace(sensor["fov_up"], sensor["fov_down"], 2 * height + 1)[1::2]
    if measured:
        beams = np.sort(sensor["beams"])[::-1]
    ring_rows = None
    if sensor["rows"] == "ring":
        row_of = np.full(2**16 + 1, -1, np.float32)
        row_of[ring_order(sensor)] = range(height)
        ring = np.nan_to_num(fields[sensor["ring_field"].lower()].astype(float), nan=-1)
        ring_rows = row_of[ring.clip(-1, 2**16).astype(int)]

    is_upright = rotation(*np.radians(sensor["mount"]["rotation"]))[2, 2] > 0
    frames = [mounted, xyz] if is_upright and mounted is not xyz else [mounted]
    rows, in_beams = checked_rows(frames, valid, returned, ring_rows, beams, measured=measured)
    if in_beams is None or measured:
        return rows
    unknown = 0 if ring_rows is None else np.mean(ring_rows[valid] < 0)
    if in_beams < MIN_IN_BEAMS or unknown > MAX_UNKNOWN_RINGS:
        raise ValueError("neither its rings nor its order tell the model's beams apart")
    return rows if ring_rows is None or sensor["rings"] else ring_rows


def are_returns(xyz: np.ndarray, sensor: dict) -> np.ndarray:
    """(3, N) -> (N,). False for what a driver writes where it has no return."""
    distance = np.sqrt(np.square(xyz).sum(0))
    returned = (distance > 0) & (distance < np.inf)
    for filler in sensor.get("fillers", ()):
        returned &= ~np.isclose(xyz.T, filler).all(1)
    if sensor.get("filler_range"):
        returned &= ~np.isclose(distance, sensor["filler_range"])
    return returned


def rotation(roll: float, pitch: float, yaw: float) -> np.ndarray:
    """Return the matrix (3, 3) that turns about x, then y, then z, in radians."""
    matrix = np.eye(3)
    for plane, angle in (([1, 2], roll), ([2, 0], pitch), ([0, 1], yaw)):
        cos, sin = np.cos(angle), np.sin(angle)
        matrix[plane] = np.array([[cos, -sin], [sin, cos]]) @ matrix[plane]
    return matrix
