"""Which scans show the same place, so that training and validation can be kept apart."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import scipy
from typing_extensions import Self

from rangeseg.common.streams import spread
from rangeseg.dataset.layouts.splitting import GAP_SHARE, HELD_OUT
from rangeseg.dataset.poses.drive import Drive
from rangeseg.dataset.poses.levelling import Levelling
from rangeseg.dataset.poses.locating import Locator, is_estimate, open_drive, read_recordings
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import ScanRef

# Scans that are fewer metres apart see much the same. A short drive spares only a share of itself.
MIN_DISTANCE = 30
# Scans whose poses have different origins are laid so far apart.
OTHER_WORLD = 10**7
MAX_TRIED_CENTRES = 200


@dataclass(frozen=True)
class Places:
    """Where each of n scans was taken. Coordinates compare only among scans of one `world`."""

    refs: list[ScanRef]
    xyz: np.ndarray  # (n, 3)
    world: np.ndarray  # (n,)

    @classmethod
    def of_drive(cls, drive: Drive) -> Self:
        return cls(drive.refs, drive.places, drive.segment)

    @classmethod
    def of_scans(cls, refs: Sequence[ScanRef], reader: Reader, poses: Path) -> Self:
        """Return the scans' positions, from the file `poses`, or by odometry for "estimate"."""
        if is_estimate(poses):
            return cls.of_drive(open_drive(refs, reader, poses))
        recordings = read_recordings(refs, poses)
        in_order = [ref for recording in recordings for ref in recording.refs]
        levelling = Levelling.measure(in_order, reader)
        places, worlds, paths = [], [], [recording.path for recording in recordings]
        for recording in recordings:
            assert recording.poses is not None
            # The few picked frames that are near may be two visits, between which poses drift.
            Locator(reader, levelling).refuse_other_poses(recording, least=3)
            places.append(levelling.places(levelling.levelled(recording.poses)))
            # A file that begins at the origin has its own. The others may share a map's.
            at_origin = np.abs(recording.poses[0, :3, 3]).max() < 1
            is_local = at_origin and paths.count(recording.path) == 1
            worlds += [1 + paths.index(recording.path) if is_local else 0] * len(recording.refs)
        return cls(in_order, np.concatenate(places), np.array(worlds))

    def of(self, refs: Sequence[ScanRef]) -> Self:
        """Return the places of some of the scans, in the order of `refs`."""
        index_of = {ref.origin(): index for index, ref in enumerate(self.refs)}
        indices = [index_of[ref.origin()] for ref in refs]
        return type(self)(list(refs), self.xyz[indices], self.world[indices])

    @cached_property
    def points(self) -> np.ndarray:
        """The scans' positions (n, 4). The fourth value puts those of different maps far apart."""
        return np.column_stack([self.xyz, self.world * OTHER_WORLD])

    @cached_property
    def gap(self) -> float:
        """The least distance in metres between a training scan and a validation scan."""
        extents = [np.ptp(self.xyz[self.world == world], axis=0) for world in np.unique(self.world)]
        return min(MIN_DISTANCE, GAP_SHARE * float(np.linalg.norm(extents, axis=1).sum()))

    def distances(self, others: np.ndarray) -> np.ndarray:
        """Return each scan's distance (n,) to the nearest of `others`, a mask or indices."""
        return scipy.spatial.KDTree(self.points[others]).query(self.points)[0]

    def near(self, others: np.ndarray) -> np.ndarray:
        """Return a mask (n,) of the scans too near to one of `others` to be in another split."""
        return self.distances(others) < self.gap

    def split(self) -> tuple[np.ndarray, np.ndarray]:
        """Return masks (n,) of the training and the validation scans, which are `gap` apart.

        Validation gets the fifth of the scans that are nearest to one of them. That one is chosen
        so that the fewest scans are lost in the gap, and among equals it is the latest.
        """
        count, points = len(self.refs), self.points
        best = np.zeros(count, bool), np.zeros(count, bool)
        for centre in spread(list(reversed(range(count))), MAX_TRIED_CENTRES):
            nearest_first = np.argsort(
                np.linalg.norm(points - points[centre], axis=1), kind="stable"
            )
            valid = np.isin(np.arange(count), nearest_first[: max(1, round(count * HELD_OUT))])
            train = ~valid & ~self.near(valid)
            if train.sum() > best[0].sum():
                best = train, valid
        return best
