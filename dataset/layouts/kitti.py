"""SemanticKITTI and SemanticPOSS: sequences/NN/{velodyne,labels,tag}."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rangeseg.common.errors import UserError, reading
from rangeseg.common.files import natural
from rangeseg.config.data import Data
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.formats.file_scan import FileScan
from rangeseg.dataset.layouts.base import Layout, MethodDescription
from rangeseg.dataset.layouts.pairing import Pairing
from rangeseg.dataset.layouts.splitting import SPLIT_NAMES, hold_out
from rangeseg.dataset.scan import Fields

VALIDATION_SEQUENCE = "08"
POSS_ROWS, POSS_COLUMNS = 40, 1800


@dataclass(frozen=True)
class TaggedScan(FileScan):
    """A SemanticPOSS scan. Its tag marks the pixels that have a point, in the points' order."""

    tag: Path

    def read_fields(self, sensor: Sensor) -> Fields:
        fields = super().read_fields(sensor)
        if sensor.rows == "ring":
            points = len(next(iter(fields.values())))
            fields[sensor.ring_field.lower()] = self._rings(points)
        return fields

    def _rings(self, points: int) -> np.ndarray:
        with reading(self.tag):
            tag = np.fromfile(self.tag, np.uint8)
        pixels = np.flatnonzero(tag)
        if len(tag) != POSS_ROWS * POSS_COLUMNS or len(pixels) != points:
            raise UserError(
                f"{self.tag} marks {len(pixels):,} of {len(tag):,} pixels, but its scan has "
                f"{points:,} points and a tag has {POSS_ROWS * POSS_COLUMNS:,} pixels."
            )
        return pixels // POSS_COLUMNS


def sequences_in(root: Path) -> Path | None:
    """Return the folder at or below `root` that holds the sequences, or None if there is none."""
    places = [root / "sequences", root / "dataset" / "sequences"]
    if root.name == "sequences":
        places.append(root)
    if folder := next((place for place in places if place.is_dir()), None):
        return folder
    # Other data sets have the same form, without the folder round their sequences.
    return root if any(root.glob("*/velodyne")) or any(root.glob("*/labels")) else None


def _pairing(root: Path, label_root: Path) -> Pairing:
    sequences = sequences_in(root)
    if sequences is None:
        raise UserError(
            f"{root} has neither a folder 'sequences' nor NN/velodyne. Point --root at the "
            "folder that has."
        )
    return Pairing(sequences, sequences_in(label_root) or label_root / "sequences", "velodyne")


def _refs_of(sequence: Path, scans: list[Path], pairing: Pairing | None) -> list[FileScan]:
    tagged = (sequence / "tag").is_dir()
    refs: list[FileScan] = []
    for scan in scans:
        frame = scan.stem
        name = f"{sequence.name}/{frame}"
        prediction = f"sequences/{sequence.name}/predictions/{frame}.label"
        labels = pairing.labels_of(scan) if pairing else []
        label, rivals = next(iter(labels), None), tuple(labels[1:])
        if tagged:
            tag = sequence / "tag" / f"{frame}.tag"
            refs.append(TaggedScan(name, prediction, scan, label, tag, rivals=rivals))
        else:
            refs.append(FileScan(name, prediction, scan, label, rivals=rivals))
    return refs


class SemanticKitti(Layout):
    """The layout in which a split lists sequences, with or without their leading zero."""

    test_scans = 20_351

    def find(self, data: Data, root: Path, label_root: Path, split: str) -> list[FileScan]:
        pairing = _pairing(root, label_root)
        sequences = pairing.root
        refs, missing = [], []
        for entry in getattr(data.split, split):
            padded = entry.isdecimal() and not (sequences / entry).is_dir()
            name = f"{int(entry):02d}" if padded else entry
            scans = sorted((sequences / name / "velodyne").glob("[!.]*.bin"), key=natural)
            refs += _refs_of(sequences / name, scans, pairing)
            if not scans:
                missing.append(name)
        if missing:
            there = sorted(folder.parent.name for folder in sequences.glob("*/velodyne"))
            raise UserError(
                f"split.{split} names the sequences {', '.join(missing)}, but {sequences} has no "
                f"scans for them (it has: {', '.join(there) or 'none'}). "
                f"Change the list, as in --set 'split.{split}=[0]'."
            )
        return refs

    def all_entries(self, root: Path) -> list[str]:
        folders = sorted(_pairing(root, root).root.glob("*/velodyne"))
        return [folder.parent.name for folder in folders if any(folder.glob("[!.]*.bin"))]

    def detect(self, root: Path) -> dict[str, Any] | None:
        sequences = sequences_in(root)
        if sequences is None:
            return None
        filled = [folder for folder in sequences.glob("*/velodyne") if any(folder.glob("*.bin"))]
        names = sorted((folder.parent.name for folder in filled), key=natural)
        if any(name.lower() in words for name in names for words in SPLIT_NAMES.values()):
            return None  # these folders are the splits, which `folder` heeds
        labelled = [name for name in names if (sequences / name / "labels").is_dir()]
        if len(labelled) < 2:
            return None  # one sequence has to be split by frames, which `folder` can
        split = hold_out(labelled)
        if VALIDATION_SEQUENCE in labelled:
            others = [name for name in labelled if name != VALIDATION_SEQUENCE]
            split = {"train": others, "valid": [VALIDATION_SEQUENCE]}
        split["test"] = [name for name in names if name not in labelled]
        return {"split": split}

    def adopt(self, file: Path) -> FileScan | None:
        if not file.match("sequences/*/velodyne/*.bin"):
            return None
        return _refs_of(file.parent.parent, [file], None)[0]

    def pairing_problems(
        self, refs: Sequence[FileScan], root: Path, label_root: Path, entries: list[str]
    ) -> Iterator[str]:
        return _pairing(root, label_root).problems([ref.scan for ref in refs])

    def submission_extras(self, split: str | None, method: MethodDescription) -> dict[str, str]:
        name, pdf, code = (" ".join(text.split()) for text in method[:3])  # one line for each
        external = "external data: it began from pretrained weights\n" * method.external_data
        return {"description.txt": f"name: {name}\npdf url: {pdf}\ncode url: {code}\n{external}"}
