"""Plain folders of scans, with labels in a field or in a file of the same name."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rangeseg.common.errors import UserError, reading
from rangeseg.common.files import natural
from rangeseg.config.data import Data
from rangeseg.dataset.formats import READERS, TEXT_SUFFIXES, text
from rangeseg.dataset.formats.edited import clouds_in, field_names, label_name
from rangeseg.dataset.formats.file_scan import FileScan
from rangeseg.dataset.formats.labels import LABEL_SUFFIXES
from rangeseg.dataset.layouts.base import Layout, hold_out
from rangeseg.dataset.scan import ScanRef

LABEL_FOLDERS = ("labels", "label", "annotations", "lidarseg", "predictions")
# Tables of numbers that lie beside scans, and are none.
NO_SCANS = re.compile(r"pose|calib|^time|traj|odom|ground_?truth|^(gps|gnss|imu|oxts)", re.I)
# Last words of files that hold one value for each point, and are not its true class.
NO_TRUTH = re.compile(r"pred|inst|conf|prob|score|mask", re.I)
MAX_UNNAMED_COLUMNS = 11  # a pose has 12
RANGE = " .. "
GAP = 20  # of so many frames, one is left out between training and validation
SPLIT_NAMES = {
    "train": ("train", "training"),
    "valid": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}


def _stem(name: str) -> str:
    """A file's name, or its path, without the suffix of its format."""
    return name[:-8] if name.lower().endswith(".pcd.bin") else os.path.splitext(name)[0]


def _suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def _scan_names(folder: Path, names: list[str], among_others: bool) -> list[str]:
    """Those of the folder's files that are scans. Strings, since `Path`s are slow by the 10,000."""
    names = [name for name in names if _suffix(name) in READERS and name[0] != "."]
    names = [
        name
        for name in names
        if _suffix(name) not in TEXT_SUFFIXES or _is_text_scan(folder / name, among_others)
    ]
    # Beside a scan of another format, an .npy file of the same name holds its labels.
    others = {_stem(name) for name in names if _suffix(name) != ".npy"}
    return [name for name in names if _suffix(name) != ".npy" or _stem(name) not in others]


def _has_binary_scans(names: Iterable[str]) -> bool:
    binary = READERS.keys() - {".npy", *TEXT_SUFFIXES}
    return any(_suffix(name) in binary for name in names)


def _scan_names_in(folder: Path) -> list[str]:
    names = os.listdir(folder)
    return _scan_names(folder, names, _has_binary_scans(names))


def scan_files(place: Path) -> list[Path]:
    """The scans at or below `place`, in natural order."""
    if place.is_file():
        return [place]
    listing = {}
    for parent, folders, names in os.walk(place, followlinks=True):
        folders[:] = [f for f in folders if f.lower() not in LABEL_FOLDERS and f[0] != "."]
        listing[Path(parent)] = names
    among_others = any(map(_has_binary_scans, listing.values()))
    files = [
        folder / name
        for folder, names in listing.items()
        for name in _scan_names(folder, names, among_others)
    ]
    return sorted(files, key=natural)


def _is_text_scan(file: Path, among_others: bool) -> bool:
    """Labels, poses and notes are text files too. Among other scans, the bar is higher."""
    if NO_SCANS.search(file.name):
        return False
    with reading(file):
        table = text.peek(file)
    most_columns = 5 if among_others else MAX_UNNAMED_COLUMNS
    return table is not None and (bool(table.names) or table.width <= most_columns)


class _LabelFinder:
    """Finds the label files of the scans in one folder."""

    def __init__(self, folder: Path, root: Path, label_root: Path) -> None:
        parts = folder.relative_to(root).parts
        places = [list(parts)]
        # Beside the scans, or where one folder of their path is replaced by `labels`, or below.
        for word in LABEL_FOLDERS[:3]:
            for spelling in (word, word.title()):
                places += [
                    [*parts[:i], spelling, *parts[i + 1 :]] for i in reversed(range(len(parts)))
                ]
                places += [[*parts, spelling]]
        folders = [label_root.joinpath(*place) for place in places]
        existing = [place for place in folders if place.is_dir()] or folders
        self.expected = existing[min(1, len(existing) - 1)]

        self.by_stem: dict[str, Path] = {}
        self.clouds: dict[str, Path] = {}
        scans = set(_scan_names_in(folder))
        for place in filter(Path.is_dir, existing):
            if not place.samefile(folder):
                self.clouds = clouds_in(place) | self.clouds
            names = sorted(set(os.listdir(place)) - (scans if place == folder else set()))
            for suffix in LABEL_SUFFIXES:
                for name in names:
                    if name.lower().endswith(suffix):
                        self.by_stem.setdefault(name[: -len(suffix)], place / name)
        # GOOSE ends a scan's name with its sensor, and that of its labels with another word.
        stems = set(map(_stem, scans))
        self.scan_starts = Counter(map(_without_last_word, stems))
        self.by_start = defaultdict(list)
        for stem, path in self.by_stem.items():
            if stem not in stems and not NO_TRUTH.search(
                stem.removeprefix(_without_last_word(stem))
            ):
                self.by_start[_without_last_word(stem)].append(path)

    def label_of(self, scan: Path) -> Path:
        """Where its labels are, or else where they belong."""
        stem = _stem(scan.name)
        if stem in self.by_stem:
            return self.by_stem[stem]
        start = _without_last_word(stem)
        if self.scan_starts[start] == 1 and len(self.by_start[start]) == 1:
            return self.by_start[start][0]
        return self.expected / f"{stem}.label"


