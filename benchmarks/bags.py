"""Bags with clouds, /tf, /tf_static and /odom, as rosbags writes them."""

import numpy as np
from rosbags import rosbag1, rosbag2, typesys
from scipy.spatial.transform import Rotation

from rangeseg.dataset.image.cloud import rotation

START = 1_700_000_000 * 10**9
MOUNT = np.block([[rotation(0, 5, 90), np.c_[[1.2, 0.1, 1.7]]], [np.array([0, 0, 0, 1])]])


def name_at(stamp):
    return "{}_{:09d}".format(*divmod(int(stamp), 10**9))


def write_drive_bag(path, scans, poses, stamps, topics=("/tf", "/tf_static"), late=0):
    """Write scans (N, 4 or 5) with their LiDAR's poses, whose clock is `late` by some seconds."""
    is_ros1 = path.suffix == ".bag"
    store = typesys.get_typestore(
        typesys.Stores.ROS1_NOETIC if is_ros1 else typesys.Stores.ROS2_HUMBLE
    )
    if is_ros1:
        text = "geometry_msgs/TransformStamped[] transforms"
        store.register(typesys.get_types_from_msg(text, "tf2_msgs/msg/TFMessage"))

    def new(kind, *values):
        package, _, name = kind.rpartition("/")
        return store.types[f"{package or 'geometry_msgs'}/msg/{name}"](*values)

    def header(stamp, frame):
        time = new("builtin_interfaces/Time", *divmod(stamp, 10**9))
        return new("std_msgs/Header", *[0] * is_ros1, time, frame)

    def parts(pose, kind):
        turn = Rotation.from_matrix(pose[:3, :3]).as_quat()
        return new(kind, *pose[:3, 3]), new("Quaternion", *turn)

    def transform(stamp, parent, child, pose):
        motion = new("Transform", *parts(pose, "Vector3"))
        return new(
            "tf2_msgs/TFMessage", [new("TransformStamped", header(stamp, parent), child, motion)]
        )

    still = new("TwistWithCovariance", new("Twist", *[new("Vector3", 0, 0, 0)] * 2), np.zeros(36))
    messages = [("/tf_static", int(stamps[0]), transform(0, "base_link", "lidar", MOUNT))]
    for points, pose, stamp in zip(scans, poses, map(int, stamps), strict=True):
        base, told = pose @ np.linalg.inv(MOUNT), stamp + late * 10**9
        located = new("PoseWithCovariance", new("Pose", *parts(base, "Point")), np.zeros(36))
        names, step = ("x", "y", "z", "intensity", "ring")[: points.shape[1]], 4 * points.shape[1]
        fields = [new("sensor_msgs/PointField", name, 4 * i, 7, 1) for i, name in enumerate(names)]
        data = np.ascontiguousarray(points, "<f4").view("u1").ravel()
        cloud = header(stamp, "lidar"), 1, len(points), fields, False, step, len(data), data, True
        messages += [
            ("/tf", stamp, transform(told, "odom", "/base_link", base)),
            (
                "/odom",
                stamp,
                new("nav_msgs/Odometry", header(told, "odom"), "base_link", located, still),
            ),
            ("/points", stamp, new("sensor_msgs/PointCloud2", *cloud)),
        ]
    messages = [message for message in messages if message[0] in (*topics, "/points")]
    mcap = rosbag2.StoragePlugin.MCAP
    with (
        rosbag1.Writer(path)
        if is_ros1
        else rosbag2.Writer(path, version=8, storage_plugin=mcap) as bag
    ):
        kinds = {topic: message.__msgtype__ for topic, _, message in messages}
        channels = {
            topic: bag.add_connection(topic, kinds[topic], typestore=store) for topic in kinds
        }
        serialize = store.serialize_ros1 if is_ros1 else store.serialize_cdr
        for topic, stamp, message in messages:
            bag.write(channels[topic], stamp, serialize(message, kinds[topic]))
    return path
