"""Scans in the order of their recording, with poses that their clouds have verified."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path, PurePosixPath

import numpy as np

from rangeseg.common import files, outputs
from rangeseg.common.streams import spread
from rangeseg.common.text import warn
from rangeseg.dataset.identity import scan_key
from rangeseg.dataset.layouts.bag import BagScan
from rangeseg.dataset.layouts.splitting import moment_of, name_of
from rangeseg.dataset.poses.levelling import Levelling
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import ScanRef

SAMPLE_CLOUDS = 16


@dataclass(frozen=True)
class Drive:
    """The n frames of one or more recordings, with their poses.

    The drive is cut into segments wherever a step could not be verified. Poses compare only within
    one segment.
    """

    refs: list[ScanRef]
    reader: Reader
    levelling: Levelling
    poses: np.ndarray  # (n, 4, 4): of the levelled points, in their segment's first frame
    segment: np.ndarray  # (n,): each frame's segment, counted from 0 along the drive
    cuts: list[int]  # the frames that a failed step leads to
    estimated: dict[str, str]  # for each recording whose poses were estimated, a TUM file by name

    @cached_property
    def index_of(self) -> dict[ScanRef, int]:
        return {ref: index for index, ref in enumerate(self.refs)}

    @cached_property
    def places(self) -> np.ndarray:
        """The centre (n, 3) of each frame's points, relative to its segment's first frame."""
        return self.levelling.places(self.poses)

    @cached_property
    def travelled(self) -> np.ndarray:
        """The metres (n,) driven up to each frame. They compare only within one segment."""
        steps = np.linalg.norm(np.diff(self.poses[:, :3, 3], axis=0), axis=1)
        return np.cumsum([0, *steps])

    @cached_property
    def digest(self) -> str:
        """A digest of the scans and their poses, on all of which a frame's labels may depend."""
        millimetres = np.round(self.poses * 1000).astype(np.int64).tobytes()
        return outputs.digest(digest_of(self.refs, self.reader).encode() + millimetres)[:16]

    def around(self, index: int, frames: int) -> range:
        """Return the indices that lie within so many `frames` of frame `index`, in its segment."""
        first, end = np.searchsorted(self.segment, self.segment[index] + np.arange(2))
        return range(max(first, index - frames), min(end, index + frames + 1))

    def is_alone(self, index: int) -> bool:
        """Tell whether a frame has no verified pose relative to any other frame."""
        return len(self.around(index, 1)) == 1

    def between(self, target: int, source: int) -> np.ndarray:
        """Return the transform (4, 4) from frame `source` to frame `target`, of one segment."""
        assert self.segment[target] == self.segment[source]
        return np.linalg.inv(self.poses[target]) @ self.poses[source]

    def write_estimates(self, folder: Path) -> None:
        """Write the poses that were estimated into `folder`, for --poses. No file is replaced."""
        for name, text in self.estimated.items():
            path = folder / name
            if not path.exists():
                files.write(path, text)
            elif outputs.digest(path) != outputs.digest(text.encode()):
                warn(f"{path} has other poses than were used here, and stays as it is")


def recordings_of(refs: Sequence[ScanRef]) -> list[list[ScanRef]]:
    """Group scans by their folders or bags, and sort a group by time if its names are times."""
    recordings = [
        list(scans) for _, scans in groupby(refs, lambda ref: PurePosixPath(ref.id).parent)
    ]
    for scans in recordings:
        if all(moment_of(name_of(ref)).timeline is None for ref in scans):
            scans.sort(key=lambda ref: moment_of(name_of(ref)).seconds)
    return recordings


def digest_of(refs: Sequence[ScanRef], reader: Reader) -> str:
    """Return a digest of the scans' contents, order and unit, which their names do not change."""
    # A bag's cloud can only be read whole, and its name tells it apart as well.
    clouds = [ref for ref in refs if isinstance(ref, BagScan)]
    sample = [*spread(clouds, SAMPLE_CLOUDS), *(r for r in refs if not isinstance(r, BagScan))]
    contents = [scan_key(ref).split(":")[-2:] for ref in sample]
    contents += [[ref.frame.name, str(ref.size())] for ref in clouds]
    return outputs.digest(repr((contents, reader.sensor.xyz_scale)).encode())[:24]
