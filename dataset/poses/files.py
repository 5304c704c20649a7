"""Pose files in KITTI's and TUM's formats, and which of their poses belongs to which scan."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation, Slerp
from typing_extensions import Self

from rangeseg.common.errors import UserError, reading
from rangeseg.common.files import natural
from rangeseg.common.text import counted, decoded
from rangeseg.dataset.formats.file_scan import FileScan
from rangeseg.dataset.formats.text import read_numbers
from rangeseg.dataset.layouts.pairing import scan_names_in
from rangeseg.dataset.layouts.splitting import FRAME_SECONDS, moment_of, name_of
from rangeseg.dataset.scan import ScanRef

TUM_COLUMNS, KITTI_COLUMNS = 8, (12, 16)
TUM_NAMES = ("x", "y", "z", "qx", "qy", "qz", "qw")
CALIBRATION = "calib.txt"
MAX_FILE_BYTES = 200 * 10**6
# Rounding to three decimals leaves a rotation nearer than this to a true one.
RIGID_TOLERANCE = 0.01
# A scan may lie so many seconds before the first pose, or after the last.
TIME_TOLERANCE = 0.04


@dataclass(frozen=True)
class PoseFile:
    """The n poses of a file. Each moves a scan's points into the world, in metres."""

    path: Path
    poses: np.ndarray  # (n, 4, 4)
    times: np.ndarray | None  # (n,), in seconds; only TUM's format has them

    @classmethod
    def read(cls, path: Path) -> Self:
        with reading(path):
            if path.stat().st_size > MAX_FILE_BYTES:
                raise UserError(
                    f"{path} has over 200 MB, which is too much for poses. Thin it out."
                )
            names, lines, values = read_numbers(path)
        if not len(values) or values.shape[1] not in (TUM_COLUMNS, *KITTI_COLUMNS):
            raise UserError(
                f"{path} has {values.shape[1]} numbers on a line. A pose has 12, a 3 x 4 matrix by "
                "rows (KITTI), or 8: time, x, y, z, qx, qy, qz, qw (TUM)."
            )
        if values.shape[1] == TUM_COLUMNS:
            if len(names) == TUM_COLUMNS and set(names) > set(TUM_NAMES):  # in the header's order
                (time,) = set(names) - set(TUM_NAMES)
                values = values[:, [names.index(name) for name in (time, *TUM_NAMES)]]
            is_unit = np.abs(np.linalg.norm(values[:, 4:], axis=1) - 1) < RIGID_TOLERANCE
            _refuse_line(path, lines, is_unit & np.isfinite(values).all(1), "a unit quaternion")
            return cls(
                path, _poses(Rotation.from_quat(values[:, 4:]), values[:, 1:4]), values[:, 0]
            )
        to_camera = _calibration(path.with_name(CALIBRATION))
        return cls(path, np.linalg.inv(to_camera) @ _rigid(values, path, lines) @ to_camera, None)

    def of_scans(self, refs: Sequence[ScanRef]) -> np.ndarray:
        """Return the poses (len(refs), 4, 4) of these scans, or refuse a file that lacks them."""
        poses = self._picked_for(refs)
        motion = np.abs(np.linalg.inv(self.poses[:-1]) @ self.poses[1:]).sum(0)[:3, 3]
        # KITTI keeps a camera's poses apart from its calibration. Only a camera moves along its z.
        if motion.argmax() == 2 and not self.path.with_name(CALIBRATION).exists():
            for folder in refs[0].scan.parents[:2] if isinstance(refs[0], FileScan) else ():
                if (folder / CALIBRATION).exists():
                    to_camera = _calibration(folder / CALIBRATION)
                    return np.linalg.inv(to_camera) @ poses @ to_camera
        return poses

    def _picked_for(self, refs: Sequence[ScanRef]) -> np.ndarray:
        moments = [moment_of(name_of(ref)) for ref in refs]
        seconds = np.array([moment.seconds for moment in moments])
        timelines = {moment.timeline for moment in moments}
        if self.times is not None and timelines == {None}:
            first, last = self.times.min() - TIME_TOLERANCE, self.times.max() + TIME_TOLERANCE
            if first <= seconds.min() and seconds.max() <= last:
                return self._at(seconds)
        if len(self.poses) == len(refs):
            return self.poses
        if (places := _places_in_folder(refs, len(self.poses))) is not None:
            return self.poses[places]
        # Frames that were picked from a drive keep its numbers, with gaps between them.
        numbers = np.round(seconds / FRAME_SECONDS).astype(int)
        if len(timelines) == 1 and timelines != {None} and np.ptp(numbers) >= 2 * len(refs) - 2:
            if self.times is not None and np.isin(seconds.round(6), self.times.round(6)).all():
                return self._at(seconds)
            if numbers.max() < len(self.poses):
                return self.poses[numbers]
        by_time = ", and its times do not cover theirs" * (self.times is not None)
        raise UserError(
            f"{self.path} has {counted(len(self.poses), 'pose')} for {counted(len(refs), 'scan')}"
            f"{by_time}. Give a pose for each scan, or have them estimated with --poses estimate."
        )

    def _at(self, seconds: np.ndarray) -> np.ndarray:
        """Interpolate the poses at these times (n,)."""
        assert self.times is not None
        times, order = np.unique(self.times, return_index=True)
        poses = self.poses[order]
        if len(times) == 1:
            return poses[[0] * len(seconds)]
        turns = Slerp(times, Rotation.from_matrix(poses[:, :3, :3]))(seconds.clip(*times[[0, -1]]))
        return _poses(turns, np.stack([np.interp(seconds, times, x) for x in poses[:, :3, 3].T], 1))


