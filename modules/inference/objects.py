"""Clusters the points of people, vehicles and other things into objects, and fits their boxes.

Seen from above, points of one class that lie within its usual width are one object. A cluster too
large for the class is parted at its widest gaps (as in ALPINE, Sautier et al. 2025).
examples/robot has a copy of this file, so it needs only numpy and scipy.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import scipy
from scipy.spatial.transform import Rotation

# The usual length and width of a class's objects in metres, by the class's number.
Sizes = Mapping[int, tuple[float, float]]
# Points are gathered in cells of this share of the width, and each cell is linked to so many.
CELL_SHARE, NEIGHBOURS = 0.125, 10
# A cluster is too large beyond this factor on the usual size. Its links are then cut to a share.
TOO_LARGE, SHORTER_LINKS = 1.3, 0.75
# An obstacle of no class has so many points, in cells of so many metres that touch each other.
MIN_POINTS, UNKNOWN_CELL = 4, 0.4
# It lies within this range, and not in a cell of this side beside something that has a class.
UNKNOWN_RANGE, BESIDE = 40, 0.2
# A box is turned by one of these angles, which is chosen on about so many of its points.
YAWS, YAW_POINTS = np.radians(np.arange(0, 90, 5)), 100
DIRECTIONS = np.array([f([YAWS, YAWS + np.pi / 2]) for f in (np.cos, np.sin)], "f4")


class Box(NamedTuple):
    """An upright box, in the frame and the units of the points that it was fitted to."""

    centre: np.ndarray  # (3,)
    size: np.ndarray  # (3,): the length, the width and the height
    axes: np.ndarray  # (3, 3): the directions of those, in columns


def _runs(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and the length of each run of equal `numbers` (n,)."""
    borders = np.flatnonzero(np.concatenate([[True], numbers[1:] != numbers[:-1], [True]]))
    return borders[:-1], np.diff(borders)


