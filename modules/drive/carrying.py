"""The evidence that labelled frames give for the classes of another frame's voxels.

It is of three kinds: the nearest labelled voxels, their mean over the voxel's whole object, and the
labelled objects that have moved here. Each is a weight beside the model's, which is 1.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from rangeseg.dataset.geometry import moved, sums_by
from rangeseg.modules.drive.frame import Frame
from rangeseg.modules.drive.tracking import Followed, could_move

NEAREST_WEIGHT, OBJECT_WEIGHT, TRACK_WEIGHT = 8, 3, 6
NEIGHBOURS, MAX_DISTANCE = 4, 4
# A labelled voxel this far away has a quarter of its weight. The distance grows by a share for
# each metre of range, as the beams' gaps and the poses' errors do.
RADIUS, RADIUS_GROWTH = 0.6, 0.015
# Each class is counted among the labelled voxels in these bands of height above the ground.
HEIGHT_BANDS, HEIGHT_POWER = (0.08, 0.15, 0.3, 0.5, 1, 1.6, 2.2, 3, 4.5), 0.5
# An object is labelled as a whole if this share of it is, and nearly all of that as one class.
MIN_STROKE, ONE_CLASS = 0.1, 0.9


def height_bands(frame: Frame) -> np.ndarray:
    """Bin each voxel (M,) by its height above the ground, at the edges `HEIGHT_BANDS`."""
    return np.digitize(frame.heights, HEIGHT_BANDS)


class LabelledFrame:
    """A frame whose voxels have true classes. A stroke over an object labels all of that object."""

    def __init__(self, number: int, frame: Frame, shares: np.ndarray) -> None:
        """Index a frame whose voxels have the true classes' `shares` (M, C), or else zeros."""
        self.number, self.frame = number, frame
        means = frame.objects.means(shares)
        covered = means.sum(1, keepdims=True)
        has_stroke = (covered >= MIN_STROKE) & (means.max(1, keepdims=True) >= ONE_CLASS * covered)
        has_stroke[:-1, 0] &= could_move(frame.objects)
        spread = (has_stroke * means / np.maximum(covered, 1e-9))[frame.objects.of_voxel]
        self.shares = np.where(shares.any(1, keepdims=True), shares, spread)
        self.object_shares = frame.objects.means(self.shares)  # (K + 1, C)
        self.tree = scipy.spatial.KDTree(frame.xyz.T, balanced_tree=False)
        # The labelled voxels (bands, C), counted by their heights and classes.
        self.by_height = sums_by(height_bands(frame), self.shares, len(HEIGHT_BANDS) + 1)


class Source(NamedTuple):
    """A labelled frame from which labels are carried to one other frame."""

    labelled: LabelledFrame
    transform: np.ndarray  # (4, 4): from the other frame into the labelled one
    followed: Followed  # its objects, on the way to the other frame


def carried(number: int, frame: Frame, sources: Sequence[Source], count: int) -> np.ndarray:
    """Return the votes (M, count) that labelled frames give each voxel of frame `number`.

    They come from the nearest labelled voxels, from their mean over the voxel's cluster, and from
    labelled objects that were tracked to that cluster.
    """
    votes = np.zeros((len(frame), count), np.float32)
    trust = np.zeros(len(frame), np.float32)
    of_objects = np.zeros((len(frame.objects.sizes) + 1, count), np.float32)
    radius = RADIUS * (1 + RADIUS_GROWTH * np.linalg.norm(frame.xyz, axis=0))
    for labelled, transform, followed in sources:
        xyz = moved(transform, frame.xyz).T
        distances, voxels = labelled.tree.query(xyz, NEIGHBOURS, distance_upper_bound=MAX_DISTANCE)
        voxels = voxels.clip(max=len(labelled.frame) - 1)
        # An object that has left its place leaves no label there.
        apart = abs(number - labelled.number)
        gone = [index for index, frames in followed.departures.items() if frames <= apart]
        distances[np.isin(labelled.frame.objects.of_voxel, gone)[voxels]] = np.inf

        weights = (1 / (distances + 0.1) ** 2).astype(np.float32)
        source_votes = np.einsum("mn,mnc->mc", weights, labelled.shares[voxels])
        votes += source_votes
        # Where the user has left the nearest voxels without a label, none is made up.
        known = source_votes.sum(1) / np.maximum(weights.sum(1), 1e-9)
        source_trust = known / (1 + (distances.min(1) / radius) ** 2) ** 2
        trust = np.maximum(trust, source_trust, dtype=np.float32)

        for tracked, here in followed.arrivals.get(number, {}).items():
            of_objects[here] += TRACK_WEIGHT * labelled.object_shares[tracked]

    near = votes * (trust / np.maximum(votes.sum(1), 1e-9))[:, None]
    of_objects += OBJECT_WEIGHT * frame.objects.means(near)
    return NEAREST_WEIGHT * near + of_objects[frame.objects.of_voxel]
