"""Figures of groups of points or voxels. Each of n members has the number (n,) of its group."""

import numpy as np
import scipy

from rangeseg.dataset.geometry import distinct, sums_by, voxel_keys


def in_cubes(xyz: np.ndarray, is_ground: np.ndarray | int = 0) -> np.ndarray:
    """Group points (n, 3) by cubes of size 1. The ground and what stands on it are kept apart."""
    return distinct(2 * voxel_keys(xyz.T) + is_ground)[1]


def linked(count: int, one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Group `count` members by the links between those in `one` and those in `other`."""
    graph = scipy.sparse.coo_array((np.ones(len(one), bool), (one, other)), (count, count))
    return scipy.sparse.csgraph.connected_components(graph, directed=False)[1]


def means(group: np.ndarray, values: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Average `values` (n,) or (n, k) over each group, as (groups,) or (groups, k)."""
    totals = np.bincount(group, weights).astype(np.float32)
    values = values.astype(np.float32, copy=False)
    if weights is not None:
        values = (values.T * weights.astype(np.float32)).T
    return (sums_by(group, values, len(totals)).T / totals).T


def highest(group: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the greatest of the `values` (n,) in each group."""
    tops = np.full(group.max(initial=-1) + 1, values.min(initial=0))
    np.maximum.at(tops, group, values)
    return tops


def lowest(group: np.ndarray, values: np.ndarray) -> np.ndarray:
    return -highest(group, -values)
