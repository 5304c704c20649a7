"""The evidence that labelled frames give for the classes of another frame's cells.

It is of three kinds: the nearest labelled cells, their mean over the cell's whole object, and the
labelled objects that have moved here. Each is a weight beside the model's, which is 1.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy

from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.geometry import connected, moved, sums_by
from rangeseg.dataset.poses.alignment import Landmarks
from rangeseg.modules.drive.frame import NO_OBJECT, OBJECT_VOXEL, Frame, Objects
from rangeseg.modules.drive.tracking import Followed, could_move

NEAREST_WEIGHT, OBJECT_WEIGHT, TRACK_WEIGHT = 8, 3, 6
NEIGHBOURS, MAX_DISTANCE = 4, 4
# A labelled cell this far away has a quarter of its weight. It grows by a share for each metre of
# range, as the beams' gaps and the poses' errors do.
RADIUS, RADIUS_GROWTH = 0.6, 0.015
# A cell on the ground and one above it count as so much further apart.
GROUND_APART = 0.25
# A class is counted among the labelled cells in these bands of height above the ground.
HEIGHT_BANDS = (0.08, 0.15, 0.3, 0.5, 1, 1.6, 2.2, 3, 4.5)
HEIGHT_POWER, UNSEEN_CELLS = 0.5, 20
# A cell is in the labelled frame's free space if rays passed it and no cell was this near. An
# object with more than this share of such cells has come since, and takes nothing from around it.
SAME_SURFACE, NEW = 0.35, 0.6
# An object is labelled as a whole if this share of it is, and nearly all of that as one class.
MIN_STROKE, ONE_CLASS = 0.1, 0.9
# Cells of one class belong together across wider gaps than unlabelled ones.
WIDER_GAPS = 1.5


def _places(frame: Frame, xyz: np.ndarray) -> np.ndarray:
    """Return the coordinates (M, 4) in which cells are compared, of which one is the ground."""
    return np.vstack([xyz, frame.ground * GROUND_APART]).T


def height_bands(frame: Frame) -> np.ndarray:
    return np.digitize(frame.heights, HEIGHT_BANDS)


def true_shares(frame: Frame, truth: np.ndarray, classes: ClassMap) -> np.ndarray:
    """Return each cell's shares (M, C) of the classes `truth` (N,). Ignored ones are no label."""
    return frame.shares(truth, classes.count + 1)[:, :-1] * ~classes.ignored


def _completed(frame: Frame, shares: np.ndarray) -> np.ndarray:
    """Return the classes' shares (M, C), with each stroke spread over the object that it is on."""
    means = frame.objects.means(shares)
    covered = means.sum(1, keepdims=True)
    has_stroke = (covered >= MIN_STROKE) & (means.max(1, keepdims=True) >= ONE_CLASS * covered)
    has_stroke[:-1, 0] &= could_move(frame.objects)
    spread = (has_stroke * means / np.maximum(covered, 1e-9))[frame.objects.of_cell]
    return np.where(shares.any(1, keepdims=True), shares, spread)


