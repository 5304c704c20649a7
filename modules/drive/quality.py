"""Estimating how many of a drive's labels are right, and which frames to label next."""

from typing import NamedTuple

import numpy as np
import scipy

from rangeseg.common.streams import spread
from rangeseg.modules.drive.frame import Frame

# What a label mostly rests on.
NOTHING, MODEL, CARRIED = range(3)
CONFIDENCE_BANDS = (0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
# These bands of the carried weight tell a labelled voxel near by from one that is far off.
WEIGHT_BANDS = (4, 7)
RANGE_BANDS = (2, 3, 5, 10, 20, 30, 40, 50, 60, 80)
# This weight goes to no class, which keeps what rests on the model alone below 0.9.
DOUBT = 0.15
# A band's confidence counts like so many checked points, and decides if there are none.
PRIOR_POINTS = 1000
# Labelling a frame removes a third of the doubt of a frame that is so many metres away.
DOUBT_RADIUS = 15
# Of a longer drive, only so many frames are candidates for labelling.
MAX_CANDIDATES = 1000


class Decision(NamedTuple):
    """The label of each of a frame's M voxels, with what it rests on. All fields are (M,)."""

    classes: np.ndarray
    confidence: np.ndarray
    origin: np.ndarray  # NOTHING, MODEL or CARRIED
    carried: np.ndarray  # the weight that the labelled frames give the class

    @property
    def expected(self) -> np.ndarray:
        """The chance (M,) that each label is right: its confidence, with `DOUBT` taken out."""
        return np.minimum(self.confidence * (1 + DOUBT), 1)


class Quality:
    """Estimates the accuracy of a drive's labels from tests on its labelled frames.

    The labelled frames lie further from each other than the other frames lie from them. So the
    accuracy is measured for each kind of label, and weighted by the drive's points of that kind.
    """

    def __init__(self, frames: int) -> None:
        shape = (3, len(CONFIDENCE_BANDS) + 1, len(WEIGHT_BANDS) + 1, len(RANGE_BANDS) + 1)
        self.points, self.expected = np.zeros((2, *shape))  # of the frames without labels
        self.offered, self.checked, self.right = np.zeros((3, *shape))  # of the labelled ones
        self.is_partial = False  # whether those are only partly labelled
        self.doubt = np.zeros(frames)  # each frame's expected share of wrong or missing labels

    def _bins(self, frame: Frame, decision: Decision) -> tuple[np.ndarray, ...]:
        """Bin the voxels by their labels' origin, confidence and carried weight, and by range."""
        return (
            decision.origin,
            np.digitize(decision.confidence, CONFIDENCE_BANDS),
            np.digitize(decision.carried, WEIGHT_BANDS),
            np.digitize(np.linalg.norm(frame.xyz, axis=0), RANGE_BANDS),
        )

    def note(self, number: int, frame: Frame, decision: Decision) -> None:
        """Count an unlabelled frame's points by kind of label, and store its expected error."""
        bins = self._bins(frame, decision)
        np.add.at(self.points, bins, frame.sizes)
        np.add.at(self.expected, bins, frame.sizes * decision.expected)
        # By voxels, since a square metre far away matters as much as one near by.
        self.doubt[number] = 1 - decision.expected.mean() if len(frame) else 0

    def check(self, frame: Frame, decision: Decision, truth: np.ndarray, *, learnt: bool) -> None:
        """Count how many labels of each kind are right in a frame that has true labels.

        `truth` (M, C) has the true classes' shares of each voxel. `learnt` says that the model was
        trained on this frame.
        """
        known = truth.sum(1)
        right = truth[np.arange(len(frame)), decision.classes.clip(max=truth.shape[1] - 1)]
        if learnt:
            # Accuracy on training frames is too high and confidence too low, so average them.
            average = (right + known * decision.expected) / 2
            right = np.where(decision.origin == MODEL, average, right)
        bins = self._bins(frame, decision)
        for counts, shares in ((self.offered, 1.0), (self.checked, known), (self.right, right)):
            np.add.at(counts, bins, frame.sizes * shares)

    def accuracy(self, *origins: int) -> float:
        """Estimate the accuracy of the labels that come from these `origins`, such as `MODEL`."""
        # The vehicle itself and what is far away often have no labels, and then count for nothing.
        is_scored = (self.checked.sum((0, 1, 2)) + 1e-3) / (self.offered.sum((0, 1, 2)) + 1e-3)
        points, expected = self.points @ is_scored, self.expected @ is_scored
        prior = PRIOR_POINTS * expected / np.maximum(points, 1e-9)
        rates = (self.right.sum(-1) + prior) / (self.checked.sum(-1) + PRIOR_POINTS)
        return float(np.average(rates[[*origins]], weights=points[[*origins]]))

    def lines(self) -> list[str]:
        """Return the estimated accuracy, overall and by the labels' origin, as lines to print."""
        shares = self.points.sum((1, 2, 3)) / max(self.points.sum(), 1)
        checked = self.checked.sum((1, 2, 3))
        if not shares[CARRIED] + shares[MODEL]:
            return ["no point has got a label"]
        lines = [f"estimated accuracy: {self.accuracy(CARRIED, MODEL):.1%} of the labels"]
        for origin, name in ((CARRIED, "carried"), (MODEL, "from the model")):
            basis = f"{checked[origin]:,.0f} points of the labelled frames"
            if checked[origin] < PRIOR_POINTS:
                basis = "its confidence alone, which may be far off"
            if shares[origin]:
                lines.append(
                    f"  {name}: {shares[origin]:.1%} of the points, about "
                    f"{self.accuracy(origin):.1%} right, going by {basis}"
                )
        if shares[NOTHING] >= 0.0005:
            lines.append(f"  without a label: {shares[NOTHING]:.1%} of the points")
        if shares[CARRIED] and checked[CARRIED] < PRIOR_POINTS:
            lines.append("  carried labels can be checked once two labelled frames see one place")
        if self.is_partial:
            blank = 1 - checked[CARRIED] / max(self.offered[CARRIED].sum(), 1)
            lines.append(
                "warning: no frame is labelled whole, so this estimate cannot see labels that "
                f"spill over a border. In its tests, {blank:.0%} fell on points without a label"
            )
        return lines


def worth_labelling(
    places: np.ndarray, segments: np.ndarray, doubt: np.ndarray, count: int
) -> list[int]:
    """Greedily choose up to `count` frames whose labels would help nearby frames the most.

    `doubt` (n,) is each frame's expected error rate. The frames lie at `places` (n, 3), which
    compare only within one of the drive's `segments` (n,).
    """
    frames = spread(list(range(len(doubt))), MAX_CANDIDATES)
    distances = scipy.spatial.distance.cdist(places[frames], places[frames])
    removed = np.exp(-distances / DOUBT_RADIUS) * (segments[frames, None] == segments[frames])
    left, chosen = doubt[frames], list[int]()
    # A frame without doubt is labelled, or has no points.
    while len(chosen) < count and (worth := (removed @ left) * (left > 0)).any():
        chosen.append(frames[worth.argmax()])
        left = left * (1 - removed[worth.argmax()])
    return chosen
