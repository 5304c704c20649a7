"""The examples for a robot give the labels of `predict`, without torch and without rangeseg."""

import itertools
import json
import shutil
import signal
import struct
import subprocess
import sys
import time
import venv
from importlib import metadata
from xml.etree import ElementTree

import numpy as np
import pytest

from benchmarks.node import EXAMPLES, points_of, read_scan, ros, running_node
from rangeseg import Segmenter
from tests.helpers import cloud_of, kitti, read_points

pytestmark = pytest.mark.filterwarnings("ignore:.*unlike the training data")


def environment_with(folder, *packages):
    """The Python of a new environment, into which only these installed packages are linked."""
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    for package in map(metadata.distribution, packages):
        for name in {file.parts[0] for file in package.files} - {".."}:
            (site / name).symlink_to(package.locate_file(name))
    return folder / "bin/python"


def test_the_script_with_only_numpy_and_onnxruntime(exported, scan, cli, tmp_path):
    python = environment_with(tmp_path / "robot", "numpy", "onnxruntime")
    assert subprocess.run([python, "-I", "-c", "import torch"], capture_output=True).returncode
    subprocess.run(
        [python, "-B", EXAMPLES / "label_scan.py", exported, scan, "own.label"], check=True
    )
    cli("predict", exported, scan, "-o", "out", "--runtime", "onnxruntime")
    assert (tmp_path / "own.label").read_bytes() == next(
        tmp_path.glob("out/**/*.label")
    ).read_bytes()

    cli("suggest", scan, "--count", 1, "-o", "pcd", "--format", "pcd")
    line = [python, "-B", EXAMPLES / "label_scan.py", exported]
    subprocess.run([*line, "pcd/000000.pcd", "pcd.label"], check=True)
    assert (tmp_path / "pcd.label").read_bytes() == (tmp_path / "own.label").read_bytes()
    assert subprocess.run([*line, "pcd/ranking.csv", "csv.label"]).returncode == 2


@pytest.mark.parametrize(
    ("keys", "no_return"),
    [
        ({}, [np.nan, 0, 0]),
        ({"fillers": [[1, 0, 0]]}, [1, 0, 0]),
        ({"filler_range": 200}, [200, 0, 0]),
        ({"min_range": 0.5}, [0.1, 0, 0]),
        ({"body": [[0, -1, -1, 1, 1, 0]]}, [0.5, 0, -0.5]),
        ({"max_range": 150}, [-200, 0, 0]),
        ({"max_range": 170, "xyz_scale": 2}, [100, 0, 0]),
        ({"max_range": 6}, [0, 0, 0]),  # whole beams lie beyond it
        # The mount takes this filler to the sensor's origin.
        (
            {
                "min_range": 0.01,
                "mount": {"rotation": [20, -30, 150], "translation": [0.4, 0, 0.3]},
            },
            [0.15, 0.04, -0.475],
        ),
    ],
)
def test_the_examples_unfold_as_predict_does(scan, keys, no_return, robot_module):
    sensor = kitti(f"dataset.sensor={json.dumps({'rows': 'unfold', **keys})}").sensor
    points = read_points(scan)
    points[5::20, :3] = no_return
    cloud = cloud_of(points, sensor)
    example = robot_module("model_input")
    fields, keys = dict(zip("xyz", points.T, strict=False)), sensor.model_dump()
    rows = example.image_rows(fields, keys, example.calibrated(fields, keys))
    assert not cloud.valid[5::20].any() and rows.max() == 63
    np.testing.assert_array_equal(rows[cloud.valid], cloud.rows[cloud.valid])


def test_the_node(exported, scan):
    pytest.importorskip("rclpy", reason="needs ROS 2's rclpy and sensor_msgs")
    segmenter, points = Segmenter.load(exported, runtime="onnxruntime"), read_scan(scan)
    organised = points.repeat(16).reshape(16, -1)  # 2 MB, which Fast DDS loses without the profile
    with ros() as sensor, running_node(exported):
        sensor.ask(points, 1)
        sensor.publish(points[["x", "y", "z"]], 2)  # it lacks the intensity, and the node goes on
        sensor.listen_until(time.monotonic() + 0.2)
        sensor.ask(organised, 3)
    assert sorted(sensor.answers) == [1, 3]

    for number, given in ((1, points), (3, organised)):
        cloud = sensor.answers[number][0]
        found, (labels, confidence) = points_of(cloud), segmenter(given, confidence=True)
        assert (cloud.height, cloud.width) == given.shape
        assert found[list(given.dtype.names)].tolist() == given.ravel().tolist()
        np.testing.assert_array_equal(found["label"], labels)
        np.testing.assert_array_equal(found["confidence"], confidence)
        assert set(found["rgb"].view("<u4")[labels == 10]) == {0x6496F5}  # SemanticKITTI's car


@pytest.mark.parametrize("order", ["<", ">"])
@pytest.mark.parametrize("width", [0, 1, 3])
def test_a_labelled_cloud_keeps_the_byte_order_and_drops_a_rows_padding(order, width, robot_module):
    kinds = pytest.importorskip("sensor_msgs.msg", reason="needs ROS 2's sensor_msgs")
    messages = robot_module("messages")
    given = [bytes(range(13 * point, 13 * point + 13)) for point in range(2 * width)]
    cloud = kinds.PointCloud2(height=2, width=width, point_step=13, row_step=13 * width + 5)
    cloud.is_bigendian = order == ">"
    cloud.data.frombytes(b"".join([*given[:width], bytes(5), *given[width:], bytes(5)]))
    labels = np.arange(2 * width, dtype="i4") + 258
    values = [labels, labels.astype("f4") / 512, labels + 1, labels % 2]
    answer = messages.labelled_cloud(cloud, messages.bytes_of_points(cloud), values)
    records = zip(given, *values, strict=True)
    assert bytes(answer.data) == b"".join(struct.pack(f"{order}13sIfII", *r) for r in records)
    assert (answer.point_step, answer.row_step) == (29, 29 * width)


