"""Labelling every frame of a drive from its labelled frames, and from a model if there is one."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import lru_cache

import numpy as np

from rangeseg.common.streams import progress
from rangeseg.config.data import NO_LABEL
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.poses.alignment import Landmarks, fit_of, fixes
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
from rangeseg.modules.drive.quality import CARRIED, DOUBT, MODEL, NOTHING, Decision, Quality
from rangeseg.modules.drive.tracking import Followed, View, follow
from rangeseg.modules.inference.labeller import Labeller
from rangeseg.modules.inference.predictor import Failures, LabelledScan, read_ahead

# Labels are carried along so many metres of the path. Beyond that, the poses may have drifted.
MAX_PATH = 80
# Up to two more labelled frames count if they are this near, as on a second visit.
MAX_OTHERS, OTHERS_DISTANCE = 2, 20
# This bounds the time that tracking takes where the sensor stands still.
MAX_FOLLOWED_FRAMES = 300
# A frame is partly labelled if more than the first share of its points have a blank id, which whole
# frames also give to what nobody could tell, or if more than the second have no id at all.
MAX_BLANK, MAX_MISSING = 0.15, 0.01
NEARLY_AS_MUCH = 0.6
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
    best[unlabelled], confidence[unlabelled], origin[unlabelled] = void, 0, NOTHING
    return Decision(best, confidence, origin, support)


def covers(one: float, other: float) -> bool:
    """Tell whether a frame with the share `one` of its points labelled can stand in for another."""
    return one >= NEARLY_AS_MUCH * other


def sources_for(
    drive: Drive, number: int, coverage: Mapping[int, float], clouds_fit: Callable[[int], bool]
) -> list[int]:
    """Choose which labelled frames carry their labels to frame `number`.

    `coverage` has each one's share of labelled points, in the drive's order. Chosen are the next
    one in each direction, any beyond it that has much more labelled, and others at the same place.
    Of those that are far along the path, `clouds_fit` must confirm that the poses have not drifted.
    """
    others = [i for i in coverage if i != number and drive.segment[i] == drive.segment[number]]
    on_path = [i for i in others if abs(drive.travelled[i] - drive.travelled[number]) <= MAX_PATH]
    chosen: list[int] = []
    for outwards in ([i for i in on_path if i < number][::-1], [i for i in on_path if i > number]):
        most = -1.0
        for i in outwards:
            if not covers(most, coverage[i]):
                chosen, most = [*chosen, i], coverage[i]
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
        ids_of: Callable[[int], np.ndarray],
        blank_ids: Collection[int] = (),
        labeller: Labeller | None = None,
        learnt: Collection[int] = (),
    ) -> None:
        """Prepare to carry labels from the frames whose numbers are in `labelled`.

        `ids_of` reads such a frame's ids (N,), among which the `blank_ids` mean no label. The
        `labeller`'s classes must be the first of `classes`. It was trained on the frames `learnt`.
        """
        self.drive, self.classes, self.labeller = drive, classes, labeller
        self.ids_of, self.blank_ids, self.learnt = ids_of, [*blank_ids, NO_LABEL], learnt
        self.quality = Quality(len(drive.refs))
        self._counted: set[int] = set()
        self._labelled = lru_cache(MAX_OTHERS + 9)(self._read_labelled)
        self._followed = lru_cache(4 * MAX_OTHERS + 12)(self._follow)
        self._by_height, self._coverage = {}, {}
        self.whole: list[int] = []  # the frames that have no points to fill in
        for number in progress(sorted(labelled), len(labelled), "reading the labelled frames"):
            source = self._labelled(number)
            ids = ids_of(number)[source.frame.valid]
            self._by_height[number] = source.by_height
            self._coverage[number] = float(self._truth(ids)[1].sum()) / max(len(ids), 1)
            blank, missing = np.isin(ids, self.blank_ids).sum(), (ids == NO_LABEL).sum()
            if blank <= MAX_BLANK * len(ids) and missing <= MAX_MISSING * len(ids):
                self.whole.append(number)
        self.quality.is_partial = not self.whole
        self._all_by_height = np.sum(list(self._by_height.values()), 0, float)

    def _truth(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the classes (N,) of a frame's ids, and 1 or 0 (N,) for whether each is scored."""
        truth = self.classes.to_classes(ids, "a labelled frame")
        return truth, np.isin(truth, self.classes.scored).astype(np.float32)

    def label(self, refs: Sequence[ScanRef], failures: Failures) -> Iterator[LabelledScan]:
        """Label these frames from the nearby labelled ones, and from the model if there is one.

        A point that has a true label keeps it, with confidence 1.
        """
        wanted = {self.drive.index_of[ref] for ref in refs}
        for fused in self._frames(wanted | (self._coverage.keys() - self._counted), failures):
            number, result, frame, _ = fused
            is_new, checked = number not in self._counted, np.full(len(result.scan), -1)
            self._counted.add(number)
            if number not in self.whole:
                decision = self._decide(fused, with_itself=number in self._coverage)
                if is_new:
                    self.quality.note(number, frame, decision)
                if self.drive.is_alone(number) and number not in self._coverage:
                    result = result._replace(confidence=np.asarray(result.confidence) / (1 + DOUBT))
                else:
                    result = fused.relabelled(decision.classes, decision.confidence, frame.valid)
            if number in self._coverage:
                truth, known = self._truth(ids := self.ids_of(number).astype(int))
                # Its labels from the other frames test the method, but only a whole frame fully.
                if is_new and (number in self.whole or not self.whole):
                    shares = frame.shares(truth, self.classes.count, known)
                    from_others = self._decide(fused)
                    self.quality.check(frame, from_others, shares, learnt=number in self.learnt)
                stays = ~np.isin(ids, self.blank_ids) | (number in self.whole)
                checked = np.where(stays, ids, -1)
                result = result._replace(
                    classes=np.where(stays, truth, result.classes),
                    confidence=np.where(stays, known, np.asarray(result.confidence)),
                )
            if number in wanted:
                yield result._replace(checked=checked)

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

    def _decide(self, fused: Fused, *, with_itself: bool = False) -> Decision:
        """Choose the class of each of a frame's voxels, by the model and the labelled frames."""
        drive, number, frame = self.drive, fused.number, fused.frame

        def clouds_fit(other: int) -> bool:
            landmarks = Landmarks(self._labelled(other).frame.xyz), Landmarks(frame.xyz)
            step = drive.between(other, number)
            return fit_of(*landmarks, step).holds and fixes(*landmarks, step)

        sources = [
            Source(self._labelled(i), drive.between(i, number), self._followed(i, number > i))
            for i in sources_for(drive, number, self._coverage, clouds_fit)
        ]
        by_height = self._all_by_height - (0 if with_itself else self._by_height.get(number, 0))
        if with_itself:
            sources.append(Source(self._labelled(number), np.eye(4), Followed({}, {})))
        from_labels = carried(number, frame, sources, self.classes.count)
        return decide(frame, from_labels, fused.probabilities, by_height, self.classes.void)

    def _read_labelled(self, number: int) -> LabelledFrame:
        frame = self._read(self.drive.refs[number]).frame
        truth, known = self._truth(self.ids_of(number))
        return LabelledFrame(number, frame, frame.shares(truth, self.classes.count, known))

    def _follow(self, start: int, forwards: bool) -> Followed:
        """Track the objects of the labelled frame `start`, up to the next that can stand in."""
        drive, source = self.drive, self._labelled(start)
        around = drive.around(start, MAX_FOLLOWED_FRAMES)
        numbers = range(start + 1, around.stop) if forwards else range(around.start, start)[::-1]

        def later() -> Iterator[View]:
            for number in numbers:
                if abs(drive.travelled[number] - drive.travelled[start]) > MAX_PATH:
                    return
                frame = self._read(drive.refs[number]).frame
                yield View(number, frame, drive.poses[number])
                if covers(self._coverage.get(number, -1), self._coverage[start]):
                    return

        return follow(View(start, source.frame, drive.poses[start]), later())
