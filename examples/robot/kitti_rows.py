"""For a model with `rows: unfold`, whose input has each point's image row."""

import numpy as np


def kitti_rows(fields: dict[str, np.ndarray], sensor: dict) -> np.ndarray:
    """KITTI's points begin with the top beam, and each beam turns left from straight ahead."""
    xyz = np.array([fields[axis] for axis in "xyz"], np.float32)
    distance = np.sqrt(np.square(xyz).sum(0))
    returned = (distance > 0) & (distance < np.inf)
    for filler in sensor.get("fillers", []):  # what the driver writes where it has no return
        returned &= ~np.isclose(xyz.T, filler).all(1)
    if sensor.get("filler_range"):
        returned &= ~np.isclose(distance, sensor["filler_range"])
    returns = np.flatnonzero(returned)
    x, y = xyz[0][returns], xyz[1][returns]
    crossings = np.flatnonzero((y[:-1] < 0) & (y[1:] >= 0) & (x[:-1] + x[1:] > 0)) + 1
    # A beam may jitter across the line ahead, so it must have been behind the sensor in between.
    behind = np.searchsorted(np.flatnonzero(x < 0), crossings, "right")
    starts = returns[crossings[np.diff(behind, prepend=0) > 0]]

    height = sensor["img_prop"]["height"]
    if len(returns) and not height * 0.75 <= len(starts) + 1 <= height + 1:
        raise ValueError("the model has rows: unfold, and these points are not in KITTI's order")
    lengths = np.diff(starts, prepend=0, append=len(returned))
    return np.arange(len(lengths)).clip(max=height - 1).repeat(lengths)
