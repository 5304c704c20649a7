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

from rangeseg.common.streams import in_threads
from rangeseg.dataset.geometry import distinct, moved, voxel_keys
from rangeseg.dataset.poses.drive import Drive
from rangeseg.dataset.scan import ScanRef
from rangeseg.modules.drive.frame import Frame
from rangeseg.modules.drive.votes import CLASS_BITS, Tally, as_votes
from rangeseg.modules.inference.labeller import Labeller
from rangeseg.modules.inference.predictor import Failures, LabelledScan, Predictor

# So many frames vote before a frame, and so many after it.
WINDOW = 10
# Each grid's voxel, and its offset in voxels. The offsets keep the grids' borders apart.
GRIDS = ((0.5, 0.0), (1.0, 0.25), (1.0, 0.75))
# On the ground the voxels are so many times flatter, which tells a kerb from the road.
GROUND_FLATTENING = 6
# An object of up to this length and height is one thing, and its cells vote together too.
THING_LENGTH, THING_HEIGHT = 8, 2
# These lengths part people and posts from vehicles, and those from walls.
SIZE_BANDS, SIZE_POWER = (1.5, 6), 0.35


class Voter(NamedTuple):
    """A frame of N slots and M cells that the model has labelled. It waits without its scan."""

    number: int
    classes: np.ndarray  # (N,): the model's own
    confidence: np.ndarray  # (N,)
    frame: Frame
    suits: np.ndarray  # (sizes, C): how well each class suits objects of each size
    voxels: list[tuple[np.ndarray, np.ndarray]]  # each grid's keys (V,), and the cells' rows (M,)
    tallies: list[Tally]  # in each grid


class Fused(NamedTuple):
    """A frame of the drive, with the model's own labels and the fused probabilities."""

    number: int
    own: LabelledScan
    frame: Frame
    probabilities: np.ndarray  # (M, C). Their sum lacks the model's doubt.


def _sizes(frame: Frame) -> np.ndarray:
    """Return the band (M,) of the size of each cell's object, and 0 for a cell that is in none."""
    objects = frame.objects
    bands = 1 + 2 * np.digitize(objects.lengths, SIZE_BANDS) + (objects.tops > THING_HEIGHT)
    return np.append(bands, 0)[objects.of_cell]


def _voter(drive: Drive, own: LabelledScan, count: int) -> Voter:
    """Let the points of a frame vote for their classes, of which there are `count`."""
    assert own.confidence is not None
    number, frame = drive.index_of[own.ref], Frame.of(own.cloud, drive.levelling)
    voting = np.flatnonzero(own.confidence[frame.valid])
    classes, confidence = (values[frame.valid][voting] for values in (own.classes, own.confidence))
    pairs, pair_of = distinct((frame.cell_of[voting].astype(np.int64) << CLASS_BITS) + classes)
    cells, classes = np.divmod(pairs, 2**CLASS_BITS)
    # Each cell has one vote, so that a near scan does not drown the others.
    shares, sure = (np.bincount(pair_of, own) / frame.sizes[cells] for own in (None, confidence))
    votes = as_votes(shares, sure)

    xyz = moved(drive.poses[number], frame.xyz.astype(float))
    xyz[2] *= np.where(frame.ground, GROUND_FLATTENING, 1)
    voxels = [distinct(2 * voxel_keys(xyz / size + shift) + frame.ground) for size, shift in GRIDS]
    tallies = [Tally.of(keys, row_of[cells], classes, votes) for keys, row_of in voxels]

    bands = 2 * len(SIZE_BANDS) + 3
    by_size = 1 + np.bincount(_sizes(frame)[cells] * count + classes, shares, bands * count)
    by_size = by_size.reshape(bands, count)
    suits = ((by_size / by_size.sum(0)) ** SIZE_POWER).astype(np.float32)
    # Copies, since torch's own arrays would fragment the network's memory while they wait.
    classes, confidence = own.classes.astype(np.int16), own.confidence.copy()
    return Voter(number, classes, confidence, frame, suits, voxels, tallies)


