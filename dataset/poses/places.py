"""Which scans show the same place, so that training and validation can be kept apart."""

from collections.abc import Sequence
from functools import cache
from itertools import combinations
from pathlib import Path

import numpy as np
import scipy
from numpy.typing import ArrayLike

from rangeseg.common.errors import UserError
from rangeseg.common.streams import in_threads, progress, spread
from rangeseg.config.data import Data
from rangeseg.dataset.layouts import find_scans
from rangeseg.dataset.layouts.splitting import HELD_OUT
from rangeseg.dataset.layouts.times import GAP_SHARE, name_of, near_in_time
from rangeseg.dataset.poses.alignment import fit_of
from rangeseg.dataset.poses.locating import locate
from rangeseg.dataset.poses.locator import Locator
from rangeseg.dataset.poses.meeting import OTHER_SCENE, meeting_pose
from rangeseg.dataset.poses.sources import Recording, is_estimate, parts_of
from rangeseg.dataset.poses.trajectory import LONGEST_STEP, POSE_FILE, is_known
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import ScanRef

# Scans that are fewer metres apart see much the same. A short drive spares only a share of itself.
MIN_DISTANCE = 30
# Scans whose poses have different origins are laid so far apart.
OTHER_MAP = 10**8
MAX_TRIED_CENTRES = 200
# Clouds are compared for one scan in each cube of this side. Where two meet, that places the scans
# within the second distance of them.
KEYFRAME_METRES, LINKED_METRES = 10, 100
# So many pairs of clouds are compared at a time, the most alike ones, but this many for each scan.
MAX_PAIRS, MIN_PAIRS_EACH = 1000, 8
MAX_QUERIES, FEW_SCANS = 300, 20
# Odometry may have drifted by this share of the way.
DRIFT = 0.05
# The few picked frames that are near may be two visits, between which poses drift. So this many
# pairs must contradict a source before it is refused.
CONTRADICTIONS = 3


def remembered_sources(data: Data) -> list[Path]:
    """Return the values of --poses that a data file remembers."""
    root = Path(data.root or ".")
    return [root / e if parts_of(root / e)[0].exists() else Path(e) for e in data.poses]


def with_poses(
    refs: Sequence[ScanRef],
    reader: Reader,
    poses: Path | None,
    known: Sequence[Path] = (),
    every: int = 1,
    *,
    estimate: bool = False,
) -> tuple[Locator, list[Recording]]:
    """Return what `locate` does for scans that need not be consecutive.

    A folder's own poses.tum counts without being named. With `estimate`, a recording that has no
    poses gets them by odometry.
    """
    locator, recordings = locate(
        refs, reader, poses, every, [Path(POSE_FILE), *known], CONTRADICTIONS
    )
    if estimate or is_estimate(poses):
        recordings = [
            r if r.readings else locator.completed(r, locator.steps(r)) for r in recordings
        ]
    return locator, recordings


