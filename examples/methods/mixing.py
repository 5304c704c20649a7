"""A mixing of two scans by distance: each takes a ring of the ground plane from another scan.

rangeseg train -c small -d DATA --augment examples/methods/mixing.py:swap_ring
"""

from collections.abc import Callable

import numpy as np

Scan = tuple[np.ndarray, np.ndarray]
CHANCE = 0.5
# In metres: where the ring begins, and how wide it is.
INNER_RADIUS, RING_WIDTH = (3, 20), (5, 15)


def swap_ring(
    points: np.ndarray, labels: np.ndarray, rng: np.random.Generator, draw_scan: Callable[[], Scan]
) -> Scan:
    """Return the points (M, columns) and labels (M,) of the mixed scan.

    The first three columns of `points` are x, y and z. The others travel with their point.
    """
    if rng.random() >= CHANCE:
        return points, labels
    other_points, other_labels = draw_scan()
    inner = rng.uniform(*INNER_RADIUS)
    outer = inner + rng.uniform(*RING_WIDTH)

    def in_ring(scan: np.ndarray) -> np.ndarray:
        distance = np.hypot(scan[:, 0], scan[:, 1])
        return (inner <= distance) & (distance < outer)

    kept, taken = ~in_ring(points), in_ring(other_points)
    return (
        np.concatenate([points[kept], other_points[taken]]),
        np.concatenate([labels[kept], other_labels[taken]]),
    )
