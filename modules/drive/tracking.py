"""Following a labelled frame's objects through the frames after it, or before it.

An object that stands is found again where it was. One whose place has become free space has moved,
and is sought among the objects that have just arrived nearby, by its size and its speed.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy

from rangeseg.dataset.geometry import moved
from rangeseg.modules.drive.frame import NO_OBJECT, Frame, Objects

# What could move: it is no longer and no taller than a lorry, and stands on the ground.
MAX_LENGTH, MAX_TOP, MAX_BOTTOM, MIN_CELLS = 14, 4.5, 1.2, 3
SAME_SURFACE = 0.4
# Shares of an object's cells. It has left a place if rays pass through so many of them, and is
# still there if so many are found.
LEFT, STILL_THERE = 0.35, 0.3
# An object of unknown speed is sought within so many of its lengths, between these distances.
FIRST_LEAP, LEAST_LEAP, MOST_LEAP = 3, 2, 8
MAX_COST = 1.4
MAX_MISSES = 2
# Each frame leaves this share of the trust in a track.
TRUST_KEPT = 0.97


def could_move(objects: Objects) -> np.ndarray:
    return (
        (objects.lengths < MAX_LENGTH) & (objects.tops < MAX_TOP) & (objects.bottoms < MAX_BOTTOM)
    )


class Sighting(NamedTuple):
    """An object in one frame, in the stretch's coordinates."""

    xyz: np.ndarray  # (3, n): its cells
    centre: np.ndarray  # (2,)
    length: float
    top: float


