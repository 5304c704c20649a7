"""Which scans have true labels. Training, scoring, `check` and `init` all ask here."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from rangeseg.common.errors import UserError, refuse
from rangeseg.common.outputs import digest
from rangeseg.common.streams import cores, in_batches, progress
from rangeseg.common.text import counted, listed, warn
from rangeseg.config.data import NO_LABEL
from rangeseg.dataset.classes import on_unknown_ids
from rangeseg.dataset.layouts import find_scans, pairing_problems
from rangeseg.dataset.provenance import corrections_in, id_counts
from rangeseg.dataset.reader import ON_MISSING_LABELS, Reader
from rangeseg.dataset.scan import ScanRef

MAX_NAMED = 5
MOSTLY_UNLABELLED = 0.9
# A score on fewer labelled points, as on those that `label` asks for, cannot choose between models.
MIN_CHOOSING_POINTS = 1000
ON_BACKGROUND = (
    "A model gives every point one of its classes, so the background must be a class too: give it "
    "an id, and do not ignore that."
)


@dataclass(frozen=True)
class Labels:
    """A summary of one scan's labels."""

    counts: dict[int, int]  # of the points, by id
    slots: int
    digest: str
    corrections: int | None  # how many differ from the prediction that they began as, if any

    @property
    def predicted(self) -> bool:
        """Whether they are an unchanged prediction."""
        return self.corrections == 0