def _places_in_folder(refs: Sequence[ScanRef], count: int) -> list[int] | None:
    """Return each scan's index in its folder, or None unless the folder has `count` scans."""
    paths = [ref.scan for ref in refs if isinstance(ref, FileScan)]
    if len(paths) != len(refs) or len({path.parent for path in paths}) != 1:
        return None
    names = sorted(scan_names_in(paths[0].parent), key=natural)
    places = {name: place for place, name in enumerate(names)}
    if len(names) != count or any(path.name not in places for path in paths):
        return None
    return [places[path.name] for path in paths]


def _poses(turns: Rotation, positions: np.ndarray) -> np.ndarray:
    poses = np.tile(np.eye(4), (len(positions), 1, 1))
    poses[:, :3, :3], poses[:, :3, 3] = turns.as_matrix(), positions
    return poses


def _refuse_line(path: Path, lines: Sequence[int], is_rigid: np.ndarray, needed: str) -> None:
    if not is_rigid.all():
        raise UserError(
            f"{path}, line {lines[int(is_rigid.argmin())]}: that is no rigid motion, which has "
            f"finite numbers and {needed}. Correct it, or pass --poses estimate."
        )


def _rigid(values: np.ndarray, path: Path, lines: Sequence[int]) -> np.ndarray:
    """Turn rows (n, 12) or (n, 16) into poses (n, 4, 4), and refuse one that is not rigid."""
    is_finite = np.isfinite(values).all(1)
    matrices = np.where(is_finite[:, None], values, 0).clip(-1e15, 1e15).reshape(len(values), -1, 4)
    turns = matrices[:, :3, :3]
    error = np.abs(turns @ turns.transpose(0, 2, 1) - np.eye(3)).max((1, 2))
    error += np.abs(matrices[:, 3:] - [0, 0, 0, 1]).sum((1, 2))
    is_rigid = (error < RIGID_TOLERANCE) & (np.linalg.det(turns) > 0)
    _refuse_line(path, lines, is_rigid, "a rotation without scale, shear or mirroring")
    return _poses(Rotation.from_matrix(turns), matrices[:, :3, 3])


def _calibration(path: Path) -> np.ndarray:
    """Return the transform `Tr` (4, 4) from the LiDAR to the camera; the identity without one."""
    with reading(path):
        lines = decoded(path.read_bytes()).splitlines() if path.is_file() else []
    for number, line in enumerate(lines, 1):
        if match := re.match(r"\s*Tr(_velo_to_cam)?\b[\s:=,;]*(.*)", line, re.I):
            numbers = re.split(r"[\s,;]+", match[2].strip(" \t,;"))
            if len(numbers) not in KITTI_COLUMNS:
                raise UserError(
                    f"{path}, line {number}: Tr needs 12 numbers, and has {len(numbers)}."
                )
            with reading(path):
                return _rigid(np.array([numbers], float), path, [number])[0]
    return np.eye(4)


def as_tum(refs: Sequence[ScanRef], poses: np.ndarray) -> str:
    """Return the text of a TUM file with the scans' poses (n, 4, 4), and their names' times."""
    seconds = np.array([moment_of(name_of(ref)).seconds for ref in refs])
    if not (np.diff(seconds) > 0).all():
        seconds = np.arange(len(refs)) * FRAME_SECONDS
    turns = Rotation.from_matrix(poses[:, :3, :3]).as_quat()
    rows = np.column_stack([seconds, poses[:, :3, 3], turns])
    lines = [" ".join([f"{row[0]:.6f}", *(f"{value:.9f}" for value in row[1:])]) for row in rows]
    return "\n".join(["# time x y z qx qy qz qw", *lines, ""])
