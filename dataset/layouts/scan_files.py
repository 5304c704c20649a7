"""Which files of a folder are scans."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from rangeseg.common.errors import reading
from rangeseg.common.files import natural
from rangeseg.dataset.formats import READERS, TEXT_SUFFIXES, text

LABEL_FOLDERS = ("labels", "label", "annotations", "semantic_mask")
NO_SCAN_FOLDERS = (*LABEL_FOLDERS, "lidarseg", "predictions", "instance_mask")
# Tables of numbers that lie beside scans, and are none.
NO_SCANS = re.compile(r"pose|calib|^time|traj|odom|ground_?truth|^(gps|gnss|imu|oxts)", re.I)
# What `predict` writes beside a prediction, for looking at.
BY_PRODUCTS = (".confidence.npy", ".labelled.ply")
MAX_UNNAMED_COLUMNS = 11  # a pose has 12


def stem_of(name: str) -> str:
    """Return a file's name, or its path, without the suffix of its format."""
    return name[:-8] if name.lower().endswith(".pcd.bin") else os.path.splitext(name)[0]


def suffix_of(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def _scan_names(folder: Path, names: list[str], among_others: bool) -> list[str]:
    """Return those `names` in a folder that are scans. Strings are much faster than paths."""
    names = [name for name in names if suffix_of(name) in READERS and name[0] != "."]
    names = [name for name in names if not name.endswith(BY_PRODUCTS)]
    names = [
        name
        for name in names
        if suffix_of(name) not in TEXT_SUFFIXES or _is_text_scan(folder / name, among_others)
    ]
    # Beside a scan of another format, an .npy file of the same name holds its labels.
    others = {stem_of(name) for name in names if suffix_of(name) != ".npy"}
    return [name for name in names if suffix_of(name) != ".npy" or stem_of(name) not in others]


def _has_binary_scans(names: Iterable[str]) -> bool:
    binary = READERS.keys() - {".npy", *TEXT_SUFFIXES}
    return any(suffix_of(name) in binary for name in names)


def scan_names_in(folder: Path) -> list[str]:
    names = os.listdir(folder)
    return _scan_names(folder, names, _has_binary_scans(names))


def scan_files(place: Path) -> list[Path]:
    """Return the scan files at or below `place`, in natural order."""
    if place.is_file():
        return [place]
    listing = {}
    for parent, folders, names in os.walk(place, followlinks=True):
        folders[:] = [f for f in folders if f.lower() not in NO_SCAN_FOLDERS and f[0] != "."]
        listing[Path(parent)] = names
    among_others = any(map(_has_binary_scans, listing.values()))
    files = [
        folder / name
        for folder, names in listing.items()
        for name in _scan_names(folder, names, among_others)
    ]
    return sorted(files, key=natural)


def _is_text_scan(file: Path, among_others: bool) -> bool:
    """Tell a text scan from labels, poses and notes. The test is stricter beside binary scans."""
    if NO_SCANS.search(file.name):
        return False
    with reading(file):
        table = text.peek(file)
    most_columns = 5 if among_others else MAX_UNNAMED_COLUMNS
    return table is not None and (bool(table.names) or table.width <= most_columns)