def _tightest_boxes(xy: np.ndarray, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit a box to each run of `numbers` among points (2, n).

    Return each box's two sides (2, boxes), and its entry of `YAWS` (boxes,).
    """
    starts, lengths = _runs(numbers)
    turned = np.einsum("aiy,an->iyn", DIRECTIONS, xy)
    least, most = (end.reduceat(turned, starts, 2) for end in (np.minimum, np.maximum))
    # A sensor sees two sides of a car. The box along those has the points nearest to its edges.
    to_edge = np.minimum(turned - least.repeat(lengths, 2), most.repeat(lengths, 2) - turned)
    best = np.add.reduceat(np.minimum(*to_edge), starts, 1).argmin(0)
    return (most - least)[:, best, np.arange(len(best))], best


def _components(others: np.ndarray) -> np.ndarray:
    """Number n nodes by their connected component. Each is linked to its `others` (n, k)."""
    rows = np.arange(0, others.size + 1, others.shape[1], dtype=np.int32)
    graph = scipy.sparse.csr_array((np.ones(others.size), others.ravel(), rows), (len(others),) * 2)
    return scipy.sparse.csgraph.connected_components(graph, directed=False)[1]


def _clusters(xy: np.ndarray, longest: np.ndarray) -> np.ndarray:
    """Number the points (2, n), in units of the longest link, by their cluster.

    No cluster is longer than its points' `longest` (n,), or wider than `TOO_LARGE`.
    """
    steps = np.floor(xy / CELL_SHARE).astype(np.int64)
    _, first, cell_of = np.unique(steps[0] << 32 | steps[1] & 2**32 - 1, True, True)
    places = xy.T[first]
    tree = scipy.spatial.KDTree(places, balanced_tree=False)
    lengths, others = tree.query(places, NEIGHBOURS, distance_upper_bound=1)
    numbers, cells, link = np.empty(len(places), int), np.arange(len(places)), 1.0
    while len(cells):
        # The cells that are still open link only to each other, and get new numbers for that.
        renumbered = np.zeros(len(places) + 1, np.int32)
        renumbered[cells] = np.arange(len(cells))
        linked = np.where(lengths[cells] < link, others[cells], cells[:, None])
        parts = _components(renumbered[linked])
        numbers[cells] = cells[np.unique(parts, return_index=True)[1]][parts]
        if link <= 2 * CELL_SHARE:
            break
        order = parts.argsort(kind="stable")
        cells, parts = cells[order], parts[order]
        sides, counts = _tightest_boxes(places[cells].T.astype("f4"), parts)[0], np.bincount(parts)
        limits = longest[first[cells[counts.cumsum() - 1]]]
        too_large = (counts > 4) & ((sides.max(0) > limits) | (sides.min(0) > TOO_LARGE))
        cells, link = cells[too_large[parts]], link * SHORTER_LINKS
    return np.unique(numbers, return_inverse=True)[1][cell_of]


def instances(xyz: np.ndarray, classes: np.ndarray, sizes: Sizes) -> np.ndarray:
    """Number the upright points (3, N) by their object from 1 on, and 0 where they are of none."""
    usual = np.zeros((2, max(classes.max(initial=0), *sizes, 0) + 1))
    for number, size in sizes.items():
        usual[:, number] = size
    numbers, things = np.zeros(len(classes), np.int32), np.flatnonzero((usual[1] > 0)[classes])
    if len(things):
        length, width = usual.take(classes[things], 1)
        xy = xyz[:2].take(things, 1) / width
        # All classes are clustered at once, each in a strip of its own.
        xy[0] += classes[things] * np.ceil(np.ptp(xy[0]) + 2)
        numbers[things] = 1 + _clusters(xy, length / width * TOO_LARGE)
    return numbers


def unknown_instances(xyz: np.ndarray, is_unknown: np.ndarray, is_known: np.ndarray) -> np.ndarray:
    """Number the obstacles (3, N) that have no class by their cluster from 1 on, and others 0.

    Those at the foot of an obstacle that `is_known` belong to that.
    """

    def side_of(metres: float) -> int:
        return round(2 * UNKNOWN_RANGE / metres)

    def cells_of(points: np.ndarray, metres: float) -> np.ndarray:
        side = side_of(metres)
        row, column = (xyz[:2].take(points, 1) / metres + side / 2).clip(1, side - 2).astype(int)
        return row * side + column

    numbers, points = np.zeros(len(is_unknown), np.int32), np.flatnonzero(is_unknown)
    points = points[np.abs(xyz[:2].take(points, 1)).max(0, initial=0) < UNKNOWN_RANGE]
    side, known = side_of(BESIDE), np.flatnonzero(is_known)
    lowest = np.full(side * side, np.inf, xyz.dtype)
    np.minimum.at(lowest, cells_of(known, BESIDE), xyz[2].take(known))
    around = cells_of(points, BESIDE) + np.add.outer([-side, 0, side], [-1, 0, 1]).reshape(-1, 1)
    points = points[lowest[around].min(0) > xyz[2, points] + 1]  # a tree's crown is no neighbour

    side, cells = side_of(UNKNOWN_CELL), cells_of(points, UNKNOWN_CELL)
    is_taken = np.zeros((side, side), bool)
    is_taken.put(cells, True)
    numbers[points] = scipy.ndimage.label(is_taken, np.ones((3, 3)))[0].take(cells)
    return numbers


def boxes_of(xyz: np.ndarray, numbers: np.ndarray, to_input: np.ndarray) -> list[Box]:
    """Fit a box to each run of `numbers` among upright points (3, n).

    The boxes are moved by the matrix `to_input` (3, 4).
    """
    starts, lengths = _runs(numbers)
    within = np.arange(len(numbers)) - starts.repeat(lengths)
    sample = np.flatnonzero(within % (1 + lengths // YAW_POINTS).repeat(lengths) == 0)
    sides, best = _tightest_boxes(xyz[:2, sample], numbers[sample])
    yaws = YAWS[best] + (sides[1] > sides[0]) * (np.pi / 2)
    cos, sin = np.cos(yaws).repeat(lengths), np.sin(yaws).repeat(lengths)
    turned = np.array([cos * xyz[0] + sin * xyz[1], cos * xyz[1] - sin * xyz[0], xyz[2]])
    least, most = (end.reduceat(turned, starts, 1).T for end in (np.minimum, np.maximum))
    axes = to_input[:, :3] @ Rotation.from_rotvec(np.outer(yaws, [0, 0, 1])).as_matrix()
    centres = np.einsum("bij,bj->bi", axes, (least + most) / 2) + to_input[:, 3]
    scale = np.linalg.norm(to_input[:, 0])
    return list(map(Box, centres, (most - least) * scale, axes / scale))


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
    named = instances(xyz, classes, sizes)
    unknown = unknown_instances(xyz, is_obstacle & ~is_named, is_obstacle & is_named)
    points = np.flatnonzero((named > 0) | (unknown > 0))
    numbers = np.where(unknown[points], unknown[points] + named.max(initial=0), named[points])
    kept = np.flatnonzero(np.bincount(numbers)[numbers] >= MIN_POINTS)
    if not len(kept):
        return []
    kept = kept[numbers[kept].argsort(kind="stable")]
    points, numbers = points[kept], numbers[kept]
    starts, lengths = _runs(numbers)
    has_class = unknown[points[starts]] == 0
    own_classes = np.where(has_class, classes[points[starts]].astype(int), -1)
    confidences = has_class * np.add.reduceat(confidence[points], starts, dtype=float) / lengths
    boxes, members = boxes_of(xyz.take(points, 1), numbers, to_input), np.split(points, starts[1:])
    return list(map(Found, own_classes.tolist(), confidences.tolist(), boxes, members))
