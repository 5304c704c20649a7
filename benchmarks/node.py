"""The example node on one core, fed with scans at a sensor's rate. Linux only.

It fails unless every label that comes back is that of `predict --runtime onnxruntime`.
"""

import argparse
import array
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from benchmarks.checkouts import CHECKOUT
from benchmarks.runs import rangeseg

EXAMPLES = CHECKOUT / "examples/robot"
SCRIPT = (sys.executable, "-B", EXAMPLES / "ros2_node.py")
ONLY_THIS_MACHINE = {
    "ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST",
    "ROS_STATIC_PEERS": "",
    "ROS_DOMAIN_ID": str(50 + os.getpid() % 50),  # tests run side by side, and must not hear others
}


class Sensor:
    """Publishes clouds to the node, and keeps what comes back by the number in its stamp."""

    def __init__(self) -> None:
        import rclpy
        from rclpy.qos import qos_profile_sensor_data as qos
        from sensor_msgs.msg import PointCloud2

        self.node, self.answers, self.sent = rclpy.create_node("sensor"), {}, {}
        self.executor = rclpy.executors.SingleThreadedExecutor()
        self.executor.add_node(self.node)
        self.publisher = self.node.create_publisher(PointCloud2, "points", qos)
        self.subscription = self.node.create_subscription(PointCloud2, "labelled", self._keep, qos)
        self.latest = {}  # by topic

    def listen_to_all(self) -> None:
        """Keep the latest message of each further topic, which the node only then computes."""
        from diagnostic_msgs.msg import DiagnosticArray
        from rclpy.qos import qos_profile_sensor_data as qos
        from sensor_msgs.msg import PointCloud2
        from visualization_msgs.msg import MarkerArray

        kinds = {"obstacles": PointCloud2, "ground": PointCloud2, "objects": MarkerArray}
        for topic, kind in (kinds | {"diagnostics": DiagnosticArray}).items():
            self.node.create_subscription(kind, topic, partial(self.latest.__setitem__, topic), qos)

    def _keep(self, cloud) -> None:
        self.answers[cloud.header.stamp.sec] = cloud, time.monotonic()

    def publish(self, points: np.ndarray, number: int) -> None:
        """A structured array (H, W) of floats."""
        from sensor_msgs.msg import PointCloud2, PointField

        height, width = points.shape
        cloud = PointCloud2(height=height, width=width, point_step=points.itemsize)
        cloud.header.stamp.sec, cloud.row_step = number, width * points.itemsize
        cloud.fields = [
            PointField(name=name, offset=offset, datatype=PointField.FLOAT32, count=1)
            for name, (_, offset) in points.dtype.fields.items()
        ]
        cloud.data = array.array("B", points.tobytes())
        self.sent[number] = time.monotonic()
        self.publisher.publish(cloud)

    def listen_until(self, moment: float) -> None:
        while (left := moment - time.monotonic()) > 0:
            self.executor.spin_once(left)

    def ask(self, points: np.ndarray, number: int) -> None:
        """Publish again and again until the answer is there, as while the node starts."""
        deadline = time.monotonic() + 30
        while number not in self.answers:
            if time.monotonic() > deadline:
                raise TimeoutError("the node does not answer")
            self.publish(points, number)
            self.listen_until(time.monotonic() + 0.5)


@contextmanager
def ros(*arguments: str) -> Iterator[Sensor]:
    os.environ.update(ONLY_THIS_MACHINE)
    os.environ["FASTDDS_DEFAULT_PROFILES_FILE"] = str(EXAMPLES / "large_clouds.xml")
    import rclpy

    with tempfile.TemporaryDirectory() as logs:
        os.environ["ROS_LOG_DIR"] = logs
        rclpy.init(
            args=["--ros-args", *arguments], signal_handler_options=rclpy.SignalHandlerOptions.NO
        )
        try:
            yield Sensor()
        finally:
            rclpy.shutdown()


@contextmanager
def running_node(model: Path, *command: object) -> Iterator[subprocess.Popen]:
    line = [*(command or SCRIPT), "--ros-args", "-p", f"model:={model}"]
    with subprocess.Popen(line) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(30)
            finally:
                process.kill()


def points_of(cloud) -> np.ndarray:
    kinds = {6: "<u4", 7: "<f4"}
    fields = [(field.name, kinds[field.datatype], field.offset) for field in cloud.fields]
    kind = dict(zip(("names", "formats", "offsets"), zip(*fields, strict=True), strict=True))
    return np.frombuffer(cloud.data, np.dtype(kind | {"itemsize": cloud.point_step}))


def read_scan(path: Path) -> np.ndarray:
    return np.fromfile(path, [(name, "<f4") for name in ("x", "y", "z", "intensity")])[None]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="an exported point form")
    parser.add_argument("scans", type=Path, help="a folder of .bin files")
    parser.add_argument("--rate", type=float, default=20)
    parser.add_argument("--seconds", type=float, default=60)
    flags = parser.parse_args()
    paths, model = sorted(flags.scans.resolve().glob("*.bin")), flags.model.resolve()
    with tempfile.TemporaryDirectory() as out:
        rangeseg("predict", model, *paths, "-o", out, "--runtime", "onnxruntime")
        wanted = [np.fromfile(next(Path(out).rglob(f"{p.stem}.label")), "<u4") for p in paths]

    scans, count = list(map(read_scan, paths)), round(flags.rate * flags.seconds)
    *others, core = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, others)
    delays, memory = [], []
    with ros() as sensor, running_node(model, "taskset", "-c", str(core), *SCRIPT) as node:
        sensor.listen_to_all()
        sensor.ask(scans[0], count)
        sensor.answers.clear()
        began = time.monotonic()
        for number in range(count + 1):
            if number < count:
                sensor.publish(scans[number % len(scans)], number)
            sensor.listen_until(began + (number + 1) / flags.rate)
            if number in (count // 6, count):
                memory.append(psutil.Process(node.pid).memory_info().rss / 1e6)
            while sensor.answers:
                answered, (cloud, moment) = sensor.answers.popitem()
                if not np.array_equal(points_of(cloud)["label"], wanted[answered % len(scans)]):
                    sys.exit(f"scan {answered} has other labels than predict gives")
                delays.append(1000 * (moment - sensor.sent[answered]))
    median, worst = np.quantile(delays, (0.5, 0.99))
    print(f"{len(delays)} of {count} scans came back, all with predict's labels")
    print(f"from publishing to the answer: median {median:.0f} ms, 99th percentile {worst:.0f} ms")
    print(
        "its memory after a sixth of the time and at the end: {:.0f} and {:.0f} MB".format(*memory)
    )


if __name__ == "__main__":
    main()
