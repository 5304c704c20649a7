"""Clusters the points of people, vehicles and other things into objects, and fits their boxes.

Seen from above, points of one class that lie within its usual width are one object. A cluster too
large for the class is parted at its widest gaps (as in ALPINE, Sautier et al. 2025).
examples/robot has a copy of this file, so it needs only numpy and scipy.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import scipy

# The usual length and width of a class's objects in metres, by the class's number.
Sizes = Mapping[int, tuple[float, float]]
# Points are gathered in cells of this share of the width, and each cell is linked to so many.
CELL_SHARE, NEIGHBOURS = 0.125, 10
# A cluster is too large beyond this factor on the usual size. Its links are then cut to a share.
TOO_LARGE, SHORTER_LINKS = 1.3, 0.75
# An obstacle of no class has so many points, which are linked over so many metres.
MIN_POINTS, UNKNOWN_LINK = 4, 0.5
# It lies within this range, and not in a cell of this side beside something that has a class.
UNKNOWN_RANGE, BESIDE = 40, 0.2
YAWS = np.radians(np.arange(0, 90, 5))
DIRECTIONS = np.array([np.cos([YAWS, YAWS + np.pi / 2]), np.sin([YAWS, YAWS + np.pi / 2])])


class Box(NamedTuple):
    """An upright box, in the frame and the units of the points that it was fitted to."""

    centre: np.ndarray  # (3,)
    size: np.ndarray  # (3,): the length, the width and the height
    axes: np.ndarray  # (3, 3): the directions of those, in columns


def _extents(xy: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the least and the greatest coordinates (2,) of points (n, 2) in their tightest box.

    They are along the third result's entry of `YAWS`, and across it.
    """
    turned = xy @ DIRECTIONS.reshape(2, -1)
    least, most = turned.min(0).reshape(2, -1), turned.max(0).reshape(2, -1)
    # A sensor sees two sides of a car. The box along those has the points nearest to its edges.
    to_edge = np.minimum(turned - least.ravel(), most.ravel() - turned).reshape(len(xy), 2, -1)
    best = int(to_edge.min(1).sum(0).argmin())
    return least[:, best], most[:, best], best


def _components(count: int, links: np.ndarray) -> np.ndarray:
    graph = scipy.sparse.coo_array((np.ones(links.shape[1], bool), tuple(links)), (count, count))
    return scipy.sparse.csgraph.connected_components(graph, directed=False)[1]


def _members(numbers: np.ndarray) -> list[np.ndarray]:
    """Return the indices of each number's entries."""
    return np.split(numbers.argsort(kind="stable"), np.bincount(numbers).cumsum()[:-1])


def _clusters(xy: np.ndarray, link: float, largest: tuple[float, float]) -> np.ndarray:
    """Number the points (2, n) by their cluster, of which none exceeds the size `largest`."""
    steps = np.floor(xy / (link * CELL_SHARE)).astype(np.int64)
    _, first, cell_of = np.unique(steps[0] << 32 | steps[1] & 2**32 - 1, True, True)
    places = xy.T[first]
    lengths, others = scipy.spatial.KDTree(places).query(
        places, NEIGHBOURS, distance_upper_bound=link
    )
    cells = np.nonzero(lengths < link)
    links, lengths = np.array([cells[0], others[cells]]), lengths[cells]
    limits, is_open = np.full(len(places), link), np.ones(len(places), bool)
    while True:
        numbers = _components(len(places), links[:, lengths < limits[links[0]]])
        for part in _members(numbers):
            if is_open[part[0]]:
                is_open[part] = len(part) > 4 and _exceeds(places[part], largest)
        is_open &= limits > 2 * link * CELL_SHARE
        if not is_open.any():
            return numbers[cell_of]
        limits[is_open] *= SHORTER_LINKS


def _exceeds(xy: np.ndarray, largest: tuple[float, float]) -> bool:
    least, most, _ = _extents(xy)
    return bool((np.sort(most - least)[::-1] > largest).any())


