"""Whether two scans show the same place, when nothing is known of how they lie to each other.

The spectrum of a view from above does not change with a shift, so it gives the likely turns. Phase
correlation then gives the shift, with a sharp peak only if many details coincide.
"""

from collections.abc import Callable

import numpy as np
import scipy

from rangeseg.dataset.image.cloud import rotation
from rangeseg.dataset.poses.alignment import Landmarks, fit_of, plan_of, shifts_of

PIXEL, SIDE = 0.4, 240
# The spectrum is sampled at these frequencies, in directions that are so many degrees apart.
FREQUENCIES, DEGREES = np.arange(7, 67, 2), 2
TRIED_TURNS = 6
# In standard deviations of the correlation. Scans of two places stay below 8. Those of one
# street exceed this up to 25 m apart, and mostly still at 30 m.
MIN_PEAK = 9
# Two visits of one place agree more than this, even if they are far apart and the traffic differs.
OTHER_SCENE = 0.27


class Outline:
    """A scan's landmarks from above, with the spectrum by which its turn is found."""

    def __init__(self, read: Callable[[], Landmarks]) -> None:
        """Outline the scan that `read` gives. That is much larger, and is read again if needed."""
        self.read, landmarks = read, read()
        self.xyz = landmarks.xyz[:, : 0 if landmarks.are_few else None]
        radii, angles = FREQUENCIES[:, None], np.radians(np.arange(-90, 90, DEGREES))
        polar = [radii * np.sin(angles), radii * np.cos(angles)]
        strengths = np.log1p(np.abs(plan_of(self.xyz, PIXEL, SIDE, most=1)))
        spectrum = scipy.ndimage.map_coordinates(strengths, polar, order=1, mode="grid-wrap")
        spectrum -= spectrum.mean(1, keepdims=True)
        self._spectrum = scipy.fft.rfft(spectrum / (np.linalg.norm(spectrum) + 1e-9))

    def likeness(self, other: "Outline") -> np.ndarray:
        """Return how alike the two spectra are, with `other` turned by each step of `DEGREES`."""
        return scipy.fft.irfft((other._spectrum * self._spectrum.conj()).sum(0))

    def phases(self, yaw: float) -> np.ndarray:
        spectrum = plan_of(rotation(0, 0, yaw) @ self.xyz, PIXEL, SIDE, most=1)
        return spectrum / (np.abs(spectrum) + 1e-6)


def meeting_pose(one: Outline, other: Outline) -> np.ndarray | None:
    """Return the transform (4, 4) from the scan `other` to `one`, or None if they do not meet."""
    phases, likeness = one.phases(0), one.likeness(other)

    def tried(yaw: float) -> tuple[float, float, int]:
        correlation = scipy.fft.irfft2(phases * other.phases(yaw).conj())
        return correlation.max() / (correlation.std() + 1e-9), yaw, int(correlation.argmax())

    is_top = (likeness >= np.roll(likeness, 1)) & (likeness >= np.roll(likeness, -1))
    turns = DEGREES * np.argsort(np.where(is_top, -likeness, np.inf))[:TRIED_TURNS]
    best = max(tried(turn + half) for turn in turns for half in (0, 180))
    for change in (DEGREES / 2, DEGREES / 4):
        best = max(best, tried(best[1] - change), tried(best[1] + change))
    peak, yaw, pixel = best
    pose = np.eye(4)
    pose[:3, :3], pose[:2, 3] = rotation(0, 0, yaw), shifts_of(PIXEL, SIDE)[:, pixel]
    # The correlation wraps round, so a place beyond its reach may show on the wrong side.
    meets = peak > MIN_PEAK and fit_of(one.read(), other.read(), pose).agreement > OTHER_SCENE
    return pose if meets else None
