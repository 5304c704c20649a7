"""Choosing frames one by one, so that every frame comes to have a labelled one that is like it.

Always taking the most novel frame would pick oddities, and both ends of one fast drive.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum

import numpy as np
from typing_extensions import Self

from rangeseg.common.streams import spread
from rangeseg.dataset.scan import ScanRef, returns_of

# A coarse range image has pixels of 3 degrees in elevation and 10 in azimuth.
ROWS, COLUMNS = 60, 36
MIN_PIXEL_POINTS = 3
# Between two frames, the upper quartile of those pixels' changes in range is under 0.9% if the
# sensor stands, even while somebody walks past, and about 2% or more if it drives.
SAME_RANGE, SAME_PIXELS = 0.012, 0.75
# Of the usual number. A sweep that was cut off, or a covered sensor, is novel and of no use.
MIN_RETURNS_SHARE = 0.25
# So many evenly spaced frames stand for all, in working out what a frame's labels would be worth.
MAX_SAMPLE = 1024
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


@dataclass(eq=False)
class Candidate:
    """A frame that could be labelled, or that is so already."""

    ref: ScanRef
    ranges: np.ndarray  # (ROWS, COLUMNS): the median log range in each pixel, or NaN if it is empty
    returns: int
    status: Status = Status.NEXT
    uncertainty: float | None = None  # the model's, from 0 to 1
    novelty: float = np.inf  # the distance to the nearest frame that is labelled or chosen before
    # One of `Places.points`, or NaN for a scan whose pose is not known.
    place: np.ndarray = field(default_factory=lambda: np.full(4, np.nan))

    @classmethod
    def of(cls, ref: ScanRef, xyz: np.ndarray, status: Status = Status.NEXT) -> Self:
        """Summarise a scan's points (N, 3) as a coarse image of median log ranges."""
        x, y, z = xyz[returns_of(xyz)].T.astype(np.float64)
        distance = np.sqrt(x * x + y * y + z * z)
        row = (np.arcsin((z / distance).clip(-1, 1)) / np.pi + 0.5) * ROWS
        column = (np.arctan2(y, x) / (2 * np.pi) + 0.5) * COLUMNS
        pixel = row.astype(int).clip(max=ROWS - 1) * COLUMNS + column.astype(int) % COLUMNS

        # One sort orders the pixels and the ranges in each, whose logarithms lie well within 100.
        ordered = np.sort(pixel * 200 + np.log(distance).clip(-99, 99))
        counts = np.bincount(pixel, minlength=ROWS * COLUMNS)
        middles = counts.cumsum() - counts + counts // 2
        filled = np.flatnonzero(counts >= MIN_PIXEL_POINTS)
        ranges = np.full(ROWS * COLUMNS, np.nan, np.float32)
        ranges[filled] = ordered[middles[filled]] - filled * 200
        return cls(ref, ranges.reshape(ROWS, COLUMNS), len(distance), status)

    def is_near_copy(self, other: Self) -> bool:
        """Tell whether both scans were taken at one place, facing one way."""
        changes = np.abs(self.ranges - other.ranges)
        return bool((changes < SAME_RANGE).sum() > SAME_PIXELS * np.isfinite(changes).sum())

    def pass_over(self, reason: Status) -> None:
        """Keep this frame from being chosen. Of several reasons, the first one stays."""
        if self.status is Status.NEXT:
            self.status = reason


def profiles(scans: Sequence[Candidate]) -> np.ndarray:
    """Return a vector (n, values) for each scan, whose distances say how much the scans differ.

    Each row's ranges are sorted, so a robot that turns on the spot sees nothing new.
    """
    ranges = np.stack([scan.ranges for scan in scans])
    ranges = ranges[:, ~np.isnan(ranges).all((0, 2))]
    # What gives no return counts as far away, and no further than that.
    far = np.nanquantile(ranges, 0.99) if ranges.size else 0
    ordered = np.sort(np.fmin(ranges, far), 2).reshape(len(scans), -1).astype(np.float64)
    return ordered / np.sqrt(ordered.shape[1])


def ranked(frames: list[Candidate], labelled: Sequence[Candidate], count: int) -> list[Candidate]:
    """Choose up to `count` of the frames, and return all of them with the chosen ones first.

    This is a greedy k-medoids: each choice lowers the sum of all frames' squared novelty, weighted
    by their uncertainty, the most. The `labelled` scans count as chosen from the start.
    """
    usual = np.quantile([frame.returns for frame in frames], 0.75)
    for frame in frames:
        if frame.returns <= MIN_RETURNS_SHARE * usual:
            frame.pass_over(Status.FEW_POINTS)
    scans = [*frames, *labelled]
    vectors, places = profiles(scans), np.array([scan.place for scan in scans])
    norms = np.square(vectors).sum(1)

    def squared_distances(index: int) -> np.ndarray:
        squares = (norms - 2 * vectors @ vectors[index] + norms[index]).clip(0)
        if np.isfinite(places).any():  # a scan without a place is then from another drive
            squares += np.fmin(np.linalg.norm(places - places[index], axis=1) / OTHER_PLACE, 1) ** 2
        return squares.astype(np.float32)

    def with_status(status: Status) -> list[int]:
        return [index for index, scan in enumerate(scans) if scan.status is status]

    squared_novelty = np.full(len(scans), np.inf, np.float32)
    for index in with_status(Status.LABELLED):
        squared_novelty = np.minimum(squared_novelty, squared_distances(index))
    sample = spread(with_status(Status.NEXT), MAX_SAMPLE)
    from_sample = np.array([squared_distances(index) for index in sample])
    # Without a model, all frames weigh the same.
    weights = np.array([scans[index].uncertainty or 1e-6 for index in sample], np.float32)
    chosen: list[Candidate] = []
    while remaining := with_status(Status.NEXT):
        # Before the first choice the novelty is infinite, and any large value serves.
        before = np.minimum(squared_novelty[sample], from_sample.max())
        gains = weights @ (before[:, None] - from_sample).clip(0)
        remaining.sort(key=lambda index: -gains[index])
        if len(chosen) == count:
            break
        best = scans[remaining[0]]
        best.status, best.novelty = Status.CHOSEN, math.sqrt(squared_novelty[remaining[0]])
        chosen.append(best)
        squared_novelty = np.minimum(squared_novelty, squared_distances(remaining[0]))
        for frame in filter(best.is_near_copy, frames):
            frame.pass_over(Status.NEAR_COPY)
    passed_over = [index for status in list(Status)[2:] for index in with_status(status)]
    others = [index for index in remaining + passed_over if index < len(frames)]
    for index in others:
        frames[index].novelty = math.sqrt(squared_novelty[index])
    return chosen + [frames[index] for index in others]
