"""RELLIS-3D, and any data set whose splits are lists of scan and label paths."""

from pathlib import Path, PurePosixPath

from rangeseg.common.errors import UserError
from rangeseg.config.data import Data
from rangeseg.dataset.formats import reading
from rangeseg.dataset.scan import ScanRef


def find(data: Data, root: Path, label_root: Path, split: str) -> list[ScanRef]:
    refs = []
    for entry in getattr(data.split, split):
        with reading(root / entry):
            lines = (root / entry).read_text("utf-8-sig").splitlines()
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
                ScanRef(f"{sequence}/{scan.stem}", root / scan, label_root / paths[1], prediction)
            )
    return refs
