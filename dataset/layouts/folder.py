"""Plain folders of scans, with labels in a field or in a file of the same name."""

import os
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from rangeseg.common.errors import UserError
from rangeseg.common.files import natural
from rangeseg.config.data import Data
from rangeseg.dataset.formats import READERS
from rangeseg.dataset.formats.file_scan import FileScan
from rangeseg.dataset.layouts.base import Layout, check_below
from rangeseg.dataset.layouts.pairing import Pairing, scan_files, stem_of
from rangeseg.dataset.layouts.splitting import RANGE

# The entry for all scans below the root.
EVERYTHING = "."


def _names(files: Sequence[str]) -> list[str]:
    """Return each path without its suffix, unless two scans would then have the same name."""
    uses = Counter(map(stem_of, files))
    return [stem_of(file) if uses[stem_of(file)] == 1 else file for file in files]


def range_ends(entry: str) -> list[Path]:
    return [Path(end.strip().replace("\\", "/")) for end in entry.split(RANGE, 1)]


def files_by_entry(entries: Sequence[str], root: Path, split: str) -> list[list[Path]]:
    """Return the scans that each of a split's entries names."""

    @cache  # many ranges may lie in one folder
    def listing(folder: Path) -> tuple[list[Path], list[list[str | int]]]:
        files = scan_files(folder)
        return files, list(map(natural, files))

    by_entry = []
    for entry in entries:
        ends = range_ends(entry)
        first, last = root / ends[0], root / ends[-1]
        if len(ends) == 1:
            files = scan_files(first)
        else:
            files, keys = listing(Path(os.path.commonpath([first, last])))
            files = files[bisect_left(keys, natural(first)) : bisect_right(keys, natural(last))]
        if not files and first.exists():
            raise UserError(f"split.{split}: {root / entry} holds no {', '.join(READERS)} file.")
        by_entry.append(files)
    return by_entry


def refs_of(files: list[Path], root: Path, label_root: Path | None) -> list[FileScan]:
    """Return the references of scans below `root`. Without `label_root`, none has labels."""
    depth = len(root.parts)
    names = _names(["/".join(file.parts[depth:]) for file in files])
    pairing = Pairing(root, label_root) if label_root else None
    refs = []
    for name, file in zip(names, files, strict=True):
        labels = pairing.labels_of(file) if pairing else []
        label = next(iter(labels), None)
        refs.append(FileScan(name, f"{name}.label", file, label, rivals=tuple(labels[1:])))
    return refs


class Folder(Layout):
    """The layout in which a split lists folders, files, or ranges such as `1.pcd .. 9.pcd`."""

    def find(self, data: Data, root: Path, label_root: Path, split: str) -> list[FileScan]:
        entries = getattr(data.split, split)
        files = [file for named in files_by_entry(entries, root, split) for file in named]
        return refs_of(files, root, label_root)

    def check_entries(self, entries: list[str], root: Path, split: str) -> None:
        for end in (end for entry in entries for end in range_ends(entry)):
            check_below(end, root, split)

    def all_entries(self, root: Path) -> list[str]:
        return [EVERYTHING]

    def detect(self, root: Path) -> dict[str, Any] | None:
        """Put all scans below `root` into `train`. `init` splits them by their labels later."""
        return {"split": {"train": [EVERYTHING]}} if scan_files(root) else None

    def pairing_problems(
        self, refs: Sequence[FileScan], root: Path, label_root: Path, entries: list[str]
    ) -> Iterator[str]:
        below = [label_root / entry for entry in entries]
        return Pairing(root, label_root).problems([ref.scan for ref in refs], below)
