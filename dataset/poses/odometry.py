"""The steps from each scan to the next: given or estimated, checked, and recovered if they fail."""

from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from itertools import pairwise
from types import ModuleType
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from rangeseg.common.errors import require
from rangeseg.dataset.poses.alignment import (
    NEAREST,
    Fit,
    Landmarks,
    contradict,
    fit_of,
    fixes,
    searched_step,
)

MAP_VOXEL, MAX_ITERATIONS = 1.0, 150
# In metres. With kiss-icp's own 2, the rings on the ground pull a good guess back to a standstill.
GUESS_ERROR = 0.5
# A step that holds is replaced only by one whose agreement is so much higher.
BETTER = 0.03
# A search that ends this near to a doubtful step confirms it.
SAME_METRES, SAME_DEGREES = 0.3, 0.7


def require_kiss_icp() -> ModuleType:
    return require("kiss_icp.kiss_icp", "poses")


def has_kiss_icp() -> bool:
    return find_spec("kiss_icp") is not None


class Odometry:
    """kiss-icp (Vizzo et al. 2023), begun at one scan and with a guess of the first step."""

    def __init__(self, first: Landmarks, guess: np.ndarray) -> None:
        kiss_icp = require_kiss_icp()
        # All of it is given, since what is not would be read from the environment.
        settings = kiss_icp.KISSConfig(
            data={"deskew": False, "min_range": NEAREST, "max_range": 100},
            mapping={"voxel_size": MAP_VOXEL},
            # Several threads would add up in another order each time.
            registration={"max_num_threads": 1, "max_num_iterations": MAX_ITERATIONS},
            adaptive_threshold={"initial_threshold": GUESS_ERROR},
        )
        self._icp = kiss_icp.KissICP(settings)
        self.step_to(first)
        self._icp.last_delta = guess

    def step_to(self, scan: Landmarks) -> np.ndarray:
        """Register the next scan, and return the transform (4, 4) from it to the one before."""
        self._icp.register_frame(np.ascontiguousarray(scan.points.T, float), np.zeros(0))
        return self._icp.last_delta


class Step(NamedTuple):
    """The motion from one scan to the next."""

    motion: np.ndarray  # (4, 4): from the later scan's frame to the earlier one's
    holds: bool
    recovered: bool = False  # it stands in for the one that was given or first estimated


def checked_steps(scans: Iterable[Landmarks], poses: np.ndarray) -> Iterator[Step]:
    """Yield the verified motion between each two consecutive scans.

    It comes from the `poses` (n, 4, 4), or from odometry where those are NaN. A doubtful one is
    searched for anew. A given motion stands unless the clouds contradict it, but an estimated one
    only if they fix it.
    """
    odometry, can_recover = None, has_kiss_icp()
    for index, pair in enumerate(pairwise(scans)):
        motion: np.ndarray | None = None
        if is_given := bool(np.isfinite(poses[index : index + 2]).all()):
            motion, odometry = np.linalg.inv(poses[index]) @ poses[index + 1], None
            if fit_of(*pair, motion).is_plain:
                yield Step(motion, holds=True)
                continue
        before, after = pair[0].without_escorts(pair[1]), pair[1].without_escorts(pair[0])
        can_align = can_recover and not (before.are_few or after.are_few)
        if odometry and can_align:
            motion = odometry.step_to(after)
        step, fit = Step(np.eye(4), holds=False), Fit()
        if motion is not None:
            fit = fit_of(before, after, motion)
            if is_given:
                step = Step(motion, contradict(*pair, motion) is False)
            else:
                step = Step(motion, fit.holds and fixes(before, after, motion))
        if can_align and not (step.holds and fit.is_plain):
            fresh = Odometry(before, searched_step(before, after))
            other = fresh.step_to(after)
            other_fit, is_fixed = fit_of(before, after, other), fixes(before, after, other)
            # What is left beside an escort is too little to improve on a given motion.
            may_improve = other_fit.agreement > fit.agreement + BETTER
            is_better = not step.holds or (may_improve and (before is pair[0] or not is_given))
            if motion is not None and _are_alike(motion, other):
                step = Step(motion, step.holds or (fit.is_passable and (is_given or is_fixed)))
            elif other_fit.holds and is_fixed and is_better:
                step, odometry = Step(other, holds=True, recovered=motion is not None), fresh
        if not step.holds:
            odometry = None
        yield step


def _are_alike(one: np.ndarray, other: np.ndarray) -> bool:
    between = np.linalg.inv(one) @ other
    degrees = np.degrees(Rotation.from_matrix(between[:3, :3]).magnitude())
    return bool(np.linalg.norm(between[:3, 3]) < SAME_METRES and degrees < SAME_DEGREES)
