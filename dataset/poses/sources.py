"""From the value of --poses to the poses of each recording's scans, in each way to read them.

A *reading* is one interpretation of a source, such as with or without a calibration file.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import compress, groupby
from pathlib import Path, PurePosixPath

import numpy as np

from rangeseg.common.errors import UserError
from rangeseg.common.outputs import digest
from rangeseg.dataset.bags import Bag
from rangeseg.dataset.formats.file_scan import FileScan
from rangeseg.dataset.layouts.bag import BagScan, is_bag
from rangeseg.dataset.layouts.times import in_time_order, moments_of, name_of
from rangeseg.dataset.poses.bag_poses import poses_in_bag
from rangeseg.dataset.poses.table import read_mount, read_table
from rangeseg.dataset.poses.trajectory import POSE_FILE, is_known
from rangeseg.dataset.scan import ScanRef

# The value of --poses that names no file.
ESTIMATE = "estimate"
CALIBRATION = "calib.txt"


@dataclass(frozen=True)
class Recording:
    """The n scans of one folder or bag, with their poses if a `source` gives some."""

    refs: list[ScanRef]
    source: str = ""  # a value of --poses that gives them again
    # The poses (n, 4, 4) by the way in which the source was read, the likeliest first.
    readings: dict[str, np.ndarray] = field(default_factory=dict)
    is_stated: bool = False  # the user has named the source
    map: str = ""  # is equal for recordings whose poses are known to share their origin

    @property
    def poses(self) -> np.ndarray:
        """The scans' poses (n, 4, 4) by the likeliest way to read the source; NaN if lacking."""
        return next(iter(self.readings.values()), np.full((len(self.refs), 4, 4), np.nan))

    def part(self, kept: slice) -> "Recording":
        readings = {how: p[kept] for how, p in self.readings.items() if is_known(p[kept]).any()}
        return replace(self, refs=self.refs[kept], readings=readings)


def recordings_of(refs: Sequence[ScanRef]) -> list[list[ScanRef]]:
    """Group scans by their folders or bags, and sort a group by time if its names are times."""
    groups = (list(scans) for _, scans in groupby(refs, lambda ref: PurePosixPath(ref.id).parent))
    return [[scans[i] for i in in_time_order(list(map(name_of, scans)))] for scans in groups]


def is_estimate(poses: Path | None) -> bool:
    return str(poses).lower() == ESTIMATE


def parts_of(poses: Path) -> tuple[Path, str]:
    """Split FILE:COLUMNS or BAG:TOPIC. A source without such an end gets an empty one."""
    path, _, detail = str(poses).rpartition(":")
    is_whole = poses.exists() or len(path) < 2  # which allows for the letter of a Windows drive
    return (poses, "") if is_whole else (Path(path), detail)


def read_recordings(groups: list[list[ScanRef]], poses: Path) -> list[Recording]:
    """Read the poses of some recordings' scans, and refuse a source that has none of them.

    `poses` is one file or bag for all, the name of a file beside each, or a topic of their bags.
    """
    path, detail = parts_of(poses)
    everything = [ref for group in groups for ref in group]
    if path.exists() and is_bag(path):
        return [next(from_bag(group, path, detail)) for group in groups]
    if not path.exists() and not path.suffix and all(isinstance(r, BagScan) for r in everything):
        return [next(from_bag(group, None, path.as_posix())) for group in groups]
    if path.exists() or path.name != str(path):
        return _from_one_table(groups, path, detail)
    files = [beside(group[0], path.name) for group in groups]
    if not any(files):
        raise UserError(f"{path} is neither in this folder nor beside {everything[0].source}.")
    return [
        from_table(group, file, detail) if file else Recording(group)
        for group, file in zip(groups, files, strict=True)
    ]


def _from_one_table(groups: list[list[ScanRef]], path: Path, columns: str) -> list[Recording]:
    """Share a file's poses out. The poses.tum of one folder is not for another that has its own."""
    files = [beside(group[0], POSE_FILE) for group in groups]
    is_named = [bool(file and file.resolve() == path.resolve()) for file in files]
    takes = [
        named or not (file and any(is_named)) for file, named in zip(files, is_named, strict=True)
    ]
    whole = from_table([ref for group in compress(groups, takes) for ref in group], path, columns)
    ends = np.cumsum(np.multiply(list(map(len, groups)), takes))
    return [
        whole.part(slice(end - len(group), end)) if is_taken else Recording(group)
        for group, end, is_taken in zip(groups, ends, takes, strict=True)
    ]


def beside(ref: ScanRef, name: str) -> Path | None:
    """Return the file of that name in a scan's folder or in the one above, if there is one."""
    folders = ref.scan.parents[:2] if isinstance(ref, FileScan) else ()
    return next((folder / name for folder in folders if (folder / name).is_file()), None)


def from_table(refs: list[ScanRef], path: Path, columns: str = "") -> Recording:
    """Return the scans with a file's poses, as the LiDAR's own and as those of its carrier."""
    trajectory, names = read_table(path, columns)
    poses, readings = trajectory.of_scans(refs), {}
    for file in filter(None, (path.with_name(CALIBRATION), beside(refs[0], CALIBRATION))):
        if not np.allclose(mount := read_mount(file), np.eye(4)):
            readings[f"{path}, read as {names}, with the Tr of {file}"] = poses @ mount
    readings[f"{path}, read as {names} of the LiDAR itself"] = poses
    source = f"{path.resolve()}:{columns}".rstrip(":")
    return Recording(refs, source, readings, map=digest(trajectory.rows.tobytes()))


def from_bag(refs: list[ScanRef], place: Path | None, topic: str = "") -> Iterator[Recording]:
    """Yield the scans with the poses of a bag's `topic`, or else of each that fits their frame.

    Without a `place`, the bag is the scans' own.
    """
    cloud = refs[0].frame if isinstance(refs[0], BagScan) else None
    if not (place := place or (cloud.bag if cloud else None)):
        return
    frame = (cloud or next(Bag(place).frames())[0]).frame_id
    seconds = np.array([moment.seconds for moment in moments_of(list(map(name_of, refs)))])
    bag, problems = poses_in_bag(place), []
    for name in [f"/{topic.strip('/')}"] if topic else bag.topics or ["/tf"]:
        try:
            yield Recording(refs, f"{place.resolve()}:{name}", bag.readings(name, frame, seconds))
        except UserError as error:
            problems.append(error)
    if problems:
        raise problems[0]


def has_poses(ref: ScanRef) -> bool:
    """Tell whether a scan is of a bag that has a topic with poses."""
    with suppress(UserError):
        return isinstance(ref, BagScan) and bool(poses_in_bag(ref.frame.bag).topics)
    return False
