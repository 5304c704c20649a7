"""A scan's signature: its ranges in a coarse grid, by which thousands of scans can be compared.

Nothing here depends on the order of the points, their unit or the kind of sensor.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

# Cells of 3 degrees in elevation and 10 in azimuth.
BANDS, SECTORS = 60, 36
MIN_CELL_POINTS = 3
# A cell has changed if its range has by this share, beyond what its points' scatter explains.
SAME_RANGE = 0.01
# With fewer of the cells changed, the sensor has stood still while somebody walked past.
MAX_CHANGED_CELLS = 0.1


@dataclass(frozen=True)
class Signature:
    """The median log range in each cell of directions (BANDS, SECTORS); NaN where it is empty."""

    median: np.ndarray
    error: np.ndarray  # about the median's standard error, if the sensor took its points anew
    returns: int

    @classmethod
    def of(cls, xyz: np.ndarray) -> Self:
        """Compute the signature of points (N, 3), among which may be slots without a return."""
        x, y, z = xyz.T.astype(np.float64)
        with np.errstate(all="ignore"):
            distance = np.sqrt(x * x + y * y + z * z)
        returned = (distance > 0) & (distance < np.inf)
        x, y, z, distance = (values[returned] for values in (x, y, z, distance))
        band = (np.arcsin((z / distance).clip(-1, 1)) / np.pi + 0.5) * BANDS
        sector = (np.arctan2(y, x) / (2 * np.pi) + 0.5) * SECTORS
        cell = band.astype(int).clip(max=BANDS - 1) * SECTORS + sector.astype(int) % SECTORS

        # One sort orders the cells and the ranges in each, whose logarithms lie well within 100.
        ordered = np.sort(cell * 200 + np.log(distance).clip(-99, 99))
        counts = np.bincount(cell, minlength=BANDS * SECTORS)
        cells = np.flatnonzero(counts >= MIN_CELL_POINTS)
        starts, counts = (counts.cumsum() - counts)[cells], counts[cells]
        low, middle, high = (ordered[starts + counts * i // 4] - cells * 200 for i in (1, 2, 3))
        median, error = np.full((2, BANDS * SECTORS), np.nan, np.float32)
        median[cells], error[cells] = middle, (high - low) / np.sqrt(counts)
        return cls(median.reshape(BANDS, -1), error.reshape(BANDS, -1), len(distance))

    def is_near_copy(self, other: "Signature") -> bool:
        """Tell whether both scans were taken at one place, facing one way."""
        seen = ~np.isnan(self.median) | ~np.isnan(other.median)
        gaps = np.abs(self.median - other.median)
        same = gaps <= SAME_RANGE + 2 * np.hypot(self.error, other.error)
        return bool((seen & ~same).sum() <= MAX_CHANGED_CELLS * seen.sum())


def profiles(signatures: Sequence[Signature]) -> np.ndarray:
    """Return a vector (n, values) for each signature, whose distances say how much scans differ.

    Each band's ranges are sorted, so a robot that turns on the spot sees nothing new.
    """
    bands = np.any([~np.isnan(signature.median).all(1) for signature in signatures], 0)
    ranges = np.stack([signature.median[bands] for signature in signatures])
    if not bands.any():
        return np.zeros((len(signatures), 1))
    # What gives no return counts as far away, and no further than that.
    far = np.nanquantile(ranges, 0.99)
    ordered = np.sort(np.fmin(ranges, far), 2).reshape(len(signatures), -1).astype(np.float64)
    return ordered / np.sqrt(ordered.shape[1])
