"""The node. docs/robots.md describes its topics and its parameters."""

import os
import signal
import sys
import time
from pathlib import Path
from statistics import median

import numpy as np
import rclpy
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy
from rclpy.signals import SignalHandlerOptions
from rclpy.time import Time
from sensor_msgs.msg import PointCloud2
from visualization_msgs.msg import MarkerArray

from rangeseg_ros import messages
from rangeseg_ros.perception import Perception

# The sensor-data profile with room for one scan, so that a newer one replaces one that waits.
NEWEST_ONLY = QoSProfile(depth=1, reliability=ReliabilityPolicy.BEST_EFFORT)
CLOUDS = ("labelled", "obstacles", "ground")
# The profile lies beside the package's source, or in share/ once it is installed.
PROFILES = [
    folder / name
    for folder in Path(__file__).resolve().parents
    for name in ("large_clouds.xml", "share/rangeseg_ros/large_clouds.xml")
]
PROFILE = str(next(filter(Path.is_file, PROFILES), ""))
PROFILE_VARIABLES = ("FASTDDS_DEFAULT_PROFILES_FILE", "FASTRTPS_DEFAULT_PROFILES_FILE")
SILENT_SECONDS = 3


class Labeller(Node):
    """Answers each cloud on the topics that somebody listens to, and reports once a second."""

    def __init__(self) -> None:
        super().__init__("rangeseg")
        self.path = self.declare_parameter("model", "model.onnx").value
        self.max_delay = self.declare_parameter("max_delay", 0.3).value
        self.perception = Perception(self.path, self.declare_parameter("threads", 1).value)
        if not Path(self.path).with_suffix(".sample.npz").exists():
            self.get_logger().warning(
                "the model's sample is missing, so the runtime is not checked"
            )
        if "obstacle" not in self.perception.outputs:
            self.get_logger().warning("obstacles go by the geometry alone. Export the model again")
        about = self.perception.about
        self.colours = np.zeros(2**16, np.uint32)  # by id
        self.colours[about["class_ids"]] = np.dot(about["class_colors_rgb"], [65536, 256, 1])

        self.clouds = {
            name: self.create_publisher(PointCloud2, name, NEWEST_ONLY) for name in CLOUDS
        }
        self.objects = self.create_publisher(MarkerArray, "objects", 1)
        self.diagnostics = self.create_publisher(DiagnosticArray, "/diagnostics", 10)
        self.create_subscription(PointCloud2, "points", self.on_cloud, NEWEST_ONLY)
        self.create_timer(1, self.report)

        self.heard = self.reported = time.monotonic()
        self.delays: list[float] = []  # in seconds, of the clouds since the last report
        self.errors: list[str] = []  # since the last report
        self.dropped, self.stamp, self.period = 0, 0.0, np.inf

    def on_cloud(self, cloud: PointCloud2) -> None:
        self.heard = time.monotonic()
        self.count_dropped(stamp := Time.from_msg(cloud.header.stamp).nanoseconds / 1e9)
        try:
            points = messages.bytes_of_points(cloud)
            with_objects = self.objects.get_subscription_count() > 0
            seen = self.perception(messages.fields_of(cloud, points), with_objects=with_objects)
        except (KeyError, ValueError) as error:
            self.dropped += 1
            self.fail(f"a cloud is dropped: {error}")
            return
        if seen.faults:
            self.fail(
                "the cloud is unlike the training data, so obstacles go by the geometry alone: "
                + "; ".join(seen.faults)
            )

        wanted = {name for name in CLOUDS if self.clouds[name].get_subscription_count()}
        for name, mask in (("obstacles", seen.is_obstacle), ("ground", seen.is_ground)):
            if name in wanted:
                self.clouds[name].publish(messages.part_of(cloud, points, mask))
        if with_objects:
            self.objects.publish(
                messages.markers(seen.objects, cloud.header, self.perception.about)
            )
        if "labelled" in wanted:
            colours, is_obstacle = self.colours.take(seen.labels), seen.is_obstacle.astype("u4")
            values = [seen.labels, seen.confidence, colours, is_obstacle]
            self.clouds["labelled"].publish(messages.labelled_cloud(cloud, points, values))
        self.delays.append(self.get_clock().now().nanoseconds / 1e9 - stamp)

    def count_dropped(self, stamp: float) -> None:
        """Count the clouds that the stamps leave out. Their least step is the sensor's period."""
        step, self.stamp = stamp - self.stamp if self.stamp else 0, stamp
        if step > 0.001:
            self.period = min(self.period, step)
            self.dropped += round(step / self.period) - 1

    def fail(self, text: str) -> None:
        self.errors.append(text)
        self.get_logger().error(text, throttle_duration_sec=5)

    def report(self) -> None:
        now, status = (
            time.monotonic(),
            DiagnosticStatus(name=self.get_name(), hardware_id=self.path),
        )
        delay = median(self.delays) if self.delays else 0
        if self.errors:
            status.level, status.message = DiagnosticStatus.ERROR, self.errors[-1]
        elif now - self.heard > SILENT_SECONDS:
            status.level = DiagnosticStatus.STALE
            status.message = (
                "no cloud arrives. Check the topic, and start the sensor's driver with the "
                f"profile {PROFILE} in FASTDDS_DEFAULT_PROFILES_FILE"
            )
            self.get_logger().warning(status.message, throttle_duration_sec=60)
        elif delay > self.max_delay:
            status.level, status.message = DiagnosticStatus.WARN, "the answers come late"
        figures = {
            "rate in Hz": f"{len(self.delays) / (now - self.reported):.1f}",
            "delay in s": f"{delay:.3f}",
            "dropped clouds": str(self.dropped),
        }
        status.values = [KeyValue(key=key, value=value) for key, value in figures.items()]
        report = DiagnosticArray(status=[status])
        report.header.stamp = self.get_clock().now().to_msg()
        self.diagnostics.publish(report)
        self.reported, self.delays, self.errors = now, [], []


def main() -> None:
    # rclpy's own handler wakes a wait only if one has begun, and so can lose the signal. A flag
    # that is looked at five times a second cannot be lost.
    stop: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _frame: stop.append(number))
    if PROFILE and not any(name in os.environ for name in PROFILE_VARIABLES):
        os.environ.update(dict.fromkeys(PROFILE_VARIABLES, PROFILE))
    rclpy.init(signal_handler_options=SignalHandlerOptions.NO)
    try:
        executor, node = SingleThreadedExecutor(), Labeller()
    except ValueError as error:
        print(f"error: {error}", file=sys.stderr)  # noqa: T201
        sys.exit(2)
    executor.add_node(node)
    while not stop:
        executor.spin_once(timeout_sec=0.2)
    node.destroy_node()
    rclpy.shutdown()
