"""The messages of a bag that say where its frames are: tf, odometry and stamped poses."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rangeseg.common.errors import reading
from rangeseg.dataset.bags import opened_parts
from rangeseg.dataset.bags.clouds import type_store, unpacked
from rangeseg.dataset.bags.storage import Topic

TF = "tf2_msgs/msg/TFMessage"
POSE_TYPES = (
    *(TF, "nav_msgs/msg/Odometry", "geometry_msgs/msg/TransformStamped"),
    *("geometry_msgs/msg/PoseStamped", "geometry_msgs/msg/PoseWithCovarianceStamped"),
)
# By the last part of its name, which ROS 1 and 2 and the older tf share, each type in ROS 2.
TYPE_NAMED = {kind.rpartition("/")[2].lower(): kind for kind in POSE_TYPES}


class PoseMessage(NamedTuple):
    """One such message, as ROS 2 would have recorded it."""

    topic: str
    type: str
    recorded: int  # in nanoseconds
    data: bytes

    @property
    def is_static(self) -> bool:
        return self.topic.endswith("tf_static")

    def transforms(self) -> Iterator[tuple[str, str, tuple[float, ...]]]:
        """Yield the parent frame, the child frame if named, and the row: time, x to z, qx to qw."""
        message = type_store("cdr").deserialize_cdr(self.data, self.type)
        for entry in message.transforms if self.type == TF else [message]:
            pose: Any = getattr(entry, "transform", None) or getattr(entry.pose, "pose", entry.pose)
            (place, turn), stamp = list(vars(pose).values())[:2], entry.header.stamp
            seconds = stamp.sec + stamp.nanosec / 1e9 or self.recorded / 1e9
            row = seconds, place.x, place.y, place.z, turn.x, turn.y, turn.z, turn.w
            child = getattr(entry, "child_frame_id", "")
            yield entry.header.frame_id.strip("/"), child.strip("/"), row


def _pose_type(topic: Topic | None) -> str | None:
    if not (topic and topic.encoding in ("ros1", "cdr")):
        return None
    package, *_, name = topic.type.split("/") * 2
    is_standard = package in ("tf", "tf2_msgs", "nav_msgs", "geometry_msgs")
    return TYPE_NAMED.get(name.lower()) if is_standard else None


def pose_messages(place: Path) -> Iterator[PoseMessage]:
    """Yield the messages with poses in a bag's files. A file without any is not read."""
    for part in opened_parts(place):
        kinds = {channel: _pose_type(topic) for channel, topic in part.topics.items()}
        with reading(part.path):
            for channel, recorded, packed, _ in part.messages() if any(kinds.values()) else ():
                if kind := kinds.get(channel):
                    topic = part.topics[channel]
                    data = unpacked(packed, topic)
                    if topic.encoding == "ros1":
                        data = bytes(type_store("cdr").ros1_to_cdr(data, kind))
                    yield PoseMessage(f"/{topic.name.strip('/')}", kind, recorded, data)
