"""RELLIS-3D, and any data set whose splits are lists of scan and label paths."""

from pathlib import Path, PurePosixPath
from typing import Any

from rangeseg.common.errors import UserError, reading
from rangeseg.common.text import decoded
from rangeseg.config.data import Data
from rangeseg.dataset.formats.file_scan import FileScan
from rangeseg.dataset.layouts.base import Layout, preset_keys


class Rellis(Layout):
    """The layout in which a split names list files, whose lines each give a scan and its labels."""

    def find(self, data: Data, root: Path, label_root: Path, split: str) -> list[FileScan]:
        refs = []
        for entry in getattr(data.split, split):
            with reading(root / entry):
                lines = decoded((root / entry).read_bytes()).splitlines()
            for number, line in enumerate(lines, 1):
                paths = line.partition("#")[0].replace("\\", "/").replace(",", " ").split()
                if not paths:
                    continue
                scan = PurePosixPath(paths[0])
                if len(paths) != 2 or len(scan.parts) < 3 or ".." in scan.parts[-3:]:
                    raise UserError(
                        f"{root / entry}, line {number}: expected SEQUENCE/FOLDER/SCAN and then "
                        "the path of its labels."
                    )
                sequence = scan.parts[-3].strip("/")
                prediction = f"sequences/{sequence}/predictions/{scan.stem}.label"
                refs.append(
                    FileScan(
                        f"{sequence}/{scan.stem}", prediction, root / scan, label_root / paths[1]
                    )
                )
        return refs

    def detect(self, root: Path) -> dict[str, Any] | None:
        if not (root / "pt_train.lst").is_file():
            return None
        return preset_keys("rellis-3d", {"classes", "split", "scoring", "score_no_returns"})

    def claims(self, entries: list[str]) -> bool:
        """Claim a split of .lst files, since RELLIS-3D's own data file has no `layout`."""
        return entries[0].endswith(".lst")
