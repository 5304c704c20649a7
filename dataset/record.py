"""The record in a folder of predictions, which says which model and settings have made them."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from typing_extensions import Self

from rangeseg.common import files
from rangeseg.common.errors import reading
from rangeseg.config.load import restore_config
from rangeseg.config.migrate import FORMAT, lift_prediction_record
from rangeseg.config.schema import Affects
from rangeseg.dataset.provenance import RECORD
from rangeseg.dataset.scan import ScanRef

# The entries of a running job, one on each line. They survive if it is killed. Each rank has its
# own file, since a network's file system would mix up what several machines append.
JOURNAL = ".rangeseg.journal"
LABEL_FILES = "label"  # the value of --format that gives no clouds
# In a folder of `label`: the user's actions, the scans' labels, and the scans to validate on.
# Those lie a folder deeper, where the labels are not taken for theirs.
CLICKS, CLICKED_LABELS, CHECKED_SCANS = "clicks.jsonl", "labels", "checked/scans"


class Entry(NamedTuple):
    """The record's values for one scan. `Record` describes them."""

    prediction: str
    source: str
    seen: bool
    digests: dict[str, str]
    marks: dict[str, str]
    counts: Sequence[tuple[int, int]] = ()


def inputs_of(places: Sequence[Path], topic: str | None, folder: Path) -> dict[str, Any]:
    """Describe a job's inputs, so that `folder` finds them if it moves alone or with them."""
    paths = [os.path.abspath(place) for place in places]
    relative = [files.relative_path(Path(path), folder.absolute()) for path in paths]
    return {"places": paths, "relative": relative, "topic": topic}


def short_names(refs: Sequence[ScanRef]) -> list[str]:
    """Return the scans' names without their suffixes, and with their folders if two are alike."""
    names = [PurePosixPath(ref.prediction).stem for ref in refs]
    return names if len(set(names)) == len(names) else [ref.id for ref in refs]


def as_clicked(refs: Sequence[ScanRef]) -> list[ScanRef]:
    """Return a drive's scans with the paths that their labels have in a folder of `label`."""
    pairs = zip(refs, short_names(refs), strict=True)
    return [replace(ref, prediction=f"{CLICKED_LABELS}/{name}.label") for ref, name in pairs]


@dataclass
class Record:
    """The content of rangeseg.json, by which `predict` knows its files and `evaluate` the data."""

    weights: str  # the checkpoint's SHA-256, or that of an ensemble's
    config: dict[str, Any]
    settings: dict[str, Any]
    split: str | None
    sources: dict[str, str] = field(default_factory=dict)  # prediction -> its scan's `content_key`
    seen: list[str] = field(default_factory=list)  # the predictions of the model's training scans
    # Of each file as it was written. An empty one is not known, so that file is never deleted.
    digests: dict[str, str] = field(default_factory=dict)
    marks: dict[str, dict[str, str]] = field(default_factory=dict)  # see `provenance.Marker`
    # Each prediction's ids with their numbers of points, by which its corrections are counted.
    counts: dict[str, Sequence[tuple[int, int]]] = field(default_factory=dict)
    # The files, folders and bags that each job was given, as `inputs_of` describes them.
    inputs: list[dict[str, Any]] = field(default_factory=list)
    format: int = FORMAT

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """Return a folder's record with its journals' entries added, or None if it has none."""
        if not (folder / RECORD).is_file():
            return None
        with reading(folder / RECORD):
            stored = json.loads((folder / RECORD).read_bytes())
            record = cls(**lift_prediction_record(stored, folder / RECORD))
            journals = [path.read_text() for path in folder.glob(f"{JOURNAL}*")]
        seen = dict.fromkeys(record.seen, True)
        for line in "\n".join(journals).split("\n"):
            with suppress(ValueError):  # a job that was killed may have left half a line
                entry = Entry(*json.loads(line))
                record.sources[entry.prediction] = entry.source
                record.marks[entry.prediction] = entry.marks
                record.counts[entry.prediction] = entry.counts
                record.digests |= entry.digests
                seen[entry.prediction] = entry.seen
        record.seen = sorted(name for name in seen if seen[name])
        return record

    def write(self, folder: Path) -> None:
        """Save the record, and delete the journals, whose entries it now holds."""
        content = dict(vars(self))
        for key in ("sources", "digests", "marks", "counts"):  # whichever thread or rank was first
            content[key] = dict(sorted(content[key].items()))
        files.write(folder / RECORD, json.dumps(content))
        for journal in folder.glob(f"{JOURNAL}*"):
            journal.unlink()

    @staticmethod
    def enter(folder: Path, entry: Entry, rank: int) -> None:
        """Add a scan to a rank's journal, before its files are written. Threads may call this."""
        journal = folder / f"{JOURNAL}.{rank}"
        with files.writing(journal), journal.open("ab", buffering=0) as file:
            file.write(f"\n{json.dumps(entry)}".encode())

    @property
    def file_format(self) -> str:
        return self.settings["format"]

    def path(self, folder: Path, prediction: str) -> Path:
        """Return the path of the file that holds one prediction, in the folder's format."""
        if self.file_format == LABEL_FILES:
            return folder / prediction
        return (folder / prediction).with_suffix(f".{self.file_format}")

    def differences(self, other: Self) -> list[str]:
        """Return the names of the settings in which the records differ and that affect labels."""
        settings, others = self._labelling(), other._labelling()
        return [name for name in settings if settings[name] != others[name]]

    def _labelling(self) -> dict[str, Any]:
        return {
            "weights": self.weights,
            "precision": self.settings["precision"],
            "--fuse, the poses, the drive or its labelled frames": self.settings.get("drive"),
            "the models' sensors or post-processing": self.settings.get("members"),
            "--format": self.file_format,
            "--instances": self.settings.get("instances"),
            **restore_config(self.config, RECORD).flat(Affects.READING),
        }
