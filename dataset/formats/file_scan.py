"""A scan that is one file, with its labels in a field or in a second file."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from rangeseg.common.errors import UserError, reading
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.formats import count_points, read_fields
from rangeseg.dataset.formats.arrays import confirm_bin
from rangeseg.dataset.formats.edited import field_names, is_cloud, labels_from
from rangeseg.dataset.formats.labels import check_label_count, count_labels, read_labels
from rangeseg.dataset.scan import (
    Fields,
    Scan,
    ScanRef,
    class_field,
    has_editors_labels,
    ids_in,
    is_as_proposed,
    is_blank,
    returns_of,
)


@dataclass(frozen=True)
class FileScan(ScanRef):
    """The files of one scan. `label` is where its labels belong, whether or not they exist."""

    scan: Path
    label: Path | None
    label_type: str = field(default="uint32", kw_only=True)
    # Further files that claim to label it. They must agree with `label`.
    rivals: tuple[Path, ...] = field(default=(), kw_only=True)

    def read_fields(self, sensor: Sensor) -> Fields:
        return read_fields(self.scan, sensor)

    def read_labels(self) -> np.ndarray:
        assert self.label
        return read_labels(self.label, self.label_type)

    def labels_of(self, scan: Scan, sensor: Sensor, label_field: str | None) -> np.ndarray:
        """Return the scan's ids (N,) from its label files or field, and refuse two that differ."""
        ids = {  # by the name of their source
            str(path): self._labels_in(path, scan, sensor, label_field)
            for path in self.label_files()
        }
        name = (label_field or "").lower()
        if has_editors_labels(scan.fields):
            name = class_field(scan.fields, label_field, self.source) or ""
        # What rangeseg has proposed in the scan itself gives way to a file with corrections.
        if name in scan.fields and not (ids and name == "label" and is_as_proposed(scan.fields)):
            ids[f"the field '{name}' of {self.scan}"] = ids_in(scan.fields, name, self.source)
        if not ids:
            return super().labels_of(scan, sensor, label_field)
        if len(ids) == 1:
            return next(iter(ids.values()))

        first, *others = [source for source in ids if not is_blank(ids[source])] or ids
        returns = returns_of(scan.xyz)
        for other in others:
            if differing := np.count_nonzero(ids[first][returns] != ids[other][returns]):
                raise UserError(
                    f"{self.scan} has two sets of labels, which differ at {differing:,} points: "
                    f"{first} and {other}. Keep the right one, and move the other away."
                )
        return ids[first]

    def _labels_in(
        self, path: Path, scan: Scan, sensor: Sensor, label_field: str | None
    ) -> np.ndarray:
        if is_cloud(path):
            return labels_from(path, scan.xyz, self.source, sensor, label_field)
        labels = read_labels(path, self.label_type)
        check_label_count(path, self.label_type, len(labels), len(scan))
        return labels

    def label_files(self) -> list[Path]:
        return [path for path in (self.label, *self.rivals) if path and path.is_file()]

    def label_paths(self) -> list[Path]:
        return self.label_files() or [self.scan]

    def is_edited(self) -> bool:
        paths = self.label_files()
        from_editor = any(map(is_cloud, paths)) or has_editors_labels(field_names(self.scan))
        return from_editor or len(paths) > 1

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
        return str(self.label_paths()[0] if self.is_edited() else self.label or self.scan)

    def origin(self) -> Path:
        return self.scan.resolve()

    def exists(self) -> bool:
        return self.scan.exists()

    def has_labels(self) -> bool:
        return bool(self.label_files()) or self.is_edited()

    def modified(self, *, labels: bool = False) -> float:
        paths = [self.scan, *self.label_files()] if labels else [self.scan]
        return max(path.stat().st_mtime for path in paths)

    def stamp(self) -> str:
        stamps = []
        for path in filter(None, (self.scan, self.label, *self.rivals)):
            with suppress(OSError):  # the labels may be missing
                status = path.stat()
                stamps.append(f"{status.st_size}:{status.st_mtime_ns}")
        return ",".join(stamps)

    def as_files(self) -> dict[str, bytes]:
        with reading(self.scan):
            return {self.scan.name: self.scan.read_bytes()}

    def check(self, sensor: Sensor, *, labelled: bool) -> None:
        points = count_points(self.scan, sensor)
        if not (labelled and self.label) or self.is_edited():
            return
        labels = count_labels(self.label, self.label_type)
        if labels is not None and points != labels:
            self.confirm_format(sensor)  # wrong columns make the counts differ too
            check_label_count(self.label, self.label_type, labels, points)

    def confirm_format(self, sensor: Sensor) -> None:
        if self.scan.suffix.lower() == ".bin":  # every other format describes itself
            count_points(self.scan, sensor)
            with reading(self.scan):
                confirm_bin(self.scan, sensor)
