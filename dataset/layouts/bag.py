"""The clouds of ROS bags as scans."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from rangeseg.common.errors import UserError
from rangeseg.common.streams import progress
from rangeseg.config.data import Data
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.bags import Bag, BagCloud, bag_files
from rangeseg.dataset.formats.records import with_grid
from rangeseg.dataset.formats.writing import as_file, fields_of_points
from rangeseg.dataset.layouts.base import Layout, check_below
from rangeseg.dataset.layouts.pairing import scan_files
from rangeseg.dataset.scan import Fields, ScanRef, check_point_limit


@dataclass(frozen=True)
class BagScan(ScanRef):
    """One cloud of a bag as a scan. It reads like the PCD file that `extract` makes of it."""

    frame: BagCloud

    def read_fields(self, sensor: Sensor) -> Fields:
        points = self.frame.points()
        check_point_limit(points.size, self.source)
        return with_grid(fields_of_points(points), *points.shape)

    def read_labels(self) -> np.ndarray:
        raise UserError(f"{self.source} has no labels. If a field holds them, set label_field.")

    def has_labels(self) -> bool:
        return False

    def size(self) -> int:
        return self.frame.size

    def excerpt(self, length: int) -> bytes:
        start = max(0, self.size() - length) // 2
        return self.frame.data()[start : start + length]

    @property
    def source(self) -> str:
        return f"{self.frame.storage.path} at {self.frame.name}"

    @property
    def label_source(self) -> str:
        return f"label file for {self.source}"

    def origin(self) -> tuple[Path, tuple[int, int]]:
        return self.frame.storage.path.resolve(), self.frame.place

    def modified(self, *, labels: bool = False) -> float:
        return self.frame.storage.path.stat().st_mtime

    def as_files(self) -> dict[str, bytes]:
        return {f"{self.frame.name}.pcd": as_file(self.frame.points(), "pcd")}


def is_bag(place: Path) -> bool:
    """Tell whether `place` is a bag. A folder that also holds scan files does not count as one."""
    return bool(bag_files(place)) and (place.is_file() or not scan_files(place))


def bag_scans(place: Path, topic: str | None, folder: str = "") -> list[BagScan]:
    """Return the clouds of a bag as scans, named by their times, and below `folder` if given."""
    state = tuple((file.resolve(), file.stat().st_mtime_ns) for file in bag_files(place))
    refs = []
    for frame in _frames(place, topic, state):
        name = f"{folder}/{frame.name}" if folder else frame.name
        refs.append(BagScan(name, f"{name}.label", frame))
    return refs


@lru_cache(16)
def _frames(place: Path, topic: str | None, _state: object) -> list[BagCloud]:
    """List a bag's clouds. The list is cached while `_state`, its files' times, stays the same."""
    bag = Bag(place, topic)
    return [frame for frame, _ in progress(bag.frames(), bag.count, f"reading {place.name}")]


class Bags(Layout):
    """The layout in which a split's entries are bags, as files or as folders."""

    def find(self, data: Data, root: Path, label_root: Path, split: str) -> list[BagScan]:
        entries = getattr(data.split, split)
        return [ref for entry in entries for ref in bag_scans(root / entry, data.topic, entry)]

    def all_entries(self, root: Path) -> list[str]:
        return [place.name for place in sorted(root.iterdir()) if is_bag(place)]

    def check_entries(self, entries: list[str], root: Path, split: str) -> None:
        for entry in entries:
            check_below(Path(entry), root, split)
