"""A ROS 2 node that labels point clouds. Beside ROS, it needs only numpy and onnxruntime.

    rangeseg export logs/first -o model.onnx
    python ros2_node.py --ros-args -p model:=model.onnx -r points:=/my/lidar

It publishes each cloud of `points` on `labelled`, with the fields label, confidence and rgb added.
"""

from __future__ import annotations

import array
import json
import os
import signal

import numpy as np
import rclpy
from model_input import model_input
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy
from rclpy.signals import SignalHandlerOptions
from sensor_msgs.msg import PointCloud2, PointField

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

# The sensor-data profile with room for one scan, so that a newer one replaces one that waits.
NEWEST_ONLY = QoSProfile(depth=1, reliability=ReliabilityPolicy.BEST_EFFORT)
TYPES = dict(enumerate(["i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8"], 1))
# RViz and PCL expect a colour's three bytes in a field that is declared as a float.
ADDED = {"label": PointField.UINT32, "confidence": PointField.FLOAT32, "rgb": PointField.FLOAT32}
PROFILE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "large_clouds.xml")
PROFILE_VARIABLES = ("FASTDDS_DEFAULT_PROFILES_FILE", "FASTRTPS_DEFAULT_PROFILES_FILE")


def bytes_of_points(cloud: PointCloud2) -> np.ndarray:
    """(N, point_step), without any padding at the end of a row."""
    data = np.frombuffer(cloud.data, np.uint8)
    row = cloud.width * cloud.point_step
    step = cloud.row_step if row < cloud.row_step <= len(data) // max(cloud.height, 1) else row
    rows = data[: cloud.height * step].reshape(cloud.height, step)
    return rows[:, :row].reshape(cloud.height * cloud.width, cloud.point_step)


def fields_of(cloud: PointCloud2, points: np.ndarray) -> dict[str, np.ndarray]:
    """Values (N,) by their name in lower case, with each point's place in an organised cloud."""
    order = ">" if cloud.is_bigendian else "<"
    rows, columns = np.indices((cloud.height, cloud.width), np.int32).reshape(2, -1)
    fields = {"grid_row": rows, "grid_column": columns} if cloud.height > 1 else {}
    for field in cloud.fields:
        if field.datatype in TYPES:
            kind = np.dtype(order + TYPES[field.datatype])
            raw = points[:, field.offset : field.offset + kind.itemsize]
            fields[field.name.lower()] = raw.view(kind)[:, 0]
    return fields


class Labeller(Node):
    """All that it knows of the sensor and the classes comes from the model's metadata."""

    def __init__(self) -> None:
        super().__init__("rangeseg")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.declare_parameter("threads", 1).value
        path = self.declare_parameter("model", "model.onnx").value
        self.session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        if len(self.session.get_outputs()) != 3:
            raise SystemExit(f"{path} is not the point form with its confidence. Export it again.")
        stored = self.session.get_modelmeta().custom_metadata_map
        self.about = {key: json.loads(text) for key, text in stored.items()}
        self.colours = np.zeros(2**16, np.uint32)  # by id
        self.colours[self.about["class_ids"]] = np.dot(
            self.about["class_colors_rgb"], [65536, 256, 1]
        )

        self.publisher = self.create_publisher(PointCloud2, "labelled", NEWEST_ONLY)
        self.create_subscription(PointCloud2, "points", self.on_cloud, NEWEST_ONLY)
        self.has_heard = False
        self.create_timer(5, self.say_if_silent)

    def on_cloud(self, cloud: PointCloud2) -> None:
        """Label one cloud, and publish it with the added fields."""
        self.has_heard = True
        try:
            points = bytes_of_points(cloud)
            inputs = model_input(fields_of(cloud, points), self.about)
        except (KeyError, ValueError) as error:
            self.get_logger().error(f"a cloud is dropped: {error}", throttle_duration_sec=5)
            return
        labels, confidence = self.session.run(["labels", "confidence"], {"points": inputs})

        added = np.column_stack([labels.view("u4"), confidence.view("u4"), self.colours[labels]])
        added = added.astype(">u4" if cloud.is_bigendian else "<u4").view(np.uint8)
        for field in cloud.fields:
            field.name = f"input_{field.name}" if field.name in ADDED else field.name
        cloud.fields += [
            PointField(name=name, offset=cloud.point_step + 4 * place, datatype=kind, count=1)
            for place, (name, kind) in enumerate(ADDED.items())
        ]
        cloud.point_step += added.shape[1]
        cloud.row_step = cloud.point_step * cloud.width
        cloud.data = array.array("B", np.hstack([points, added]).tobytes())
        self.publisher.publish(cloud)

    def say_if_silent(self) -> None:
        if not self.has_heard:
            self.get_logger().warning(
                "no cloud has arrived. Check the topic, and start the sensor's driver with the "
                f"profile {PROFILE} in FASTDDS_DEFAULT_PROFILES_FILE",
                once=True,
            )


def main() -> None:
    # rclpy's own handler wakes a wait only if one has begun, and so can lose the signal. A flag
    # that is looked at five times a second cannot be lost.
    stop: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _frame: stop.append(number))
    if not any(name in os.environ for name in PROFILE_VARIABLES):
        os.environ.update(dict.fromkeys(PROFILE_VARIABLES, PROFILE))
    rclpy.init(signal_handler_options=SignalHandlerOptions.NO)
    executor, node = SingleThreadedExecutor(), Labeller()
    executor.add_node(node)
    while not stop:
        executor.spin_once(timeout_sec=0.2)
    node.destroy_node()
    rclpy.shutdown()


if __name__ == "__main__":
    main()
