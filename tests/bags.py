"""Bags as three other programs write them: ROS 1's own library, MCAP's, and rosbags."""

import pickle
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import pytest

SYSTEM_PYTHON = "/usr/bin/python3"
START = 1_700_000_000
DATATYPES = {"i1": 1, "u1": 2, "i2": 3, "u2": 4, "i4": 5, "u4": 6, "f4": 7, "f8": 8}
POINT_CLOUD, LIVOX = "sensor_msgs/PointCloud2", "livox_ros_driver2/CustomMsg"
DEFINITIONS = {
    POINT_CLOUD: """std_msgs/Header header
        uint32 height
        uint32 width
        sensor_msgs/PointField[] fields
        bool is_bigendian
        uint32 point_step
        uint32 row_step
        uint8[] data
        bool is_dense
        MSG: sensor_msgs/PointField
        string name
        uint32 offset
        uint8 datatype
        uint32 count""",
    LIVOX: """std_msgs/Header header
        uint64 timebase
        uint32 point_num
        uint8 lidar_id
        uint8[3] rsvd
        livox_ros_driver2/CustomPoint[] points
        MSG: livox_ros_driver2/CustomPoint
        uint32 offset_time
        float32 x
        float32 y
        float32 z
        uint8 reflectivity
        uint8 tag
        uint8 line""",
}
ROS1_HEADER = "MSG: std_msgs/Header\nuint32 seq\ntime stamp\nstring frame_id"
ROS2_HEADER = """MSG: std_msgs/Header
    builtin_interfaces/Time stamp
    string frame_id
    MSG: builtin_interfaces/Time
    int32 sec
    uint32 nanosec"""
ROS1_WRITER = """
import os, pickle, sys
import genpy, genpy.dynamic, rosbag

path, compression, killed, definitions, messages = pickle.load(sys.stdin.buffer)
types = {}
for name, text in definitions.items():
    types.update(genpy.dynamic.generate_dynamic(name, text))
parts = {"fields": "sensor_msgs/PointField", "points": "livox_ros_driver2/CustomPoint"}
bag = rosbag.Bag(path, "w", compression)
for topic, kind, recorded, content in messages:
    header = content.pop("header")
    for key in parts.keys() & content.keys():
        content[key] = [types[parts[key]](**entry) for entry in content[key]]
    message = types[kind](**content)
    message.header.frame_id = header["frame_id"]
    message.header.stamp = genpy.Time(*header["stamp"].values())
    bag.write(topic, message, genpy.Time(*divmod(recorded, 10**9)))
if killed:
    bag._file.flush()
    os._exit(0)
bag.close()
"""


def time_of(index):
    return START * 10**9 + index * 10**8


def name_of(index):
    return "{}_{:09d}".format(*divmod(time_of(index), 10**9))


def _header(time, frame):
    seconds, nanoseconds = divmod(time, 10**9)
    return {"stamp": {"sec": seconds, "nanosec": nanoseconds}, "frame_id": frame}


