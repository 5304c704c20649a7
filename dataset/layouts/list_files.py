"""A split given as a text file that names one scan, or one sequence of scans, on each line."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from rangeseg.common.errors import UserError, reading
from rangeseg.common.text import decoded
from rangeseg.config.data import LIST_SUFFIXES
from rangeseg.dataset.formats import text
from rangeseg.dataset.formats.file_scan import FileScan
from rangeseg.dataset.layouts.pairing import stem_of
from rangeseg.dataset.scan import ScanRef


def is_list_file(path: Path) -> bool:
    """Tell a list from a folder, and from a scan that is a text file."""
    with reading(path):
        return path.suffix.lower() in LIST_SUFFIXES and path.is_file() and not text.peek(path)


def lines_of(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the number and the words of each line of a list that is no comment and not empty."""
    with reading(path):
        lines = decoded(path.read_bytes()).replace("\\", "/").splitlines()
    for number, line in enumerate(lines, 1):
        if words := re.findall(r"[^\s,;\"']+", line.partition("#")[0]):
            yield number, words


def listed_scans(path: Path, refs: Sequence[ScanRef], *, missing_ok: bool) -> list[ScanRef]:
    """Return those of `refs` that a list names, in its order.

    A line may give a scan's id, its path or the end of that, or the folder or scene of some scans.
    """
    by_name: dict[str, list[ScanRef]] = defaultdict(list)
    by_folder: dict[str, list[ScanRef]] = defaultdict(list)
    for ref in refs:
        names = [ref.id, *([stem_of(ref.scan.as_posix())] if isinstance(ref, FileScan) else [])]
        # A spreadsheet drops the leading zeros of a sequence and a frame.
        unpadded = re.sub(r"\b0+(?=\d)", "", ref.id.lower())
        for end in {unpadded, *(end for name in names for end in _ends(name))}:
            by_name[end].append(ref)
        by_folder[ref.id.lower().rpartition("/")[0]].append(ref)

    scans: list[ScanRef] = []
    for number, words in lines_of(path):
        # A name may hold spaces, be parted into sequence and frame, or be followed by its labels.
        parted = [" ".join(words), "/".join(words), "/".join(words[:2])]
        names = parted if "/" not in words[0] else []
        names += [words[0], " ".join(words)]
        ends = (end for name in names for end in _spellings(name))
        matches = next((by_name[end] for end in ends if end in by_name), [])
        if in_folder := by_folder.get(" ".join(words).lower().strip("/")):
            scans += in_folder
        elif len(matches) == 1:
            scans += matches
        elif matches or not (missing_ok or _is_title(words, scans)):
            named = f"{len(matches)} scans" if matches else "no scan"
            raise UserError(
                f"{path}, line {number}: '{names[0][:80]}' names {named} below the root. Write a "
                f"scan's path, or its id, such as {refs[0].id}."
            )
    return scans


def _ends(name: str) -> list[str]:
    """Return a path and all its ends, such as a/b/c, b/c and c, in lower case."""
    parts = name.lower().split("/")
    return ["/".join(parts[first:]) for first in range(len(parts))]


def _spellings(name: str) -> Iterator[str]:
    """Yield the ends of the path `name` by which to look a scan up, with and without suffix.

    A path from another machine begins with other folders, so its last three parts are enough.
    """
    for spelling in (name, stem_of(name)):
        ends = _ends(spelling)
        yield from ends[: max(1, len(ends) - 2)]


def _is_title(words: list[str], scans_above: list[ScanRef]) -> bool:
    return not scans_above and not re.search(r"\d{2}|/", "".join(words))