class Places:
    """Where each of n scans was taken, and how near they are to each other.

    Poses tell that within one segment of one map. Otherwise the clouds are compared, and where two
    meet, each segment's scans get further positions in the other's map.
    """

    def __init__(self, locator: Locator, recordings: Sequence[Recording], gap: float = 0) -> None:
        """Place the recordings' scans. Without a `gap` in metres, their extent gives one."""
        self.refs = [ref for recording in recordings for ref in recording.refs]
        self._locator, self._scale = locator, locator.levelling.enlargement
        self._poses = locator.levelling.levelled(np.concatenate([r.poses for r in recordings]))
        self.known = is_known(self._poses)
        self._poses[~self.known] = np.eye(4)
        self._xyz = locator.levelling.places(self._poses) / self._scale
        self._recording = np.repeat(range(len(recordings)), [len(r.refs) for r in recordings])
        names = [recording.map or str(i) for i, recording in enumerate(recordings)]
        self._map = np.unique(names, return_inverse=True)[1][self._recording]
        self._map[~self.known] = -1 - np.arange((~self.known).sum())
        # A leap counts in full, since it may as well be a true step between two picked frames.
        maps = np.unique(self._map[self.known])
        extent = sum(np.linalg.norm(np.ptp(self._xyz[self._map == m], axis=0)) for m in maps)
        affordable = GAP_SHARE * extent if len(maps) else np.inf
        self.gap = gap or round(float(min(MIN_DISTANCE / self._scale, affordable)), 1)

        # Further positions (m, 4) of some scans in other maps, with their scans' indices (m,).
        self._positions, self._owners = np.zeros((0, 4)), np.zeros(0, int)
        for pair in combinations(maps, 2):
            self._join_if_shared(*(np.flatnonzero(self._map == number) for number in pair))
        # Each scan's position (n, 4), in which the fourth value keeps the maps apart.
        self.points = np.c_[self._xyz, self._map * OTHER_MAP]
        self._add_positions(np.arange(len(self.refs)), np.eye(4), self._map)

        steps = np.linalg.norm(np.diff(self.points, axis=0, prepend=self.points[:1]), axis=1)
        begins = (steps > LONGEST_STEP) | (np.diff(self._recording, prepend=-1) != 0)
        self._segment, self._travelled = begins.cumsum(), np.where(begins, 0, steps).cumsum()
        self._drift = DRIFT * np.bincount(self._segment, np.where(begins, 0, steps)).max()
        self._compared: set[tuple[int, ...]] = set()
        self._outline = cache(lambda index: locator.outline(self.refs[index]))

    def indices(self, refs: Sequence[ScanRef]) -> np.ndarray:
        index_of = {ref.origin(): index for index, ref in enumerate(self.refs)}
        return np.array([index_of[ref.origin()] for ref in refs], int)

    def _join_if_shared(self, one: np.ndarray, other: np.ndarray) -> None:
        """Take two sources' scans for one map if their paths cross, and the clouds allow that."""
        if not (len(one) and len(other)):
            return  # that map has been joined to a third
        metres, nearest = scipy.spatial.KDTree(self._xyz[one]).query(self._xyz[other])
        a, b = one[nearest[metres.argmin()]], other[metres.argmin()]
        if metres.min() < self.gap:
            first, second = (self._locator.landmarks(self.refs[index]) for index in (a, b))
            fit = fit_of(first, second, np.linalg.inv(self._poses[a]) @ self._poses[b])
            if fit.holds:
                self._map[other] = self._map[a]
            elif fit.agreement > OTHER_SCENE or not fit.is_telling:
                self._add_positions(other, np.eye(4), self._map[a])

    def _add_positions(self, scans: np.ndarray, transform: np.ndarray, maps: ArrayLike) -> None:
        xyz = self._locator.levelling.places(transform @ self._poses[scans]) / self._scale
        points = np.c_[xyz, np.full(len(scans), OTHER_MAP) * maps]
        self._positions, self._owners = np.r_[self._positions, points], np.r_[self._owners, scans]

    def _are_unsure(self, a: int, others: np.ndarray) -> np.ndarray:
        """Tell which of the `others` may be near to scan `a`, although the poses do not say so."""
        distance = np.linalg.norm(self.points[others] - self.points[a], axis=1)
        is_beside = self._recording[others] != self._recording[a]
        are_linked = (self._segment[others] == self._segment[a]) | (
            is_beside & (distance < LONGEST_STEP)
        )
        may_have_drifted = (self._drift > KEYFRAME_METRES) & (distance < self.gap + self._drift)
        return ~are_linked | (may_have_drifted & (distance > self.gap))

    def _keyframes(self, scans: np.ndarray) -> np.ndarray:
        cubes = np.c_[self._segment, self._travelled // LINKED_METRES, self._xyz // KEYFRAME_METRES]
        return scans[np.unique(cubes[scans], axis=0, return_index=True)[1]]

    def _compare_clouds(self, scans: np.ndarray) -> None:
        """Look for these scans' places among all others whose distance to them is not sure."""
        queries = spread(list(self._keyframes(scans)), MAX_QUERIES)
        others = self._keyframes(np.setdiff1d(np.arange(len(self.refs)), scans))
        pairs = []
        for a in progress(queries, len(queries), "comparing places"):
            unsure = others[self._are_unsure(a, others)]
            likeness = [self._outline(a).likeness(self._outline(b)).max() for b in unsure]
            most = max(MIN_PAIRS_EACH, MAX_PAIRS // len(queries))
            pairs += [tuple(sorted((a, b))) for b in unsure[np.argsort(likeness)[::-1][:most]]]
        pairs = sorted(set(pairs) - self._compared)
        self._compared.update(pairs)
        meetings = in_threads(lambda pair: meeting_pose(*map(self._outline, pair)), pairs)
        for (a, b), pose in zip(pairs, meetings, strict=True):
            if pose is not None:
                way = np.abs(self._travelled - self._travelled[b])
                around = np.flatnonzero((self._segment == self._segment[b]) & (way < LINKED_METRES))
                transform = self._poses[a] @ pose @ np.linalg.inv(self._poses[b])
                self._add_positions(around, transform, self._map[a])

    def _within_gap(self, scans: np.ndarray) -> np.ndarray:
        """Mask all n scans that are known to be within `gap` metres of the indexed `scans`."""
        tree = scipy.spatial.KDTree(self._positions[np.isin(self._owners, scans)])
        is_near = tree.query(self._positions, distance_upper_bound=max(self.gap, 1))[0] < np.inf
        return np.isin(np.arange(len(self.refs)), self._owners[is_near])

    def near(self, scans: np.ndarray) -> np.ndarray:
        """Mask all n scans within `gap` metres or a few seconds of the indexed `scans`."""
        self._compare_clouds(scans)
        names = list(map(name_of, self.refs))
        return self._within_gap(scans) | near_in_time(names, [names[i] for i in scans], names)

    def split(self, scans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Part these scans into those for training and for validation, which are `gap` apart.

        Validation gets the fifth that are nearest to one of them. That one is chosen so that the
        fewest scans are lost in the gap, and among equals it is the latest.
        """
        choices = []
        for centre in spread(list(scans[::-1]), MAX_TRIED_CENTRES):
            distances = np.linalg.norm(self.points[scans] - self.points[centre], axis=1)
            nearest = np.argsort(distances, kind="stable")[: max(1, round(len(scans) * HELD_OUT))]
            choices.append(np.sort(scans[nearest]))
        lost = {i: self._within_gap(valid)[scans].sum() for i, valid in enumerate(choices)}
        # Only the best choice has its clouds compared, which may show that it loses more.
        is_near: dict[int, np.ndarray] = {}
        while (best := min(lost, key=lambda i: lost[i])) not in is_near:
            is_near[best] = self.near(choices[best])[scans]
            lost[best] = is_near[best].sum()
        return scans[~is_near[best]], choices[best]


def near_validation(
    locator: Locator, recordings: Sequence[Recording], data: Data, *, quickly: bool = False
) -> np.ndarray:
    """Tell which of the recordings' scans (n,) are near a data file's validation scans.

    None is, if those are not to be found. `quickly` looks at only a few of them if the data file
    has no poses, which is enough for advice.
    """
    count = sum(len(recording.refs) for recording in recordings)
    try:
        valid = find_scans(data, "valid")
    except UserError:
        return np.zeros(count, bool)
    valid = spread(valid, FEW_SCANS) if quickly and not data.poses else valid
    held_out = with_poses(valid, locator.reader, None, remembered_sources(data))[1]
    places = Places(locator, [*recordings, *held_out], data.split.gap)
    return places.near(count + np.arange(len(valid)))[:count]