def cloud(points, index, topic="/points", row_padding=0, **changes):
    """A message of a structured array (N,) or (H, W), whose type says where each field lies."""
    points = np.atleast_2d(points)
    kind = points.dtype
    fields = [
        {"name": name, "offset": offset, "datatype": DATATYPES[own.base.str[1:]]}
        | {"count": own.itemsize // own.base.itemsize}
        for name, (own, offset) in kind.fields.items()
    ]
    content = {
        "header": _header(time_of(index), "lidar"),
        "height": points.shape[0],
        "width": points.shape[1],
        "fields": fields,
        "is_bigendian": kind["x"].byteorder == ">",
        "point_step": kind.itemsize,
        "row_step": kind.itemsize * points.shape[1] + row_padding,
        "data": b"".join(row.tobytes() + b"\xff" * row_padding for row in points),
        "is_dense": False,
    }
    # A recorder gets each message a little after the sensor's own time.
    return topic, POINT_CLOUD, time_of(index) + 1234, content | changes


def livox(points, index, frame):
    content = {
        "header": _header(time_of(index), frame),
        "timebase": time_of(index),
        "point_num": len(points),
        "lidar_id": 3,
        "rsvd": bytes(3),
        "points": [dict(zip(points.dtype.names, row, strict=True)) for row in points.tolist()],
    }
    return "/livox/lidar", LIVOX, time_of(index) + 1234, content


def xyzi(points):
    """(N, 4) as a structured array with PCL's padding."""
    kind = {"names": ["x", "y", "z", "intensity"], "formats": ["<f4"] * 4, "offsets": [0, 4, 8, 16]}
    result = np.zeros(len(points), np.dtype(kind | {"itemsize": 32}))
    for name, column in zip(kind["names"], points.T, strict=True):
        result[name] = column
    return result


def _definition(kind, header):
    lines = [line.strip() for line in f"{DEFINITIONS[kind]}\n{header}\n".split("\n")]
    return "\n".join(lines).replace("MSG:", f"{'=' * 80}\nMSG:")


@cache
def _has_rosbag():
    probe = [SYSTEM_PYTHON, "-c", "import rosbag"]
    return Path(SYSTEM_PYTHON).exists() and not subprocess.run(probe).returncode


def write_ros1(path, messages, compression="none", killed=False):
    if not _has_rosbag():
        pytest.skip("needs Debian's python3-rosbag; run .ci/programs")
    definitions = {kind: _definition(kind, ROS1_HEADER) for kind in DEFINITIONS}
    job = (str(path), compression, killed, definitions, list(messages))
    subprocess.run([SYSTEM_PYTHON, "-c", ROS1_WRITER], input=pickle.dumps(job), check=True)
    return path


def write_mcap(path, messages, compression="zstd"):
    from mcap.writer import CompressionType
    from mcap_ros2.writer import Writer

    with path.open("wb") as file:
        with Writer(file, 2**16, CompressionType[compression.upper()]) as writer:
            schemas = {}
            for topic, kind, recorded, content in messages:
                if kind not in schemas:
                    text = _definition(kind, ROS2_HEADER)
                    schemas[kind] = writer.register_msgdef(kind.replace("/", "/msg/"), text)
                writer.write_message(topic, schemas[kind], content, recorded, recorded)
        return path


def write_rosbag2(path, messages, compression=None, storage="SQLITE3"):
    """A ROS 2 bag's folder, of PointCloud2 messages."""
    from rosbags import rosbag2, typesys

    store = typesys.get_typestore(typesys.Stores.ROS2_HUMBLE)
    types, name = store.types, "sensor_msgs/msg/PointCloud2"
    writer = rosbag2.Writer(path, version=8, storage_plugin=rosbag2.StoragePlugin[storage])
    if compression:
        writer.set_compression(rosbag2.CompressionMode[compression], rosbag2.CompressionFormat.ZSTD)
    with writer:
        connections = {}
        for topic, _, recorded, content in messages:
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, name, typestore=store)
            stamp = types["builtin_interfaces/msg/Time"](**content["header"]["stamp"])
            parts = {
                "header": types["std_msgs/msg/Header"](stamp, content["header"]["frame_id"]),
                "fields": [types["sensor_msgs/msg/PointField"](**f) for f in content["fields"]],
                "data": np.frombuffer(content["data"], np.uint8),
            }
            data = store.serialize_cdr(types[name](**content | parts), name)
            writer.write(connections[topic], recorded, data)
    return path


WRITERS = {
    "ros1": lambda folder, messages: write_ros1(folder / "drive.bag", messages),
    "ros1, lz4": lambda folder, messages: write_ros1(folder / "drive.bag", messages, "lz4"),
    "ros1, bz2": lambda folder, messages: write_ros1(folder / "drive.bag", messages, "bz2"),
    "mcap": lambda folder, messages: write_mcap(folder / "drive.mcap", messages, "none"),
    "mcap, lz4": lambda folder, messages: write_mcap(folder / "drive.mcap", messages, "lz4"),
    "mcap, zstd": lambda folder, messages: write_mcap(folder / "drive.mcap", messages),
    "sqlite": lambda folder, messages: write_rosbag2(folder / "drive", messages),
    "sqlite, zstd": lambda folder, messages: write_rosbag2(folder / "drive", messages, "MESSAGE"),
}
