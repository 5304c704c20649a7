"""A drive in tiles, each of which is short enough to be shown and labelled at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from rangeseg.common.streams import spread
from rangeseg.dataset.geometry import moved
from rangeseg.dataset.image.cloud import Cloud
from rangeseg.dataset.poses.drive import Drive
from rangeseg.dataset.poses.locating import open_drive
from rangeseg.dataset.poses.trajectory import POSE_FILE
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.record import short_names
from rangeseg.dataset.scan import INTENSITY_FIELDS, Scan, ScanRef
from rangeseg.dataset.sensor.survey import check_scans

# A tile spans at most this many metres and this many frames, but it may always have the fewest.
TILE_METRES, MOST_FRAMES, FEWEST_FRAMES = 120, 400, 48
# Only its key frames are merged. They have at most so many points together.
KEY_POINTS = 2_500_000


@dataclass(frozen=True)
class TiledDrive:
    """A drive's frames, which are numbered from 0, in tiles of consecutive ones."""

    drive: Drive

    @classmethod
    def open(
        cls, refs: Sequence[ScanRef], reader: Reader, poses: Path | None, known: Sequence[Path] = ()
    ) -> "TiledDrive":
        """Verify the scans and their poses: `poses`, a bag's, `known` ones, or estimated ones."""
        check_scans(refs, reader)
        beside = [Path(POSE_FILE), Path("poses.txt")]
        return cls(open_drive(refs, reader, poses, known=[*known, *beside]))

    @cached_property
    def names(self) -> list[str]:
        return short_names(self.drive.refs)

    @cached_property
    def tiles(self) -> list[range]:
        """The frames of each tile. A scan that has no pose relative to others is one by itself."""
        steps = np.diff(self.drive.travelled, prepend=0)
        shares = (steps / TILE_METRES).clip(1 / MOST_FRAMES, 1 / FEWEST_FRAMES)
        tiles = []
        for segment in range(self.drive.segment[-1] + 1):
            frames = np.flatnonzero(self.drive.segment == segment)
            filled = shares[frames].cumsum()
            count = int(np.ceil(filled[-1] - 1e-6))
            ends = filled.searchsorted(np.arange(1, count) * filled[-1] / count, "right")
            tiles += [range(part[0], part[-1] + 1) for part in np.split(frames, ends)]
        return tiles

    @cached_property
    def tile_of(self) -> list[int]:
        """The number of each frame's tile."""
        return [number for number, frames in enumerate(self.tiles) for _ in frames]

    def key_frames(self, tile: int) -> list[int]:
        """Return the frames that stand for a tile, which are evenly spread over it."""
        frames = self.tiles[tile]
        points = len(self.drive.reader.scan(self.drive.refs[frames[len(frames) // 2]]))
        return spread(list(frames), int(np.clip(KEY_POINTS // max(points, 1), 1, FEWEST_FRAMES)))

    def pose(self, frame: int) -> np.ndarray:
        """Return the transform (4, 4) from a frame's upright points to its tile's coordinates.

        Those begin at the tile's middle frame.
        """
        frames = self.tiles[self.tile_of[frame]]
        return self.drive.between(frames[len(frames) // 2], frame)

    def path(self, tile: int) -> np.ndarray:
        """Return the sensor's place (n, 3) in each of a tile's frames."""
        return np.array([self.pose(frame)[:3, 3] for frame in self.tiles[tile]])

    def placed(self, frame: int, cloud: Cloud) -> np.ndarray:
        """Return the valid points (3, n) of a frame's cloud in its tile's coordinates."""
        return moved(self.pose(frame), self.drive.levelling.points(cloud))


def intensity_of(scan: Scan) -> np.ndarray:
    """Return a scan's intensities (N,), even if its model reads none. Without any they are 0."""
    fields = (scan.intensity, *map(scan.fields.get, INTENSITY_FIELDS), np.zeros(len(scan)))
    values = next(field for field in fields if field is not None and field.ndim == 1)
    return np.nan_to_num(values.astype(np.float32), posinf=0).clip(0)
