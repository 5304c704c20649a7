"""From a serialised message to its points: PointCloud2, and Livox's CustomMsg."""

import struct
from functools import cache
from typing import Any

import numpy as np

from rangeseg.common.errors import require
from rangeseg.dataset.bags.storage import MAX_RECORD_BYTES, Topic

POINT_CLOUD = "sensor_msgs/msg/PointCloud2"
# By the value of a PointField's datatype.
FIELD_TYPES = dict(enumerate(["i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8", "i8", "u8", "u1"], 1))
LIVOX_POINT = {
    **{"offset_time": "u4", "x": "f4", "y": "f4", "z": "f4"},
    **{"reflectivity": "u1", "tag": "u1", "line": "u1"},
}
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


def _is_livox(topic: Topic) -> bool:
    return topic.type.startswith("livox") and topic.type.endswith("/CustomMsg")


def holds_clouds(topic: Topic) -> bool:
    """Tell whether `points_of` can read the topic's messages."""
    known = topic.type in (POINT_CLOUD, "sensor_msgs/PointCloud2") or _is_livox(topic)
    return known and topic.encoding in ("ros1", "cdr")


def unpacked(data: bytes, topic: Topic) -> bytes:
    """Return a message's bytes, decompressed if ROS 2 has compressed it by itself."""
    if topic.encoding != "cdr" or data[:4] != ZSTD_MAGIC:
        return data
    zstandard = require("zstandard", "bags")
    size = zstandard.frame_content_size(data)  # -1 if the writer has not stated it
    stream = zstandard.ZstdDecompressor().stream_reader(data)
    return stream.read(size if 0 < size < MAX_RECORD_BYTES else MAX_RECORD_BYTES)


def _byte_order(data: bytes, topic: Topic) -> str:
    return ">" if topic.encoding == "cdr" and data[1] % 2 == 0 else "<"


def stamp_of(data: bytes, topic: Topic) -> int:
    """Return the time in a message's header, in nanoseconds."""
    seconds, nanoseconds = struct.unpack_from(f"{_byte_order(data, topic)}II", data, 4)
    return seconds * 10**9 + nanoseconds


def frame_id_of(data: bytes, topic: Topic) -> str:
    """Return the name of the header's frame, which follows its time."""
    (length,) = struct.unpack_from(f"{_byte_order(data, topic)}I", data, 12)
    return str(data[16 : 16 + min(length, 256)], "utf-8", "replace").strip("\0/")


def points_of(data: bytes, topic: Topic) -> np.ndarray:
    """Return a message's points as a structured array (height, width) that is a view of `data`."""
    if _is_livox(topic):
        return _livox_points(data, topic)
    store = type_store(topic.encoding)
    deserialize = store.deserialize_cdr if topic.encoding == "cdr" else store.deserialize_ros1
    return _cloud_points(deserialize(data, POINT_CLOUD))


@cache
def type_store(encoding: str) -> Any:
    """Return the standard message types of ROS 2 for the `encoding` cdr, or else of ROS 1.

    A bag's definitions are never used, as they would become code.
    """
    typesys = require("rosbags.typesys", "bags")
    stores = typesys.Stores
    return typesys.get_typestore(stores.ROS2_HUMBLE if encoding == "cdr" else stores.ROS1_NOETIC)


def _cloud_points(cloud: Any) -> np.ndarray:
    order = ">" if cloud.is_bigendian else "<"
    fields = {}
    for field in cloud.fields:
        if field.name.strip("_"):  # others are padding
            if field.datatype not in FIELD_TYPES:
                raise ValueError(f"the field '{field.name}' has the unknown type {field.datatype}")
            kind = order + FIELD_TYPES[field.datatype]
            if field.offset + np.dtype(kind).itemsize * max(field.count, 1) > cloud.point_step > 0:
                raise ValueError(
                    f"the field '{field.name}' has the offset {field.offset}, and so ends beyond "
                    f"the point_step of {cloud.point_step}. Mend the node that declares it"
                )
            fields[field.name] = ((kind, (field.count,)) if field.count > 1 else kind, field.offset)
    if not cloud.height * cloud.width:
        kinds = [(name, kind) for name, (kind, _) in fields.items()]
        return np.zeros((1, 0), kinds or [(axis, "f4") for axis in "xyz"])

    formats, offsets = zip(*fields.values(), strict=True)
    point = np.dtype(
        {
            "names": list(fields),
            "formats": formats,
            "offsets": offsets,
            "itemsize": cloud.point_step,
        }
    )
    # Many drivers leave row_step at 0, or give it the size of all data.
    row = cloud.width * cloud.point_step
    if row < cloud.row_step <= len(cloud.data) // cloud.height:
        row = cloud.row_step
    if len(cloud.data) < row * cloud.height:
        raise ValueError(f"a cloud has too few bytes for {cloud.height} x {cloud.width} points")
    return np.ndarray((cloud.height, cloud.width), point, cloud.data, 0, (row, cloud.point_step))


def _livox_points(data: bytes, topic: Topic) -> np.ndarray:
    """Parse a Livox CustomMsg directly, since rosbags would make an object of each point."""
    order, cdr = _byte_order(data, topic), topic.encoding == "cdr"
    (frame_length,) = struct.unpack_from(f"{order}I", data, 12)
    position = 16 + frame_length
    if cdr:
        position += -(position - 4) % 8  # the time base is aligned, counted from the fifth byte
    position += 8 + 4 + 1 + 3  # the time base, the count, the sensor's id and a reserve
    (count,) = struct.unpack_from(f"{order}I", data, position)
    point = np.dtype([(name, order + kind) for name, kind in LIVOX_POINT.items()])
    step = point.itemsize + cdr  # there, each point is aligned to four bytes
    return np.ndarray((count,), point, data, position + 4, (step,))[None]
