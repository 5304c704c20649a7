"""Verifying the motion between two scans by their clouds, and searching for it.

The ground fits any motion along it, so only what stands on the ground has a say.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy

from rangeseg.dataset.geometry import FreeSpace, heights_above_ground, moved, voxel_keys
from rangeseg.dataset.image.cloud import rotation

PROBES = 1000
LANDMARK_HEIGHT, LANDMARK_VOXEL = 0.3, 0.2
# What is nearer may be the vehicle itself, which fits a standstill best.
NEAREST, FURTHEST = 2.5, 50
MIN_LANDMARKS = 60
SAME_SURFACE = 0.35
# The plan is a view from above, with so many pixels along each side.
PLAN_PIXEL, PLAN_SIDE = 0.3, 256
SEARCH_PIXEL, SEARCH_SIDE, SEARCH_DEGREES = 0.6, 144, 2
MAX_STEP = 20
MIN_MATCHED, MIN_PEAK = 0.2, 0.9
PASSABLE_AGREEMENT, MIN_AGREEMENT, PLAIN_AGREEMENT = 0.65, 0.75, 0.9


class Landmarks:
    """The points of a scan that stand above its ground, by which a motion can be verified.

    It is made of a sample (3, N) of the scan's levelled points.
    """

    def __init__(self, xyz: np.ndarray) -> None:
        self.points = xyz
        distance = np.hypot(xyz[0], xyz[1])
        in_range = (distance > NEAREST) & (distance < FURTHEST)
        standing = xyz[:, in_range & (heights_above_ground(xyz) > LANDMARK_HEIGHT)]
        first_in_voxel = np.unique(voxel_keys(standing / LANDMARK_VOXEL), return_index=True)[1]
        self.xyz = standing[:, first_in_voxel]
        self.free_space = FreeSpace(xyz)

    @property
    def are_few(self) -> bool:
        return self.xyz.shape[1] < MIN_LANDMARKS

    @cached_property
    def _tree(self) -> "scipy.spatial.KDTree":
        return scipy.spatial.KDTree(self.xyz.T, balanced_tree=False, compact_nodes=False)

    def overlap(self, other: "Landmarks", step: np.ndarray) -> np.ndarray:
        """Transform the `other` scan's non-ground points by `step` (4, 4) into this scan.

        Return the shares (2,) that lie near one of its non-ground points, and that its rays pass
        through.
        """
        probes = moved(step, other.xyz[:, :: max(1, other.xyz.shape[1] // PROBES)])
        matched = self._tree.query(probes.T, distance_upper_bound=SAME_SURFACE)[0] < np.inf
        return np.array([matched.mean(), (self.free_space.holds(probes) & ~matched).mean()])


class Fit(NamedTuple):
    """How well the landmarks of two scans coincide under a motion.

    A correct motion in dense traffic typically gives matched=0.5, free=0.06 and peak=1.
    """

    matched: float = 0  # the share of them that the other scan has too
    free: float = 0  # the share that the other scan has seen through
    peak: float = 0  # their correlation from above, as a share of that of the best shift

    @property
    def agreement(self) -> float:
        return self.matched / max(self.matched + self.free, 1e-9)

    @property
    def holds(self) -> bool:
        return (
            self.matched >= MIN_MATCHED
            and self.agreement >= MIN_AGREEMENT
            and self.peak >= MIN_PEAK
        )

    @property
    def is_plain(self) -> bool:
        """Tell whether the scans agree so well that no better motion needs to be searched for."""
        return self.holds and self.agreement >= PLAIN_AGREEMENT

    @property
    def is_passable(self) -> bool:
        """Tell whether the scans agree roughly, which suffices if two methods gave the motion."""
        return self.matched >= MIN_MATCHED and self.agreement >= PASSABLE_AGREEMENT

    @property
    def is_telling(self) -> bool:
        """Tell whether the scans overlap enough to confirm or contradict a relative pose."""
        return self.matched + self.free >= MIN_MATCHED / MIN_AGREEMENT


def fit_of(before: Landmarks, after: Landmarks, step: np.ndarray) -> Fit:
    """Measure how well the transform `step` (4, 4) lays the scan `after` onto the scan `before`."""
    if before.are_few or after.are_few:
        return Fit()
    matched, free = (before.overlap(after, step) + after.overlap(before, np.linalg.inv(step))) / 2
    plans = [_plan(xyz, PLAN_PIXEL, PLAN_SIDE) for xyz in (before.xyz, moved(step, after.xyz))]
    correlation = scipy.fft.irfft2(plans[0] * plans[1].conj())
    return Fit(matched, free, correlation[0, 0] / max(correlation.max(), 1e-6))


def is_open_ground(before: Landmarks, after: Landmarks, step: np.ndarray) -> bool:
    """Tell whether both scans show only ground, and the motion `step` (4, 4) keeps it aligned."""
    if not (before.are_few and after.are_few):
        return False
    if min(before.points.shape[1], after.points.shape[1]) < MIN_LANDMARKS:
        return False
    ways = ((before, after, step), (after, before, np.linalg.inv(step)))
    return all(a.free_space.holds(moved(way, b.points)).mean() < 0.1 for a, b, way in ways)


def _plan(xyz: np.ndarray, pixel: float, side: int) -> np.ndarray:
    """Return the Fourier transform of an image that counts the points (3, n) from above."""
    rows, columns = np.floor(xyz[:2] / pixel + side / 2).astype(int)
    inside = (np.minimum(rows, columns) >= 0) & (np.maximum(rows, columns) < side)
    counts = np.bincount((rows * side + columns)[inside], minlength=side * side)
    return scipy.fft.rfft2(np.sqrt(counts.reshape(side, side), dtype=np.float32))


def searched_step(before: Landmarks, after: Landmarks) -> np.ndarray:
    """Return the planar motion (4, 4) that best maps `after` onto `before`, by brute force.

    For each yaw, the best shift in x and y comes from correlating both scans' views from above.
    """
    shifts = np.fft.fftfreq(SEARCH_SIDE) * SEARCH_SIDE * SEARCH_PIXEL
    allowed = np.hypot(shifts[:, None], shifts) <= MAX_STEP
    plan = _plan(before.xyz, SEARCH_PIXEL, SEARCH_SIDE)
    best, best_score = np.eye(4), 0.0
    for yaw in range(-180, 180, SEARCH_DEGREES):
        step = np.eye(4)
        step[:3, :3] = rotation(0, 0, yaw)
        turned = _plan(moved(step, after.xyz), SEARCH_PIXEL, SEARCH_SIDE)
        scores = scipy.fft.irfft2(plan * turned.conj()) * allowed
        if scores.max() > best_score:
            step[:2, 3] = shifts[[*np.unravel_index(scores.argmax(), scores.shape)]]
            best, best_score = step, scores.max()
    return best