@dataclass
class Truth:
    """Some scans, sorted into those with true labels, predictions, no labels and faults."""

    reader: Reader
    refs: list[ScanRef]
    labels: dict[ScanRef, Labels] = field(default_factory=dict)  # of those that have any
    faults: dict[ScanRef, str] = field(default_factory=dict)

    @classmethod
    def of(cls, reader: Reader, refs: Sequence[ScanRef]) -> "Truth":
        truth = cls(reader, list(refs))
        results = in_batches(truth._read, refs, min(8, cores()))
        for ref, labels in zip(refs, progress(results, len(refs), "reading labels"), strict=True):
            if isinstance(labels, str):
                truth.faults[ref] = labels
            elif labels:
                truth.labels[ref] = labels
        return truth

    def _read(self, ref: ScanRef) -> Labels | str | None:
        try:
            if not self.reader.has_labels(ref):
                return None
            ref.check(self.reader.sensor, labelled=not self.reader.label_field)
            ids = np.ascontiguousarray(self.reader.raw_labels(ref))
            counts = id_counts(ids)
            if counts and not 0 <= min(counts) <= max(counts) <= NO_LABEL:
                return (
                    f"{self.reader.label_source(ref)}: label ids must be from 0 to "
                    f"{NO_LABEL - 1}, or -1 for no label. Check label_type, or save ids "
                    "with instance ids in their upper half as uint32."
                )
            corrections = corrections_in(ref, self.reader, counts) if counts else None
            return Labels(counts, len(ids), digest(ids.astype("<u2").tobytes()), corrections)
        except UserError as error:
            return str(error)

    def true(self, ignored: Collection[int] | None = None) -> list[ScanRef]:
        """Return the scans whose labels are neither an unedited prediction nor all `ignored`."""
        ignored = set(self.reader.classes.ignored_ids if ignored is None else ignored)
        return [
            ref
            for ref, labels in self.labels.items()
            if not labels.predicted and (labels.counts.keys() - ignored or not labels.slots)
        ]

    def is_meant_to_be_labelled(self) -> bool:
        """Tell whether any scan has labels, or the data file demands that all have some."""
        return bool(self.true() or self.faults) or not self.reader.data.skip_unlabelled

    def points(self) -> int:
        """Count the points of the true labels, but for those that are ignored."""
        ignored, true = self.reader.classes.ignored_ids, map(self.labels.__getitem__, self.true())
        return sum(n for labels in true for i, n in labels.counts.items() if i not in ignored)

    def ids(self) -> set[int]:
        """Return the ids that occur in the true labels."""
        return {i for labels in self.labels.values() if not labels.predicted for i in labels.counts}

    def digest(self, refs: Sequence[ScanRef]) -> str:
        """Return a digest that changes with any label of these scans."""
        return digest("".join(self.labels[ref].digest for ref in refs).encode())[:16]

    def on_predictions(self) -> str | None:
        """Return a warning that names the label files that are unedited predictions, if any."""
        names = [
            self.reader.label_source(r) for r, labels in self.labels.items() if labels.predicted
        ]
        if not names:
            return None
        return (
            f"{counted(len(names), 'unchanged prediction')} cannot serve as true labels: "
            f"{listed(names, MAX_NAMED)}. Correct each, or run `rangeseg accept FILE` "
            "on one that you have checked and found right. To train on them as they are, pass "
            "their folder or bag to `init --assisted`."
        )

    def on_corrections(self) -> list[str]:
        """Return a line on the predictions that have been corrected, if there are any."""
        changed = {r.id: (n, ls.slots) for r, ls in self.labels.items() if (n := ls.corrections)}
        entries = [f"{name} in {n:,} of {slots:,}" for name, (n, slots) in changed.items()]
        entries = [entry for _, entry in sorted(zip(changed.values(), entries, strict=True))]
        title = counted(len(changed), "corrected prediction")
        return [f"{title}, with labels changed: {listed(entries)}"] * bool(changed)

    def on_background(self) -> str | None:
        """Refuse labels of a single class, and return a warning if nearly all points have none."""
        true, class_of_id = [self.labels[r] for r in self.true()], self.reader.data.class_of_id
        points: Counter[int] = Counter()
        for raw_id, count in chain.from_iterable(labels.counts.items() for labels in true):
            if raw_id not in self.reader.classes.ignored_ids:
                points[class_of_id.get(raw_id, -1 - raw_id)] += count
        if len(points) == 1:
            raise UserError(f"the labels have only one class that is not ignored. {ON_BACKGROUND}")
        share = 1 - sum(points.values()) / max(1, sum(labels.slots for labels in true))
        if points and share > MOSTLY_UNLABELLED:
            return f"{share:.1%} of the points have no label. {ON_BACKGROUND}"
        return None

    def missing(self) -> list[str]:
        """Return a sentence for each scan that has no labels, or only a file without any."""
        skipped = {*self.true(), *self.faults}
        sentences = []
        for ref in (ref for ref in self.refs if ref not in skipped):
            if ref not in self.labels and (name := self.reader.label_field):
                sentences.append(f"{ref.source} has no field '{name}' (label_field).")
            elif ref not in self.labels:
                sentences.append(f"{ref.label_source} is missing: scan {ref.id} has no labels.")
            elif not self.labels[ref].predicted:
                source = self.reader.label_source(ref)
                sentences.append(f"{source} gives no point a label that is not ignored.")
        return sentences

    def unknown_ids(self) -> list[str]:
        """Return a sentence for each scan whose labels hold an id that the data file lacks."""
        known = self.reader.data.class_of_id.keys()
        return [
            on_unknown_ids(self.reader.label_source(ref), unknown)
            for ref in self.true()
            if (unknown := self.labels[ref].counts.keys() - known)
        ]

    def usable(self, split: str) -> list[ScanRef]:
        """Return the scans with real labels. Refuse missing, faulty or unknown labels."""
        advice = "Run `rangeseg check` to list every damaged file."
        refuse([*self.faults.values(), *self.unknown_ids()], advice, most=MAX_NAMED)
        true, on_predictions = self.true(), self.on_predictions()
        skips = self.reader.data.skip_unlabelled
        if on_predictions and not (skips and true):
            raise UserError(on_predictions)
        if on_predictions:
            warn(f"split.{split}: {on_predictions}")
        if not skips:
            refuse(self.missing(), ON_MISSING_LABELS, most=MAX_NAMED)
        are_all_assisted = split == "train" and not self.refs and self.reader.data.split.assisted
        if not (are_all_assisted or any(self.labels[ref].slots for ref in true)):
            cause = next(iter(self.missing()), "they have no points.")
            raise UserError(
                f"no scan of split.{split} has labels: {cause} Label some and run "
                "`rangeseg init --update`, or set label_root or label_field."
            )
        return true


def truth_of(reader: Reader, split: str) -> Truth:
    """Find a split's scans, and read their labels."""
    refs = find_scans(reader.data, split)
    refuse(pairing_problems(reader.data, split, refs), most=MAX_NAMED)
    return Truth.of(reader, refs)


def labelled_scans(reader: Reader, split: str) -> list[ScanRef]:
    """Return a split's scans that have real labels, and refuse a split with faulty ones."""
    if not (refs := truth_of(reader, split).usable(split)):
        raise UserError(f"split.{split} is empty, and assisted labels are never scored.")
    return refs
