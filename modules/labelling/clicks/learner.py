"""From a few clicks to a class for every segment of a tile.

A click takes the segments that are cheap to reach from it in the tile's graph, and sways those a
little further. A forest learns from all that is taken or painted, and decides on the rest. Clicks
fall where the labels are wrong, so it also gets examples that the model is sure of.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import scipy
from sklearn.tree import ExtraTreeClassifier

from rangeseg.common.streams import cores, in_threads
from rangeseg.dataset.classes import ClassMap
from rangeseg.modules.labelling.clicks.groups import means
from rangeseg.modules.labelling.clicks.tile import Tile

# In the graph's costs: how far a click takes segments, how far those serve as the forest's
# examples, how far the model's other answers do not, and how far it sways the forest's answer.
TAKES, TEACHES, CONTRADICTS, SWAYS = 0.25, 0.5, 2.2, 4
# A click multiplies the odds of its class by e to this power, which fades over this cost.
SWAY, FADING = 4.3, 2
# A click on the ground is out of place if less than this share of its class is known to lie there,
# and likewise above the ground. If the other side is within so many metres, it was meant for that.
OUT_OF_PLACE, MEANT_WITHIN = 0.45, 0.6
# As so many clicks count towards that share: a class's name such as road or car, the model's
# votes, and a click that is near the other side.
NAME_WEIGHT, VOTES_WEIGHT, BORDER_WEIGHT = 10, 3, 0.15
# The forest's examples, by their numbers and their weights beside a click's 1.
AROUND_EACH_CLICK, AROUND_WEIGHT = 8, 0.12
MODEL_EXAMPLES, MODEL_WEIGHT = 600, 0.1
MOST_PAINTED, PAINTED_WEIGHT = 500, 0.3
MOST_CARRIED, CARRIED_WEIGHT = 700, 0.5
MOST_EXAMPLES = 2500
TREES, FEATURE_SHARE = 24, 0.25
# The model's share in the forest's answer, and what is added to each probability.
MODEL_SHARE, LEAST_PROBABILITY = 0.15, 0.025
# Rare classes get far more than their share of the clicks, and would be found where they are not.
# So the odds are multiplied by the root of a class's share of the points, between these limits.
RAREST, COMMON = 0.001, 0.05
# Before the first click, a segment has no label unless the model gives the classes this together.
LEAST_VOTE = 0.25
SMOOTHING_STEPS, SMOOTHING = 4, 0.85
NO_CLASS = -1


class Examples(NamedTuple):
    """The n segments that the forest learns from."""

    features: np.ndarray  # (n, F)
    classes: np.ndarray  # (n,)
    weights: np.ndarray  # (n,)

    def at_most(self, count: int) -> "Examples":
        """Return a fixed random choice, in which heavy examples and rare classes come first."""
        worth = self.weights / np.sqrt(np.bincount(self.classes)[self.classes])
        order = (np.random.default_rng(0).exponential(size=len(worth)) / worth).argsort()
        return Examples(*(values[np.sort(order[:count])] for values in self))


def joined(parts: Sequence[Examples]) -> Examples:
    return Examples(*map(np.concatenate, zip(*parts, strict=True)))


class Marks(NamedTuple):
    """What the user has done in a tile of V voxels."""

    clicks: dict[int, int]  # each clicked voxel's class, the latest last
    painted: np.ndarray  # (V,): the class that a brush or a lasso has given, or `NO_CLASS`


class Labels(NamedTuple):
    """The learner's answer for a tile's V voxels."""

    classes: np.ndarray  # (V,), or `NO_CLASS` while nothing speaks for any
    doubt: np.ndarray  # (V,): 1 minus the lead of the best class's probability
    is_set: np.ndarray  # (V,): by the user
    click_costs: np.ndarray  # (S,): of the way from the nearest click to each segment


class Learner:
    """Labels one tile with C classes. Its answer depends only on its arguments."""

    def __init__(self, tile: Tile, matches: dict[int, int], classes: ClassMap) -> None:
        """`matches` gives the class of each of the model's classes that has one."""
        self.tile, count = tile, len(tile.points)
        self.class_count = class_count = classes.count
        both_ways = np.tile(tile.costs, 2), np.c_[tile.links, tile.links[::-1]].astype(np.int32)
        self._graph = scipy.sparse.csr_array(both_ways, (count, count))
        likeness = self._graph.astype(np.float32)
        likeness.data = np.exp(-likeness.data)
        likeness += scipy.sparse.eye_array(count, dtype=np.float32) / 20
        self._mean_around = (scipy.sparse.diags_array(1 / likeness.sum(1)) @ likeness).tocsr()

        prior = np.zeros((count, class_count), np.float32)
        for of_model, of_user in matches.items():
            prior[:, of_user] += tile.votes[:, of_model]
        self._prior = self._smoothed(prior)
        on_ground = means(tile.segment_of, tile.is_ground) * tile.points
        is_named = classes.is_ground | np.isin(range(class_count), [*classes.sizes])
        by_model = on_ground @ prior / (tile.points @ prior + 1e-9)
        weights = np.where(is_named, NAME_WEIGHT, VOTES_WEIGHT * prior.any(0))
        # For each class, what is known before any click: as so many on the ground, of so many.
        self._expected = weights * np.where(is_named, classes.is_ground, by_model), weights

        self._draws = np.random.default_rng(0).exponential(size=count)
        sure, guess = self._prior.max(1), self._prior.argmax(1)
        worth = sure**2 * np.sqrt(tile.points) + 1e-9
        worth /= np.sqrt(np.bincount(guess, worth)[guess] + 50)
        chosen = (self._draws / worth).argsort()[:MODEL_EXAMPLES]
        self._models_examples = chosen[sure[chosen] > 0.2]
        # A click changes only its own class's ways, so the others' are kept.
        self._ways = lru_cache(2 * class_count)(self._ways_from)
        self._across = lru_cache(1024)(tile.across_the_ground)

    def _smoothed(self, probabilities: np.ndarray) -> np.ndarray:
        """Mix each segment's probabilities (S, C) with those of the like ones around it."""
        smooth = probabilities
        for _ in range(SMOOTHING_STEPS):
            smooth = (1 - SMOOTHING) * probabilities + SMOOTHING * (self._mean_around @ smooth)
        return smooth

    def _ways_from(self, *seeds: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the cost (S,) from the nearest of the `seeds` to each segment, and that seed."""
        search = scipy.sparse.csgraph.dijkstra
        costs, _, nearest = search(self._graph, True, seeds, True, limit=SWAYS, min_only=True)
        return costs.astype(np.float32), nearest

    def _starts(self, clicks: dict[int, int]) -> dict[int, int]:
        """Return for each clicked voxel the one from which its click spreads.

        A click on a tyre may fall into a voxel of the road, and must not spread over that.
        """
        classes, is_ground = np.array([*clicks.values()], int), self.tile.is_ground[[*clicks]]
        across = np.array([self._across(voxel, MEANT_WITHIN) for voxel in clicks], int)
        weights = np.where(across < 0, 1, BORDER_WEIGHT)
        on_ground, total = (
            np.bincount(classes, w, self.class_count) for w in (weights * is_ground, weights)
        )
        shares = (on_ground + self._expected[0])[classes] / (total + self._expected[1])[classes]
        are_out_of_place = (np.where(is_ground, shares, 1 - shares) < OUT_OF_PLACE) & (across >= 0)
        return dict(
            zip(clicks, np.where(are_out_of_place, across, [*clicks]).tolist(), strict=True)
        )

    def _seeds(self, clicks: dict[int, int]) -> dict[int, int]:
        """Return the class of each segment from which a click spreads. The latest one counts."""
        starts = self._starts(clicks).items()
        return {int(self.tile.segment_of[start]): clicks[voxel] for voxel, start in starts}

    def _spread(self, seeds: dict[int, int]) -> tuple[np.ndarray, np.ndarray]:
        """Return the cost (C, S) from each class's nearest click, and the nearest seed (S,)."""
        costs = np.full((self.class_count, len(self._draws)), np.inf, np.float32)
        nearest, least = np.zeros(len(self._draws), int), costs[0].copy()
        for number in set(seeds.values()):
            costs[number], source = self._ways(*sorted(s for s in seeds if seeds[s] == number))
            np.copyto(nearest, source, where=costs[number] < least)
            np.minimum(least, costs[number], out=least)
        return costs, nearest

    def _painted_segments(self, painted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the segments that are mostly painted with one class, and those classes."""
        voxels = np.flatnonzero(painted != NO_CLASS)
        keys = self.tile.segment_of[voxels].astype(np.int64) * self.class_count + painted[voxels]
        counts = np.bincount(keys)
        segments, classes = np.divmod(np.flatnonzero(counts), self.class_count)
        mostly = 2 * counts[counts > 0] > np.bincount(self.tile.segment_of)[segments]
        return segments[mostly], classes[mostly]

    def examples(self, marks: Marks) -> Examples:
        """Return what the user's marks in this tile teach, here and in other tiles."""
        features, (segments, classes) = self.tile.features, self._painted_segments(marks.painted)
        painted = Examples(features[segments], classes, np.full(len(classes), PAINTED_WEIGHT))
        costs, seed_of = self._spread(self._seeds(marks.clicks))
        taught = np.flatnonzero(costs.min(0) < TEACHES)
        classes, cost = costs[:, taught].argmin(0), costs[:, taught].min(0)
        share = AROUND_EACH_CLICK / np.bincount(seed_of[taught])[seed_of[taught]]
        kept = (cost == 0) | (np.exp(-self._draws[taught]) < share)
        weights = np.where(cost == 0, 1, AROUND_WEIGHT * np.exp(-cost / TEACHES))
        clicked = Examples(features[taught[kept]], classes[kept], weights[kept])
        return joined([clicked, painted.at_most(MOST_PAINTED)])

    def _forest(self, examples: Examples) -> np.ndarray:
        """Grow randomised trees (Geurts et al. 2006), and return their votes' shares (S, C)."""

        def votes_of_tree(seed: int) -> np.ndarray:
            tree = ExtraTreeClassifier(max_features=FEATURE_SHARE, random_state=seed)
            tree.fit(*examples, check_input=False)
            of_leaf = tree.classes_[tree.tree_.value[:, 0].argmax(1)]
            return of_leaf[tree.apply(self.tile.features, check_input=False)]

        shares, segments = np.zeros_like(self._prior), np.arange(len(self._prior))
        for votes in in_threads(votes_of_tree, range(TREES), cores()):
            shares[segments, votes] += 1 / TREES
        return shares

    def _odds(self, marks: Marks, taught: Examples, costs: np.ndarray) -> np.ndarray:
        """Weigh the classes (S, C) by a forest, the model, and the `costs` (C, S) from clicks."""
        chosen = self._models_examples
        sure, guess = self._prior[chosen].max(1), self._prior[chosen].argmax(1)
        stands = (costs[:, chosen].min(0) > CONTRADICTS) | (costs[:, chosen].argmin(0) == guess)
        of_model = self.tile.features[chosen], guess, MODEL_WEIGHT * sure
        examples = joined([taught, Examples(*(values[stands] for values in of_model))])
        votes = self._forest(examples.at_most(MOST_EXAMPLES))
        probabilities = (1 - MODEL_SHARE) * votes + MODEL_SHARE * self._prior
        segments, classes = self._painted_segments(marks.painted)
        probabilities[segments] = 2 * np.eye(self.class_count)[classes]
        odds = self._smoothed(probabilities) + LEAST_PROBABILITY
        odds *= np.exp(SWAY * np.exp(-costs.T / FADING))
        points = np.bincount(odds.argmax(1), self.tile.points, self.class_count)
        return odds * np.sqrt((points / points.sum()).clip(RAREST, COMMON), dtype=np.float32)

    def labels(self, marks: Marks, carried: Sequence[Examples] = ()) -> Labels:
        """Label the tile by the user's marks in it, and by the examples `carried` from others."""
        costs, _ = self._spread(seeds := self._seeds(marks.clicks))
        click_costs, clicked_class, taught = costs.min(0), costs.argmin(0), self.examples(marks)
        if carried:
            others = joined(carried).at_most(MOST_CARRIED)
            taught = joined([taught, others._replace(weights=others.weights * CARRIED_WEIGHT)])
        odds, least = self._prior, LEAST_VOTE
        if len(taught.classes):
            odds, least = self._odds(marks, taught, costs), 0

        is_taken, total = click_costs < TAKES, odds.sum(1) + 1e-9
        second, best = np.sort(np.pad(odds, ((0, 0), (1, 0))), 1)[:, -2:].T
        classes = np.where(
            is_taken, clicked_class, np.where(total > least, odds.argmax(1), NO_CLASS)
        )
        doubt = np.where(is_taken, 0, 1 - (best - second) / total)
        classes, doubt = classes[self.tile.segment_of], doubt[self.tile.segment_of]
        self._split(classes, marks.clicks, seeds)
        by_user = marks.painted.copy()
        by_user[[*marks.clicks]] = [*marks.clicks.values()]
        is_set = by_user != NO_CLASS
        return Labels(np.where(is_set, by_user, classes), doubt * ~is_set, is_set, click_costs)

    def _split(self, classes: np.ndarray, clicks: dict[int, int], seeds: dict[int, int]) -> None:
        """In a segment whose clicks disagree, give each voxel (V,) the class of the nearest one."""
        voxels, numbers = np.array([*clicks], int), np.array([*clicks.values()], int)
        segment_of, xyz = self.tile.segment_of, self.tile.xyz
        for segment in set(segment_of[voxels[classes[voxels] != numbers]].tolist()) & seeds.keys():
            inside, here = np.flatnonzero(segment_of == segment), segment_of[voxels] == segment
            distances = scipy.spatial.distance.cdist(xyz[inside], xyz[voxels[here]])
            classes[inside] = numbers[here][distances.argmin(1)]

    def taken_by(self, voxel: int, number: int | None, marks: Marks, labels: Labels) -> np.ndarray:
        """Mask the voxels (V,) that a further click would take, with the class of that `number`."""
        start = voxel if number is None else self._starts(marks.clicks | {voxel: number})[voxel]
        segment, search = self.tile.segment_of[start], scipy.sparse.csgraph.dijkstra
        costs = search(self._graph, indices=segment, limit=TAKES)
        is_taken = (costs < np.minimum(labels.click_costs, TAKES))[self.tile.segment_of]
        return (is_taken & ~labels.is_set) | (np.arange(len(is_taken)) == voxel)
