"""A scan that is one file, with its labels in a field or in a second file."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from rangeseg.common.errors import UserError, reading
from rangeseg.config.sensor import Sensor
from rangeseg.dataset import formats
from rangeseg.dataset.formats.edited import field_names, label_name, labels_from
from rangeseg.dataset.formats.labels import type_that_fits, wrong_type
from rangeseg.dataset.scan import Fields, Scan, ScanRef, has_editors_labels, whole_numbers


@dataclass(frozen=True)
class FileScan(ScanRef):
    """The files of one scan. `label` is where its labels belong, whether or not they exist."""

    scan: Path
    label: Path | None
    label_type: str = field(default="uint32", kw_only=True)
    # A cloud of the scan's name among the label files.
    edited: Path | None = field(default=None, kw_only=True)

    def read_fields(self, sensor: Sensor) -> Fields:
        return formats.read_fields(self.scan, sensor)

    def read_labels(self) -> np.ndarray:
        assert self.label
        return formats.read_labels(self.label, self.label_type)

    def labels_of(self, scan: Scan, sensor: Sensor, label_field: str | None) -> np.ndarray:
        if cloud := self._label_cloud():
            return labels_from(cloud, scan.xyz, self.source, sensor)
        if not has_editors_labels(scan.fields):
            return super().labels_of(scan, sensor, label_field)

        corrected = whole_numbers(scan.fields["label"], self.source)
        if label_field:
            stated = scan.fields.get(label_field.lower())
            # LAS always has a classification, which is 0 until somebody sets it.
            if stated is None or (label_field.lower() == "classification" and not stated.any()):
                return corrected
        elif not self.has_label_file():
            return corrected
        labels = super().labels_of(scan, sensor, label_field)
        if not label_field and not np.array_equal(labels, corrected):
            raise UserError(
                f"{self.scan} has a field 'label', and {self.label} has other labels for it. Take "
                "that file away, or set label_field=label."
            )
        return labels

    def _label_cloud(self) -> Path | None:
        """`edited`, unless it is just a picture of labels that are somewhere else."""
        if self.edited is None:
            return None
        names = field_names(self.edited)
        if has_editors_labels(names):
            return self.edited
        damaged = not names
        return self.edited if (label_name(names) or damaged) and not self.has_label_file() else None

    def is_edited(self) -> bool:
        return bool(self._label_cloud()) or has_editors_labels(field_names(self.scan))

    def size(self) -> int:
        with reading(self.scan):
            return self.scan.stat().st_size

    def excerpt(self, length: int) -> bytes:
        with reading(self.scan), self.scan.open("rb") as file:
            file.seek(max(0, self.size() - length) // 2)
            return file.read(length)

    @property
    def source(self) -> str:
        return str(self.scan)

    @property
    def label_source(self) -> str:
        if self.is_edited():
            return str(self._label_cloud() or self.scan)
        return str(self.label or self.scan)

    def origin(self) -> Path:
        return self.scan.resolve()

    def exists(self) -> bool:
        return self.scan.exists()

    def has_label_file(self) -> bool:
        return self.label is not None and self.label.is_file()

    def has_labels(self) -> bool:
        return self.has_label_file() or self.is_edited()

    def modified(self, *, labels: bool = False) -> float:
        times = [self.scan.stat().st_mtime]
        if labels:
            paths = (self.label, self.edited)
            times += [path.stat().st_mtime for path in paths if path and path.is_file()]
        return max(times)

    def as_files(self) -> dict[str, bytes]:
        with reading(self.scan):
            return {self.scan.name: self.scan.read_bytes()}

    def count_points(self, sensor: Sensor) -> int:
        """From the file's size or header alone."""
        return formats.count_points(self.scan, sensor)

    def count_labels(self) -> int | None:
        """From the file's size or header alone, or None if those do not tell."""
        assert self.label
        return formats.count_labels(self.label, self.label_type)

    def check(self, sensor: Sensor, *, labelled: bool) -> None:
        points = self.count_points(sensor)
        if labelled and self._label_cloud():
            self.read(sensor, labelled=True)  # only the points show whether it is this scan's
            return
        if not (labelled and self.label) or self.is_edited():
            return
        if not self.has_labels():
            raise UserError(self.missing_labels())
        labels = self.count_labels()
        if labels is not None and points != labels:
            # Wrong columns make the counts differ too; reading the scan names that cause.
            self.read_fields(sensor)
            self.check_labels(labels, points)

    def missing_labels(self) -> str:
        return f"{self.label} is missing: scan {self.id} has no labels."

    def check_labels(self, labels: int, points: int) -> None:
        if labels != points and self.label:
            fitting = type_that_fits(self.label, points)
            if fitting and fitting != self.label_type:
                raise wrong_type(self.label, self.label_type, fitting)
        super().check_labels(labels, points)
