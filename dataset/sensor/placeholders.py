"""Finding the placeholder points that a driver writes for a missing return."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rangeseg.dataset.image.cloud import SAME_VALUE

# No real surface gives so large a share of a scan's points the very same place, or range.
MIN_SHARE = 0.005
MIN_COUNT = 20


def filler_keys(scans: Sequence[np.ndarray]) -> dict[str, Any]:
    """Return the keys `fillers` and `filler_range` for the placeholders among the points (N, 3)."""
    fillers: dict[tuple[float, ...], None] = {}
    ranges = []
    for xyz in scans:
        with np.errstate(over="ignore", invalid="ignore"):
            distance = np.linalg.norm(xyz.astype(np.float32), axis=1)
        returned = (distance > 0) & np.isfinite(distance)
        xyz, distance = xyz[returned], distance[returned]
        least = max(MIN_COUNT, MIN_SHARE * len(returned))
        # Equal points have equal ranges, which are quicker to count.
        values, counts = np.unique(distance, return_counts=True)
        for value in values[counts >= least]:
            points, uses = np.unique(xyz[distance == value], axis=0, return_counts=True)
            for point in points[uses >= least]:
                fillers[tuple(float(f"{v:.7g}") for v in point)] = None
                distance = distance[(xyz != point).any(1)]
                xyz = xyz[(xyz != point).any(1)]
        if len(distance) and np.sum(distance > distance.max() * (1 - SAME_VALUE)) >= 4 * least:
            ranges.append(float(f"{distance.max():.6g}"))
    keys: dict[str, Any] = {}
    if fillers and len(fillers) <= 16:
        keys["fillers"] = [list(point) for point in fillers]
    if ranges and np.ptp(ranges) <= SAME_VALUE * ranges[0]:
        keys["filler_range"] = ranges[0]
    return keys
