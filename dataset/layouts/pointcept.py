"""Pointcept's form: a folder for each scan, with one .npy file for each of its fields."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rangeseg.common.errors import UserError, reading
from rangeseg.common.files import natural
from rangeseg.config.data import Data
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.formats import npy
from rangeseg.dataset.formats.file_scan import FileScan
from rangeseg.dataset.layouts.folder import Folder, files_by_entry
from rangeseg.dataset.layouts.splitting import RANGE, split_of_files
from rangeseg.dataset.scan import Fields

POINTS, LABELS = "coord.npy", "segment.npy"


@dataclass(frozen=True)
class FolderScan(FileScan):
    """A scan that is a folder of .npy files, each of which with a value per point is a field."""

    def read_fields(self, sensor: Sensor) -> Fields:
        fields = super().read_fields(sensor.model_copy(update={"columns": []}))
        for path in sorted(self.scan.parent.glob("[!.]*.npy")):
            if path.name not in (POINTS, LABELS):
                with reading(path):
                    values = npy.load(path, mapped=True)
                if values.size == len(fields["x"]):
                    fields[path.stem.lower()] = np.array(values).reshape(-1)
                elif path.stem == "strength":
                    raise UserError(
                        f"{path} has {values.size:,} values for {len(fields['x']):,} points."
                    )
        return fields

    def as_files(self) -> dict[str, bytes]:
        paths = self.scan.parent.glob("[!.]*.npy")
        with reading(self.scan):
            return {f"{path.parent.name}/{path.name}": path.read_bytes() for path in paths}


def _ref_of(points: Path, name: str, label_folder: Path | None) -> FolderScan:
    return FolderScan(name, f"{name}.label", points, label_folder and label_folder / LABELS)


class Pointcept(Folder):
    """The layout with a folder for each scan. A split's entries are as for `folder`."""

    def find(self, data: Data, root: Path, label_root: Path, split: str) -> list[FileScan]:
        entries = getattr(data.split, split)
        files = [file for named in files_by_entry(entries, root, split) for file in named]
        folders = [file.parent.relative_to(root) for file in files if file.name == POINTS]
        return [
            _ref_of(root / scan / POINTS, scan.as_posix(), label_root / scan) for scan in folders
        ]

    def detect(self, root: Path) -> dict[str, Any] | None:
        walked = os.walk(root, followlinks=True)
        folders = [Path(parent) for parent, _, names in walked if POINTS in names]
        if not folders or root in folders:
            return None
        labelled = [folder for folder in folders if (folder / LABELS).is_file()] or folders
        split = split_of_files(sorted((scan.relative_to(root) for scan in labelled), key=natural))
        # A range's ends must be files.
        for entries in split.values():
            entries[:] = [
                e.replace(RANGE, f"/{POINTS}{RANGE}") + f"/{POINTS}" if RANGE in e else e
                for e in entries
            ]
        return {"split": split}

    def adopt(self, file: Path) -> FileScan | None:
        if file.suffix != ".npy" or not file.with_name(POINTS).is_file():
            return None
        return _ref_of(file.with_name(POINTS), file.parent.name, None)

    def pairing_problems(
        self, refs: Sequence[FileScan], root: Path, label_root: Path, entries: list[str]
    ) -> Iterator[str]:
        return iter(())
