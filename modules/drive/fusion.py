"""Fusing each point's prediction with those of the frames around it, as the frames stream past.

Every frame votes in the cubes of some coarse grids. The ground and what stands on it vote apart,
so the road of other frames does not outvote somebody who walks over it. Where an object moves, no
other frame has seen anything, and its own votes decide.
"""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np
import scipy
from typing_extensions import Self

from rangeseg.common.streams import in_threads
from rangeseg.dataset.geometry import KEY_BITS, distinct, moved, sums_by, voxel_keys
from rangeseg.dataset.poses.drive import Drive
from rangeseg.dataset.scan import ScanRef
from rangeseg.modules.drive.frame import Frame, class_prior
from rangeseg.modules.inference.labeller import Labeller
from rangeseg.modules.inference.predictor import Failures, LabelledScan, Predictor

# So many frames vote before a frame, and so many after it.
WINDOW = 10
# Each grid's cube in metres, and its offset in cubes. The offsets keep the grids' borders apart.
GRIDS = ((0.5, 0.0), (1.0, 0.25), (1.0, 0.75))
# On the ground the cubes are so many times flatter, which tells a kerb from the road.
GROUND_FLATTENING = 6
# The voxels of an object of up to this length and height share their votes.
SMALL_LENGTH, SMALL_HEIGHT = 8, 2
# These lengths part people and posts from vehicles, and those from walls.
SIZE_BANDS, SIZE_POWER = (1.5, 6), 0.35
# A tally is a sparse row of votes, by the cube's key followed by so many bits for the class. Its
# votes are whole numbers of steps, so that a frame that leaves takes back exactly what it added.
CLASS_BITS, VOTE_STEPS, TALLY_SHAPE = 11, 2**20, (1, 2**62)


class Ballot(NamedTuple):
    """The votes of a frame of N points and M voxels, which lie in V cubes of the grids."""

    frame: Frame
    classes: np.ndarray  # (N,): the model's, for this frame alone
    confidence: np.ndarray  # (N,)
    cubes: np.ndarray  # (V,): their sorted keys
    cube_of: list[np.ndarray]  # for each grid, the voxels' positions (M,) among those
    tally: "scipy.sparse.csr_array"
    prior: np.ndarray  # (bands, C): how well each class suits objects of each size

    @classmethod
    def of(
        cls, frame: Frame, pose: np.ndarray, classes: np.ndarray, confidence: np.ndarray, count: int
    ) -> Self:
        """Add up a frame's predicted `classes` (N,) as votes in coarse grids of the world.

        The frame lies at `pose` (4, 4), and there are `count` classes. Each voxel has one vote, so
        that a near scan does not drown the others. A point gives its class the share `confidence`
        (N,) of its vote, and the rest to a further column for "unsure".
        """
        shares = frame.shares(classes, count, confidence)
        doubt = frame.shares(0 * classes, 1, (confidence > 0) * (1 - confidence))
        xyz = moved(pose, frame.xyz.astype(float))
        xyz[2] *= np.where(frame.ground, GROUND_FLATTENING, 1)
        cubes, cube_of, tables = np.zeros(0, np.int64), [], []
        for grid, (size, offset) in enumerate(GRIDS):
            keys, rows = distinct(2 * voxel_keys(xyz / size + offset) + frame.ground)
            cube_of.append(rows + len(cubes))
            cubes = np.append(cubes, keys + (grid << (KEY_BITS + 1)))
            tables.append(np.hstack([sums_by(rows, part, len(keys)) for part in (shares, doubt)]))
        table = np.vstack(tables)
        rows, columns = np.divmod(np.flatnonzero(table > 0), count + 1)
        steps = np.ceil(table[rows, columns] * VOTE_STEPS).astype(np.int64)
        entries = steps, (cubes[rows] << CLASS_BITS) + columns, [0, len(steps)]
        tally = scipy.sparse.csr_array(entries, TALLY_SHAPE)
        by_size = sums_by(_size_bands(frame), shares, 2 * len(SIZE_BANDS) + 3)
        prior = class_prior(by_size, SIZE_POWER)
        # Copies, since torch's arrays would fragment the network's memory while they wait.
        return cls(frame, classes.astype(np.int16), confidence.copy(), cubes, cube_of, tally, prior)

    def probabilities(self, total: "scipy.sparse.csr_array") -> np.ndarray:
        """Return each voxel's class probabilities (M, C) from the `total` votes of nearby frames.

        They add up to 1 minus the share of "unsure" votes. They are weighted by a prior on the size
        of the voxel's cluster, so that a majority of bushes does not swallow the few people.
        """
        frame, objects = self.frame, self.frame.objects
        cubes, classes = total.indices >> CLASS_BITS, total.indices & (2**CLASS_BITS - 1)
        rows = np.searchsorted(self.cubes, cubes)
        here = np.flatnonzero(np.append(self.cubes, -1)[rows] == cubes)
        rows, steps = rows[here], total.data[here]
        in_cubes = np.zeros((len(self.cubes), self.prior.shape[1] + 1), np.float32)
        in_cubes[rows, classes[here]] = steps / np.bincount(rows, steps)[rows] / len(GRIDS)
        votes = reduce(np.add, (in_cubes[:, :-1].take(cube_of, 0) for cube_of in self.cube_of))

        is_small = (objects.lengths <= SMALL_LENGTH) & (objects.tops <= SMALL_HEIGHT)
        in_small = np.flatnonzero(np.append(is_small, False)[objects.of_voxel])
        votes[in_small] = (votes[in_small] + objects.means(votes)[objects.of_voxel[in_small]]) / 2

        weighted = votes * self.prior.take(_size_bands(frame), 0)
        scale = np.einsum("mc->m", votes) / (np.einsum("mc->m", weighted) + 1e-9)
        return weighted * scale[:, None]


