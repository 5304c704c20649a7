"""Labelling every frame of a drive from its labelled frames, and from a model if there is one."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache, lru_cache

import numpy as np

from rangeseg.common.streams import progress
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.poses.alignment import Landmarks, fit_of
from rangeseg.dataset.poses.drive import Drive
from rangeseg.dataset.scan import ScanRef
from rangeseg.modules.drive.carrying import (
    LabelledFrame,
    Source,
    carried,
    height_bands,
    likelihoods,
    true_shares,
)
from rangeseg.modules.drive.frame import Frame
from rangeseg.modules.drive.fusion import Fused, fuse
from rangeseg.modules.drive.quality import DOUBT, NO_EVIDENCE, Decision, Quality, evidence_of
from rangeseg.modules.drive.tracking import Followed, View, follow
from rangeseg.modules.inference.labeller import Labeller
from rangeseg.modules.inference.predictor import Failures, LabelledScan, read_ahead

# Labels are carried along so many metres of the path. Beyond that, the poses may have drifted.
MAX_PATH = 80
# Up to two more labelled frames count if they are this near, and if their clouds fit.
MAX_OTHERS, OTHERS_DISTANCE = 2, 20
MAX_FOLLOWED_FRAMES = 300
# In the place of a model, this weight goes to no class.
DOUBT_WITHOUT_MODEL = 0.6
MIN_CONFIDENCE_WITHOUT_MODEL = 0.5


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
        """Take the `labelled` frames' numbers, and a function that reads one's classes (N,).

        The `labeller` must have the first of the `classes`. It was trained on the `learnt` frames.
        """
        self.drive, self.classes, self.labeller = drive, classes, labeller
        self.labelled, self.truth_of, self.learnt = sorted(labelled), truth_of, learnt
        self.quality = Quality(len(drive.refs))
        self._counted: set[int] = set()
        self._labelled = lru_cache(MAX_OTHERS + 3)(self._read_labelled)
        self._followed = lru_cache(4 * MAX_OTHERS + 4)(self._follow)
        numbers = progress(self.labelled, len(self.labelled), "reading the labelled frames")
        self._by_height = {number: self._labelled(number).by_height() for number in numbers}
        self._all_by_height = np.sum(list(self._by_height.values()), 0, float)

    def label(self, refs: Sequence[ScanRef], failures: Failures) -> Iterator[LabelledScan]:
        """Yield the labels of these frames. A labelled one gets its own, with a confidence of 1."""
        wanted = {self.drive.index_of[ref] for ref in refs}
        unchecked = set(self.labelled) - self._counted
        for fused in self._frames(wanted | unchecked, failures):
            number, own, frame = fused.number, fused.own, fused.frame
            is_new = number not in self._counted
            self._counted.add(number)
            if number in self._by_height:
                truth = self.truth_of(number)
                if is_new:
                    # `_decide` draws on the other labelled frames only, so this tests it.
                    shares, learnt = true_shares(frame, truth, self.classes), number in self.learnt
                    self.quality.check(frame, self._decide(fused), shares, learnt=learnt)
                known = np.isin(truth, self.classes.scored)
                result = own._replace(classes=truth, confidence=known.astype(np.float32))
            else:
                decision = self._decide(fused)
                if is_new:
                    self.quality.note(number, frame, decision)
                result = self._on_points(fused, decision)
            if number in wanted:
                yield result

    def _frames(self, numbers: Collection[int], failures: Failures) -> Iterator[Fused]:
        """Yield the frames with the model's fused probabilities, or without a model with none."""
        drive = self.drive
        if self.labeller:
            return fuse(drive, self.labeller, numbers, failures)

        def read(ref: ScanRef) -> Fused:
            scan, cloud = drive.reader.scan_and_cloud(ref, labelled=False)
            void = np.full(len(scan), self.classes.void)
            unlabelled = LabelledScan(ref, scan, cloud, void, np.zeros(len(scan), np.float32))
            frame = Frame.of(cloud, drive.levelling)
            return Fused(drive.index_of[ref], unlabelled, frame, np.zeros((len(frame), 0)))

        return read_ahead(read, [drive.refs[number] for number in sorted(numbers)], failures)

    def _decide(self, fused: Fused) -> Decision:
        """Weigh the other labelled frames' evidence against the model's, for each cell."""
        number, frame = fused.number, fused.frame
        sources = [
            Source(
                self._labelled(own),
                self.drive.between(own, number),
                self._followed(own, number > own),
            )
            for own in self._sources_for(number, frame)
        ]
        from_labels = carried(number, frame, sources, self.classes.count)
        of_model = fused.probabilities
        doubt = 1 - of_model.sum(1) if self.labeller else DOUBT_WITHOUT_MODEL
        weights = from_labels.copy()
        weights[:, : of_model.shape[1]] += of_model
        totals = weights.sum(1)
        if sources:
            by_height = self._all_by_height - self._by_height.get(number, 0)
            weights *= likelihoods(by_height).astype(np.float32)[height_bands(frame)]
        cells, best = np.arange(len(frame)), weights.argmax(1)
        share = weights[cells, best] / np.maximum(weights.sum(1), 1e-12)
        confidence = (share * totals / (totals + doubt + DOUBT)).astype(np.float32)

        evidence = evidence_of(from_labels[cells, best], has_model=bool(self.labeller))
        unlabelled = (totals == 0) if self.labeller else confidence < MIN_CONFIDENCE_WITHOUT_MODEL
        evidence[unlabelled] = NO_EVIDENCE
        best[unlabelled], confidence[unlabelled] = self.classes.void, 0
        return Decision(best, confidence, evidence)

    def _on_points(self, fused: Fused, decision: Decision) -> LabelledScan:
        own, frame = fused.own, fused.frame
        classes = frame.to_points(decision.classes, self.classes.void)
        confidence = frame.to_points(decision.confidence, 0)
        if self.labeller:
            assert own.confidence is not None
            if self.drive.is_alone(fused.number):
                classes[:], confidence[:] = self.classes.void, 0
            # A lone point's doubtful vote may come to nothing. It keeps the model's label too.
            undecided = (confidence == 0) & (own.confidence > 0)
            classes[undecided] = own.classes[undecided]
            confidence[undecided] = own.confidence[undecided] / (1 + DOUBT)
        return own._replace(classes=classes, confidence=confidence)

    def _sources_for(self, number: int, frame: Frame) -> list[int]:
        """Return the labelled frames before and after a frame, and others at the same place."""
        drive = self.drive
        others = np.array([own for own in self.labelled if own != number], int)
        others = others[drive.stretch[others] == drive.stretch[number]]
        on_path = np.abs(drive.travelled[others] - drive.travelled[number]) <= MAX_PATH
        after = bisect_left(others.tolist(), number)
        chosen = [i for i in (after - 1, after) if 0 <= i < len(others) and on_path[i]]

        distances = np.linalg.norm(drive.places[others] - drive.places[number], axis=1)
        distances[chosen] = np.inf
        landmarks = cache(lambda: Landmarks(frame.xyz))
        for i in np.argsort(distances, kind="stable")[:MAX_OTHERS].tolist():
            own = int(others[i])
            if distances[i] <= OTHERS_DISTANCE and (
                on_path[i]
                or fit_of(
                    self._labelled(own).landmarks, landmarks(), drive.between(own, number)
                ).holds
            ):
                chosen.append(i)
        return others[chosen].tolist()

    def _frame(self, number: int) -> Frame:
        cloud = self.drive.reader.cloud(self.drive.refs[number], labelled=False)
        return Frame.of(cloud, self.drive.levelling)

    def _read_labelled(self, number: int) -> LabelledFrame:
        return LabelledFrame(number, self._frame(number), self.truth_of(number), self.classes)

    def _follow(self, number: int, forwards: bool) -> Followed:
        """Follow a labelled frame's objects, at most as far as the next labelled frame."""
        drive, source, step = self.drive, self._labelled(number), 1 if forwards else -1

        def later() -> Iterator[View]:
            for own in range(number + step, len(drive.refs) if forwards else -1, step):
                too_far = abs(drive.travelled[own] - drive.travelled[number]) > MAX_PATH
                too_late = abs(own - number) > MAX_FOLLOWED_FRAMES
                if drive.stretch[own] != drive.stretch[number] or too_far or too_late:
                    return
                yield View(own, self._frame(own), drive.poses[own])
                if own in self._by_height:
                    return

        return follow(View(number, source.frame, drive.poses[number]), source.objects, later())
