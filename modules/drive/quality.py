"""Estimating how many of a drive's labels are right, and which frames to label next."""

from typing import NamedTuple

import numpy as np
import scipy

from rangeseg.common.streams import spread
from rangeseg.dataset.poses.drive import Drive
from rangeseg.modules.drive.frame import Frame

# A label counts as carried if the labelled frames give it more weight than the model could. The
# further steps tell a labelled cell near by from one that is far off.
CARRIED_WEIGHTS = (1, 4, 7)
# The kinds of evidence on which a point's label may rest.
NO_EVIDENCE, MODEL, CARRIED = [0], [1], [2, 3, 4]
CONFIDENCE_BANDS = (0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
RANGE_BANDS = (2, 3, 5, 10, 20, 30, 40, 50, 60, 80)
# This weight goes to no class, which keeps what rests on the model alone below 0.9.
DOUBT = 0.15
# A band's own confidence counts like so many checked points, and decides if there are none.
PRIOR_POINTS = 1000
MIN_CHECKED_POINTS = 1000
# A labelled frame settles a third of the doubt of one that is so many metres away.
REACH = 15
MAX_WITNESSES = 1000
# A further frame is named only if it settles this share of what the first one does.
MIN_WORTH = 0.25


class Decision(NamedTuple):
    """The class, the confidence and the kind of evidence (M,) of each of a frame's cells."""

    classes: np.ndarray
    confidence: np.ndarray
    evidence: np.ndarray

    @property
    def expected(self) -> np.ndarray:
        """The share (M,) of right labels that each confidence stands for, without its `DOUBT`."""
        return np.minimum(self.confidence * (1 + DOUBT), 1)


def evidence_of(carried: np.ndarray, *, has_model: bool) -> np.ndarray:
    """Return the kind of evidence (M,) for labels that the labelled frames give these weights."""
    return (MODEL[0] + np.digitize(carried, CARRIED_WEIGHTS)).clip(min=MODEL[0] + (not has_model))


class Quality:
    """Counts points by their evidence, confidence and range: the drive's, and the checked ones.

    The labelled frames lie further from each other than the other frames lie from them. So their
    accuracy is measured for each kind of point, and weighed by the drive's points of that kind.
    """

    def __init__(self, frames: int) -> None:
        shape = (2 + len(CARRIED), len(CONFIDENCE_BANDS) + 1, len(RANGE_BANDS) + 1)
        self.points, self.expected = np.zeros((2, *shape))  # of the frames without labels
        self.offered, self.checked, self.right = np.zeros((3, *shape))  # of the labelled ones
        self.doubt = np.zeros(frames)  # each frame's expected share of wrong or missing labels

    def _counts(self, frame: Frame, decision: Decision, *weights: np.ndarray) -> list[np.ndarray]:
        bands = (
            decision.evidence,
            np.digitize(decision.confidence, CONFIDENCE_BANDS),
            np.digitize(np.linalg.norm(frame.xyz, axis=0), RANGE_BANDS),
        )
        places, size = np.ravel_multi_index(bands, self.points.shape), self.points.size
        counts = (np.bincount(places, frame.sizes * own, size) for own in weights)
        return [own.reshape(self.points.shape) for own in counts]

    def note(self, number: int, frame: Frame, decision: Decision) -> None:
        """Count a frame without labels."""
        points, expected = self._counts(frame, decision, np.ones(len(frame)), decision.expected)
        self.points += points
        self.expected += expected
        # By cells, since a square metre far away matters as much as one near by.
        self.doubt[number] = 1 - decision.expected.mean() if len(frame) else 0

    def check(self, frame: Frame, decision: Decision, truth: np.ndarray, *, learnt: bool) -> None:
        """Count a labelled frame, whose cells have these shares (M, C) of true classes."""
        known = truth.sum(1)
        right = truth[np.arange(len(frame)), decision.classes.clip(max=truth.shape[1] - 1)]
        if learnt:
            # Its own training frames flatter a model, about as much as its confidence is modest.
            middle = (right + known * decision.expected) / 2
            right = np.where(decision.evidence == MODEL, middle, right)
        offered, checked, right = self._counts(frame, decision, np.ones(len(frame)), known, right)
        self.offered += offered
        self.checked += checked
        self.right += right

    def share(self, evidence: list[int]) -> float:
        return float(self.points[evidence].sum() / max(self.points.sum(), 1))

    def is_checked(self, evidence: list[int]) -> bool:
        return bool(self.checked[evidence].sum() >= MIN_CHECKED_POINTS)

    def accuracy(self, evidence: list[int]) -> float:
        """Return the estimated share of right labels among those that rest on this evidence."""
        # The vehicle itself and what is far away often have no labels, and then count for nothing.
        is_scored = (self.checked.sum((0, 1)) + 1e-3) / (self.offered.sum((0, 1)) + 1e-3)
        points, expected = self.points @ is_scored, self.expected @ is_scored
        prior = PRIOR_POINTS * expected / np.maximum(points, 1e-9)
        rates = (self.right.sum(2) + prior) / (self.checked.sum(2) + PRIOR_POINTS)
        return float((rates * points)[evidence].sum() / max(points[evidence].sum(), 1e-9))

    def lines(self) -> list[str]:
        """Return the estimate in words."""
        lines = [f"estimated accuracy: {self.accuracy(CARRIED + MODEL):.1%} of the labels"]
        for evidence, name in ((CARRIED, "carried"), (MODEL, "from the model")):
            if self.share(evidence):
                basis = "its confidence alone, which may be far off"
                if self.is_checked(evidence):
                    basis = f"{self.checked[evidence].sum():,.0f} points of the labelled frames"
                lines.append(
                    f"  {name}: {self.share(evidence):.1%} of the points, about "
                    f"{self.accuracy(evidence):.1%} right, going by {basis}"
                )
        if not self.share(CARRIED + MODEL):
            return ["no point has got a label"]
        if self.share(NO_EVIDENCE) >= 0.0005:
            lines.append(f"  without a label: {self.share(NO_EVIDENCE):.1%} of the points")
        if self.share(CARRIED) and not self.is_checked(CARRIED):
            lines.append("  carried labels can be checked once two labelled frames see one place")
        return lines


def worth_labelling(drive: Drive, doubt: np.ndarray, count: int) -> list[int]:
    """Choose frames one by one, each to settle the most `doubt` (n,) of the frames around it."""
    witnesses = spread(list(range(len(doubt))), MAX_WITNESSES)
    places, stretch = drive.places[witnesses], drive.stretch[witnesses]
    distances = scipy.spatial.distance.cdist(places, places)
    settled = np.exp(-distances / REACH) * (stretch[:, None] == stretch)
    left = doubt[witnesses]
    chosen: list[int] = []
    least = MIN_WORTH * (settled @ left).max()
    # A frame without doubt is labelled, or has no points.
    while len(chosen) < count and (worth := (settled @ left) * (left > 0)).max() > least:
        best = int(worth.argmax())
        chosen.append(witnesses[best])
        left = left * (1 - settled[best])
    return chosen
