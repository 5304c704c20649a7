"""The evidence that labelled frames give for the classes of another frame's cells.

It is of three kinds: the nearest labelled cells, their mean over the cell's whole object, and the
labelled objects that have moved here. Each is a weight beside the model's, which is 1.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import scipy

from rangeseg.dataset.classes import ClassMap
from rangeseg.modules.drive.frame import NO_OBJECT, OBJECT_VOXEL, Frame, Objects
from rangeseg.modules.drive.geometry import connected, moved, sums_by
from rangeseg.modules.drive.poses.alignment import Landmarks
from rangeseg.modules.drive.tracking import Followed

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
NEW = 0.6
LABELLED_VOXEL = 1.5


def _places(frame: Frame, xyz: np.ndarray) -> np.ndarray:
    """Return the coordinates (M, 4) in which cells are compared, of which one is the ground."""
    return np.vstack([xyz, frame.ground * GROUND_APART]).T


def height_bands(frame: Frame) -> np.ndarray:
    return np.digitize(frame.heights, HEIGHT_BANDS)


class LabelledFrame:
    """A frame whose cells have true classes. Ignored ones count as no label."""

    def __init__(self, number: int, frame: Frame, truth: np.ndarray, classes: ClassMap) -> None:
        """Take the classes `truth` (N,) of the frame's slots."""
        self.number, self.frame = number, frame
        self.shares = frame.shares(truth, classes.count + 1)[:, :-1] * ~classes.ignored
        self.cells = np.flatnonzero(self.shares.any(1))

    @cached_property
    def objects(self) -> Objects:
        """The clusters of each class's cells, for the classes that lie mostly above the ground."""
        best, of_cell = self.shares.argmax(1), np.full(len(self.frame), NO_OBJECT)
        voxel = LABELLED_VOXEL * np.c_[[*OBJECT_VOXEL]]
        for own in (self.cells[best[self.cells] == c] for c in np.unique(best[self.cells])):
            if self.frame.ground[own].mean() < 0.5:
                of_cell[own] = of_cell.max() + 1 + connected(self.frame.xyz[:, own] / voxel)
        return Objects.of(self.frame, of_cell)

    @cached_property
    def landmarks(self) -> Landmarks:
        return Landmarks(self.frame.xyz)

    def by_height(self) -> np.ndarray:
        """Count the labelled cells (bands, C) by their heights and classes."""
        return sums_by(height_bands(self.frame), self.shares, len(HEIGHT_BANDS) + 1)

    @cached_property
    def _tree(self) -> "scipy.spatial.KDTree":
        places = _places(self.frame, self.frame.xyz)[self.cells]
        return scipy.spatial.KDTree(places, balanced_tree=False)

    def neighbours(
        self, frame: Frame, to_here: np.ndarray, gone: Sequence[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the distances (M, NEIGHBOURS) to the nearest labelled cells, and those cells.

        The distance is infinite to the objects that are `gone`, and from those that are new.
        """
        xyz = moved(to_here, frame.xyz)
        distances, found = self._tree.query(
            _places(frame, xyz), NEIGHBOURS, distance_upper_bound=MAX_DISTANCE
        )
        cells = np.append(self.cells, 0)[found]
        distances[np.isin(self.objects.of_cell, gone)[cells]] = np.inf
        in_free_space = self.frame.free_space.holds(xyz) & (distances[:, 0] > 0.35)
        is_new = frame.objects.means(in_free_space.astype(np.float32)[:, None])[:, 0] > NEW
        distances[is_new[frame.objects.of_cell]] = np.inf
        return distances, cells


def carried(
    number: int,
    frame: Frame,
    sources: Sequence[tuple[LabelledFrame, np.ndarray, Followed]],
    count: int,
) -> np.ndarray:
    """Return the weight (M, count) of each class for the cells of frame `number`.

    Each source is a labelled frame, the transform (4, 4) into it, and its objects on the way here.
    """
    votes = np.zeros((len(frame), count), np.float32)
    nearest = np.full(len(frame), np.inf)
    on_ground = np.zeros(len(frame), bool)
    tracked = np.zeros((len(frame.objects.sizes) + 1, count), np.float32)
    for source, to_source, followed in sources:
        steps = abs(number - source.number)
        gone = [
            own for own, last in followed.departures.items() if abs(last - source.number) < steps
        ]
        distances, cells = source.neighbours(frame, to_source, gone)
        for own_distances, own_cells in zip(distances.T, cells.T, strict=True):
            votes += (
                source.shares[own_cells]
                * (1 / (own_distances + 0.1) ** 2).astype(np.float32)[:, None]
            )
        closest = distances.min(1)
        on_ground = np.where(closest < nearest, source.frame.ground[cells[:, 0]], on_ground)
        nearest = np.minimum(nearest, closest)
        labels = source.objects.means(source.shares)
        for own, labelled, trust in followed.arrivals.get(number, ()):
            tracked[own] += TRACK_WEIGHT * trust * labels[labelled]

    radius = RADIUS * (1 + RADIUS_GROWTH * np.linalg.norm(frame.xyz, axis=0))
    trust = 1 / (1 + (nearest / radius) ** 2) ** 2
    near = votes * (trust / np.maximum(votes.sum(1), 1e-9)).astype(np.float32)[:, None]
    # The road under an object must not spread over it.
    of_objects = OBJECT_WEIGHT * frame.objects.means(near * ~on_ground[:, None]) + tracked
    return NEAREST_WEIGHT * near + of_objects[frame.objects.of_cell]


def likelihoods(by_height: np.ndarray) -> np.ndarray:
    """Turn the labelled cells' counts (bands, C) into how well each class suits each height."""
    evenly = UNSEEN_CELLS / len(by_height)
    return ((by_height + evenly) / (by_height.sum(0) + UNSEEN_CELLS)) ** HEIGHT_POWER
