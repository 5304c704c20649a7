"""Verifying a recording's poses by its clouds, and estimating those that it lacks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from rangeseg.common.errors import UserError
from rangeseg.common.streams import progress, spread
from rangeseg.common.text import counted, listed, report, warn
from rangeseg.dataset.poses.alignment import Landmarks, contradict, fit_of
from rangeseg.dataset.poses.cache import StepCache
from rangeseg.dataset.poses.levelling import Levelling
from rangeseg.dataset.poses.meeting import Outline, meeting_pose
from rangeseg.dataset.poses.odometry import Step, checked_steps, require_kiss_icp
from rangeseg.dataset.poses.sources import Recording
from rangeseg.dataset.poses.trajectory import CUT_LEAP, LONGEST_STEP, POSE_FILE, is_known
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import ScanRef

# Given poses are tried on so many pairs of scans. Each is up to so many frames and metres apart,
# since the poses of another straight road may fit from one frame to the next.
TRIED_PAIRS, TRIED_FRAMES, TRIED_METRES = 6, 5, 8
SHORT_STEP = 3
# A source's later reading is taken only if this share more of the landmarks match under it.
CLEARLY_MORE = 0.02


def chained(steps: Sequence[Step | None]) -> np.ndarray:
    """Multiply n relative poses into absolute ones (n + 1, 4, 4). An invalid one is a far leap."""
    poses = [np.eye(4)]
    for step in steps:
        poses.append(poses[-1] @ step.motion if step and step.holds else poses[-1].copy())
        if step and not step.holds:
            poses[-1][2, 3] += CUT_LEAP  # upwards, from where no later path leads back
    return np.array(poses)


def _for_other_scans(recording: Recording, finding: str) -> UserError:
    return UserError(
        f"{', or '.join(recording.readings)}, does not fit these scans: {finding}. The poses must "
        "be in metres, and the LiDAR's own unless its mount is known, as by a Tr in calib.txt. Or "
        "pass --poses estimate."
    )


@dataclass(frozen=True)
class Locator:
    """Verifies a recording's poses, and finds its steps as motions of the levelled points."""

    reader: Reader
    levelling: Levelling

    def landmarks(self, ref: ScanRef) -> Landmarks:
        """Return a scan's non-ground points, for aligning it. An unreadable scan has none."""
        try:
            scan = self.reader.scan(ref)
            return Landmarks(self.levelling.sample(scan, self.reader.sensor, ref.source))
        except UserError:
            return Landmarks(np.zeros((3, 0), np.float32))

    def outline(self, ref: ScanRef) -> Outline:
        return Outline(partial(self.landmarks, ref))

    def verified(self, recording: Recording, least: int) -> Recording:
        """Keep that interpretation of the poses under which a few pairs of clouds align best.

        It is refused if most of the pairs misalign, and at `least` so many.
        """
        poses = {how: self.levelling.levelled(each) for how, each in recording.readings.items()}
        places = max(poses.values(), key=lambda each: is_known(each).sum())[:, :3, 3]
        pairs = spread(list(_near_pairs(places)), TRIED_PAIRS)
        scans = {index: self.landmarks(recording.refs[index]) for pair in pairs for index in pair}

        def tried(how: str) -> Iterator[tuple[Landmarks, Landmarks, np.ndarray]]:
            for a, b in filter(lambda pair: is_known(poses[how][[*pair]]).all(), pairs):
                yield scans[a], scans[b], np.linalg.inv(poses[how][a]) @ poses[how][b]

        best, *others = poses
        if others:
            matched = {how: sum(fit_of(*pair).matched for pair in tried(how)) for how in poses}
            matched[best] += CLEARLY_MORE * len(pairs)
            best = max(poses, key=lambda how: matched[how])
        # On open ground, one wrong step fails every pair that spans it, so there the steps decide.
        verdicts = [contradict(*pair) for pair in tried(best) if not pair[0].are_few]
        if len(pairs) < least:
            verdicts += self._are_nearer_than_stated(recording, places)
        failed, told = verdicts.count(True), len(verdicts) - verdicts.count(None)
        if 2 * failed > told and failed >= least:
            finding = f"the clouds disagree in {failed} of {counted(told, 'pair')}"
            raise _for_other_scans(recording, finding)
        return replace(recording, readings={best: recording.readings[best]})

    def _are_nearer_than_stated(self, recording: Recording, places: np.ndarray) -> list[bool]:
        """Tell for a few scans that meet the next whether their places (n, 3) are too far apart.

        That finds poses in centimetres.
        """
        steps, verdicts = np.linalg.norm(np.diff(places, axis=0), axis=1), []
        longest = LONGEST_STEP if recording.source.endswith(POSE_FILE) else np.inf  # else a cut
        for first in spread(np.flatnonzero(steps < longest).tolist(), TRIED_PAIRS):
            pose = meeting_pose(*map(self.outline, recording.refs[first : first + 2]))
            if pose is not None:
                verdicts.append(bool(steps[first] > 2 * np.linalg.norm(pose[:3, 3]) + TRIED_METRES))
        return verdicts

    def steps(self, recording: Recording) -> list[Step]:
        """Return a recording's relative poses, with those estimated that are lacking or wrong.

        A source that the user has named is refused if most are wrong.
        """
        refs, how = recording.refs, next(iter(recording.readings), None)
        if how is None:
            return self._estimated(refs)
        steps = self._steps(refs, self.levelling.levelled(recording.poses))
        known, names = is_known(recording.poses), np.array([ref.id for ref in refs[1:]])
        is_given = known[:-1] & known[1:]
        replaced = is_given & np.array([step.recovered for step in steps], bool)
        # Across a long step, the clouds may have nothing in common although the poses are right.
        failed = [np.linalg.norm(s.motion[:3, 3]) <= SHORT_STEP and not s.holds for s in steps]
        wrong, given = (replaced | (is_given & np.array(failed, bool))).sum(), is_given.sum()
        if wrong > max(2, given / 2) and recording.is_stated:
            raise _for_other_scans(recording, f"the clouds contradict {wrong:,} of {given:,} steps")
        for cause, mask in (
            ("the clouds contradict", replaced),
            ("poses are lacking in", ~is_given),
        ):
            if mask.any():
                source = how.partition(", ")[0]
                warn(f"{cause} {source}, so the steps to {listed([*names[mask]])} are estimated")
        return steps

    def completed(self, recording: Recording, steps: Sequence[Step]) -> Recording:
        """Return the recording with all its poses. The `steps` lead to those that it lacked."""
        chain, poses = self.levelling.in_files(chained(steps)), recording.poses
        if len(known := np.flatnonzero(is_known(poses))):
            anchors = known[(known.searchsorted(range(len(poses)), "right") - 1).clip(0)]
            chain = poses[anchors] @ np.linalg.inv(chain[anchors]) @ chain
        return replace(recording, readings={"": chain})

    def _estimated(self, refs: list[ScanRef]) -> list[Step]:
        """Return the relative poses of consecutive scans, from the cache or by odometry."""
        if len(refs) < 2:
            return []
        cache = StepCache(refs, self.reader)
        if (cached := cache.load()) is None:
            require_kiss_icp()
            steps = self._steps(refs, Recording(refs).poses)
            text = f"estimated the poses of {counted(len(refs), 'scan')}, and saved them"
            if recovered := sum(step.recovered for step in steps):
                text += f"; {counted(recovered, 'step')} took a second try"
            report(text)
            motions = self.levelling.in_files(np.array([step.motion for step in steps]))
            cache.save(*(cached := (motions, np.array([step.holds for step in steps]))))
        return list(map(Step, self.levelling.levelled(cached[0]), cached[1].tolist()))

    def _steps(self, refs: list[ScanRef], poses: np.ndarray) -> list[Step]:
        title = "checking poses" if is_known(poses).any() else "estimating poses"
        return list(checked_steps(progress(map(self.landmarks, refs), len(refs), title), poses))


def _near_pairs(places: np.ndarray) -> Iterator[tuple[int, int]]:
    """Yield each of the places (n, 3) with the last of its next few that is still near to it."""
    for first, place in enumerate(places):
        later = places[first + 1 : first + 1 + TRIED_FRAMES]
        if len(near := np.flatnonzero(np.linalg.norm(later - place, axis=1) <= TRIED_METRES)):
            yield first, first + 1 + near[-1]