def _size_bands(frame: Frame) -> np.ndarray:
    """Bin each voxel (M,) by the length and height of its cluster. The ground gets bin 0."""
    objects = frame.objects
    bands = 1 + 2 * np.digitize(objects.lengths, SIZE_BANDS) + (objects.tops > SMALL_HEIGHT)
    return np.append(bands, 0)[objects.of_voxel]


class Fused(NamedTuple):
    """One frame of a drive, with the model's labels for it alone and the fused probabilities."""

    number: int
    alone: LabelledScan
    frame: Frame
    probabilities: np.ndarray  # (M, C)

    def relabelled(
        self, classes: np.ndarray, confidence: np.ndarray, slots: np.ndarray
    ) -> LabelledScan:
        """Return the scan's labels, with those of the masked `slots` (N,) taken from their voxels.

        The voxels have `classes` and `confidence` (M,).
        """
        voxels = self.frame.voxel_of[slots[self.frame.valid]]
        new_classes, new_confidence = self.alone.classes.copy(), np.array(self.alone.confidence)
        slots = slots & self.frame.valid
        new_classes[slots], new_confidence[slots] = classes[voxels], confidence[voxels]
        return self.alone._replace(classes=new_classes, confidence=new_confidence)


def fuse(
    drive: Drive, labeller: Labeller, wanted: Collection[int], failures: Failures
) -> Iterator[Fused]:
    """Yield each `wanted` frame with class probabilities, voted on by the frames around it.

    The model labels those frames and `WINDOW` more on either side, in the drive's order. Scans that
    cannot be read are entered in `failures`.
    """
    members: deque[tuple[int, scipy.sparse.csr_array]] = deque()  # of the window, with tallies
    waiting: deque[tuple[int, Ballot]] = deque()
    total, wanted = scipy.sparse.csr_array(TALLY_SHAPE, dtype=np.int64), set(wanted)

    def vote(result: LabelledScan) -> tuple[int, Ballot]:
        number, cloud = drive.index_of[result.ref], result.cloud
        frame = Frame.of(drive.levelling.points(cloud), cloud.valid.numpy())
        labels = result.classes, np.asarray(result.confidence)
        return number, Ballot.of(frame, drive.poses[number], *labels, labeller.classes.count)

    def count(number: int, ballot: Ballot) -> Fused:
        nonlocal total
        while members[0][0] not in drive.around(number, WINDOW):
            total -= members.popleft()[1]
        ref = drive.refs[number]
        scan, cloud = drive.reader.scan_and_cloud(ref, labelled=False)
        alone = LabelledScan(ref, scan, cloud, ballot.classes.astype(int), ballot.confidence)
        return Fused(number, alone, ballot.frame, ballot.probabilities(total))

    needed = sorted({other for number in wanted for other in drive.around(number, WINDOW)})
    predictor = labeller.predictor(["confidence"], drive.reader)
    results = predictor.label([drive.refs[number] for number in needed], failures)
    for number, ballot in in_threads(vote, results, threads=1):
        while waiting and number not in drive.around(waiting[0][0], WINDOW):
            yield count(*waiting.popleft())
        members.append((number, ballot.tally))
        total += ballot.tally
        if number in wanted:
            waiting.append((number, ballot))
    yield from (count(*last) for last in waiting)


def fusing(labeller: Labeller, drive: Drive) -> Predictor:
    """Return a predictor that labels each frame by the model's votes over nearby frames."""

    def label(refs: Sequence[ScanRef], failures: Failures) -> Iterator[LabelledScan]:
        for fused in fuse(drive, labeller, [drive.index_of[ref] for ref in refs], failures):
            best = fused.probabilities.argmax(1)
            confidence = fused.probabilities[np.arange(len(best)), best]
            voted = (np.asarray(fused.alone.confidence) > 0) & (not drive.is_alone(fused.number))
            yield fused.relabelled(best, confidence, voted)

    alone = labeller.predictor(["confidence"])
    how = {"post_processing": f"{alone.settings['post_processing']}, fused", "drive": drive.digest}
    return replace(alone, settings=alone.settings | how, label=label, name=f"{labeller}, fused")
