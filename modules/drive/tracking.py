"""Following a labelled frame's objects through the frames after it, or before it.

An object that stands or creeps is found again where it was. One whose place has become free space
has moved, and is sought among the objects nearby, by its size and its speed.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import scipy

from rangeseg.dataset.geometry import FreeSpace, moved
from rangeseg.modules.drive.frame import Frame, Objects

# What could move is no longer and no taller than a lorry, and stands on the ground.
MAX_LENGTH, MAX_TOP, MAX_BOTTOM, MIN_VOXELS = 14, 4.5, 1.2, 3
SAME_SURFACE = 0.4
# An object has left a place if rays pass through this share of its voxels, and is still there if
# this share is seen again.
LEFT, STILL_THERE = 0.35, 0.3
# An object of unknown speed is sought within so many of its lengths, between these distances.
FIRST_LEAP, LEAST_LEAP, MOST_LEAP = 3, 2, 8
MAX_COST = 1.4


def could_move(objects: Objects) -> np.ndarray:
    """Return a mask (K,) of the objects that have the size and the place of a road user."""
    fits = (objects.lengths < MAX_LENGTH) & (objects.tops < MAX_TOP)
    return fits & (objects.bottoms < MAX_BOTTOM)


class Track(NamedTuple):
    """An object where it was last seen, in world coordinates."""

    number: int  # of the frame that saw it
    xyz: np.ndarray  # (3, n): its voxels
    centre: np.ndarray  # (2,)
    length: float
    top: float
    velocity: np.ndarray | None = None  # (2,), in metres for each frame, once it has leapt


class View:
    """One frame in world coordinates, which tells what it sees at the places of objects."""

    def __init__(self, number: int, frame: Frame, pose: np.ndarray) -> None:
        self.number, self.objects, self._to_sensor = number, frame.objects, np.linalg.inv(pose)
        self.xyz = moved(pose, frame.xyz.astype(float))
        self.centres = moved(pose, frame.objects.centres.astype(float))[:2]
        self._standing, self._free_space = np.flatnonzero(~frame.ground), FreeSpace(frame.xyz)
        self._tree = scipy.spatial.KDTree(self.xyz[:, self._standing].T, balanced_tree=False)

    def track(self, index: int) -> Track:
        """Start a track from the voxels, centre and size of this frame's cluster `index`."""
        xyz, centre = self.xyz[:, self.objects.of_voxel == index], self.centres[:, index]
        length, top = self.objects.lengths[index], self.objects.tops[index]
        return Track(self.number, xyz, centre, length, top)

    def look_at(self, xyz: np.ndarray) -> tuple[np.ndarray, bool]:
        """Return the non-ground voxels near points (3, n), and whether rays pass through those."""
        distances, nearest = self._tree.query(xyz.T, distance_upper_bound=SAME_SURFACE)
        is_seen = distances < np.inf
        is_free = self._free_space.holds(moved(self._to_sensor, xyz)) & ~is_seen
        return self._standing[nearest[is_seen]], bool(is_free.mean() >= LEFT)


class Followed(NamedTuple):
    """What has become of those of a labelled frame's objects that move, in one direction."""

    # For each such object, after how many frames its place was seen empty.
    departures: dict[int, int]
    # For each frame, which of its objects each of them is.
    arrivals: dict[int, dict[int, int]]


def follow(start: View, later: Iterable[View]) -> Followed:
    """Track the movable objects of frame `start`: when each leaves, and where it is later."""
    movable = np.flatnonzero(could_move(start.objects) & (start.objects.sizes >= MIN_VOXELS))
    firsts = {index: start.track(index) for index in movable.tolist()}
    tracks, followed = firsts, Followed({}, {})
    for view in later:
        for index in tracks.keys() - followed.departures:
            if view.look_at(firsts[index].xyz)[1]:
                followed.departures[index] = abs(view.number - start.number)
        tracks, matches = _advanced(tracks, view)
        moving = matches.keys() & followed.departures
        followed.arrivals[view.number] = {index: matches[index] for index in moving}
        if not tracks:
            break
    return followed


def _advanced(tracks: dict[int, Track], view: View) -> tuple[dict[int, Track], dict[int, int]]:
    """Match the tracks to the next frame's clusters. Return the live tracks, and the matches.

    A track that is occluded stays in its place. One that has moved and finds no match ends.
    """
    candidates, leaping, movable = [], set(), could_move(view.objects)
    for index, track in tracks.items():
        voxels, is_empty = view.look_at(track.xyz)
        if is_empty or track.velocity is not None:
            leaping.add(index)
            candidates += [(cost, index, new) for cost, new in _leaps(track, view)]
        elif len(voxels) > STILL_THERE * track.xyz.shape[1]:
            candidates.append((-1, index, int(np.bincount(view.objects.of_voxel[voxels]).argmax())))

    advanced = {index: track for index, track in tracks.items() if index not in leaping}
    matches: dict[int, int] = {}
    for _, index, new in sorted(candidates):  # the cheapest first, and each object only once
        if movable[new] and index not in matches and new not in matches.values():
            last, now = tracks[index], view.track(new)
            velocity = (now.centre - last.centre) / abs(now.number - last.number)
            advanced[index] = now._replace(velocity=velocity if index in leaping else None)
            matches[index] = new
    return advanced, matches


def _leaps(track: Track, view: View) -> list[tuple[float, int]]:
    """Return a matching cost and the index of each cluster that a moved track could be."""
    if track.velocity is None:
        expected, radius = track.centre, np.clip(FIRST_LEAP * track.length, LEAST_LEAP, MOST_LEAP)
    else:
        expected = track.centre + track.velocity
        radius = 1 + 0.3 * track.length + 0.4 * np.hypot(*track.velocity)
    distances = np.hypot(*(view.centres - expected[:, None]))
    # A few voxels more or less change a small object's length by much, hence the constant.
    other_length = np.abs(np.log((view.objects.lengths + 0.7) / (track.length + 0.7)))
    costs = 0.6 * distances / radius + other_length + np.abs(view.objects.tops - track.top)
    return [(costs[i], int(i)) for i in np.flatnonzero((distances < radius) & (costs < MAX_COST))]
