"""From scans and the value of --poses to verified poses, and to a `Drive`."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from rangeseg.common.errors import UserError
from rangeseg.common.text import counted, listed, report, warn
from rangeseg.dataset.poses.cache import StepCache
from rangeseg.dataset.poses.drive import Drive
from rangeseg.dataset.poses.levelling import Levelling
from rangeseg.dataset.poses.locator import Locator, chained
from rangeseg.dataset.poses.odometry import has_kiss_icp
from rangeseg.dataset.poses.sources import (
    Recording,
    from_bag,
    has_poses,
    is_estimate,
    read_recordings,
    recordings_of,
)
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import ScanRef


def locate(
    refs: Sequence[ScanRef],
    reader: Reader,
    poses: Path | None,
    every: int = 1,
    known: Sequence[Path] = (),
    least: int = 1,
) -> tuple[Locator, list[Recording]]:
    """Return each `every`th scan by recording, with the poses that fit its clouds, if any do.

    They are those of `poses`, which is refused if at `least` so many pairs of scans contradict it.
    A recording that it lacks takes those of its bag, or of one of the `known` sources.
    """
    groups = recordings_of(refs)
    locator = Locator(reader, Levelling.measure([r for g in groups for r in g][::every], reader))
    is_stated = poses and not is_estimate(poses)
    stated = read_recordings(groups, poses) if poses and is_stated else map(Recording, groups)
    recordings, first = [], 0
    for whole in stated:
        kept, first = slice(-first % every, None, every), first + len(whole.refs)
        recording = whole.part(kept)
        if recording.readings:
            recording = replace(locator.verified(recording, least), is_stated=True)
        elif recording.refs and not is_estimate(poses):
            recording = _by_default(whole.refs, kept, known, locator, least) or recording
        recordings += [recording] if recording.refs else []
    to_tell = (r for r in recordings if r.is_stated or has_poses(r.refs[0]))
    if taken := dict.fromkeys(how for recording in to_tell for how in recording.readings):
        report(f"poses: {'; '.join(list(taken)[:3])}" + "; and so on" * (len(taken) > 3))
    return locator, recordings


def _by_default(
    refs: list[ScanRef], kept: slice, known: Sequence[Path], locator: Locator, least: int
) -> Recording | None:
    """Return the `kept` scans with their bag's poses, or else with those of a `known` file.

    Poses under which at `least` so many pairs of clouds misalign are passed over.
    """
    problems = []
    try:
        for recording in from_bag(refs, None) if has_poses(refs[0]) else ():
            try:
                return locator.verified(recording.part(kept), least)
            except UserError as error:
                problems.append(error)
    except UserError as error:
        problems.append(error)
    for source in known:
        with suppress(UserError):  # it is of another drive
            if (recording := read_recordings([refs], source)[0].part(kept)).readings:
                # Another drive's file may fit by chance, so only a folder's own names its map.
                is_sure = source.name == str(source)
                return replace(locator.verified(recording, least), map=recording.map * is_sure)
    if problems:
        warn(f"the bag's poses are not used: {str(problems[0]).partition('. ')[0]}")
    return None


def open_drive(
    refs: Sequence[ScanRef],
    reader: Reader,
    poses: Path | None,
    every: int = 1,
    known: Sequence[Path] = (),
) -> Drive:
    """Return each `every`th scan as a drive, with the poses of `locate`, or else estimated ones.

    Where two consecutive scans do not align under their poses, a new segment begins, with a
    warning.
    """
    locator, recordings = locate(refs, reader, poses, every, known)
    by_recording = [locator.steps(recording) for recording in recordings]
    in_world = list(map(locator.completed, recordings, by_recording))
    steps = [step for steps in by_recording for step in (None, *steps)]
    begins = np.array([not (step and step.holds) for step in steps])
    segment, chain = begins.cumsum() - 1, chained(steps[1:])
    in_segments = np.linalg.inv(chain[begins])[segment] @ chain
    cuts = [index for index, step in enumerate(steps) if step and not step.holds]
    drive = Drive(in_world, locator, in_segments, segment, cuts)
    if cuts:
        warn(
            f"the clouds confirm no motion for {counted(len(cuts), 'step')}, so the drive is cut "
            f"before {listed([drive.refs[index].id for index in cuts])}. Nothing is carried across"
            + ("" if has_kiss_icp() else ". The extra `poses` may recover them")
        )
    return drive


def has_saved_poses(refs: Sequence[ScanRef], reader: Reader, every: int = 1) -> bool:
    """Tell whether an earlier command has estimated the poses of these scans."""
    thinned = [ref for scans in recordings_of(refs) for ref in scans][::every]
    return all(StepCache(scans, reader).load() for scans in recordings_of(thinned))
