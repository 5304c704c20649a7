"""From scans and the value of --poses to a `Drive`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

import numpy as np

from rangeseg.common.errors import UserError
from rangeseg.common.streams import progress, spread
from rangeseg.common.text import counted, listed, report, warn
from rangeseg.dataset.formats.file_scan import FileScan
from rangeseg.dataset.poses.alignment import Landmarks, fit_of
from rangeseg.dataset.poses.cache import StepCache
from rangeseg.dataset.poses.drive import Drive, recordings_of
from rangeseg.dataset.poses.files import PoseFile, as_tum
from rangeseg.dataset.poses.levelling import Levelling
from rangeseg.dataset.poses.odometry import Step, checked_steps, has_kiss_icp, require_kiss_icp
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import ScanRef

# The value of --poses that names no file.
ESTIMATE = "estimate"
POSE_FILE = "poses.tum"
# In metres. No reader of a pose file takes two frames so far apart for one place.
CUT_LEAP = 1000
# A pose file is tried on so many pairs of scans. Each is up to so many frames and metres apart,
# since the poses of another straight road may fit from one frame to the next.
TRIED_PAIRS, TRIED_FRAMES, TRIED_METRES = 6, 5, 8
SHORT_STEP = 3


@dataclass(frozen=True)
class Recording:
    """The n scans of one folder or bag, with the poses (n, 4, 4) of a file if one was given."""

    refs: list[ScanRef]
    path: Path | None = None
    poses: np.ndarray | None = None

    def part(self, kept: slice) -> "Recording":
        poses = None if self.poses is None else self.poses[kept]
        return replace(self, refs=self.refs[kept], poses=poses)


def is_estimate(poses: Path) -> bool:
    return str(poses).lower() == ESTIMATE


def read_recordings(refs: Sequence[ScanRef], poses: Path | None, every: int = 1) -> list[Recording]:
    """Group the scans by recording, read their poses from a file, and keep each `every`th scan.

    `poses` is one file for all scans, or a name that is looked up beside each recording. With None
    or `estimate`, the recordings get no poses.
    """
    groups = recordings_of(refs)
    firsts = np.cumsum([0, *map(len, groups[:-1])])
    if poses is None or is_estimate(poses):
        whole = [Recording(group) for group in groups]
    elif poses.exists() or poses.name != str(poses):
        of_all = PoseFile.read(poses).of_scans([ref for group in groups for ref in group])
        parts = np.split(of_all, firsts[1:])
        whole = [Recording(group, poses, part) for group, part in zip(groups, parts, strict=True)]
    else:
        whole = []
        for group in groups:
            file = PoseFile.read(_beside(group[0], poses))
            whole.append(Recording(group, file.path, file.of_scans(group)))
    thinned = (
        recording.part(slice(-first % every, None, every))
        for recording, first in zip(whole, firsts, strict=True)
    )
    return [recording for recording in thinned if recording.refs]


def _beside(ref: ScanRef, name: Path) -> Path:
    for folder in ref.scan.parents[:2] if isinstance(ref, FileScan) else ():
        if (folder / name).is_file():
            return folder / name
    raise UserError(f"{name} is neither in this folder nor beside {ref.source}.")


def open_drive(
    refs: Sequence[ScanRef], reader: Reader, poses: Path | None, every: int = 1
) -> Drive:
    """Return each `every`th scan as a drive, with poses from the file `poses` or else estimated.

    Where two consecutive scans do not align under their poses, a new segment begins, with a
    warning.
    """
    recordings = read_recordings(refs, poses, every)
    in_order = [ref for recording in recordings for ref in recording.refs]
    locator = Locator(reader, Levelling.measure(in_order, reader))
    for recording in recordings:
        locator.refuse_other_poses(recording)

    steps: list[Step | None] = []  # to each frame; None to the first of a recording
    estimated = {}
    for recording in recordings:
        if recording.path:
            steps += [None, *locator.given_steps(recording)]
            continue
        its_steps = [None, *locator.estimated_steps(recording.refs)]
        steps += its_steps
        if its_steps[1:]:
            folder = PurePosixPath(recording.refs[0].id if recordings[1:] else ".").parent
            in_files = locator.levelling.in_files(_chained(its_steps))
            estimated[str(folder / POSE_FILE)] = as_tum(recording.refs, in_files)

    begins = np.array([not (step and step.holds) for step in steps])
    segment, chain = begins.cumsum() - 1, _chained(steps)
    in_segments = np.linalg.inv(chain[begins])[segment] @ chain
    if cuts := [index for index, step in enumerate(steps) if step and not step.holds]:
        warn(
            f"the clouds confirm no motion for {counted(len(cuts), 'step')}, so the drive is cut "
            f"before {listed([in_order[index].id for index in cuts])}. Nothing is carried across"
            + ("" if has_kiss_icp() else ". The extra `poses` may recover them")
        )
    return Drive(in_order, reader, locator.levelling, in_segments, segment, cuts, estimated)


def has_saved_poses(refs: Sequence[ScanRef], reader: Reader, every: int = 1) -> bool:
    """Tell whether an earlier command has estimated the poses of these scans."""
    recordings = read_recordings(refs, None, every)
    return all(StepCache(recording.refs, reader).load() for recording in recordings)


def _chained(steps: Sequence[Step | None]) -> np.ndarray:
    """Multiply n relative poses into absolute ones (n, 4, 4). An invalid one is a far jump."""
    poses = [np.eye(4)]
    for step in steps:
        poses.append(poses[-1] @ step.motion if step and step.holds else poses[-1].copy())
        if step and not step.holds:
            poses[-1][0, 3] += CUT_LEAP
    return np.array(poses[1:])


def _for_other_scans(path: Path | None, finding: str) -> UserError:
    return UserError(
        f"{path} does not fit these scans: {finding}. It must hold their LiDAR's own poses in "
        "metres, or a camera's with its Tr in a calib.txt beside it or the scans. Or pass "
        "--poses estimate."
    )


@dataclass(frozen=True)
class Locator:
    """Finds the steps between a recording's scans, as motions of the levelled points."""

    reader: Reader
    levelling: Levelling

    def landmarks(self, ref: ScanRef) -> Landmarks:
        """Return a scan's non-ground points, for aligning it. An unreadable scan has none."""
        try:
            scan = self.reader.scan(ref)
            return Landmarks(self.levelling.sample(scan, self.reader.sensor, ref.source))
        except UserError:
            return Landmarks(np.zeros((3, 0), np.float32))

    def refuse_other_poses(self, recording: Recording, least: int = 1) -> None:
        """Refuse a pose file if most of a few pairs of scans, and at `least` so many, misalign."""
        if recording.poses is None:
            return
        poses, pairs = self.levelling.levelled(recording.poses), []
        for first, position in enumerate(poses[:, :3, 3]):
            later = poses[first + 1 : first + 1 + TRIED_FRAMES, :3, 3]
            near = np.flatnonzero(np.linalg.norm(later - position, axis=1) <= TRIED_METRES)
            if len(near):
                pairs.append((first, first + 1 + near[-1]))
        failed = []
        for first, last in spread(pairs, TRIED_PAIRS):
            one, other = (self.landmarks(recording.refs[index]) for index in (first, last))
            fit = fit_of(one, other, np.linalg.inv(poses[first]) @ poses[last])
            if fit.is_telling:
                failed.append(not fit.holds)
        if 2 * sum(failed) > len(failed) and sum(failed) >= least:
            finding = f"the clouds disagree in {sum(failed)} of {counted(len(failed), 'pair')}"
            raise _for_other_scans(recording.path, finding)

    def given_steps(self, recording: Recording) -> list[Step]:
        """Return a pose file's relative poses, with those estimated anew that misalign scans.

        A file in which most do so is refused.
        """
        assert recording.poses is not None
        refs, path = recording.refs, recording.path
        steps = self._steps(refs, self.levelling.levelled(recording.poses))
        replaced = [ref.id for ref, step in zip(refs[1:], steps, strict=True) if step.recovered]
        # Across a long step, the clouds may have nothing in common although the poses are right.
        short = (step for step in steps if np.linalg.norm(step.motion[:3, 3]) <= SHORT_STEP)
        wrong = len(replaced) + sum(not step.holds for step in short)
        if wrong > max(2, len(steps) / 2):
            raise _for_other_scans(path, f"the clouds contradict {wrong:,} of {len(steps):,} steps")
        if replaced:
            warn(f"the clouds contradict {path}, so the steps to {listed(replaced)} are estimated")
        return steps

    def estimated_steps(self, refs: list[ScanRef]) -> list[Step]:
        """Return the relative poses of consecutive scans, from the cache or by odometry."""
        if len(refs) < 2:
            return []
        cache = StepCache(refs, self.reader)
        if (steps := cache.load()) is None:
            steps = self._estimate(refs)
            cache.save(*steps)
        motions, holds = steps
        return list(map(Step, self.levelling.levelled(motions), holds.tolist()))

    def _estimate(self, refs: list[ScanRef]) -> tuple[np.ndarray, np.ndarray]:
        """Run odometry. Return the relative poses (n, 4, 4), and whether each aligns its scans."""
        require_kiss_icp()
        steps = self._steps(refs, None)
        text = f"estimated the poses of {counted(len(refs), 'scan')}, and saved them"
        if recovered := sum(step.recovered for step in steps):
            text += f"; {counted(recovered, 'step')} took a second try"
        report(text)
        motions = self.levelling.in_files(np.array([step.motion for step in steps]))
        return motions, np.array([step.holds for step in steps])

    def _steps(self, refs: list[ScanRef], poses: np.ndarray | None) -> list[Step]:
        title = "estimating poses" if poses is None else "checking poses"
        scans = progress(map(self.landmarks, refs), len(refs), title)
        return list(checked_steps(scans, poses))