class LabelledFrame:
    """A frame whose cells have true classes."""

    def __init__(self, number: int, frame: Frame, truth: np.ndarray, classes: ClassMap) -> None:
        """Take the classes `truth` (N,) of the frame's slots."""
        self.number, self.frame = number, frame
        self.shares = _completed(frame, true_shares(frame, truth, classes))

    @cached_property
    def objects(self) -> Objects:
        """The clusters of each class's cells, for the classes that lie mostly above the ground."""
        frame, of_cell = self.frame, np.full(len(self.frame), NO_OBJECT)
        best = np.where(self.shares.any(1), self.shares.argmax(1), -1)
        voxels = frame.xyz / (WIDER_GAPS * np.c_[[*OBJECT_VOXEL]])
        for own in (best == number for number in np.unique(best[best >= 0])):
            if frame.ground[own].mean() < 0.5:
                of_cell[own] = of_cell.max() + 1 + connected(voxels[:, own])
        return Objects.of(frame, of_cell)

    @cached_property
    def object_shares(self) -> np.ndarray:
        """The classes' shares (K + 1, C) in each of the `objects`."""
        return self.objects.means(self.shares)

    @cached_property
    def landmarks(self) -> Landmarks:
        return Landmarks(self.frame.xyz)

    def by_height(self) -> np.ndarray:
        """Count the labelled cells (bands, C) by their heights and classes."""
        return sums_by(height_bands(self.frame), self.shares, len(HEIGHT_BANDS) + 1)

    @cached_property
    def _tree(self) -> "scipy.spatial.KDTree":
        places = _places(self.frame, self.frame.xyz)
        return scipy.spatial.KDTree(places, balanced_tree=False)

    def neighbours(
        self, frame: Frame, to_here: np.ndarray, gone: Sequence[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the distances (M, NEIGHBOURS) to the nearest cells of this frame, and those.

        The distance is infinite to the objects that are `gone`, and from those that are new.
        """
        xyz = moved(to_here, frame.xyz)
        distances, found = self._tree.query(
            _places(frame, xyz), NEIGHBOURS, distance_upper_bound=MAX_DISTANCE
        )
        cells = found.clip(max=len(self.frame) - 1)
        distances[np.isin(self.objects.of_cell, gone)[cells]] = np.inf
        in_free_space = self.frame.free_space.holds(xyz) & (distances[:, 0] > SAME_SURFACE)
        is_new = frame.objects.means(in_free_space.astype(np.float32)[:, None])[:, 0] > NEW
        distances[is_new[frame.objects.of_cell]] = np.inf
        return distances, cells


class Source(NamedTuple):
    """A labelled frame, as it bears on one other frame."""

    labelled: LabelledFrame
    transform: np.ndarray  # (4, 4): from the other frame into the labelled one
    followed: Followed  # its objects, on the way to the other frame

    def gone_by(self, number: int) -> list[int]:
        """Return its objects that were last seen in their places before frame `number`."""
        start, departures = self.labelled.number, self.followed.departures
        return [own for own, last in departures.items() if abs(last - start) < abs(number - start)]


def carried(number: int, frame: Frame, sources: Sequence[Source], count: int) -> np.ndarray:
    """Return the weight (M, count) of each class for the cells of frame `number`."""
    votes = np.zeros((len(frame), count), np.float32)
    trust, from_ground = np.zeros(len(frame), np.float32), np.zeros(len(frame), bool)
    of_objects = np.zeros((len(frame.objects.sizes) + 1, count), np.float32)
    radius = RADIUS * (1 + RADIUS_GROWTH * np.linalg.norm(frame.xyz, axis=0))
    for source in sources:
        labelled = source.labelled
        distances, cells = labelled.neighbours(frame, source.transform, source.gone_by(number))
        weights = (1 / (distances + 0.1) ** 2).astype(np.float32)
        firsts = np.arange(0, weights.size + 1, NEIGHBOURS)
        shape = len(frame), len(labelled.frame)
        own_votes = (
            scipy.sparse.csr_array((weights.ravel(), cells.ravel(), firsts), shape)
            @ labelled.shares
        )
        votes += own_votes
        # Where the user has left the nearest cells without a label, none is made up.
        known = own_votes.sum(1) / np.maximum(weights.sum(1), 1e-9)
        own_trust = known / (1 + (distances.min(1) / radius) ** 2) ** 2
        from_ground = np.where(own_trust > trust, labelled.frame.ground[cells[:, 0]], from_ground)
        trust = np.maximum(trust, own_trust, dtype=np.float32)

        for own, theirs, track_trust in source.followed.arrivals.get(number, ()):
            of_objects[own] += TRACK_WEIGHT * track_trust * labelled.object_shares[theirs]

    near = votes * (trust / np.maximum(votes.sum(1), 1e-9))[:, None]
    # The road under an object must not spread over it.
    of_objects += OBJECT_WEIGHT * frame.objects.means(near * ~from_ground[:, None])
    return NEAREST_WEIGHT * near + of_objects[frame.objects.of_cell]


def likelihoods(by_height: np.ndarray) -> np.ndarray:
    """Turn the labelled cells' counts (bands, C) into how well each class suits each height."""
    evenly = UNSEEN_CELLS / len(by_height)
    return ((by_height + evenly) / (by_height.sum(0) + UNSEEN_CELLS)) ** HEIGHT_POWER
