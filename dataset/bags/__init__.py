"""The clouds in a ROS bag, with no ROS installed. Nothing here needs torch."""

import atexit
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from rangeseg.common.errors import UserError, reading, require
from rangeseg.common.files import natural, writing
from rangeseg.common.text import counted, listed, warn
from rangeseg.dataset.bags.clouds import frame_id_of, holds_clouds, points_of, stamp_of, unpacked
from rangeseg.dataset.bags.storage import McapFile, Ros1File, SqliteFile, Storage, Topic
from rangeseg.dataset.scan import PROPOSED

STORAGES: dict[str, type[Storage]] = {
    ".bag": Ros1File,
    ".bag.active": Ros1File,  # what a recorder that was killed leaves
    ".mcap": McapFile,
    ".db3": SqliteFile,
}
COMPRESSED_FILES = (".mcap.zstd", ".db3.zstd")
MAX_LISTED_TOPICS = 30
PACKETS = re.compile("packet|velodynescan|pandarscan|udp", re.I)
ON_PACKETS = (
    "Raw packets need the sensor's driver: play the bag through it (velodyne_pointcloud, "
    "ouster_ros, nebula or the like), and record the clouds that it publishes."
)


def bag_files(place: Path) -> list[Path]:
    """Return the bag files that `place` means: itself, or those in that folder."""
    candidates = place.glob("[!.]*") if place.is_dir() else [place]
    endings = (*STORAGES, *COMPRESSED_FILES)
    paths = {path for path in candidates if path.name.lower().endswith(endings)}
    # `rosbag compress` and `rosbag reindex` leave the earlier file beside the new one.
    backups = {path.with_suffix(f".orig{path.suffix}") for path in paths}
    return sorted(paths - backups, key=natural)


@dataclass(frozen=True)
class BagCloud:
    """One cloud message of a bag, with the position from which it can be read again."""

    name: str  # its time, as SECONDS_NANOSECONDS
    topic: Topic
    storage: Storage
    place: tuple[int, int]
    size: int
    recorded: int  # in nanoseconds
    frame_id: str
    bag: Path  # the whole recording, of which `storage` may be one part

    def data(self) -> bytes:
        """Read the serialised message from the bag again."""
        with reading(self.storage.path):
            return unpacked(self.storage.fetch(self.place), self.topic)

    def points(self, data: bytes | None = None) -> np.ndarray:
        """Return the cloud as a structured array (height, width). `data` spares a second read."""
        with reading(f"{self.storage.path}: the cloud {self.name}"):
            points = points_of(self.data() if data is None else data, self.topic)
            fields = dict(points.dtype.fields or {})
            if not self.storage.is_predicted or PROPOSED in fields:
                return points
            # The clouds get the trace too, so that it travels with every file made of them.
            kinds = [(name, kind) for name, (kind, *_) in fields.items()]
            traced = np.empty(points.shape, [*kinds, (PROPOSED, fields["label"][0])])
            traced[list(fields)], traced[PROPOSED] = points, points["label"]
            return traced


class Bag:
    """One cloud topic of a recording, which may be a file or a folder of several."""

    def __init__(self, place: Path, topic: str | None = None) -> None:
        require("rosbags", "bags")
        self.place = place
        self.parts = opened_parts(place)
        name, _, self.frame_id = (topic or "").partition("@")
        counts: Counter[Topic] = Counter()
        for part in self.parts:
            for channel, known in part.topics.items():
                counts[known] += part.counts.get(channel, 0)
        self.topic = _chosen(+counts, name or None, place)  # the + drops topics without messages
        self.count = counts[self.topic]
        cut = [part.path for part in self.parts if part.cut_short]
        # ROS 2 writes this file when the recording ends.
        is_ros2 = place.is_dir() and isinstance(self.parts[0], SqliteFile)
        if not cut and is_ros2 and not (place / "metadata.yaml").exists():
            cut = [place]
        for path in cut:
            warn(f"{path} was cut short. Its whole messages are used")

    def frames(self) -> Iterator[tuple[BagCloud, bytes]]:
        """Yield each cloud of the topic with its message. A bag may be larger than the memory."""
        uses: Counter[int] = Counter()
        frame_ids: list[str] = []
        for part in self.parts:
            with reading(part.path):
                for channel, recorded, packed, place in part.messages():
                    if part.topics.get(channel) != self.topic:
                        continue
                    data = unpacked(packed, self.topic)
                    if self._is_wanted(frame_id := frame_id_of(data, self.topic), frame_ids):
                        time = stamp_of(data, self.topic) or recorded
                        uses[time] += 1
                        name, rest = _name(time, uses[time]), (recorded, frame_id, self.place)
                        yield BagCloud(name, self.topic, part, place, len(data), *rest), data
        if len(frame_ids) > 1 and not self.frame_id:
            warn(f"the frame_id of {self.topic.name} changes: {', '.join(frame_ids[:8])}")
        if self.frame_id and not uses:
            raise UserError(
                f"{self.place} has no clouds of the frame {self.frame_id}. Choose from: "
                f"{', '.join(frame_ids)}."
            )

    def _is_wanted(self, frame_id: str, seen: list[str]) -> bool:
        """Tell whether a cloud has the chosen `frame_id`. Refuse two sensors on one topic."""
        if frame_id not in seen:
            seen.append(frame_id)
        elif frame_id != seen[-1] and not self.frame_id:
            raise UserError(
                f"{self.place} has the clouds of two sensors on {self.topic.name}, with the "
                f"frame_id {frame_id} and {seen[-1]}. Choose one, as in --topic "
                f"{self.topic.name}@{frame_id}"
            )
        return not self.frame_id or frame_id == self.frame_id.strip("/")