class View:
    """One frame in the stretch's coordinates, for questions about the places of objects."""

    def __init__(self, number: int, frame: Frame, pose: np.ndarray) -> None:
        self.number, self.frame, self.pose = number, frame, pose
        self.xyz = moved(pose, frame.xyz.astype(float))
        self._to_sensor, self._standing = np.linalg.inv(pose), np.flatnonzero(~frame.ground)

    @cached_property
    def _tree(self) -> "scipy.spatial.KDTree":
        return scipy.spatial.KDTree(self.xyz[:, self._standing].T, balanced_tree=False)

    def sighting(self, objects: Objects, number: int) -> Sighting:
        centre = moved(self.pose, objects.centres[:, [number]].astype(float))[:2, 0]
        cells = self.xyz[:, objects.cells(number)]
        return Sighting(cells, centre, objects.lengths[number], objects.tops[number])

    def look_at(self, xyz: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the standing cells found at points (3, n), and the points' share in free space."""
        distances, nearest = self._tree.query(xyz.T, distance_upper_bound=SAME_SURFACE)
        found = distances < np.inf
        free = self.frame.free_space.holds(moved(self._to_sensor, xyz)) & ~found
        return self._standing[nearest[found]], float(free.mean())


@dataclass
class Track:
    """One object of the labelled frame, as it was last seen."""

    number: int  # among the labelled frame's objects
    first: Sighting
    last: Sighting
    seen_in: int
    velocity: np.ndarray | None = None  # in metres for each frame, once it has leapt
    misses: int = 0
    trust: float = 1


class Match(NamedTuple):
    """A frame's object that a track may be. The cheapest matches are taken first."""

    cost: float
    track: int
    found: int
    leapt: bool


@dataclass
class Followed:
    """What has become of a labelled frame's objects, in one direction."""

    # For each frame, the objects that have moved there: the frame's, the labelled one, the trust.
    arrivals: dict[int, list[tuple[int, int, float]]] = field(default_factory=dict)
    # For each labelled object that has left its place, the frame that was the last to see it there.
    departures: dict[int, int] = field(default_factory=dict)


def follow(start: View, objects: Objects, later: Iterable[View]) -> Followed:
    """Follow those `objects` of the frame `start` that could move, through the `later` frames."""
    tracks = []
    for number in np.flatnonzero(could_move(objects) & (objects.sizes >= MIN_CELLS)).tolist():
        first = start.sighting(objects, number)
        tracks.append(Track(number, first, first, start.number))
    followed, before = Followed(), start
    still_there = {track.number: start.number for track in tracks}
    for view in later:
        if not tracks:
            break
        for track in tracks:
            if track.number not in followed.departures:
                found, free = view.look_at(track.first.xyz)
                if free >= LEFT:
                    followed.departures[track.number] = still_there[track.number]
                elif len(found) > STILL_THERE * track.first.xyz.shape[1]:
                    still_there[track.number] = view.number
        for track, found_object in _advance(tracks, before, view):
            if track.number in followed.departures:
                arrival = (found_object, track.number, track.trust)
                followed.arrivals.setdefault(view.number, []).append(arrival)
        tracks, before = [track for track in tracks if track.misses <= MAX_MISSES], view
    return followed


def _advance(tracks: list[Track], before: View, view: View) -> Iterator[tuple[Track, int]]:
    """Move the tracks on to the frame `view`, and yield each with the object that it is there."""
    objects = view.frame.objects
    candidates = could_move(objects)
    centres = moved(view.pose, objects.centres.astype(float))[:2]
    matches: list[Match] = []
    for place, track in enumerate(tracks):
        found, free = view.look_at(track.last.xyz)
        if track.velocity is not None or free >= LEFT:
            track.misses += 1
            matches += _leaps(place, track, before, view, candidates, centres)
        elif len(found) > STILL_THERE * track.last.xyz.shape[1]:
            same = int(np.bincount(objects.of_cell[found] + 1).argmax()) - 1
            if same == NO_OBJECT:
                continue
            # It shows more of itself from another side, but must not have merged with a neighbour.
            fits = objects.lengths[same] < 1.5 * track.last.length + 1
            if candidates[same] and fits and objects.tops[same] < track.last.top + 0.8:
                matches.append(Match(0, place, same, leapt=False))

    moved_on, taken = set(), set()
    for match in sorted(matches):
        if match.track not in moved_on and match.found not in taken:
            moved_on.add(match.track)
            taken.add(match.found)
            track, now = tracks[match.track], view.sighting(objects, match.found)
            if match.leapt:
                track.velocity = (now.centre - track.last.centre) / abs(view.number - track.seen_in)
            track.last, track.seen_in, track.misses = now, view.number, 0
            track.trust *= TRUST_KEPT
            yield track, match.found


def _leaps(
    place: int, track: Track, before: View, view: View, candidates: np.ndarray, centres: np.ndarray
) -> Iterator[Match]:
    """Yield the objects of `view` to which a track that has left its place may have moved."""
    objects, last = view.frame.objects, track.last
    if track.velocity is None:
        expected, reach = last.centre, np.clip(FIRST_LEAP * last.length, LEAST_LEAP, MOST_LEAP)
    else:
        way = track.velocity * abs(view.number - track.seen_in)
        expected, reach = last.centre + way, 1 + 0.3 * last.length + 0.4 * np.hypot(*way)
    distances = np.hypot(*(centres - expected[:, None]))
    # A few cells more or less change a small object's length by much, hence the constant.
    other_length = np.abs(np.log((objects.lengths + 0.7) / (last.length + 0.7)))
    costs = 0.6 * distances / reach + other_length + np.abs(objects.tops - last.top)
    for number in np.flatnonzero(candidates & (distances < reach) & (costs < MAX_COST)).tolist():
        cells = view.xyz[:, objects.cells(number)]
        found = before.xyz[:, before.look_at(cells)[0]]
        # What stood there a frame ago, and was not this object, is still standing there.
        others = scipy.spatial.KDTree(last.xyz.T).query(found.T)[0] > SAME_SURFACE
        if others.sum() <= STILL_THERE * cells.shape[1]:
            yield Match(costs[number] + 1e-3, place, number, leapt=True)
