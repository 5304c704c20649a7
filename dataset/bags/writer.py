"""Writing clouds as a ROS 2 bag in one MCAP file."""

from collections.abc import Mapping
from typing import BinaryIO, NamedTuple

import numpy as np

from rangeseg.common.errors import require
from rangeseg.dataset.bags.clouds import FIELD_TYPES, POINT_CLOUD, type_store
from rangeseg.dataset.bags.transforms import PoseMessage

# A PointField's datatype for each of numpy's. The table's first eight are known to every ROS.
DATATYPES = {kind: number for number, kind in reversed(FIELD_TYPES.items())}
# With this profile, a player also gives the static transforms to a viewer that starts later.
LATCHED = (
    "- {history: 1, depth: 1, reliability: 1, durability: 1, deadline: {sec: 0, nsec: 0}, "
    "lifespan: {sec: 0, nsec: 0}, liveliness: 1, liveliness_lease_duration: {sec: 0, nsec: 0}, "
    "avoid_ros_namespace_conventions: false}"
)


class Header(NamedTuple):
    """When and where a cloud was taken. The times are in nanoseconds."""

    stamp: int
    frame_id: str
    recorded: int


def check_bag_libraries() -> None:
    """Refuse, before the work, to write a bag without the libraries for it."""
    for module in ("rosbags", "mcap"):
        require(module, "bags")


class BagWriter:
    """Writes clouds of one topic, and poses, into an open file. `finish` adds the index."""

    def __init__(self, file: BinaryIO, topic: str, about: Mapping[str, str]) -> None:
        """Begin the bag, with `about` as its metadata."""
        self._store = type_store("cdr")
        self._writer = require("mcap.writer", "bags").Writer(file)
        self._writer.start(profile="ros2")
        self._writer.add_metadata("rangeseg", dict(about))
        self._topic, self._channels = topic, dict[str, int]()

    def copy(self, message: PoseMessage) -> None:
        """Write a message with poses as it was recorded."""
        qos = LATCHED if message.is_static else ""
        self._write(message.topic, message.type, message.recorded, message.data, qos)

    def _write(self, topic: str, kind: str, recorded: int, data: bytes, qos: str = "") -> None:
        if topic not in self._channels:
            definition = self._store.generate_msgdef(kind, ros_version=2)[0]
            schema = self._writer.register_schema(kind, "ros2msg", definition.encode())
            about = {"offered_qos_profiles": qos}
            self._channels[topic] = self._writer.register_channel(topic, "cdr", schema, about)
        self._writer.add_message(self._channels[topic], recorded, data, recorded)

    def add(self, points: np.ndarray, header: Header) -> None:
        """Write a structured array (height, width) of little-endian fields as one message."""
        types = self._store.types
        fields = [
            types["sensor_msgs/msg/PointField"](
                name, offset, DATATYPES[kind.base.str[1:]], kind.itemsize // kind.base.itemsize
            )
            for name, (kind, offset, *_) in (points.dtype.fields or {}).items()
        ]
        stamp = types["builtin_interfaces/msg/Time"](*divmod(header.stamp, 10**9))
        height, width = points.shape
        cloud = types[POINT_CLOUD](
            header=types["std_msgs/msg/Header"](stamp, header.frame_id),
            height=height,
            width=width,
            fields=fields,
            is_bigendian=False,
            point_step=points.itemsize,
            row_step=points.itemsize * width,
            data=points.reshape(-1).view(np.uint8),
            is_dense=False,
        )
        data = bytes(self._store.serialize_cdr(cloud, POINT_CLOUD))
        self._write(self._topic, POINT_CLOUD, header.recorded, data)

    def finish(self) -> None:
        self._writer.finish()
