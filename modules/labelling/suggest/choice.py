"""Choosing frames one by one, so that every frame comes to have a labelled one that is like it.

Always taking the most novel frame would pick oddities, and both ends of one fast drive.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import numpy as np
import scipy
from typing_extensions import Self

from rangeseg.common.streams import spread

# Cells of 3 degrees in elevation and 10 in azimuth.
BANDS, SECTORS = 60, 36
MIN_CELL_POINTS = 3
# A cell has changed if its range has by this share, beyond what its points' scatter explains.
SAME_RANGE = 0.01
# With fewer of the cells changed, the sensor has stood still while somebody walked past.
MAX_CHANGED_CELLS = 0.1


@dataclass(frozen=True)
class Signature:
    """The median log range in each cell of directions (BANDS, SECTORS); NaN where it is empty.

    Signatures compare scans whatever the order of their points, their unit or their sensor.
    """

    median: np.ndarray
    error: np.ndarray  # about the median's standard error, if the sensor took its points anew
    returns: int

    @classmethod
    def of(cls, xyz: np.ndarray) -> Self:
        """Compute the signature of points (N, 3), among which may be slots without a return."""
        x, y, z = xyz.T.astype(np.float64)
        with np.errstate(all="ignore"):
            distance = np.sqrt(x * x + y * y + z * z)
        returned = (distance > 0) & (distance < np.inf)
        x, y, z, distance = (values[returned] for values in (x, y, z, distance))
        band = (np.arcsin((z / distance).clip(-1, 1)) / np.pi + 0.5) * BANDS
        sector = (np.arctan2(y, x) / (2 * np.pi) + 0.5) * SECTORS
        cell = band.astype(int).clip(max=BANDS - 1) * SECTORS + sector.astype(int) % SECTORS

        # One sort orders the cells and the ranges in each, whose logarithms lie well within 100.
        ordered = np.sort(cell * 200 + np.log(distance).clip(-99, 99))
        counts = np.bincount(cell, minlength=BANDS * SECTORS)
        cells = np.flatnonzero(counts >= MIN_CELL_POINTS)
        starts, counts = (counts.cumsum() - counts)[cells], counts[cells]
        low, middle, high = (ordered[starts + counts * i // 4] - cells * 200 for i in (1, 2, 3))
        median, error = np.full((2, BANDS * SECTORS), np.nan, np.float32)
        median[cells], error[cells] = middle, (high - low) / np.sqrt(counts)
        return cls(median.reshape(BANDS, -1), error.reshape(BANDS, -1), len(distance))

    def is_near_copy(self, other: "Signature") -> bool:
        """Tell whether both scans were taken at one place, facing one way."""
        seen = ~np.isnan(self.median) | ~np.isnan(other.median)
        gaps = np.abs(self.median - other.median)
        same = gaps <= SAME_RANGE + 2 * np.hypot(self.error, other.error)
        return bool((seen & ~same).sum() <= MAX_CHANGED_CELLS * seen.sum())


def profiles(signatures: Sequence[Signature]) -> np.ndarray:
    """Return a vector (n, values) for each signature, whose distances say how much scans differ.

    Each band's ranges are sorted, so a robot that turns on the spot sees nothing new.
    """
    bands = np.any([~np.isnan(signature.median).all(1) for signature in signatures], 0)
    ranges = np.stack([signature.median[bands] for signature in signatures])
    if not bands.any():
        return np.zeros((len(signatures), 1))
    # What gives no return counts as far away, and no further than that.
    far = np.nanquantile(ranges, 0.99)
    ordered = np.sort(np.fmin(ranges, far), 2).reshape(len(signatures), -1).astype(np.float64)
    return ordered / np.sqrt(ordered.shape[1])


# Of the usual number. A sweep that was cut off, or a covered sensor, is novel and no use.
MIN_RETURNS_SHARE = 0.25
# So many evenly spaced frames stand for all, in working out what a frame's labels would be worth.
MAX_WITNESSES = 1000
# A frame is at a validation scan's place if its distance to that is under this share of its
# distance to the nearest training scan.
SAME_PLACE = 0.6
# With poses, a frame so many metres away is as novel as one with e times the ranges, and no
# further one is more so.
OTHER_PLACE = 40


class Status(Enum):
    """The outcome for a frame. The ranking lists the frames in this order."""

    CHOSEN = "chosen"
    NEXT = "not chosen"
    NEAR_COPY = "near-copy"
    LABELLED = "labelled already"
    NEAR_VALID = "near validation"
    FEW_POINTS = "few points"
    UNREADABLE = "unreadable"


@dataclass
class Candidate:
    """A frame that could be labelled."""

    index: int  # among the scans that were given
    signature: Signature
    uncertainty: float | None = None  # the model's, from 0 to 1
    status: Status = Status.NEXT
    novelty: float = 0  # the distance to the nearest frame that is labelled or chosen before it
    worth: float = 0  # of its labels, after those of all chosen frames
    place: np.ndarray | None = None  # one of `Places.points`, if there are poses


class Taken(NamedTuple):
    """A scan that has labels already."""

    signature: Signature
    place: np.ndarray | None = None


def ranked(candidates: list[Candidate], labelled: Sequence[Taken], count: int) -> list[Candidate]:
    """Choose up to `count` frames, and return all candidates ranked, with the chosen ones first."""
    usual = np.quantile([candidate.signature.returns for candidate in candidates], 0.75)
    for candidate in candidates:
        if candidate.signature.returns <= MIN_RETURNS_SHARE * usual:
            candidate.status = Status.FEW_POINTS
    eligible = [candidate for candidate in candidates if candidate.status is Status.NEXT]
    if not eligible:
        return candidates
    choice = _Choice(eligible, labelled)
    while len(choice.chosen) < count and (best := choice.best()) is not None:
        choice.consider(best)
    choice.mark_the_rest()

    order = list(Status)
    others = [candidate for candidate in candidates if candidate.status is not Status.CHOSEN]
    return [*choice.chosen, *sorted(others, key=lambda c: (order.index(c.status), -c.worth))]


def mark_validation_places(
    candidates: list[Candidate], train: Sequence[Signature], valid: Sequence[Signature]
) -> list[bool]:
    """Mark the frames that are much nearer to a validation scan than to any training scan.

    Return for each frame whether it is a near-copy of a validation scan.
    """
    own, trained, held_out = np.split(
        profiles([*(candidate.signature for candidate in candidates), *train, *valid]),
        np.cumsum([len(candidates), len(train)]),
    )

    to_valid, to_train = (
        scipy.spatial.distance.cdist(own, held_out),
        scipy.spatial.distance.cdist(own, trained).min(1),
    )
    copies = []
    for candidate, to_each, usual in zip(candidates, to_valid, to_train, strict=True):
        copies.append(candidate.signature.is_near_copy(valid[to_each.argmin()]))
        if copies[-1]:
            candidate.status = Status.LABELLED
        elif candidate.status is Status.NEXT and to_each.min() < SAME_PLACE * usual:
            candidate.status = Status.NEAR_VALID
    return copies


def near_copies(scans: Sequence[Signature], candidates: list[Candidate]) -> list[int | None]:
    """Return for each of the `scans` the position of a candidate that is its near-copy, or None."""
    own = [candidate.signature for candidate in candidates]
    of_scans, of_own = np.split(profiles([*scans, *own]), [len(scans)])
    nearest = scipy.spatial.distance.cdist(of_scans, of_own).argmin(1).tolist()
    return [
        i if scan.is_near_copy(own[i]) else None for scan, i in zip(scans, nearest, strict=True)
    ]


class _Choice:
    """A greedy k-medoids choice, which lowers the sum of squared novelty times uncertainty."""

    def __init__(self, candidates: list[Candidate], labelled: Sequence[Taken]) -> None:
        self.candidates = candidates
        self.chosen: list[Candidate] = []
        self.taken: list[tuple[Signature, Status]] = []  # each with what its copies are called
        self.open = np.ones(len(candidates), bool)
        self.weights = np.array([1 if c.uncertainty is None else c.uncertainty for c in candidates])
        self.nearest = np.zeros(len(candidates), int)
        self.novelty = np.full(len(candidates), np.inf)
        everything = profiles([*(c.signature for c in candidates), *(s for s, _ in labelled)])
        self.profiles = everything[: len(candidates)]
        has_poses = candidates[0].place is not None
        self.places = np.array([c.place for c in candidates]) if has_poses else None
        self.squares = np.square(self.profiles).sum(1)
        self.witnesses = spread(list(range(len(candidates))), MAX_WITNESSES)
        self.to_witnesses = np.array(
            [
                np.square(self._distances(self.profiles[i], candidates[i].place)).astype("f4")
                for i in self.witnesses
            ]
        )
        for scan, profile in zip(labelled, everything[len(candidates) :], strict=True):
            self._take(scan, profile, Status.LABELLED)
        self.worths = self._worths()

    def _distances(self, profile: np.ndarray, place: np.ndarray | None) -> np.ndarray:
        """Return each frame's distance to a scan. One without a place is from another drive."""
        squares = self.squares - 2 * self.profiles @ profile + profile @ profile
        if self.places is not None:
            metres = np.inf if place is None else np.linalg.norm(self.places - place, axis=1)
            squares += np.minimum(metres / OTHER_PLACE, 1) ** 2
        return np.sqrt(squares.clip(0))

    def _take(self, scan: Taken, profile: np.ndarray, copies: Status) -> None:
        distances = self._distances(profile, scan.place)
        self.nearest[distances < self.novelty] = len(self.taken)
        self.novelty = np.minimum(self.novelty, distances)
        self.taken.append((scan.signature, copies))

    def _worths(self) -> np.ndarray:
        """Return for each frame by how much choosing it would lower the sum."""
        now = np.square(self.novelty) if self.taken else self.to_witnesses.max(0)
        own, of_witnesses = self.weights * now, np.zeros(len(now))
        for witness, squares in zip(self.witnesses, self.to_witnesses, strict=True):
            of_witnesses += self.weights[witness] * (now[witness] - squares).clip(0)
        # The gain is estimated on a sample of frames, so use a frame's own gain as a lower bound.
        return np.maximum(own, of_witnesses * len(now) / len(self.witnesses))

    def best(self) -> int | None:
        return int(np.where(self.open, self.worths, -1).argmax()) if self.open.any() else None

    def consider(self, index: int) -> None:
        candidate = self.candidates[index]
        self.open[index] = False
        candidate.novelty = float(self.novelty[index])
        copies = (
            status
            for signature, status in self.taken
            if candidate.signature.is_near_copy(signature)
        )
        candidate.status = next(copies, Status.CHOSEN)
        if candidate.status is Status.CHOSEN:
            self.chosen.append(candidate)
            self._take(
                Taken(candidate.signature, candidate.place), self.profiles[index], Status.NEAR_COPY
            )
            self.worths = self._worths()

    def mark_the_rest(self) -> None:
        for index in np.flatnonzero(self.open):
            candidate = self.candidates[index]
            candidate.novelty, candidate.worth = self.novelty[index], self.worths[index]
            signature, status = self.taken[self.nearest[index]]
            if candidate.signature.is_near_copy(signature):
                candidate.status = status
