"""For a model with `rows: unfold`, whose input has each point's image row."""

import numpy as np


def kitti_rows(fields: dict[str, np.ndarray], sensor: dict) -> np.ndarray:
    """KITTI's points begin with the top beam, and each beam turns left from straight ahead."""
    xyz = np.array([fields[axis] for axis in "xyz"], np.float32)
    height = sensor["img_prop"]["height"]
    returned = are_returns(xyz, sensor)
    valid = returned & are_within_limits(xyz, sensor)

    # The range limits may be what keeps fillers out. But a beam beyond them must keep its row.
    starts = beam_starts(xyz, valid)
    if len(starts) + 1 < height and not np.array_equal(valid, returned):
        starts = beam_starts(xyz, returned)
    if returned.any() and not height * 0.75 <= len(starts) + 1 <= height + 1:
        raise ValueError("the model has rows: unfold, and these points are not in KITTI's order")
    lengths = np.diff(starts, prepend=0, append=len(returned))
    return np.arange(len(lengths)).clip(max=height - 1).repeat(lengths)


def are_returns(xyz: np.ndarray, sensor: dict) -> np.ndarray:
    """(3, N) -> (N,). False for what a driver writes where it has no return."""
    distance = np.sqrt(np.square(xyz).sum(0))
    returned = (distance > 0) & (distance < np.inf)
    for filler in sensor["fillers"]:
        returned &= ~np.isclose(xyz.T, filler).all(1)
    if sensor["filler_range"]:
        returned &= ~np.isclose(distance, sensor["filler_range"])
    return returned


def are_within_limits(xyz: np.ndarray, sensor: dict) -> np.ndarray:
    """(3, N) -> (N,). The limits are in metres from the sensor, wherever the mount puts that."""
    offsets = xyz * np.float32(sensor["xyz_scale"]) - sensor_place(sensor["mount"])[:, None]
    distance = np.sqrt(np.square(offsets).sum(0))
    nearest = max(sensor["min_range"], 1e-6)  # nearer than this is the sensor itself
    return (distance >= nearest) & (distance <= sensor["max_range"])


def sensor_place(mount: dict) -> np.ndarray:
    """(3,), along the scan's own axes. This undoes the mount's shift, yaw, pitch and roll."""
    place = -np.array(mount["translation"], float)
    roll, pitch, yaw = np.radians(mount["rotation"])
    for plane, angle in (([0, 1], yaw), ([2, 0], pitch), ([1, 2], roll)):
        cos, sin = np.cos(angle), np.sin(angle)
        place[plane] = np.array([[cos, sin], [-sin, cos]]) @ place[plane]
    return place.astype(np.float32)


def beam_starts(xyz: np.ndarray, used: np.ndarray) -> np.ndarray:
    """The index at which each beam after the first begins, judged by the `used` points (N,)."""
    indices = np.flatnonzero(used)
    x, y = xyz[0][indices], xyz[1][indices]
    crossings = np.flatnonzero((y[:-1] < 0) & (y[1:] >= 0) & (x[:-1] + x[1:] > 0)) + 1
    # A beam may jitter across the line ahead, so it must have been behind the sensor in between.
    behind = np.searchsorted(np.flatnonzero(x < 0), crossings, "right")
    return indices[crossings[np.diff(behind, prepend=0) > 0]]
