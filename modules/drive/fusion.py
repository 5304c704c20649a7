"""Fusing each point's prediction with those of the frames around it, as the frames stream past.

Every frame votes in the voxels that its points lie in. The ground and what stands on it vote
apart, so the road of other frames does not outvote somebody who walks over it. Where an object
moves, no other frame has seen anything, and its own votes decide.
"""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rangeseg.dataset.scan import ScanRef
from rangeseg.modules.drive.drive import Drive
from rangeseg.modules.drive.frame import Frame
from rangeseg.modules.drive.geometry import moved, voxel_keys
from rangeseg.modules.inference.labeller import Labeller
from rangeseg.modules.inference.predictor import Failures, Finished, Predictor

# So many frames vote before a frame, and so many after it.
WINDOW = 10
# Each grid's voxel, and its offset in voxels. The offsets keep the grids' borders apart.
GRIDS = ((0.5, 0.0), (1.0, 0.25), (1.0, 0.75))
# On the ground the voxels are so many times flatter, which tells a kerb from the road.
GROUND_FLATTENING = 6
# Votes are whole multiples of this, so that taking one back leaves no rounding error.
VOTE_STEP = 2**-10
CLASS_BITS = 11
# An object of up to this length and height is one thing, and its cells vote together too.
THING_LENGTH, THING_HEIGHT = 8, 2
# The lengths that part people and posts from vehicles, and those from walls.
SIZE_BANDS, SIZE_POWER = (1.5, 6), 0.35


class Ballot(NamedTuple):
    """One frame's votes in one grid, as sorted keys (voxel and class) with whole numbers."""

    keys: np.ndarray
    votes: np.ndarray

    def plus(self, others: Sequence["Ballot"]) -> "Ballot":
        keys, votes = (np.concatenate(parts) for parts in zip(self, *others, strict=True))
        return _added(keys, votes)

    def negated(self) -> "Ballot":
        return Ballot(self.keys, -self.votes)

    def shares(self, voxels: np.ndarray, columns: int) -> np.ndarray:
        """Return each class's share (V, columns) of the votes in the sorted `voxels` (V,)."""
        rows = np.searchsorted(voxels, self.keys >> CLASS_BITS).clip(max=len(voxels) - 1)
        own = np.flatnonzero(voxels[rows] == self.keys >> CLASS_BITS)
        rows, votes = rows[own], self.votes[own]
        shares = np.zeros((len(voxels), columns), np.float32)
        shares[rows, self.keys[own] % 2**CLASS_BITS] = votes / np.bincount(rows, votes)[rows]
        return shares


def _added(keys: np.ndarray, votes: np.ndarray) -> Ballot:
    """Add up the votes that have the same key, and drop those that come to nothing."""
    order = np.argsort(keys, kind="stable")  # which is quick on runs that are sorted already
    keys = keys[order]
    starts = np.flatnonzero(np.diff(keys, prepend=-1))
    totals = np.add.reduceat(votes[order], starts)
    return Ballot(keys[starts][totals != 0], totals[totals != 0])


class Voter(NamedTuple):
    """A frame that the model has labelled, with its votes in each grid."""

    number: int
    own: Finished
    frame: Frame
    voxels: list[tuple[np.ndarray, np.ndarray]]  # the sorted keys (V,), and each cell's row (M,)
    ballots: list[Ballot]


class Fused(NamedTuple):
    """A frame of the drive, with the model's own labels and the fused probabilities."""

    number: int
    own: Finished
    frame: Frame
    # (M, C + 1) for the frame's cells. The last column is the doubt, which goes to no class.
    probabilities: np.ndarray


def _voter(number: int, own: Finished, frame: Frame, pose: np.ndarray, doubt: int) -> Voter:
    """Let each point vote for its class by its confidence, and for `doubt` by the rest."""
    assert own.confidence is not None
    confidence = own.confidence[frame.valid]
    # Each cell has one vote, so that a near scan does not drown the others.
    weights = 1 / (frame.sizes * VOTE_STEP)
    # Most cells have one class, so their points' votes are added up before the grids take them.
    by_cell = np.bincount(frame.cell_of, confidence > 0, len(frame))
    keys = (frame.cell_of.astype(np.int64) << CLASS_BITS) + own.classes[frame.valid]
    keys, sums = _added(keys, confidence)
    cells, classes = keys >> CLASS_BITS, keys % 2**CLASS_BITS
    unsure = by_cell - np.bincount(cells, sums, len(frame))
    cells, classes = np.r_[cells, : len(frame)], np.r_[classes, np.full(len(frame), doubt)]
    votes = np.round(np.r_[sums, unsure] * weights[cells]).astype(np.int64)

    xyz = moved(pose, frame.xyz.astype(float))
    xyz[2] *= np.where(frame.ground, GROUND_FLATTENING, 1)
    voxels, ballots = [], []
    for size, offset in GRIDS:
        of_cell = 2 * voxel_keys(xyz / size + offset) + frame.ground
        voxels.append(np.unique(of_cell, return_inverse=True))
        ballots.append(_added((of_cell[cells] << CLASS_BITS) + classes, votes))
    return Voter(number, own, frame, voxels, ballots)


