"""Voxels, the ground and free space, on points (3, N) whose z axis is upright.

examples/robot has a copy of this file, so it needs only numpy and scipy.
"""

import numpy as np
import scipy

# A voxel's key has so many bits for each axis. Voxels that many steps apart share a key.
AXIS_BITS = 13
KEY_BITS = 3 * AXIS_BITS
# These number the points of one scan, of which there are at most `MAX_POINTS`.
INDEX_BITS = 23


def moved(pose: np.ndarray, xyz: np.ndarray) -> np.ndarray:
    """Apply the transform (4, 4) to points (3, N)."""
    matrix = pose[:3].astype(xyz.dtype)
    # Not a matrix product, whose threads would go on spinning beside the network's.
    return np.einsum("ij,jn->in", matrix[:, :3], xyz) + matrix[:, 3:]


def voxel_keys(xyz: np.ndarray) -> np.ndarray:
    """Return for each point (3, N) an integer (N,) that identifies its voxel of size 1."""
    x, y, z = (np.floor(xyz).astype(np.int64) + 2 ** (AXIS_BITS - 1)) & (2**AXIS_BITS - 1)
    return (x << 2 * AXIS_BITS) | (y << AXIS_BITS) | z


def distinct(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return what `np.unique(keys, return_inverse=True)` does, only quicker."""
    packed = np.sort((keys << INDEX_BITS) | np.arange(len(keys)))
    in_order = packed >> INDEX_BITS
    is_first = np.diff(in_order, prepend=-1) != 0
    position = np.empty(len(keys), np.int32)
    position[packed & (2**INDEX_BITS - 1)] = is_first.cumsum(dtype=np.int32) - 1
    return in_order[is_first], position


def sums_by(group: np.ndarray, values: np.ndarray, groups: int) -> np.ndarray:
    """Add up the rows of `values` (N, C) by their `group` (N,), as (groups, C)."""
    ones, rows = np.ones(len(group), values.dtype), np.arange(len(group) + 1)
    return scipy.sparse.csc_array((ones, group, rows), (groups, len(group))) @ values


def connected(xyz: np.ndarray) -> np.ndarray:
    """Return each point's cluster (N,), where points (3, N) in adjacent unit voxels are joined."""
    keys, voxel_of = distinct(voxel_keys(xyz))
    if not len(keys):
        return voxel_of
    # A link holds both ways, so the cube above and four of the eight columns around will do. A
    # column's cubes follow each other among the keys.
    padded = np.append(keys, [np.iinfo(keys.dtype).max] * 3)
    ends = [(below := np.flatnonzero(np.diff(keys) == 1), below + 1)]
    for x, y in ((0, 1), (1, -1), (1, 0), (1, 1)):
        beside = keys + (x << 2 * AXIS_BITS) + (y << AXIS_BITS)
        lowest = np.searchsorted(keys, beside - 1)
        for other in (lowest, lowest + 1, lowest + 2):
            touching = np.flatnonzero(padded[other] <= beside + 1)
            ends.append((touching, other[touching]))
    one, two = map(np.concatenate, zip(*ends, strict=True))
    links = (np.ones(len(one), bool), (one, two))
    graph = scipy.sparse.coo_array(links, (len(keys), len(keys)))
    return scipy.sparse.csgraph.connected_components(graph, directed=False)[1][voxel_of]


# The ground is found on tiles of this side, each from those within so many steps of it.
TILE, TILE_REACH = 0.8, 3
MAX_GROUND_RANGE = 150
MAX_SLOPE = 0.15
# A tile whose lowest point lies this far below most others' has caught a reflection.
REFLECTION_DEPTH, REFLECTION_QUANTILE = 0.25, 0.2


def heights_above_ground(xyz: np.ndarray) -> np.ndarray:
    """Return the height (N,) above the ground of each of an upright scan's points (3, N).

    The ground is the highest gently sloping surface that lies under all points but reflections.
    """
    side = int(2 * MAX_GROUND_RANGE / TILE) + 2 * TILE_REACH + 2
    inside = xyz[:2].clip(-MAX_GROUND_RANGE, MAX_GROUND_RANGE) + MAX_GROUND_RANGE
    rows, columns = (inside / TILE).astype(np.int32) + TILE_REACH
    tile_of = rows * side + columns
    floor = np.full(side * side, np.inf, xyz.dtype)
    np.minimum.at(floor, tile_of, xyz[2])

    tiles = np.flatnonzero(floor < np.inf)
    down, across = np.indices((2 * TILE_REACH + 1,) * 2).reshape(2, -1) - TILE_REACH
    around = tiles[:, None] + down * side + across
    lowest_first = np.sort(floor[around], 1)
    rank = ((lowest_first < np.inf).sum(1) * REFLECTION_QUANTILE).astype(int)
    usual = lowest_first[np.arange(len(tiles)), rank]
    floor[tiles] = np.where(floor[tiles] < usual - REFLECTION_DEPTH, usual, floor[tiles])

    rise = (np.hypot(down, across) * TILE * MAX_SLOPE).astype(xyz.dtype)
    for _ in range(2):  # the second pass reaches under a lorry or a tree
        floor[tiles] = (floor[around] + rise).min(1)
    return xyz[2] - floor[tile_of]


# Directions are told apart by 1 degree in elevation and half a degree in azimuth.
BANDS, SECTORS = 180, 720
# A ray has passed a point if it went this many metres, and this share of the range, beyond it.
PAST_METRES, PAST_SHARE = 0.4, 0.01


class FreeSpace:
    """How far a sensor at the origin has seen in each direction."""

    def __init__(self, xyz: np.ndarray) -> None:
        directions, ranges = self._directions(xyz)
        nearest = np.full(BANDS * SECTORS, np.inf, ranges.dtype)
        np.minimum.at(nearest, directions, ranges)
        # A ray beside a thin object says nothing about it, so the neighbours must agree.
        image = self._least_of_three(nearest.reshape(BANDS, SECTORS), axis=1)
        between_beams = self._least_of_three(image, axis=0)
        self._ranges = np.where(image < np.inf, image, between_beams).ravel()

    @staticmethod
    def _least_of_three(image: np.ndarray, axis: int) -> np.ndarray:
        return np.minimum(image, np.minimum(np.roll(image, 1, axis), np.roll(image, -1, axis)))

    @staticmethod
    def _directions(xyz: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        x, y, z = xyz
        level = np.sqrt(x * x + y * y)
        band = ((np.arctan2(z, level) / np.pi + 0.5) * BANDS).astype(int).clip(0, BANDS - 1)
        sector = ((np.arctan2(y, x) / (2 * np.pi) + 0.5) * SECTORS).astype(int) % SECTORS
        return band * SECTORS + sector, np.sqrt(level * level + z * z)

    def holds(self, xyz: np.ndarray) -> np.ndarray:
        """Tell for each point (3, N) whether rays have passed through its place, as (N,)."""
        directions, ranges = self._directions(xyz)
        seen = self._ranges[directions]
        return (seen < np.inf) & (seen > ranges * (1 + PAST_SHARE) + PAST_METRES)