def _name(time: int, use: int) -> str:
    seconds, nanoseconds = divmod(time, 10**9)
    return f"{seconds}_{nanoseconds:09d}" + (f"_{use}" if use > 1 else "")


def opened_parts(place: Path) -> list[Storage]:
    if not place.exists():
        raise UserError(f"{place} does not exist.")
    paths = bag_files(place)
    if not paths:
        raise UserError(f"{place} is no bag: give a {', '.join(STORAGES)} file, or its folder.")
    parts = []
    for path in paths:
        if path.name.lower().endswith(COMPRESSED_FILES):
            if path.with_suffix("") in paths:
                continue
            path = _unpacked_file(path.resolve(), path.stat().st_mtime_ns)
        kind = next(kind for end, kind in STORAGES.items() if path.name.lower().endswith(end))
        parts.append(kind(path))
    return parts


@cache
def _unpacked_file(path: Path, _time: int) -> Path:
    """Unpack a file that is compressed as a whole into a folder that lasts until the process ends.

    rosbag2 sometimes leaves the zstd frame open, and `zstd -d` then fails or loses the end.
    """
    folder = tempfile.mkdtemp(prefix=f"{path.name}-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    plain = Path(folder, path.stem)
    stream = require("zstandard", "bags").ZstdDecompressor().decompressobj()
    with reading(path), path.open("rb") as packed, writing(plain), plain.open("wb") as file:
        while not stream.eof and (block := packed.read(1 << 16)):
            file.write(stream.decompress(block))
    return plain


def _chosen(topics: dict[Topic, int], wanted: str | None, place: Path) -> Topic:
    """Return the `wanted` or the only cloud topic. `topics` has their numbers of messages."""
    clouds = {topic: count for topic, count in topics.items() if holds_clouds(topic)}
    if not topics:
        raise UserError(f"{place} holds no whole message.")
    if not clouds and any("CompressedPointCloud2" in topic.type for topic in topics):
        raise UserError(
            f"{place} has only compressed clouds: {_listed(topics)}. Play the bag, publish them "
            "again as raw ones with point_cloud_transport's republish, and record those."
        )
    if not clouds:
        has_packets = any(PACKETS.search(f"{topic.name} {topic.type}") for topic in topics)
        raise UserError(
            f"{place} has no PointCloud2 and no Livox CustomMsg. Its topics: {_listed(topics)}. "
            + (ON_PACKETS if has_packets else "Record the LiDAR's topic too.")
        )
    if wanted is None and len(clouds) == 1:
        return next(iter(clouds))
    if wanted is None:
        raise UserError(
            f"{place} has several cloud topics: {_listed(clouds)}. Choose with --topic, or in a "
            "data file with the key topic."
        )
    for topic in clouds:
        if topic.name.strip("/") == wanted.strip("/"):
            return topic
    raise UserError(f"{place} has no clouds on {wanted}. Choose --topic from: {_listed(clouds)}.")


def _listed(topics: dict[Topic, int]) -> str:
    described = [f"{t.name} ({t.type}, {counted(n, 'message')})" for t, n in topics.items()]
    return listed(sorted(described), MAX_LISTED_TOPICS)