def _by_objects(votes: np.ndarray, frame: Frame, own: np.ndarray) -> np.ndarray:
    """Turn the cells' votes (M, C + 1) into probabilities, with regard to their objects.

    A thing's cells share their votes. And a class counts for more in objects of the size to which
    the frame's `own` classes (N,) mostly give it, so that a majority of bushes does not swallow
    the few people.
    """
    objects, columns = frame.objects, votes.shape[1]
    is_tall = objects.tops > THING_HEIGHT
    means = objects.means(votes)
    means[:-1][is_tall | (objects.lengths > THING_LENGTH)] = 0
    votes += means.take(objects.of_cell, 0)

    sizes = 2 * len(SIZE_BANDS) + 3  # with one for the cells that are in no object
    size_of = np.append(1 + 2 * np.digitize(objects.lengths, SIZE_BANDS) + is_tall, 0)
    size_of = size_of[objects.of_cell]
    places = size_of[frame.cell_of] * columns + own[frame.valid]
    counts = 1 + np.bincount(places, 1 / frame.sizes[frame.cell_of], sizes * columns).reshape(
        sizes, -1
    )
    suits = ((counts / counts.sum(0)) ** SIZE_POWER).astype(np.float32)

    total, doubt = np.einsum("mc->m", votes) + 1e-9, votes[:, -1].copy()
    suits[:, -1] = 0
    votes *= suits.take(size_of, 0)
    votes *= ((1 - doubt / total) / (np.einsum("mc->m", votes) + 1e-9))[:, None]
    votes[:, -1] = doubt / total
    return votes


class _Window:
    """The votes of the frames that have entered and not yet left."""

    def __init__(self, drive: Drive, columns: int) -> None:
        self.drive, self.columns = drive, columns
        self.members: deque[tuple[int, list[Ballot]]] = deque()
        self.totals = [Ballot(*np.zeros((2, 0), np.int64)) for _ in GRIDS]
        self.changes: list[list[Ballot]] = []

    def are_neighbours(self, one: int, other: int) -> bool:
        return abs(one - other) <= WINDOW and self.drive.stretch[one] == self.drive.stretch[other]

    def enter(self, voter: Voter) -> None:
        self.members.append((voter.number, voter.ballots))
        self.changes.append(voter.ballots)

    def fused(self, voter: Voter) -> Fused:
        """Count the votes for a frame. Its neighbours must have entered, and no later frame."""
        while not self.are_neighbours(self.members[0][0], voter.number):
            self.changes.append([ballot.negated() for ballot in self.members.popleft()[1]])
        for grid, total in enumerate(self.totals):
            self.totals[grid] = total.plus([ballots[grid] for ballots in self.changes])
        self.changes = []

        frame = voter.frame
        shares = np.zeros((len(frame), self.columns), np.float32)
        if len(frame):
            for total, (keys, row_of) in zip(self.totals, voter.voxels, strict=True):
                shares += total.shares(keys, self.columns).take(row_of, 0)
            shares = _by_objects(shares, frame, voter.own.classes)
        return Fused(voter.number, voter.own, frame, shares)


def fuse(
    drive: Drive, labeller: Labeller, wanted: Collection[int], failures: Failures
) -> Iterator[Fused]:
    """Yield the `wanted` frames in the drive's order, labelling only them and their neighbours."""
    window, wanted = _Window(drive, labeller.classes.count + 1), set(wanted)
    around = {
        i + step
        for i in wanted
        for step in range(-WINDOW, WINDOW + 1)
        if 0 <= i + step < len(drive.refs) and window.are_neighbours(i, i + step)
    }
    refs = [drive.refs[number] for number in sorted(around)]
    waiting: deque[Voter] = deque()
    for done in labeller.label_all(refs, drive.reader, failures=failures):
        number, frame = drive.index_of[done.ref], Frame.of(done.cloud, drive.levelling)
        own = Finished.of(done, with_confidence=True)
        voter = _voter(number, own, frame, drive.poses[number], labeller.classes.count)
        while waiting and not window.are_neighbours(waiting[0].number, number):
            yield window.fused(waiting.popleft())
        window.enter(voter)
        if number in wanted:
            waiting.append(voter)
    while waiting:
        yield window.fused(waiting.popleft())


def _decided(fused: Fused) -> Finished:
    """Give each point that the model has labelled the best class of its cell."""
    own, frame, probabilities = fused.own, fused.frame, fused.probabilities
    assert own.confidence is not None
    best = probabilities[:, :-1].argmax(1)
    confidence = frame.to_points(probabilities[np.arange(len(best)), best], 0)
    voted = (own.confidence > 0) & (confidence > 0)
    classes = np.where(voted, frame.to_points(best, 0), own.classes)
    return own._replace(classes=classes, confidence=np.where(voted, confidence, own.confidence))


def fusing(labeller: Labeller, drive: Drive) -> Predictor:
    """Return a predictor that gives the drive's frames the model's fused labels."""
    labeller.require_confidence()

    def label(refs: Sequence[ScanRef], failures: Failures) -> Iterator[Finished]:
        for fused in fuse(drive, labeller, [drive.index_of[ref] for ref in refs], failures):
            yield fused.own if drive.is_alone(fused.number) else _decided(fused)

    alone = Predictor.of(labeller, with_confidence=True)
    how = {"post_processing": f"{alone.settings['post_processing']}, fused", "drive": drive.digest}
    return replace(alone, settings=alone.settings | how, label=label, name=f"{labeller}, fused")
