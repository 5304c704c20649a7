"""Voxels, clusters and the ground, each against a plain formula or a library."""

import numpy as np
import scipy
from hypothesis import given
from hypothesis import strategies as st

from rangeseg.dataset.geometry import FreeSpace, connected, distinct, heights_above_ground
from rangeseg.dataset.simulate.streets import ROAD, street_scan

SEEDS = st.integers(0, 10**6)


@given(SEEDS, st.integers(0, 300))
def test_distinct_is_numpys_unique(seed, count):
    keys = np.random.default_rng(seed).choice([0, 1, 77, 2**39, 2**40 - 1], count)
    for own, theirs in zip(distinct(keys), np.unique(keys, return_inverse=True), strict=True):
        assert np.array_equal(own, theirs)


@given(SEEDS, st.integers(0, 120))
def test_clusters_are_those_of_a_dense_grid(seed, count):
    xyz = np.random.default_rng(seed).uniform(-6, 6, (3, count))
    grid, cubes = np.zeros((12, 12, 12), bool), tuple(np.floor(xyz).astype(int) + 6)
    grid[cubes] = True
    theirs, own = scipy.ndimage.label(grid, np.ones((3, 3, 3)))[0][cubes], connected(xyz)
    assert np.array_equal(own[:, None] == own, theirs[:, None] == theirs)


def test_reflections_below_the_road_do_not_lower_the_ground():
    scan = street_scan(1, columns=512)
    xyz, road = scan.xyz.T.copy(), np.flatnonzero(scan.labels == ROAD)
    xyz[2, road[::900]] -= 3
    heights = heights_above_ground(xyz)
    assert (heights[road] < 0.15).mean() > 0.93
    assert (heights[xyz[2] > -0.7] > 0.4).mean() > 0.95  # which is a metre above the road


def test_free_space_ends_at_what_was_seen():
    y, z = np.mgrid[-3:3:0.03, -1:1:0.03].reshape(2, -1)
    free = FreeSpace(np.stack([np.full_like(y, 10), y, z]))
    before, on, behind, unseen = free.holds(np.array([[5, 9.9, 15, -5], [0] * 4, [0.0] * 4]))
    assert before and not (on or behind or unseen)
