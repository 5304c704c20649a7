"""Poses over time, and which of them belongs to which scan."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from rangeseg.common import files, outputs
from rangeseg.common.errors import UserError
from rangeseg.common.files import natural
from rangeseg.common.text import counted, warn
from rangeseg.dataset.formats.file_scan import FileScan
from rangeseg.dataset.layouts.pairing import scan_names_in
from rangeseg.dataset.layouts.times import FRAME_PERIOD, SECOND, moments_of, name_of
from rangeseg.dataset.scan import ScanRef

POSE_FILE = "poses.tum"
# In seconds. A scan may lie so far beyond a pose, or between two that are at most so far apart.
TIME_TOLERANCE, MAX_PAUSE = 0.04, 1.05
# In metres. A pose file marks a cut by this leap, which the scale of a small scene may shrink.
# Across any step beyond the second figure, nothing is taken for known.
CUT_LEAP, LONGEST_STEP = 1000, 300


def as_matrices(rows: np.ndarray) -> np.ndarray:
    """Turn rows (n, 7) of x, y, z, qx, qy, qz and qw into poses (n, 4, 4). NaN stays NaN."""
    poses, known = np.full((len(rows), 4, 4), np.nan), np.isfinite(rows).all(1)
    if known.any():
        poses[known] = np.eye(4)
        poses[known, :3, :3] = Rotation.from_quat(rows[known, 3:]).as_matrix()
        poses[known, :3, 3] = rows[known, :3]
    return poses


def is_known(poses: np.ndarray) -> np.ndarray:
    """Return the mask (n,) of the poses (n, 4, 4) that are not NaN."""
    return np.isfinite(poses).all((1, 2))


@dataclass(frozen=True)
class Trajectory:
    """The n poses of a file or a topic. Each moves a frame's points into the world, in metres."""

    source: str
    rows: np.ndarray  # (n, 7), as `as_matrices` takes them; NaN for a pose that is missing
    times: np.ndarray | None  # (n,): in seconds or a decimal part of them, or frame numbers

    def at(self, seconds: np.ndarray, unit: float = 1) -> np.ndarray:
        """Interpolate the poses (m, 4, 4) at these times (m,). They are NaN where none is near."""
        assert self.times is not None
        sound = np.isfinite(self.rows).all(1) & np.isfinite(self.times)
        times, order = np.unique(self.times[sound] * unit, return_index=True)
        after = times.searchsorted(seconds).clip(max=len(times) - 1)
        before = (after - (times[after] > seconds)).clip(0)
        first, second = self.rows[sound][order[[before, after]]]
        pause = times[after] - times[before]
        share = ((seconds - times[before]) / np.maximum(pause, 1e-9)).clip(0, 1)
        is_gap = (pause == 0) | (pause > MAX_PAUSE)
        is_gap |= np.linalg.norm((second - first)[:, :3], axis=1) > LONGEST_STEP
        share = np.where(is_gap, share.round(), share)[:, None]
        second[:, 3:] *= np.where((first * second)[:, 3:].sum(1, keepdims=True) < 0, -1, 1)
        rows = first + share * (second - first)
        away = np.abs(times[[before, after]] - seconds).min(0)
        rows[is_gap & (away > TIME_TOLERANCE)] = np.nan
        return as_matrices(rows)

    def of_scans(self, refs: Sequence[ScanRef]) -> np.ndarray:
        """Return the scans' poses (n, 4, 4), NaN where one is lacking. Refuse if all are."""
        moments = moments_of(list(map(name_of, refs)))
        seconds = np.array([moment.seconds for moment in moments])
        numbers = np.array([moment.nanoseconds // FRAME_PERIOD for moment in moments])
        has_clock = any(moment.timeline is None for moment in moments)
        by_time = np.full((len(refs), 4, 4), np.nan)
        if self.times is not None and has_clock:
            tries = (self.at(seconds, unit) for unit in (1, 1e-3, 1e-6, 1e-9))
            by_time = max(tries, key=lambda poses: is_known(poses).sum())
        elif self.times is not None and (self.times % 1 == 0).all():
            if self.times.max() < SECOND:  # they number the frames, and some may be left out
                by_time = self.at(numbers * 2.0 * MAX_PAUSE, 2 * MAX_PAUSE)
        elif self.times is not None and np.isin(seconds.round(6), self.times.round(6)).all():
            by_time = self.at(seconds)  # the times that `write_poses` gives to numbered frames
        if is_known(by_time).all():
            return by_time
        if len(self.rows) == len(refs):
            return as_matrices(self.rows)
        if (places := _places_in_folder(refs, len(self.rows))) is not None:
            return as_matrices(self.rows[places])
        if is_known(by_time).any():
            return by_time
        # Frames that were picked from a drive keep its numbers, with gaps between them.
        are_picked = np.ptp(numbers) >= 2 * len(refs) - 2 or numbers.max() + 1 == len(self.rows)
        is_one_drive = len(set(numbers)) == len(refs) and not has_clock
        if is_one_drive and are_picked and numbers.max() < len(self.rows):
            return as_matrices(self.rows[numbers])
        problem = f"has {counted(len(self.rows), 'pose')} for {counted(len(refs), 'scan')}"
        if self.times is not None:
            theirs = f"run {span(seconds)}" if has_clock else "are not in their names"
            problem += f". Its times run {span(self.times)}, and theirs {theirs}"
        raise UserError(f"{self.source} {problem}. Give the scans' own poses, or --poses estimate.")


def span(times: np.ndarray) -> str:
    return f"from {np.nanmin(times):.2f} to {np.nanmax(times):.2f}"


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


def write_poses(path: Path, refs: Sequence[ScanRef], poses: np.ndarray) -> None:
    """Write the scans' known poses (n, 4, 4) as a TUM file, but never in the place of another."""
    seconds = np.array([moment.seconds for moment in moments_of(list(map(name_of, refs)))])
    if not (np.diff(seconds) >= 0).all():
        seconds = np.arange(len(refs)) * FRAME_PERIOD / SECOND
    seconds, poses = seconds[is_known(poses)], poses[is_known(poses)]
    rows = np.c_[seconds, poses[:, :3, 3], Rotation.from_matrix(poses[:, :3, :3]).as_quat()]
    lines = [" ".join([f"{row[0]:.6f}", *(f"{value:.9f}" for value in row[1:])]) for row in rows]
    text = "\n".join(["# time x y z qx qy qz qw", *lines, ""])
    if not path.exists():
        files.write(path, text)
    elif outputs.digest(path) != outputs.digest(text.encode()):
        warn(f"{path} has other poses than were used here, and stays as it is")
