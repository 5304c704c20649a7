"""Scans in the order of their recording, with poses that their clouds have verified."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath

import numpy as np

from rangeseg.common import outputs
from rangeseg.dataset.poses.cache import digest_of
from rangeseg.dataset.poses.levelling import Levelling
from rangeseg.dataset.poses.locator import Locator
from rangeseg.dataset.poses.sources import Recording
from rangeseg.dataset.poses.trajectory import POSE_FILE, write_poses
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import ScanRef


@dataclass(frozen=True)
class Drive:
    """The n frames of one or more recordings, with their poses.

    The drive is cut into segments wherever a step could not be verified. Poses compare only within
    one segment.
    """

    recordings: list[Recording]  # with the poses of their files' points, each in its own map
    locator: Locator
    poses: np.ndarray  # (n, 4, 4): of the levelled points, in their segment's first frame
    segment: np.ndarray  # (n,): each frame's segment, counted from 0 along the drive
    cuts: list[int]  # the frames that a failed step leads to

    @property
    def reader(self) -> Reader:
        return self.locator.reader

    @property
    def levelling(self) -> Levelling:
        return self.locator.levelling

    @cached_property
    def refs(self) -> list[ScanRef]:
        return [ref for recording in self.recordings for ref in recording.refs]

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


def write_pose_files(folder: Path, recordings: Sequence[Recording]) -> None:
    """Write each recording's poses into an output folder, where `init` and --poses find them."""
    for recording in recordings:
        if recording.readings and recording.refs[1:]:
            below = PurePosixPath(recording.refs[0].id if recordings[1:] else ".").parent
            write_poses(folder / below / POSE_FILE, recording.refs, recording.poses)
