"""A folder of predictions: which scans it still needs, which files may go, and writing new ones."""

import io
import os
from collections.abc import Collection, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from rangeseg.common import files, outputs
from rangeseg.common.errors import UserError
from rangeseg.common.streams import in_threads
from rangeseg.config.migrate import is_earlier_source
from rangeseg.dataset import provenance
from rangeseg.dataset.formats.file_scan import FileScan
from rangeseg.dataset.identity import KnownScans, content_key, short_key
from rangeseg.dataset.layouts.base import Layout
from rangeseg.dataset.layouts.pairing import Pairing
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.record import LABEL_FILES, Entry, Record
from rangeseg.dataset.scan import CHECKED, ScanRef
from rangeseg.modules.inference.planning import instances_of, planning_fields
from rangeseg.modules.inference.predictor import LabelledScan, Predictor
from rangeseg.modules.predict.destination import Destination
from rangeseg.modules.predict.editor_clouds import for_editing

EXTRAS = ("confidence", "probabilities")


class PredictionFolder:
    """The output folder of one job, which the caller has locked."""

    def __init__(self, destination: Destination, predictor: Predictor, layout: Layout) -> None:
        self.destination, self.folder = destination, destination.output
        self.predictor, self.layout = predictor, layout
        self.reader = Reader(predictor.config)
        # A cloud that is not asked for is left alone, since an editor may be about to open it.
        self._kinds = (destination.file_format, LABEL_FILES, *EXTRAS)
        self.kept: list[Path] = []  # changed files that stand in a new one's way
        self._trained = KnownScans(predictor.trained_on)
        self._marker = provenance.Marker(self.reader, predictor.true_keys)

    def _paths(self, ref: ScanRef, kinds: Collection[str] = ()) -> dict[str, Path]:
        """Return a scan's files by kind: a format or one of `EXTRAS`. By default, the job's."""
        labels = self.folder / ref.prediction
        paths = {
            LABEL_FILES: labels,
            **{kind: labels.with_suffix(f".{kind}.npy") for kind in EXTRAS},
        }
        kinds = kinds or (self.destination.file_format, *self.destination.extras)
        return {kind: paths.get(kind, labels.with_suffix(f".{kind}")) for kind in kinds}

    def _name(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def claim(
        self,
        refs: Sequence[ScanRef],
        labelled: Collection[ScanRef],
        split: str | None,
        inputs: dict[str, Any],
    ) -> set[str]:
        """Record this job in the folder, and return the names of the predictions yet to make.

        The earlier predictions of the `labelled` scans are removed, unless they have been changed.
        """
        settings = self.predictor.settings | {"format": self.destination.file_format}
        settings |= {"instances": True} if self.destination.instances else {}
        overwrite = self.destination.overwrite
        record = Record(self.predictor.weights, self.predictor.config.plain(), settings, split)
        before = Record.read(self.folder) or record
        record.digests, record.marks, record.counts = before.digests, before.marks, before.counts
        record.inputs = [each for each in before.inputs if each != inputs] + [inputs]
        self._refuse_to_harm_scans(refs, before)
        if not (differences := before.differences(record)):
            record.sources, record.seen = dict(before.sources), before.seen
        elif not overwrite and any(before.path(self.folder, n).exists() for n in before.sources):
            raise UserError(
                f"{self.folder} holds predictions of another model or other settings (they differ "
                f"in {', '.join(differences[:8])}). Choose another -o, or pass --overwrite."
            )

        def is_done(ref: ScanRef) -> bool:
            source = record.sources.get(ref.prediction)
            return not overwrite and source is not None and self._is_source(ref, source)

        earlier_files = (p for ref in labelled for p in self._paths(ref, self._kinds).values())
        todo, obsolete = set(), [p for p in earlier_files if self._is_unchanged(p, before)]
        for ref, done in zip(refs, in_threads(is_done, refs, 8), strict=True):
            if done and not all(path.exists() for path in self._paths(ref).values()):
                todo.add(ref.prediction)
            elif not done and (earlier := self._to_remove(ref, before)) is not None:
                obsolete += earlier
                record.sources.pop(ref.prediction, None)
                todo.add(ref.prediction)
        # Only now that nothing more can be refused is anything touched.
        for path in obsolete:
            if record.digests[self._name(path)]:
                path.unlink()
            else:
                outputs.set_aside(path)
        record.write(self.folder)
        return todo

    def _is_source(self, ref: ScanRef, source: str) -> bool:
        """Tell whether `ref` still is the scan that the record's entry `source` stands for."""
        if is_earlier_source(source, short_key(ref), ref.modified()):
            return True
        try:
            return source == content_key(ref, self.reader.scan(ref))
        except UserError:
            return False

    def _is_unchanged(self, path: Path, record: Record) -> bool:
        """Tell whether a file is as the record has it, or of a kind that has no digest there."""
        digest = record.digests.get(self._name(path))
        return digest is not None and path.is_file() and digest in ("", outputs.digest(path))

    def _to_remove(self, ref: ScanRef, before: Record) -> list[Path] | None:
        """Return the earlier files of a scan that is to be labelled anew, or None if one must stay.

        They are of every kind, since an old confidence file would pass for that of the new labels.
        """
        wanted, unchanged = self._paths(ref).values(), []
        for path in filter(os.path.lexists, self._paths(ref, self._kinds).values()):
            digest = before.digests.get(self._name(path))
            if digest is None:
                if path in wanted:
                    raise outputs.never_replaced(path)
                continue
            if not self.destination.overwrite:
                raise UserError(
                    f"{path} exists already, and is of another scan than {ref.source}. Choose "
                    "another -o, or pass --overwrite."
                )
            if self._is_unchanged(path, before):
                unchanged.append(path)
            elif path in wanted:
                self.kept.append(path)
                return None
        return unchanged

    def _refuse_to_harm_scans(self, refs: Sequence[ScanRef], before: Record) -> None:
        """Refuse an output that is one of the scans, or would be a second set of its labels."""
        scans, pairing_below = {ref.origin() for ref in refs}, cache(lambda top: Pairing(top, top))
        folder = self.folder.resolve()
        for ref in refs:
            path = self._paths(ref)[self.destination.file_format]
            if self.destination.has_clouds and path.resolve() in scans:
                raise UserError(f"{path} is one of the scans to label. Choose another -o.")
            if not isinstance(ref, FileScan):
                continue
            scan, place = ref.origin(), (folder / ref.prediction).parent
            pairing = pairing_below(Path(os.path.commonpath([scan.parent, place])).parent)
            if not pairing.could_hold_labels(place, scan.parent):
                continue
            for label in filter(Path.is_file, pairing.labels_of(scan)):
                name = os.path.relpath(label, folder).replace(os.sep, "/")
                if name not in before.digests:
                    raise UserError(
                        f"{ref.source} has the labels {label}, and {path} would be taken for "
                        "its labels too. Choose another -o."
                    )

    def write(self, result: LabelledScan, rank: int) -> None:
        """Enter one labelled scan into that rank's journal, and write its files."""
        ref, scan = result.ref, result.scan
        # A file that this job has kept may have been corrected.
        paths = {kind: path for kind, path in self._paths(ref).items() if not path.exists()}
        contents = {path: self._content(kind, result) for kind, path in paths.items()}
        ids = result.ids(self.reader.classes)
        entry = Entry(
            prediction=ref.prediction,
            source=content_key(ref, scan),
            seen=self._trained.has_copy_of(ref, lambda: scan.xyz),
            digests={self._name(path): outputs.digest(data) for path, data in contents.items()},
            marks=self._marker.mark(ref, scan, ids),
            counts=list(provenance.id_counts(ids.astype(np.uint16)).items()),
        )
        Record.enter(self.folder, entry, rank)
        for path, content in contents.items():
            files.write(path, content)

    def close(self) -> None:
        """Move the journals' entries into the record, once all ranks have written their files."""
        record = Record.read(self.folder)
        assert record
        record.write(self.folder)

    def _content(self, kind: str, result: LabelledScan) -> bytes:
        """Return the bytes of a scan's label file, of one of its `EXTRAS`, or of its cloud."""
        classes = self.reader.classes
        if kind == LABEL_FILES and self.destination.instances:
            numbers = instances_of(result, classes, self.reader.sensor)
            return (result.ids(classes) | numbers.astype("<u4") << 16).tobytes()
        if kind == LABEL_FILES and result.checked is None:
            return self.layout.encode(result.classes, classes)
        if kind == LABEL_FILES:
            return result.ids(classes).tobytes()
        if kind in EXTRAS:
            np.save(buffer := io.BytesIO(), getattr(result, kind))
            return buffer.getvalue()
        fields = {"confidence": result.confidence}
        fields |= planning_fields(result, self.reader, self.destination.instances)
        if result.checked is not None:
            fields[CHECKED] = (result.checked >= 0).astype(np.uint8)
        if kind == "ply":
            fields |= zip(("red", "green", "blue"), classes.colours[result.classes].T, strict=True)
        ids = result.ids(classes)
        return for_editing(result.ref, result.scan, self.reader.sensor, kind, ids, **fields)
