"""The base class of the layouts, which describes a data set's conventions."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rangeseg.common.errors import UserError
from rangeseg.config.data import Data
from rangeseg.config.load import load_config
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.formats.file_scan import FileScan
from rangeseg.dataset.formats.labels import read_labels
from rangeseg.dataset.layouts.pairing import shared_file
from rangeseg.dataset.scan import ScanRef, check_counts


class MethodDescription(NamedTuple):
    """The description of a method that a benchmark's leaderboard shows."""

    name: str
    pdf_url: str = ""
    code_url: str = ""
    external_data: bool = False  # the model began from other weights


class Layout(ABC):
    """Which files belong together, and how predictions are written. Only `find` is required."""

    # The size of the benchmark's test split, if there is one.
    test_scans: int | None = None

    @abstractmethod
    def find(self, data: Data, root: Path, label_root: Path, split: str) -> Sequence[ScanRef]:
        """Return the scans of a split, in a fixed order. They need not all exist."""

    def check_entries(self, entries: list[str], root: Path, split: str) -> None:  # noqa: B027
        """Refuse a split that names something that is not there. A resumed run skips this check."""

    def detect(self, root: Path) -> dict[str, Any] | None:
        """Return the data file's `split` and other keys if `root` has this layout, else None."""
        return None

    def all_entries(self, root: Path) -> list[str]:
        """Return split entries for all scans below `root`, among which a list file chooses."""
        raise UserError("this layout takes no list files. Name its folders in the split.")

    def claims(self, entries: list[str], root: Path) -> bool:
        """Tell whether a split's entries have this layout's form, which overrides `layout`."""
        return False

    def adopt(self, file: Path) -> ScanRef | None:
        """Return a reference to a scan `file`, or None if it is not in this layout's folders."""
        return None

    def pairing_problems(
        self, refs: Sequence[FileScan], root: Path, label_root: Path, entries: list[str]
    ) -> Iterator[str]:
        """Yield a sentence on each label file that has two scans, or none."""
        scans = defaultdict(list)
        for ref in refs:
            scans[ref.label].append(ref.scan)
        return (
            shared_file(label, files) for label, files in scans.items() if label and len(files) > 1
        )

    def encode(self, predicted: np.ndarray, classes: ClassMap) -> bytes:
        """Return the bytes of a prediction file for the classes (N,): their ids as uint32."""
        return classes.ids[predicted].astype("<u4").tobytes()

    def decode(self, path: Path, points: int, classes: ClassMap) -> np.ndarray:
        """Read a prediction file for a scan of so many points, and return its classes (N,)."""
        ids = read_labels(path)
        check_counts(path, len(ids), points)
        return classes.to_classes(ids, path, predicted=True)

    def submission_extras(self, split: str | None, method: MethodDescription) -> dict[str, str]:
        """Return the text files, by path, that the benchmark's zip holds beside the predictions."""
        return {}


def check_below(entry: Path, root: Path, split: str) -> None:
    """Refuse an entry of a split that is no file or folder below the root."""
    if entry.is_absolute() or ".." in entry.parts or not (root / entry).exists():
        raise UserError(f"split.{split} names {entry}, which is not below the root {root}.")


def preset_keys(name: str, keys: set[str]) -> dict[str, Any]:
    """Return the values that the data preset `name` has for these `keys`."""
    preset = load_config(None, name).plain()["data"]
    return {key: value for key, value in preset.items() if key in keys}
