"""The labelled scans below a root that no split of its data file has yet."""

from collections.abc import Sequence
from pathlib import Path

from rangeseg.common.files import natural
from rangeseg.config.data import SPLITS
from rangeseg.config.load import Config
from rangeseg.dataset.formats.file_scan import FileScan
from rangeseg.dataset.layouts import find_scans, layout_of
from rangeseg.dataset.layouts.base import hold_out
from rangeseg.dataset.layouts.folder import GAP, RANGE, Folder, named_split, range_ends
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import ScanRef

Entries = dict[str, list[str]]


def scans_of(config: Config, splits: Sequence[str] = SPLITS) -> list[ScanRef]:
    filled = [split for split in splits if getattr(config.data.split, split)]
    return [ref for split in filled for ref in find_scans(config.data, split)]


def _scans_named(config: Config, entry: str) -> list[ScanRef]:
    return find_scans(config.changed({"split.train": [entry]}).data, "train")


def new_entries(config: Config) -> Entries:
    """By split. New scans are for training, so that the scores before and after compare."""
    layout, root = layout_of(config.data), Path(config.data.root or ".")
    known = {ref.origin() for ref in scans_of(config)}
    if isinstance(layout, Folder):
        entries = _of_folders(config, root, known)
    else:
        found = (layout.detect(root) or {}).get("split", {})
        entries = {"train": []}
        for entry in [*found.get("train", []), *found.get("valid", [])]:
            if known.isdisjoint(ref.origin() for ref in _scans_named(config, entry)):
                entries["train"].append(entry)
    if not (config.data.split.valid or entries.get("valid")) and entries.get("train"):
        entries |= hold_out(entries["train"])
    return {split: own for split, own in entries.items() if own}


def _of_folders(config: Config, root: Path, known: set[object]) -> Entries:
    reader = Reader(config)
    refs = [ref for ref in _scans_named(config, ".") if isinstance(ref, FileScan)]
    files = [ref.scan.relative_to(root) for ref in refs]
    taken = {file for file, ref in zip(files, refs, strict=True) if ref.origin() in known}
    taken |= _gaps(config, files, taken)
    new = {
        file
        for file, ref in zip(files, refs, strict=True)
        if file not in taken and reader.has_labels(ref)
    }

    entries: Entries = {}
    in_use = {folder for file in taken for folder in file.parents}
    for file in sorted(new, key=natural):
        # A folder that is new as a whole is named as such, so that it may go on growing.
        whole = file.parent not in in_use and file.parent != Path()
        entry = file.parent if whole else file
        own = entries.setdefault(named_split(file) or "train", [])
        if not any(folder.as_posix() in own for folder in file.parents):
            own.append(entry.as_posix())
    return entries


def _gaps(config: Config, files: list[Path], taken: set[Path]) -> set[Path]:
    """The frames that `init` has left out before the validation scans, which they resemble."""
    gaps: set[Path] = set()
    for entry in config.data.split.valid:
        if RANGE in entry:
            first = range_ends(entry)[0]
            before = [file for file in files if natural(file) < natural(first)]
            for file in before[::-1][: len(taken) // (GAP - 1)]:
                if file in taken:
                    break
                gaps.add(file)
    return gaps