def _probabilities(voter: Voter, totals: list[Tally]) -> np.ndarray:
    """Return the cells' probabilities (M, C) from the window's votes in each grid.

    A thing's cells share their votes. And a class counts for more in objects of the size to which
    the frame itself mostly gives it, so that a majority of bushes does not swallow the few people.
    """
    frame, objects = voter.frame, voter.frame.objects
    votes = np.zeros((len(frame), voter.suits.shape[1]), np.float32)
    for total, (keys, row_of) in zip(totals, voter.voxels, strict=True):
        votes += total.shares(keys, votes.shape[1]).take(row_of, 0)
    is_thing = (objects.lengths <= THING_LENGTH) & (objects.tops <= THING_HEIGHT)
    in_things = np.flatnonzero(np.append(is_thing, False)[objects.of_cell])
    votes[in_things] = (votes[in_things] + objects.means(votes)[objects.of_cell[in_things]]) / 2

    sure = np.einsum("mc->m", votes) / len(GRIDS)
    votes *= voter.suits.take(_sizes(frame), 0)
    votes *= (sure / (np.einsum("mc->m", votes) + 1e-9))[:, None]
    return votes


class _Window:
    """The votes of the frames that have entered and not yet left."""

    def __init__(self, drive: Drive) -> None:
        self.drive = drive
        self.members: deque[tuple[int, list[Tally]]] = deque()
        self.totals = [Tally.empty() for _ in GRIDS]
        self.changes: list[list[Tally]] = []

    def are_neighbours(self, one: int, other: int) -> bool:
        return abs(one - other) <= WINDOW and self.drive.stretch[one] == self.drive.stretch[other]

    def around(self, number: int) -> Iterator[int]:
        others = range(max(number - WINDOW, 0), min(number + WINDOW + 1, len(self.drive.refs)))
        return (other for other in others if self.are_neighbours(number, other))

    def enter(self, voter: Voter) -> None:
        self.members.append((voter.number, voter.tallies))
        self.changes.append(voter.tallies)

    def fused(self, voter: Voter) -> Fused:
        """Count the votes for a frame. Its neighbours must have entered, and no later frame."""
        while not self.are_neighbours(self.members[0][0], voter.number):
            self.changes.append([tally.negated() for tally in self.members.popleft()[1]])
        for grid, total in enumerate(self.totals):
            self.totals[grid] = total.plus([tallies[grid] for tallies in self.changes])
        self.changes = []
        ref = self.drive.refs[voter.number]
        scan, cloud = self.drive.reader.scan_and_cloud(ref, labelled=False)
        own = LabelledScan(ref, scan, cloud, voter.classes.astype(int), voter.confidence)
        return Fused(voter.number, own, voter.frame, _probabilities(voter, self.totals))


def fuse(
    drive: Drive, labeller: Labeller, wanted: Collection[int], failures: Failures
) -> Iterator[Fused]:
    """Yield the `wanted` frames in the drive's order, labelling only them and their neighbours."""
    window, wanted, count = _Window(drive), set(wanted), labeller.classes.count
    needed = sorted({other for number in wanted for other in window.around(number)})
    alone = labeller.predictor(["confidence"], drive.reader)
    predictions = alone.label([drive.refs[i] for i in needed], failures)
    waiting: deque[Voter] = deque()
    for voter in in_threads(lambda result: _voter(drive, result, count), predictions, threads=1):
        while waiting and not window.are_neighbours(waiting[0].number, voter.number):
            yield window.fused(waiting.popleft())
        window.enter(voter)
        if voter.number in wanted:
            waiting.append(voter)
    while waiting:
        yield window.fused(waiting.popleft())


def _decided(fused: Fused) -> LabelledScan:
    """Give each point that the model has labelled the best class of its cell."""
    own, frame, probabilities = fused.own, fused.frame, fused.probabilities
    assert own.confidence is not None
    best = probabilities.argmax(1)
    confidence = frame.to_points(probabilities[np.arange(len(best)), best], 0)
    voted = (own.confidence > 0) & (confidence > 0)
    classes = np.where(voted, frame.to_points(best, 0), own.classes)
    return own._replace(classes=classes, confidence=np.where(voted, confidence, own.confidence))


def fusing(labeller: Labeller, drive: Drive) -> Predictor:
    """Return a predictor that gives the drive's frames the model's fused labels."""

    def label(refs: Sequence[ScanRef], failures: Failures) -> Iterator[LabelledScan]:
        for fused in fuse(drive, labeller, [drive.index_of[ref] for ref in refs], failures):
            yield fused.own if drive.is_alone(fused.number) else _decided(fused)

    alone = labeller.predictor(["confidence"])
    how = {"post_processing": f"{alone.settings['post_processing']}, fused", "drive": drive.digest}
    return replace(alone, settings=alone.settings | how, label=label, name=f"{labeller}, fused")