def test_the_node_drops_the_scans_that_came_while_it_was_busy(exported, scan, robot_module):
    pytest.importorskip("rclpy", reason="needs ROS 2's rclpy and sensor_msgs")
    with ros("-p", f"model:={exported}") as sensor:
        sensor.executor.add_node(robot_module("node").Labeller())
        sensor.ask(read_scan(scan), 0)
        for number in range(1, 6):  # nothing spins meanwhile
            sensor.publish(read_scan(scan), number)
        sensor.ask(read_scan(scan), 5)
    assert sorted(sensor.answers) == [0, 5]


def test_the_node_stops_for_a_signal_that_comes_outside_a_wait(exported):
    pytest.importorskip("rclpy", reason="needs ROS 2's rclpy and sensor_msgs")
    script = (
        "import signal, rangeseg_ros.node as ros2_node\n"
        "plain = ros2_node.SingleThreadedExecutor.spin_once\n"
        "def spin_once(*arguments, **options):\n"
        f"    signal.raise_signal({signal.SIGTERM.value})\n"
        "    plain(*arguments, **options)\n"
        "ros2_node.SingleThreadedExecutor.spin_once = spin_once\n"
        "ros2_node.main()"
    )
    line = [sys.executable, "-B", "-c", script, "--ros-args", "-p", f"model:={exported}"]
    with ros():
        subprocess.run(line, cwd=EXAMPLES, check=True, timeout=120)


def test_the_examples_stop_if_they_do_not_give_the_sample(exported, scan, tmp_path):
    model, sample = (
        shutil.copy(exported, tmp_path),
        dict(np.load(exported.with_suffix(".sample.npz"))),
    )
    np.savez(tmp_path / "small.sample.npz", **sample | {"labels": sample["labels"][::-1]})
    line = [sys.executable, "-B", EXAMPLES / "label_scan.py", model, scan, tmp_path / "out.label"]
    result = subprocess.run(line, capture_output=True, text=True)
    assert result.returncode == 2 and "32-bit floats" in result.stderr


@pytest.mark.slow
def test_the_package_that_colcon_builds_checks_its_input(exported, scan, tmp_path, monkeypatch):
    pytest.importorskip("rclpy", reason="needs ROS 2's rclpy and its messages")
    shutil.copytree(EXAMPLES, tmp_path / "src/robot")
    subprocess.run([sys.executable, "-m", "colcon", "build"], cwd=tmp_path, check=True)
    prefix = tmp_path / "install/rangeseg_ros"
    share = prefix / "share/rangeseg_ros"
    launched = ElementTree.parse(share / "launch/node.launch.xml").find("node").attrib
    program = prefix / "lib" / launched["pkg"] / launched["exec"]
    monkeypatch.setenv("PYTHONPATH", str(next(prefix.glob("lib/python*/site-packages"))))
    command = [program, "--ros-args", "--params-file", share / "config/node.yaml", "--"]

    good, segmenter = read_scan(scan), Segmenter.load(exported, runtime="onnxruntime")
    upturned, rescaled, numbers = good.copy(), good.copy(), itertools.count(1)
    upturned["y"], upturned["z"] = -good["y"], -good["z"]
    rescaled["intensity"] *= 255
    is_road = np.fromfile(scan.parents[1] / "labels/000000.label", "<u4") == 40

    def answer_to(points, words):
        """Publish until the diagnostics have those words, and every topic has answered."""
        sensor.latest.clear()
        for number in itertools.islice(numbers, 30):
            sensor.ask(points, number)
            status = sensor.latest["diagnostics"].status[0] if len(sensor.latest) == 4 else None
            if status and words in status.message:
                return points_of(sensor.answers[number][0])["obstacle"] > 0, status
        raise AssertionError(f"no report says {words!r}")

    with ros() as sensor, running_node(exported, *command):
        sensor.listen_to_all()
        found, status = answer_to(good, "late")  # by these stamps
        assert np.mean(found == segmenter.obstacles(good)) > 0.999 and status.level == status.WARN
        assert [pair.key for pair in status.values] == [
            "rate in Hz",
            "delay in s",
            "dropped clouds",
        ]
        for topic, mask in (("obstacles", found), ("ground", ~found)):
            assert points_of(sensor.latest[topic]).tolist() == good[0, mask].tolist()
        boxes, objects = sensor.latest["objects"].markers[1:], segmenter.objects(good)
        assert objects and [box.ns for box in boxes] == [each.name for each in objects]
        np.testing.assert_allclose(
            [b.pose.position.x for b in boxes], [o.centre[0] for o in objects], atol=0.01
        )

        for points, words in ((upturned, "tilted by 180"), (rescaled, "intensity_scale")):
            found, status = answer_to(points, words)
            assert status.level == status.ERROR and "geometry alone" in status.message
            assert found[is_road].mean() < 0.1 and found[~is_road].mean() > 0.85
        found, status = answer_to(good[:, :0], "only 0 returns")
        assert status.level == status.ERROR and not len(found)