def instances(xyz: np.ndarray, classes: np.ndarray, sizes: Sizes) -> np.ndarray:
    """Number the upright points (3, N) by their object from 1 on, and 0 where they are of none."""
    numbers, count = np.zeros(len(classes), np.int64), 0
    is_thing = np.zeros(max(classes.max(initial=0), *sizes, 0) + 1, bool)
    is_thing[list(sizes)] = True
    things = np.flatnonzero(is_thing.take(classes))
    for number in np.unique(classes[things]):
        points, (length, width) = things[classes[things] == number], sizes[number]
        found = _clusters(xyz[:2, points], width, (length * TOO_LARGE, width * TOO_LARGE))
        numbers[points], count = found + count + 1, count + found.max() + 1
    return numbers


def unknown_objects(
    xyz: np.ndarray, is_unknown: np.ndarray, is_known: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield the indices of each cluster of the obstacles (3, N) that have no class.

    Those at the foot of an obstacle that `is_known` belong to that.
    """
    side = round(2 * UNKNOWN_RANGE / BESIDE)

    def cells_of(points: np.ndarray) -> np.ndarray:
        row, column = (xyz[:2].take(points, 1) / BESIDE + side / 2).clip(1, side - 2).astype(int)
        return row * side + column

    points = np.flatnonzero(is_unknown)
    points = points[np.abs(xyz[:2, points]).max(0, initial=0) < UNKNOWN_RANGE]
    if len(points) < MIN_POINTS:
        return
    lowest, known = np.full(side * side, np.inf, xyz.dtype), np.flatnonzero(is_known)
    np.minimum.at(lowest, cells_of(known), xyz[2, known])
    around = cells_of(points)[:, None] + np.add.outer([-side, 0, side], [-1, 0, 1]).ravel()
    points = points[lowest[around].min(1) > xyz[2, points] + 1]  # a tree's crown is no neighbour
    if len(points):
        clusters = _members(_clusters(xyz[:2, points], UNKNOWN_LINK, (np.inf, np.inf)))
        yield from (points[cluster] for cluster in clusters if len(cluster) >= MIN_POINTS)


def box_of(xyz: np.ndarray, to_input: np.ndarray) -> Box:
    """Fit a box to upright points (3, n), and move it by the matrix `to_input` (3, 4)."""
    sample = xyz[:2, :: 1 + xyz.shape[1] // 100].T
    cos, sin = DIRECTIONS[:, 0, _extents(sample)[2]]
    axes = np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])
    turned = axes.T @ xyz
    least, most = turned.min(1), turned.max(1)
    centre, size = axes @ (least + most) / 2, most - least
    if size[1] > size[0]:
        axes, size = axes[:, [1, 0, 2]] * (1, -1, 1), size[[1, 0, 2]]
    scale = np.linalg.norm(to_input[:, 0])
    return Box(to_input @ np.append(centre, 1), size * scale, to_input[:, :3] @ axes / scale)


class Found(NamedTuple):
    """One object of a scan."""

    number: int  # of its class, or -1 for an obstacle that has none
    confidence: float  # the mean of its points' confidence in that class, or 0
    box: Box
    points: np.ndarray  # (n,): their indices


def find_objects(
    xyz: np.ndarray,
    classes: np.ndarray,
    confidence: np.ndarray,
    is_obstacle: np.ndarray,
    is_named: np.ndarray,
    sizes: Sizes,
    to_input: np.ndarray,
) -> list[Found]:
    """Return the objects among upright points (3, N), whose other values are (N,).

    A point `is_named` if its class says what stands there, as neither ground nor "no label" do.
    """
    numbers = instances(xyz, classes, sizes)
    things = np.flatnonzero(numbers)
    found = [
        Found(int(classes[p[0]]), float(confidence[p].mean()), box_of(xyz[:, p], to_input), p)
        for p in (things[part] for part in _members(numbers[things]) if len(part) >= MIN_POINTS)
    ]
    unknown = unknown_objects(xyz, is_obstacle & ~is_named, is_obstacle & is_named)
    return found + [Found(-1, 0.0, box_of(xyz[:, p], to_input), p) for p in unknown]
