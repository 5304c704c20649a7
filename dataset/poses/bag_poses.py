"""The poses of a bag's clouds: by its tree of transforms, or by a topic of odometry."""

from array import array
from collections import defaultdict
from functools import lru_cache, reduce
from itertools import pairwise
from pathlib import Path

import numpy as np

from rangeseg.common.errors import UserError, reading
from rangeseg.common.text import listed
from rangeseg.dataset.bags import bag_files
from rangeseg.dataset.bags.transforms import TF, pose_messages
from rangeseg.dataset.poses.trajectory import Trajectory, as_matrices, is_known, span

TREE = "/tf"  # stands for all topics of transforms


class BagPoses:
    """All poses of one bag."""

    def __init__(self, place: Path) -> None:
        self.place = place
        numbers: dict[tuple[str, str, str], array[float]] = defaultdict(lambda: array("d"))
        for message in pose_messages(place):
            topic = message.topic if message.type != TF else "" if message.is_static else TREE
            with reading(f"{place}: {message.topic}"):
                for parent, child, row in message.transforms():
                    if any(row[4:]) and np.isfinite(sum(row)):
                        numbers[topic, parent, child].extend(row)
        self.parents: dict[str, tuple[str, Trajectory]] = {}  # the tree, by the child frame
        self.odometry: dict[str, tuple[str, Trajectory]] = {}  # by topic, with its child frame
        # Where two sources claim one frame or topic, the one with the most poses stands.
        for topic, parent, child in sorted(numbers, key=lambda key: len(numbers[key])):
            rows = np.reshape(numbers[topic, parent, child], (-1, 8))
            # A mount that is published again and again holds at all times.
            is_still = topic in ("", TREE) and not (topic and np.ptp(rows[:, 1:], axis=0).any())
            name = f"{topic} of {place}, from {parent} to {child or 'its frame'}"
            track = Trajectory(name, rows[:, 1:], None if is_still else rows[:, 0])
            if topic in ("", TREE):
                self.parents[child] = parent, track
            else:
                self.odometry[topic] = child, track

    @property
    def topics(self) -> list[str]:
        """The topics that could give a drive's poses, the tree first."""
        moves = any(track.times is not None for _, track in self.parents.values())
        return [TREE] * moves + list(self.odometry)[::-1]

    def readings(self, topic: str, frame: str, seconds: np.ndarray) -> dict[str, np.ndarray]:
        """Return the poses (n, 4, 4) of a `frame` at these times, in each way that `topic` allows.

        The tree gives them in each of the frames above a moving link, such as `map` and `odom`.
        """
        if topic not in self.topics:
            raise UserError(
                f"{self.place} has no poses that move on {topic}. Its topics with such: "
                f"{listed(self.topics)}. Choose one, or pass --poses estimate."
            )
        above = self._above(frame)
        if topic == TREE:
            tracks = {top: self.parents[child][1] for child, top in pairwise(above)}
            tops = [top for top in reversed(tracks) if tracks[top].times is not None]
            readings = {
                f"{TREE} of {self.place}, from {top} to {frame}": self._in(top, frame, seconds)
                for top in tops
            }
            moving = [c for c, (_, track) in self.parents.items() if track.times is not None]
            track = tracks[tops[-1]] if tops else self.parents[moving[0]][1]
        else:
            child, track = self.odometry[topic]
            readings, moving = {}, [child]
            for base in [child] if child else [frame, "base_link"]:
                if top := next((top for top in self._above(base) if top in above), None):
                    mount = np.linalg.inv(self._in(top, base, seconds)) @ self._in(
                        top, frame, seconds
                    )
                    readings[f"{track.source}, led from {base} to {frame}"] = (
                        track.at(seconds) @ mount
                    )
        if not readings:
            raise UserError(
                f"{self.place}: {topic} has the poses of {listed(moving)}, and no transform leads "
                f"from there to the clouds' frame {frame}. Add that, or pass --poses estimate."
            )
        if not any(is_known(poses).any() for poses in readings.values()):
            raise UserError(
                f"{track.source} runs {span(np.asarray(track.times))} s, and the scans "
                f"{span(seconds)} s. Give them one clock, or pass --poses estimate."
            )
        return readings

    def _above(self, frame: str) -> list[str]:
        """Return a frame and all above it in the tree, up to its root."""
        chain = [frame]
        while chain[-1] in self.parents and self.parents[chain[-1]][0] not in chain:
            chain.append(self.parents[chain[-1]][0])
        return chain

    def _in(self, top: str, frame: str, seconds: np.ndarray) -> np.ndarray:
        """Return the transforms (n, 4, 4) from a frame to `top` above it, at these times."""
        above = self._above(frame)
        tracks = [self.parents[child][1] for child in reversed(above[: above.index(top)])]
        links = (as_matrices(t.rows[-1:]) if t.times is None else t.at(seconds) for t in tracks)
        return reduce(np.matmul, links, np.eye(4)[None])


def poses_in_bag(place: Path) -> BagPoses:
    """Return a bag's poses, which are read only once while its files stay the same."""
    return _read(place, tuple((f.resolve(), f.stat().st_mtime_ns) for f in bag_files(place)))


@lru_cache(2)
def _read(place: Path, _state: object) -> BagPoses:
    return BagPoses(place)
