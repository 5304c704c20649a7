"""RELLIS-3D, and any data set whose splits are lists of scan and label paths."""

from pathlib import Path, PurePosixPath
from typing import Any

from rangeseg.common.errors import UserError
from rangeseg.config.data import Data
from rangeseg.dataset.formats.file_scan import FileScan
from rangeseg.dataset.layouts.base import Layout, preset_keys
from rangeseg.dataset.layouts.list_files import lines_of


class Rellis(Layout):
    """The layout in which a split names list files, whose lines each give a scan and its labels."""

    def find(self, data: Data, root: Path, label_root: Path, split: str) -> list[FileScan]:
        refs = []
        for entry in getattr(data.split, split):
            for number, paths in lines_of(root / entry):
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

    def all_entries(self, root: Path) -> list[str]:
        return [file.name for file in sorted(root.glob("*.lst")) if pairs_paths(file)]

    def claims(self, entries: list[str], root: Path) -> bool:
        """Claim a split of its own .lst files, since RELLIS-3D's data file has no `layout`."""
        return entries[0].endswith(".lst") and pairs_paths(root / entries[0])


def pairs_paths(file: Path) -> bool:
    """Tell whether a list's lines each give two paths, or it is not there to tell."""
    return not file.is_file() or any(len(w) == 2 and "/" in w[1] for _, w in lines_of(file))
