"""Labelling every frame of a drive from its labelled frames, and from a model if there is one."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import lru_cache

import numpy as np

from rangeseg.common.streams import progress
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.poses.alignment import Landmarks, fit_of
from rangeseg.dataset.poses.drive import Drive
from rangeseg.dataset.scan import ScanRef
from rangeseg.modules.drive.carrying import (
    HEIGHT_POWER,
    LabelledFrame,
    Source,
    carried,
    height_bands,
)
from rangeseg.modules.drive.frame import Frame, class_prior
from rangeseg.modules.drive.fusion import Fused, fuse
from rangeseg.modules.drive.quality import CARRIED, DOUBT, MODEL, NO_LABEL, Decision, Quality
from rangeseg.modules.drive.tracking import Followed, View, follow
from rangeseg.modules.inference.labeller import Labeller
from rangeseg.modules.inference.predictor import Failures, LabelledScan, read_ahead

# Labels are carried along so many metres of the path. Beyond that, the poses may have drifted.
MAX_PATH = 80
# Up to two more labelled frames count if they are this near, as on a second visit.
MAX_OTHERS, OTHERS_DISTANCE = 2, 20
# This bounds the time that tracking takes where the sensor stands still.
MAX_FOLLOWED_FRAMES = 300
# In the place of a model, this weight goes to no class.
DOUBT_WITHOUT_MODEL = 0.6
MIN_CONFIDENCE_WITHOUT_MODEL = 0.5


def decide(
    frame: Frame, from_labels: np.ndarray, from_model: np.ndarray, by_height: np.ndarray, void: int
) -> Decision:
    """Choose each voxel's class by adding the labelled frames' votes to the model's.

    Both are (M, C), but the model may know only the first classes, and without one `from_model` is
    (M, 0). The sum is weighted by a prior on height, from the counts `by_height` (bands, C). A
    voxel with too few votes gets the class `void`.
    """
    has_model, weights = bool(from_model.shape[1]), from_labels.copy()
    weights[:, : from_model.shape[1]] += from_model
    totals, doubt = weights.sum(1), 1 - from_model.sum(1) if has_model else DOUBT_WITHOUT_MODEL
    weights *= class_prior(by_height, HEIGHT_POWER)[height_bands(frame)]
    voxels, best = np.arange(len(weights)), weights.argmax(1)
    share = weights[voxels, best] / np.maximum(weights.sum(1), 1e-12)
    confidence = (share * totals / (totals + doubt + DOUBT)).astype(np.float32)

    support = from_labels[voxels, best]
    origin = np.where(has_model & (support < 1), MODEL, CARRIED)
    unlabelled = (totals == 0) if has_model else confidence < MIN_CONFIDENCE_WITHOUT_MODEL
    best[unlabelled], confidence[unlabelled], origin[unlabelled] = void, 0, NO_LABEL
    return Decision(best, confidence, origin, support)


def sources_for(
    drive: Drive, number: int, labelled: Sequence[int], clouds_fit: Callable[[int], bool]
) -> list[int]:
    """Choose which of the sorted `labelled` frames carry their labels to frame `number`.

    They are the two before and after it on the path, and others at the same place. Of those that
    are far along the path, `clouds_fit` must confirm that the poses have not drifted.
    """
    others = [i for i in labelled if i != number and drive.segment[i] == drive.segment[number]]
    on_path = [i for i in others if abs(drive.travelled[i] - drive.travelled[number]) <= MAX_PATH]
    chosen = [i for i in on_path if i < number][-1:] + [i for i in on_path if i > number][:1]
    distances = np.linalg.norm(drive.places - drive.places[number], axis=1)
    near = [i for i in others if i not in chosen and distances[i] <= OTHERS_DISTANCE]
    nearest = sorted(near, key=lambda i: distances[i])[:MAX_OTHERS]
    return chosen + [i for i in nearest if i in on_path or clouds_fit(i)]


class Propagation:
    """Labels a drive's frames, and keeps count for an estimate of their `quality`."""

    def __init__(
        self,
        drive: Drive,
        classes: ClassMap,
        labelled: Collection[int],
        truth_of: Callable[[int], np.ndarray],
        labeller: Labeller | None = None,
        learnt: Collection[int] = (),
    ) -> None:
        """Prepare to carry labels from the frames whose numbers are in `labelled`.

        `truth_of` reads such a frame's classes (N,). The `labeller`'s classes must be the first of
        `classes`, and it was trained on the frames in `learnt`.
        """
        self.drive, self.classes, self.labeller = drive, classes, labeller
        self.labelled, self.truth_of, self.learnt = sorted(labelled), truth_of, learnt
        self.quality = Quality(len(drive.refs))
        self._counted: set[int] = set()
        self._labelled = lru_cache(MAX_OTHERS + 3)(self._read_labelled)
        self._followed = lru_cache(4 * MAX_OTHERS + 4)(self._follow)
        numbers = progress(self.labelled, len(self.labelled), "reading the labelled frames")
        self._by_height = {number: self._labelled(number).by_height for number in numbers}
        self._all_by_height = np.sum(list(self._by_height.values()), 0, float)

    def label(self, refs: Sequence[ScanRef], failures: Failures) -> Iterator[LabelledScan]:
        """Label these frames from the nearby labelled ones, and from the model if there is one.

        A frame that has true labels keeps them, with confidence 1.
        """
        wanted = {self.drive.index_of[ref] for ref in refs}
        for fused in self._frames(wanted | (set(self.labelled) - self._counted), failures):
            number, result, frame, _ = fused
            # `_decide` draws on the other labelled frames only, so a labelled frame tests it.
            decision, is_new = self._decide(fused), number not in self._counted
            self._counted.add(number)
            if number in self._by_height:
                truth = self.truth_of(number)
                known = np.isin(truth, self.classes.scored).astype(np.float32)
                if is_new:
                    shares = frame.shares(truth, self.classes.count, known)
                    self.quality.check(frame, decision, shares, learnt=number in self.learnt)
                result = result._replace(classes=truth, confidence=known)
            else:
                if is_new:
                    self.quality.note(number, frame, decision)
                if self.drive.is_alone(number):
                    result = result._replace(confidence=np.asarray(result.confidence) / (1 + DOUBT))
                else:
                    result = fused.relabelled(decision.classes, decision.confidence, frame.valid)
            if number in wanted:
                yield result

    def _frames(self, numbers: Collection[int], failures: Failures) -> Iterator[Fused]:
        """Yield these frames as voxels, with the model's fused probabilities if there is one."""
        if self.labeller:
            return fuse(self.drive, self.labeller, numbers, failures)
        return read_ahead(self._read, [self.drive.refs[i] for i in sorted(numbers)], failures)

    def _read(self, ref: ScanRef) -> Fused:
        """Read a frame of the drive, with no label for any point."""
        scan, cloud = self.drive.reader.scan_and_cloud(ref, labelled=False)
        void = np.full(len(scan), self.classes.void)
        unlabelled = LabelledScan(ref, scan, cloud, void, np.zeros(len(scan), np.float32))
        frame = Frame.of(self.drive.levelling.points(cloud), cloud.valid.numpy())
        return Fused(self.drive.index_of[ref], unlabelled, frame, np.zeros((len(frame), 0)))

    def _decide(self, fused: Fused) -> Decision:
        """Choose the class of each of a frame's voxels, by the model and other labelled frames."""
        drive, number, frame = self.drive, fused.number, fused.frame

        def clouds_fit(other: int) -> bool:
            landmarks = Landmarks(self._labelled(other).frame.xyz), Landmarks(frame.xyz)
            return fit_of(*landmarks, drive.between(other, number)).holds

        sources = [
            Source(self._labelled(i), drive.between(i, number), self._followed(i, number > i))
            for i in sources_for(drive, number, self.labelled, clouds_fit)
        ]
        by_height = self._all_by_height - self._by_height.get(number, 0)
        from_labels = carried(number, frame, sources, self.classes.count)
        return decide(frame, from_labels, fused.probabilities, by_height, self.classes.void)

    def _read_labelled(self, number: int) -> LabelledFrame:
        frame, truth = self._read(self.drive.refs[number]).frame, self.truth_of(number)
        known = np.isin(truth, self.classes.scored)
        return LabelledFrame(number, frame, frame.shares(truth, self.classes.count, known))

    def _follow(self, start: int, forwards: bool) -> Followed:
        """Track the objects of the labelled frame `start`, at most up to the next labelled one."""
        drive, source = self.drive, self._labelled(start)
        around = drive.around(start, MAX_FOLLOWED_FRAMES)
        numbers = range(start + 1, around.stop) if forwards else range(around.start, start)[::-1]

        def later() -> Iterator[View]:
            for number in numbers:
                if abs(drive.travelled[number] - drive.travelled[start]) > MAX_PATH:
                    return
                frame = self._read(drive.refs[number]).frame
                yield View(number, frame, drive.poses[number])
                if number in self._by_height:
                    return

        return follow(View(start, source.frame, drive.poses[start]), later())
