"""Estimating how many of a drive's labels are right, and which frames to label next."""

import numpy as np

from rangeseg.common.streams import spread
from rangeseg.modules.drive.drive import Drive

# Where a point's label comes from.
NO_SOURCE, CARRIED, MODEL = range(3)
CONFIDENCE_BANDS = (0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
# This weight goes to no class, which keeps what rests on the model alone below 0.9.
DOUBT = 0.15
# A band's own confidence counts like so many checked points, and decides if there are none.
PRIOR_POINTS = 1000
MIN_CHECKED_POINTS = 1000
# A labelled frame settles a third of the doubt of one that is so many metres away.
REACH = 15
MAX_WITNESSES = 1000


def expected_share(confidence: np.ndarray) -> np.ndarray:
    """Return the share of right labels that a confidence stands for, without its `DOUBT`."""
    return np.minimum(confidence * (1 + DOUBT), 1)


class Quality:
    """Counts points by their source and confidence: all of the drive's, and the checked ones.

    The labelled frames lie further from each other than the other frames lie from them. So their
    accuracy is measured for each band of confidence, and weighed by the drive's points in it.
    """

    def __init__(self, frames: int) -> None:
        shape = (3, len(CONFIDENCE_BANDS) + 1)
        self.points, self.confidence, self.checked, self.right = np.zeros((4, *shape))
        self.doubt = np.zeros(frames)  # each frame's mean of 1 - confidence

    def _counts(
        self, source: np.ndarray, confidence: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        places = source * self.points.shape[1] + np.digitize(confidence, CONFIDENCE_BANDS)
        return np.bincount(places, weights, self.points.size).reshape(self.points.shape)

    def note(
        self, number: int, source: np.ndarray, confidence: np.ndarray, sizes: np.ndarray
    ) -> None:
        """Count a frame of the drive, by its cells' (M,) sources, confidences and points."""
        self.points += self._counts(source, confidence, sizes)
        self.confidence += self._counts(source, confidence, sizes * confidence)
        # By cells, since a square metre far away matters as much as one near by.
        self.doubt[number] = 1 - confidence.mean() if len(confidence) else 0

    def check(
        self, source: np.ndarray, confidence: np.ndarray, known: np.ndarray, right: np.ndarray
    ) -> None:
        """Count a labelled frame, by its cells' (M,) points that have true labels and are right."""
        self.checked += self._counts(source, confidence, known)
        self.right += self._counts(source, confidence, right)

    def share(self, source: int) -> float:
        return float(self.points[source].sum() / max(self.points.sum(), 1))

    def is_checked(self, source: int) -> bool:
        return bool(self.checked[source].sum() >= MIN_CHECKED_POINTS)

    def accuracy(self, *sources: int) -> float:
        """Return the estimated share of right labels among those from these sources."""
        usual = expected_share(self.confidence / np.maximum(self.points, 1))
        rates = (self.right + PRIOR_POINTS * usual) / (self.checked + PRIOR_POINTS)
        own = list(sources)
        return float((rates * self.points)[own].sum() / max(self.points[own].sum(), 1))

    def lines(self) -> list[str]:
        """Return the estimate in words."""
        lines = []
        for source, name in ((CARRIED, "carried"), (MODEL, "from the model")):
            if self.share(source):
                basis = "its confidence alone, which may be far off"
                if self.is_checked(source):
                    basis = f"{self.checked[source].sum():,.0f} points of the labelled frames"
                lines.append(
                    f"  {name}: {self.share(source):.1%} of the points, about "
                    f"{self.accuracy(source):.1%} right, going by {basis}"
                )
        if self.share(NO_SOURCE) >= 0.0005:
            lines.append(f"  without a label: {self.share(NO_SOURCE):.1%} of the points")
        if not (self.is_checked(CARRIED) or self.is_checked(MODEL)):
            return ["no accuracy can be measured until two labelled frames see one place", *lines]
        return [f"estimated accuracy: {self.accuracy(CARRIED, MODEL):.1%} of the labels", *lines]


def worth_labelling(drive: Drive, doubt: np.ndarray, count: int) -> list[int]:
    """Choose frames one by one, each to settle the most `doubt` (n,) of the frames around it."""
    witnesses = spread(list(range(len(doubt))), MAX_WITNESSES)
    places, stretch = drive.places[witnesses], drive.stretch[witnesses]
    distances = np.linalg.norm(places[:, None] - places, axis=2)
    settled = np.exp(-distances / REACH) * (stretch[:, None] == stretch)
    left = doubt[witnesses]
    # A frame without doubt is labelled, or has no points.
    free = left > 0
    chosen: list[int] = []
    while len(chosen) < count and free.any():
        best = int(np.where(free, (settled * left).sum(1), -1).argmax())
        chosen.append(witnesses[best])
        left, free = left * (1 - settled[best]), free & (settled[best] < 0.9)
    return chosen
