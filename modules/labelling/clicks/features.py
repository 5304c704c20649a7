"""Describing a tile's segments for the learner, and how far apart neighbouring ones count."""

import numpy as np
import scipy

from rangeseg.modules.labelling.clicks.groups import highest, in_cubes, lowest, means
from rangeseg.modules.labelling.clicks.merging import Voxels
from rangeseg.modules.labelling.clicks.segments import Segments

# What a step between two segments costs, by what changes on the way. A click's hold fades as these
# add up. On the ground: for each metre, a metre of height, the votes and the brightness.
GROUND_COSTS = (0.11, 2.4, 3.5, 1)
# Above it: each metre, a metre of empty space, the votes, the brightness, motion and the object.
STANDING_COSTS = (0.09, 1.1, 0.5, 0.3, 1.5, 0.6)
# Points lie further apart with the range, so metres count less by this power of it.
THINNING = 0.7


def _shapes(group: np.ndarray, xyz: np.ndarray) -> np.ndarray:
    """Describe each group of voxels (V, 3) by its size, its proportions and its tilt, as (G, 8)."""
    offsets = xyz - means(group, xyz)[group]
    products = (offsets[:, :, None] * offsets[:, None]).reshape(-1, 9)
    variances, axes = np.linalg.eigh(means(group, products).reshape(-1, 3, 3))
    sides = np.sqrt(variances.clip(0))
    proportions = sides[:, :2] / (sides[:, 2:] + 0.02)
    tilts = np.abs(axes[:, 2, ::2])  # of its normal, and of its longest side
    return np.column_stack([np.log(sides + 0.03), proportions, tilts, np.log(np.bincount(group))])


def _beside_path(xyz: np.ndarray, path: np.ndarray) -> np.ndarray:
    """Return how far points (n, 3) lie from a path (m, 3), to its left, and above it, as (n, 3)."""
    along = np.linspace(0, len(path) - 1, 400)
    dense = np.column_stack([np.interp(along, range(len(path)), axis) for axis in path.T])
    distance, nearest = scipy.spatial.KDTree(dense[:, :2]).query(xyz[:, :2])
    ahead, offset = np.gradient(dense, axis=0)[nearest], xyz - dense[nearest]
    side = np.sign(ahead[:, 0] * offset[:, 1] - ahead[:, 1] * offset[:, 0])
    return np.c_[np.log1p(distance), side * np.log1p(distance), offset[:, 2]]


def features_of(voxels: Voxels, segments: Segments, path: np.ndarray) -> np.ndarray:
    """Describe each segment (S, F) by itself, its surroundings and its object.

    The sensor has gone along `path` (m, 3). No feature is a place, so all serve in other tiles.
    """
    seen, segment, objects = voxels.seen, segments.of_voxel, segments.object_of_voxel
    xyz, height, trust = seen.xyz, seen.height, np.sqrt(seen.points)
    looks = np.column_stack([seen.votes, voxels.brightness[:, 0], voxels.motion]).astype("f4")
    near, wide = in_cubes(xyz / 0.8, seen.is_ground), in_cubes(xyz / 2 + 0.3, seen.is_ground)
    column = in_cubes(xyz * [2, 2, 0])
    # On the ground, a segment stands in for the object.
    whole = np.unique(np.where(seen.is_ground, -1 - segment, objects), return_inverse=True)[1]
    by_group = [
        (near, _shapes(near, xyz)),
        (wide, np.c_[_shapes(wide, xyz), means(wide, looks, trust)]),
        (whole, np.c_[_shapes(whole, xyz), means(whole, looks, trust)]),
        (whole, np.c_[highest(whole, height), lowest(whole, height)]),
        (column, np.c_[highest(column, height), highest(column, height * (height < 2.5))]),
    ]
    counts = np.log([voxels.frames, seen.points]).T
    intensity = np.log1p(5 * seen.intensity / max(seen.intensity.mean(), 1e-30))
    of_voxels = [seen.is_ground, height, seen.log_range, counts, seen.cluster, intensity]
    parts = [
        means(segment, np.c_[looks, voxels.brightness[:, 1]], trust),
        means(segment, np.column_stack(of_voxels)),
        *(means(segment, values.astype("f4")[group]) for group, values in by_group),
        _shapes(segment, xyz),
        _beside_path(means(segment, xyz), path),
    ]
    return np.hstack(parts, dtype=np.float32)


def costs_of(voxels: Voxels, segments: Segments) -> np.ndarray:
    """Return what a step along each link (E,) costs. It is cheap within one thing of one class."""
    seen, segment, (one, other) = voxels.seen, segments.of_voxel, segments.links

    def change(values: np.ndarray) -> np.ndarray:
        return values[one] - values[other]

    trust = np.sqrt(seen.points)
    step = change(means(segment, seen.xyz))
    length = np.linalg.norm(step, axis=1)
    thinning = np.exp(THINNING * (means(segment, seen.log_range)[one] - 2.5).clip(0))
    votes = np.square(change(np.sqrt(means(segment, seen.votes, trust)))).sum(1)
    brightness = change(means(segment, voxels.brightness[:, 0], trust)) ** 2
    objects = segments.object_of_voxel.astype(np.int64)
    # A segment counts to the largest object that it has a voxel of.
    is_other = change(highest(segment, np.bincount(objects)[objects] * len(objects) + objects)) != 0
    empty = (segments.gaps / thinning - 0.2).clip(0)
    motion = change(means(segment, voxels.motion)) ** 2
    on_ground = np.c_[length / thinning, np.abs(step[:, 2]), votes, brightness] @ GROUND_COSTS
    standing = np.c_[length, empty, votes, brightness, motion, is_other] @ STANDING_COSTS
    return np.where(means(segment, seen.is_ground)[one] > 0.5, on_ground, standing) + 1e-3
