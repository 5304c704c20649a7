"""Verifying the motion between two scans by their clouds, and searching for it.

The ground fits any motion along it, so only what stands on the ground has a say.
"""

from copy import copy
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import scipy

from rangeseg.dataset.geometry import FreeSpace, connected, heights_above_ground, moved, voxel_keys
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
# Vehicles that keep pace with the sensor fit a standstill. Up to so many are set aside, each of
# which has at least this share of the landmarks, and at most this width and length.
ESCORTS, ESCORT_SHARE, ESCORT_WIDTH, ESCORT_LENGTH = 4, 0.04, 4, 25
# One motion is worse than another if so much more of the landmarks lies in free space under it.
# The beams' pattern on a wall favours a standstill by up to the second share.
WORSE, STANDSTILL_BIAS = 0.015, 0.04
# In pixels of the plan. The clouds fix a motion if every shift by so much makes it worse.
FIXING_SHIFT = 6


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

    def _has(self, xyz: np.ndarray) -> np.ndarray:
        """Tell which of the points (3, n) lie near one of these landmarks."""
        return self._tree.query(xyz.T, distance_upper_bound=SAME_SURFACE)[0] < np.inf

    def without_escorts(self, other: "Landmarks") -> "Landmarks":
        """Return this scan without the vehicles that the `other` scan has in the same place."""
        if self.are_few or other.are_few:
            return self
        unchanged = self.xyz[:, other._has(self.xyz)]
        cluster, escorts = connected(unchanged / (3 * LANDMARK_VOXEL)), []
        sizes = np.bincount(cluster)
        for number in np.argsort(-sizes)[:ESCORTS]:
            if sizes[number] > max(2, ESCORT_SHARE * self.xyz.shape[1]):
                part = unchanged[:, cluster == number]
                width, length = np.ptp(np.linalg.eigh(np.cov(part[:2]))[1].T @ part[:2], axis=1)
                escorts += [voxel_keys(part)] * int(width < ESCORT_WIDTH and length < ESCORT_LENGTH)
        if not escorts:
            return self
        rest, keys = copy(self), np.concatenate(escorts)
        vars(rest).pop("_tree", None)
        rest.xyz, rest.points = (
            xyz[:, ~np.isin(voxel_keys(xyz), keys)] for xyz in (self.xyz, self.points)
        )
        return rest

    def overlap(self, other: "Landmarks", step: np.ndarray) -> np.ndarray:
        """Transform the `other` scan's non-ground points by `step` (4, 4) into this scan.

        Return the shares (2,) that lie near one of its non-ground points, and that its rays pass
        through.
        """
        probes = moved(step, other.xyz[:, :: max(1, other.xyz.shape[1] // PROBES)])
        matched = self._has(probes)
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
    matched, free = _overlap(before, after, step)
    correlation, shifts = _correlation(before, after, step)
    peak = correlation[0] / max(correlation.max(), 1e-6)
    # Along a plain wall, the plans agree best where the beams' patterns do, which proves nothing.
    rival = _shifted(step, shifts[:, correlation.argmax()])
    if peak < MIN_PEAK and free < _conflict(before, after, rival) + WORSE:
        peak = 1
    return Fit(matched, free, peak)


def fixes(before: Landmarks, after: Landmarks, step: np.ndarray) -> bool:
    """Tell whether the scans rule out the motions near `step` (4, 4), which a tunnel does not."""
    correlation, shifts = _correlation(before, after, step)
    ring = np.flatnonzero(np.abs(np.hypot(*shifts) / PLAN_PIXEL - FIXING_SHIFT) < 0.5)
    loosest = shifts[:, ring[correlation[ring].argmax()]]
    least = min(_overlap(before, after, _shifted(step, way * loosest))[1] for way in (-1, 1))
    return bool(least > _conflict(before, after, step) + WORSE)


def contradict(before: Landmarks, after: Landmarks, step: np.ndarray) -> bool | None:
    """Tell whether the scans contradict a given motion (4, 4), or None if they overlap too little.

    Between vehicles that keep pace and hide most else, it need only be better than a standstill.
    """
    rest = before.without_escorts(after), after.without_escorts(before)
    if min(scan.points.shape[1] for scan in rest) < MIN_LANDMARKS:
        return None
    if rest[0].are_few and rest[1].are_few:
        return not _keeps_the_ground(*rest, step)
    fit, is_hemmed_in = fit_of(*rest, step), rest[0].xyz.size < before.xyz.size / 2
    if fit.holds or (is_hemmed_in and fit.free + WORSE < fit_of(*rest, np.eye(4)).free):
        return False
    return True if fit.is_telling else None


def _overlap(before: Landmarks, after: Landmarks, step: np.ndarray) -> np.ndarray:
    return (before.overlap(after, step) + after.overlap(before, np.linalg.inv(step))) / 2


def _conflict(before: Landmarks, after: Landmarks, step: np.ndarray) -> float:
    """Return the share of the landmarks in free space, plus a standstill's unfair advantage."""
    stands = np.linalg.norm(step[:3, 3]) < SAME_SURFACE
    return _overlap(before, after, step)[1] + STANDSTILL_BIAS * stands


def _correlation(
    before: Landmarks, after: Landmarks, step: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return how well the scans' plans agree (n,) after `step` and n further shifts (2, n)."""
    plans = [plan_of(xyz, PLAN_PIXEL, PLAN_SIDE) for xyz in (before.xyz, moved(step, after.xyz))]
    return scipy.fft.irfft2(plans[0] * plans[1].conj()).ravel(), shifts_of(PLAN_PIXEL, PLAN_SIDE)


@cache
def shifts_of(pixel: float, side: int) -> np.ndarray:
    """Return the shift in metres (2, side * side) that each pixel of a correlation stands for."""
    metres = np.fft.fftfreq(side) * side * pixel
    return metres[np.indices((side, side)).reshape(2, -1)]


def _shifted(step: np.ndarray, shift: np.ndarray) -> np.ndarray:
    result = step.copy()
    result[:2, 3] += shift
    return result


def _keeps_the_ground(before: Landmarks, after: Landmarks, step: np.ndarray) -> bool:
    """Tell whether the motion `step` (4, 4) lays the ground of one scan onto that of the other."""
    ways = ((before, after, step), (after, before, np.linalg.inv(step)))
    return all(a.free_space.holds(moved(way, b.points)).mean() < 0.1 for a, b, way in ways)


def plan_of(xyz: np.ndarray, pixel: float, side: int, most: int | None = None) -> np.ndarray:
    """Return the spectrum of an image that counts the points (3, n) from above, up to `most`."""
    rows, columns = np.floor(xyz[:2] / pixel + side / 2).astype(int)
    inside = (np.minimum(rows, columns) >= 0) & (np.maximum(rows, columns) < side)
    counts = np.bincount((rows * side + columns)[inside], minlength=side * side).clip(0, most)
    return scipy.fft.rfft2(np.sqrt(counts.reshape(side, side), dtype=np.float32))


def searched_step(before: Landmarks, after: Landmarks) -> np.ndarray:
    """Return the planar motion (4, 4) that best maps `after` onto `before`, by brute force.

    For each yaw, the best shift in x and y comes from correlating both scans' views from above.
    """
    shifts = shifts_of(SEARCH_PIXEL, SEARCH_SIDE)
    allowed = np.hypot(*shifts) <= MAX_STEP
    plan = plan_of(before.xyz, SEARCH_PIXEL, SEARCH_SIDE)
    best, best_score = np.eye(4), 0.0
    for yaw in range(-180, 180, SEARCH_DEGREES):
        turn = np.eye(4)
        turn[:3, :3] = rotation(0, 0, yaw)
        turned = plan_of(moved(turn, after.xyz), SEARCH_PIXEL, SEARCH_SIDE)
        scores = scipy.fft.irfft2(plan * turned.conj()).ravel() * allowed
        if scores.max() > best_score:
            best, best_score = _shifted(turn, shifts[:, scores.argmax()]), scores.max()
    return best
