"""Directions, and which returns share one. All angles are in degrees."""

import numpy as np

# Returns whose directions are this close are of one ray. No sensor's rays are so close.
SAME_RAY = 0.02


def directions(xyz: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the azimuth, the elevation and the range, (N,) each, of points (3, N)."""
    x, y, z = xyz
    flat = np.hypot(x, y)
    return np.degrees(np.arctan2(y, x)), np.degrees(np.arctan2(z, flat)), np.hypot(flat, z)


def cells(azimuth: np.ndarray, elevation: np.ndarray, size: float, shift: float = 0) -> np.ndarray:
    """Return the number (N,) of each direction's cell in a grid of `size` degrees on the sphere."""
    columns = ((azimuth + 180) / size + shift).astype(np.int64)
    rows = ((elevation + 90) / size + shift).astype(np.int64)
    return rows * int(360 / size + 2) + columns


def first_returns(xyz: np.ndarray) -> np.ndarray:
    """Return the sorted indices of each distinct ray's nearest return among the points (3, N)."""
    azimuth, elevation, distance = directions(xyz)
    kept = np.argsort(distance, kind="stable")
    # Rounding may put a ray's returns on both sides of a square's border, so two grids look.
    for shift in (0.25, 0.75):
        _, first = np.unique(
            cells(azimuth[kept], elevation[kept], SAME_RAY, shift), return_index=True
        )
        kept = kept[np.sort(first)]
    return np.sort(kept)


def occluded_share(xyz: np.ndarray) -> float:
    """Return the share of the first returns (3, N) that lie behind another, from the origin.

    A sensor cannot see through things, so the share is small only from where the sensor stood.
    """
    azimuth, elevation, distance = directions(xyz[:, first_returns(xyz)])
    _, cell = np.unique(cells(azimuth, elevation, 0.3), return_inverse=True)
    nearest = np.full(cell.max() + 1, np.inf)
    np.minimum.at(nearest, cell, distance)
    return float(np.mean(distance > nearest[cell] + 0.5 + 0.02 * distance))
