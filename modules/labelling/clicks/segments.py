"""Cutting a tile's voxels into small segments of one class each, and linking those in a graph.

Neighbouring voxels merge for as long as they are alike in place, brightness, motion and the model's
votes (Ward 1963). So segments end at kerbs and between objects, and are small near the sensor.
"""

from typing import NamedTuple

import numpy as np
import scipy

from rangeseg.common.streams import cores
from rangeseg.modules.labelling.clicks.groups import highest, linked, lowest, means
from rangeseg.modules.labelling.clicks.merging import Voxels

# The ground lies so far from all else along a fourth axis, so that no search leads across.
APART = 50
NEIGHBOURS = 8
# In metres. Voxels above the ground that are nearer to each other belong to one object.
OBJECT_GAP = 0.45
# The cost up to which segments merge. It rises until a tile has so few that a click is quick.
MERGING_COST, MAX_SEGMENTS = 1.0, 28_000
# What a difference counts in merging, beside a metre from above: on the ground, and over it.
HEIGHT_WEIGHTS, VOTE_WEIGHTS, BRIGHTNESS_WEIGHTS = (6, 0.7), (1.8, 3), (1, 0.4)


class Segments(NamedTuple):
    """A tile's S segments, which its V voxels lie in, and the E links between neighbours."""

    of_voxel: np.ndarray  # (V,)
    object_of_voxel: np.ndarray  # (V,): its cluster. Each voxel of the ground is alone in one.
    links: np.ndarray  # (2, E)
    gaps: np.ndarray  # (E,): about the metres between the two segments' nearest voxels


def with_side(xyz: np.ndarray, is_ground: np.ndarray) -> np.ndarray:
    """Return points (n, 4) among which the ground is far from all that stands on it."""
    return np.c_[xyz, is_ground * APART]


def _nearest(points: np.ndarray, count: int, within: float) -> tuple[np.ndarray, np.ndarray]:
    """Link each of the points (n, 4) to its nearest. Return the links (2, E) and their lengths."""
    tree = scipy.spatial.KDTree(points, balanced_tree=False)
    lengths, others = tree.query(
        points, range(2, count + 2), distance_upper_bound=within, workers=cores()
    )
    is_link = np.isfinite(lengths)
    return np.array([is_link.nonzero()[0], others[is_link]], np.int32), lengths[is_link]


def _each_once(links: np.ndarray, count: int) -> np.ndarray:
    """Return the distinct links (2, E) between different ones of `count` members."""
    one, other = links[:, links[0] != links[1]]
    entries = np.ones(len(one), bool), (np.minimum(one, other), np.maximum(one, other))
    return np.array(scipy.sparse.csr_array(entries, (count, count)).nonzero())


def cut(voxels: Voxels) -> Segments:
    seen, count = voxels.seen, len(voxels.motion)
    links, lengths = _nearest(with_side(seen.xyz, seen.is_ground), NEIGHBOURS, within=3)
    # Most voxels hold only a few points, so their values are averaged with their neighbours'.
    trust = np.sqrt(seen.points, dtype=np.float32)
    closeness = trust[links[1]] * np.exp(-((lengths / 0.4) ** 2), dtype=np.float32)
    around = scipy.sparse.csr_array((closeness, links), (count, count))
    around += scipy.sparse.diags_array(trust)
    values = np.column_stack([voxels.motion, voxels.brightness[:, 0], seen.votes]).astype("f4")
    smooth = around @ values / around.sum(1)[:, None]

    moves = smooth[:, 0] > 0.5
    joins = (lengths < OBJECT_GAP) & ~seen.is_ground[links[0]] & np.equal(*moves[links])
    objects = linked(count, *links[:, joins])
    # Stray voxels may join any segment, but two objects never share one.
    are_objects = (np.bincount(objects)[objects] > 5)[links].all(0)
    may_merge = ~(are_objects & np.not_equal(*objects[links]))

    def weighted(values: np.ndarray, weights: tuple[float, float]) -> np.ndarray:
        return values * np.where(seen.is_ground, *weights).astype(np.float32)[:, None]

    traits = [
        *(seen.xyz[:, :2], smooth[:, :1], weighted(seen.xyz[:, 2:], HEIGHT_WEIGHTS)),
        weighted(smooth[:, 1:2], BRIGHTNESS_WEIGHTS),
        weighted(np.sqrt(smooth[:, 2:]), VOTE_WEIGHTS),
    ]
    # Far and high voxels weigh less, and so form larger segments.
    mass = seen.points**0.35 * np.exp(-(seen.log_range - 2.3).clip(0))
    mass *= np.where(seen.height > 3, 0.3, 1)
    segment = _merged(np.hstack(traits), mass, links[:, may_merge])
    return Segments(segment, objects, *_graph(voxels, segment, links, lengths))


def _merged(traits: np.ndarray, mass: np.ndarray, links: np.ndarray) -> np.ndarray:
    """Return the segment (V,) of voxels that have these `traits` (V, k) and this `mass` (V,)."""
    segment, most = np.arange(len(mass)), MERGING_COST
    for turn in range(40):
        count = len(mass)
        if turn >= 12 and count <= MAX_SEGMENTS:
            break
        most *= 1.3 if turn >= 12 else 1
        one, other = links = _each_once(links, count)
        step = traits.take(one, 0) - traits.take(other, 0)
        costs = np.einsum("ek,ek->e", step, step) / (1 / mass[one] + 1 / mass[other])
        # The limit rises from turn to turn, so that the most alike merge first.
        cheap = costs < most * min(1, 0.15 * 1.5**turn)
        (member, choice), costs = (
            np.c_[links[:, cheap], links[::-1, cheap]],
            np.tile(costs[cheap], 2),
        )
        least, partner, members = np.full(count, np.inf), np.arange(count), np.arange(count)
        np.minimum.at(least, member, costs)
        is_best = costs == least[member]
        partner[member[is_best]] = choice[is_best]
        # Two that choose each other merge, and so does a third that is very like one of them.
        is_mutual = partner[partner] == members
        merges = is_mutual | (is_mutual[partner] & (least < 0.4 * most))
        group = linked(count, members[merges], partner[merges])
        traits, mass = means(group, traits, mass), np.bincount(group, mass)
        segment, links = group[segment], group[links]
    return segment


def _graph(
    voxels: Voxels, segment: np.ndarray, links: np.ndarray, lengths: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the links (2, E) between segments, and their gaps (E,), given those of the voxels."""
    seen, count = voxels.seen, segment.max() + 1
    # Far from the sensor, a beam's points touch only each other, so near segments are linked too.
    centres = with_side(means(segment, seen.xyz), highest(segment, seen.is_ground * 1))
    leaps, distances = _nearest(centres, 6, within=8)
    crosses = np.not_equal(*segment[links])
    one, other = np.c_[segment[links[:, crosses]], leaps].astype(np.int64)
    keys = np.minimum(one, other) * count + np.maximum(one, other)
    pairs, pair_of = np.unique(keys, return_inverse=True)
    gaps = lowest(pair_of, np.r_[lengths[crosses], 0.3 + 0.6 * distances])
    return np.array(np.divmod(pairs, count)), gaps