def _without_last_word(stem: str) -> str:
    """A number is no word, or frame_1 would get the labels of frame_2."""
    return re.sub(r"(?<=\d)[_.-]+[A-Za-z][A-Za-z\d]*$", "", stem)


def _names(files: Sequence[str]) -> list[str]:
    """Paths without their format's suffix, unless two scans differ only in that."""
    uses = Counter(map(_stem, files))
    return [_stem(file) if uses[_stem(file)] == 1 else file for file in files]


def range_ends(entry: str) -> list[Path]:
    return [Path(end.strip().replace("\\", "/")) for end in entry.split(RANGE, 1)]


def entry_files(entry: str, root: Path, split: str) -> list[Path]:
    ends = range_ends(entry)
    first, last = root / ends[0], root / ends[-1]
    if len(ends) == 1:
        files = scan_files(first)
    else:
        common = Path(os.path.commonpath([first, last]))
        files = [f for f in scan_files(common) if natural(first) <= natural(f) <= natural(last)]
    if not files and first.exists():
        raise UserError(f"split.{split}: {root / entry} holds no {', '.join(READERS)} file.")
    return files


def refs_of(
    files: list[Path], root: Path, label_root: Path | None, *, label_files: bool = True
) -> list[FileScan]:
    """Without `label_files`, only an editor's clouds are looked for below `label_root`."""
    depth = len(root.parts)
    names = _names(["/".join(file.parts[depth:]) for file in files])
    finders: dict[Path, _LabelFinder] = {}
    refs = []
    for name, file in zip(names, files, strict=True):
        label = edited = None
        if label_root:
            folder = file.parent
            if folder not in finders:
                finders[folder] = _LabelFinder(folder, root, label_root)
            label = finders[folder].label_of(file) if label_files else None
            edited = finders[folder].clouds.get(_stem(file.name))
        refs.append(FileScan(name, f"{name}.label", file, label, edited=edited))
    return refs


def seemingly_labelled(refs: list[FileScan]) -> list[FileScan]:
    """By names and headers alone. Where some have label files, a field is taken for none."""
    if any(ref.has_label_file() for ref in refs):
        return [ref for ref in refs if ref.has_labels()]
    return [ref for ref in refs if ref.has_labels() or label_name(field_names(ref.scan))]


def labels_without_scans(refs: Sequence[ScanRef]) -> Iterator[Path]:
    """The files beside the scans' labels that look like labels, but have no scan of their name."""
    pairs = {ref.label: ref.scan for ref in refs if isinstance(ref, FileScan) and ref.label}
    folders = {label.parent: scan.parent for label, scan in pairs.items()}
    for label_folder, scan_folder in folders.items():
        stems = set(map(_stem, _scan_names_in(scan_folder)))
        stems |= set(map(_without_last_word, stems))
        for path in sorted(label_folder.glob("[!.]*")):
            if (
                path.suffix in LABEL_SUFFIXES
                and path not in pairs
                and not {path.stem, _without_last_word(path.stem)} & stems
            ):
                yield path


def _split_folder(file: Path) -> tuple[str, str] | None:
    """The split that the first such folder in the file's path is named after, and that folder."""
    for depth, part in enumerate(file.parts[:-1], 1):
        for split, names in SPLIT_NAMES.items():
            if part.lower() in names:
                return split, "/".join(file.parts[:depth])
    return None


def named_split(file: Path) -> str | None:
    found = _split_folder(file)
    return found[0] if found else None


def split_of_files(files: list[Path]) -> dict[str, list[str]]:
    """By folder names, else by whole folders, else the last frames with a gap before them."""
    named: dict[str, list[str]] = {}
    training = []
    for file in files:
        if found := _split_folder(file):
            split, folder = found
            if folder not in named.setdefault(split, []):
                named[split].append(folder)
            if split == "train":
                training.append(file)
    if "train" in named and "valid" in named:
        return named
    if training:
        files = training
    else:
        named = {}
    groups = [parent.as_posix() for parent in dict.fromkeys(file.parent for file in files)]
    known = set(map(Path, groups))
    nested = any(known.intersection(group.parents) for group in known)
    if len(groups) > 1 and not nested:
        return named | hold_out(groups)
    if len(files) < 2:
        return named | {"train": [files[0].as_posix()]}
    parts = hold_out([file.as_posix() for file in files])
    gap = len(files) // GAP
    parts["train"] = parts["train"][: len(parts["train"]) - gap]
    return named | {split: [RANGE.join((names[0], names[-1]))] for split, names in parts.items()}


class Folder(Layout):
    """A split's entries are folders, files, or ranges of files such as `a/1.pcd .. a/9.pcd`."""

    def find(self, data: Data, root: Path, label_root: Path, split: str) -> list[FileScan]:
        entries = getattr(data.split, split)
        files = [file for entry in entries for file in entry_files(entry, root, split)]
        return refs_of(files, root, label_root, label_files=not data.label_field)

    def check_entries(self, entries: list[str], root: Path, split: str) -> None:
        for end in (end for entry in entries for end in range_ends(entry)):
            if end.is_absolute() or ".." in end.parts or not (root / end).exists():
                raise UserError(f"split.{split} names {end}, which is not below the root {root}.")

    def detect(self, root: Path) -> dict[str, Any] | None:
        refs = refs_of(scan_files(root), root, root)
        # Where only some have labels, it is those that must be shared out.
        chosen = seemingly_labelled(refs) or refs
        return (
            {"split": split_of_files([r.scan.relative_to(root) for r in chosen])} if refs else None
        )

    def unpaired_labels(self, refs: Sequence[ScanRef]) -> Iterator[Path]:
        return labels_without_scans(refs)
