"""Labelling many scans into a folder. Reading, the network and writing overlap."""

import io
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np

from rangeseg.common import files, outputs
from rangeseg.common.errors import UserError
from rangeseg.common.streams import in_threads
from rangeseg.config.migrate import BY_TIME
from rangeseg.dataset import provenance
from rangeseg.dataset.formats.file_scan import FileScan
from rangeseg.dataset.identity import KnownScans, short_key
from rangeseg.dataset.layouts.base import Layout
from rangeseg.dataset.layouts.pairing import Pairing
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import ScanRef
from rangeseg.modules.inference.predictor import Finished, Predictor
from rangeseg.modules.predict.editor_clouds import for_editing
from rangeseg.modules.predict.record import LABEL_FILES, Entry, Record

# The predictions to make. One that stays, and only gets further files, has its recorded source.
Todo = dict[str, str | None]


@dataclass(frozen=True)
class Wanted:
    """The files that are to be written for each scan."""

    format: str = LABEL_FILES  # or the suffix of a cloud, which then takes their place
    confidence: bool = False
    probabilities: bool = False

    @property
    def clouds(self) -> bool:
        return self.format != LABEL_FILES


@dataclass
class PredictJob:
    """One job of labelling scans into a folder, which the caller has locked."""

    predictor: Predictor
    folder: Path
    layout: Layout
    wanted: Wanted = field(default_factory=Wanted)
    kept: list[Path] = field(default_factory=list)  # changed files that stand in a new one's way
    rank: int = 0

    def __post_init__(self) -> None:
        self.reader = Reader(self.predictor.config)
        self._trained = KnownScans(self.predictor.trained_on)

    def outputs(self, ref: ScanRef) -> dict[str, Path]:
        """Return the paths of the files that this job writes for a scan, by their kind."""
        wanted = {"labels": not self.wanted.clouds, "cloud": True, **vars(self.wanted)}
        return {kind: path for kind, path in self._possible_outputs(ref).items() if wanted[kind]}

    def _possible_outputs(self, ref: ScanRef) -> dict[str, Path]:
        labels = self.folder / ref.prediction
        # A cloud that is not asked for is left alone, since an editor may be about to open it.
        cloud = (
            {"cloud": labels.with_suffix(f".{self.wanted.format}")} if self.wanted.clouds else {}
        )
        return {
            **cloud,
            "labels": labels,
            "confidence": labels.with_suffix(".confidence.npy"),
            "probabilities": labels.with_suffix(".probabilities.npy"),
        }

    def _name(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def claim(self, refs: Sequence[ScanRef], split: str | None, overwrite: bool) -> Todo:
        """Record this job in the folder, and return the scans that it has yet to label."""
        settings = self.predictor.settings | {"format": self.wanted.format}
        record = Record(self.predictor.weights, self.predictor.config.plain(), settings, split)
        before = Record.read(self.folder) or record
        record.digests, record.marks = before.digests, before.marks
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

        todo: Todo = {}
        obsolete = []
        for ref, done in zip(refs, in_threads(is_done, refs, 8), strict=True):
            if done and not all(path.exists() for path in self.outputs(ref).values()):
                todo[ref.prediction] = record.sources[ref.prediction]
            elif not done and (earlier := self._to_remove(ref, before, overwrite)) is not None:
                obsolete += earlier
                record.sources.pop(ref.prediction, None)
                todo[ref.prediction] = None
        # Only now that nothing more can be refused is anything touched.
        for path in obsolete:
            if self._name(path) in record.digests:
                path.unlink()
            else:
                outputs.set_aside(path)
        record.write(self.folder)
        return todo

    def _is_source(self, ref: ScanRef, source: str) -> bool:
        """Tell whether `ref` still is the scan that the record's entry `source` stands for."""
        if source.startswith(BY_TIME):
            return source == f"{BY_TIME}{short_key(ref)}:{int(ref.modified())}"
        try:
            return source == ref.content_key(self.reader.scan(ref))
        except UserError:
            return False

    def _to_remove(self, ref: ScanRef, before: Record, overwrite: bool) -> list[Path] | None:
        """Return the earlier files of a scan that is to be labelled anew, or None if one must stay.

        They are of every kind: a confidence file that stayed would pass for the new labels' own.
        """
        wanted, own = self.outputs(ref).values(), []
        without_digests = before.sources.get(ref.prediction, "").startswith(BY_TIME)
        for path in filter(os.path.lexists, self._possible_outputs(ref).values()):
            digest = before.digests.get(self._name(path))
            if digest is None and not (without_digests and path.is_file()):
                if path in wanted:
                    raise outputs.not_own(path)
                continue
            if not overwrite:
                raise UserError(
                    f"{path} exists already, and is of another scan than {ref.source}. Choose "
                    "another -o, or pass --overwrite."
                )
            if digest in (None, outputs.digest(path)):
                own.append(path)
            elif path in wanted:
                self.kept.append(path)
                return None
        return own

    def _refuse_to_harm_scans(self, refs: Sequence[ScanRef], before: Record) -> None:
        """Refuse an output that is one of the scans, or would be a second set of its labels."""
        scans, pairing_below = {ref.origin() for ref in refs}, cache(lambda top: Pairing(top, top))
        folder = self.folder.resolve()
        for ref in refs:
            path = next(iter(self.outputs(ref).values()))
            if self.wanted.clouds and path.resolve() in scans:
                raise UserError(f"{path} is one of the scans to label. Choose another -o.")
            if not isinstance(ref, FileScan):
                continue
            scan, place = ref.origin(), (folder / ref.prediction).parent
            pairing = pairing_below(Path(os.path.commonpath([scan.parent, place])).parent)
            if not pairing.could_hold_labels(place, scan.parent):
                continue
            for label in filter(Path.is_file, pairing.labels_of(scan)):
                name = os.path.relpath(label, folder).replace(os.sep, "/")
                if name not in before.digests and name not in before.sources:
                    raise UserError(
                        f"{ref.source} has the labels {label}, and {path} would be taken for "
                        "its labels too. Choose another -o."
                    )

    def write(self, todo: Todo, finished: Finished) -> None:
        """Enter one labelled scan into the record, and write its files."""
        ref, scan, labels, *_ = finished
        # A file that this job has kept may have been corrected.
        paths = {kind: path for kind, path in self.outputs(ref).items() if not path.exists()}
        contents = {path: self._content(kind, finished) for kind, path in paths.items()}
        entry = Entry(
            prediction=ref.prediction,
            source=todo[ref.prediction] or ref.content_key(scan),
            seen=self._trained.has_copy_of(ref, lambda: scan.xyz),
            digests={self._name(path): outputs.digest(own) for path, own in contents.items()},
            marks=provenance.mark(
                scan.xyz, self.reader.classes.ids[labels], self.predictor.true_keys
            ),
        )
        Record.enter(self.folder, entry, self.rank)
        for path, content in contents.items():
            files.write(path, content)

    def close(self) -> None:
        """Move the journals' entries into the record, once all ranks have written their files."""
        record = Record.read(self.folder)
        assert record
        record.write(self.folder)

    def _content(self, kind: str, finished: Finished) -> bytes:
        """Return the bytes of one kind of output file for a labelled scan."""
        ref, scan, labels, confidence, _ = finished
        classes = self.reader.classes
        if kind == "labels":
            return self.layout.encode(labels, classes)
        if kind in ("confidence", "probabilities"):
            np.save(buffer := io.BytesIO(), getattr(finished, kind))
            return buffer.getvalue()
        file_format = self.wanted.format
        extras = {"confidence": confidence}
        if file_format == "ply":
            extras |= zip(("red", "green", "blue"), classes.colours[labels].T, strict=True)
        sensor = self.reader.sensor
        return for_editing(ref, scan, sensor, file_format, classes.ids[labels], **extras)
