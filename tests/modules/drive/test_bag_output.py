"""`-o NAME.mcap`, read back by the MCAP project's reader, by ROS 2's types and by rosbags."""

from pathlib import Path

import numpy as np
import pytest

from rangeseg.config.load import load_config
from rangeseg.dataset.classes import ClassMap
from tests.bags import cloud, name_of, time_of, write_mcap, write_ros1
from tests.helpers import read_points
from tests.modules.drive.drives import labels_in

KIND = [
    ("x", ">f4"),
    ("y", ">f4"),
    ("z", ">f4"),
    ("Intensity", ">f4"),
    ("label", "u1"),
    ("t", ">u2", 3),
]


def organised(path):
    points = read_points(path)
    fields = np.zeros(len(points) // 4 * 4, KIND)
    for name, values in zip(fields.dtype.names, [*points.T, 7, (1, 2, 3)], strict=True):
        fields[name] = values[: len(fields)] if name[0] in "xyzI" else values
    fields["x"][::50] = np.nan
    return fields.reshape(4, -1)


def read_back(path):
    """Each message with its points, as the MCAP project's libraries read them."""
    from mcap.reader import make_reader
    from mcap_ros2.decoder import DecoderFactory

    with open(path, "rb") as file:
        reader = make_reader(file, validate_crcs=True, decoder_factories=[DecoderFactory()])
        assert reader.get_header().profile == "ros2"
        return [(channel, raw, own) for _, channel, raw, own in reader.iter_decoded_messages()]


@pytest.mark.parametrize("write", [write_mcap, write_ros1])
def test_a_bag_comes_back_with_its_stamps_frames_and_fields(cli, trained, drive, streets, write):
    serialization = pytest.importorskip("rclpy.serialization")
    from rosbags.rosbag2 import Reader
    from sensor_msgs.msg import PointCloud2

    clouds = [organised(drive / f"velodyne/00000{frame}.bin") for frame in range(3)]
    suffix = "mcap" if write is write_mcap else "bag"
    bag = write(Path(f"in.{suffix}"), [cloud(points, i) for i, points in enumerate(clouds)])
    cli("predict", trained, bag, "-o", "out.mcap")
    cli("predict", trained, bag, "-o", "files", "--confidence")

    classes = ClassMap(load_config(None, streets).data)
    messages = read_back("out.mcap")
    for index, (given, (channel, raw, decoded)) in enumerate(zip(clouds, messages, strict=True)):
        own = serialization.deserialize_message(raw.data, PointCloud2)
        assert (channel.topic, own.header.frame_id, decoded.width) == (
            "/labelled",
            "lidar",
            own.width,
        )
        assert own.header.stamp.sec * 10**9 + own.header.stamp.nanosec == time_of(index)
        assert raw.log_time == time_of(index) + 1234 and (own.height, own.width) == given.shape
        kinds = {2: "u1", 4: "<u2", 6: "<u4", 7: "<f4"}
        layout = {
            f.name: ((kinds[f.datatype], f.count) if f.count > 1 else kinds[f.datatype], f.offset)
            for f in own.fields
        }
        kind = dict(zip(("formats", "offsets"), zip(*layout.values(), strict=True), strict=True))
        points = np.frombuffer(own.data, kind | {"names": [*layout], "itemsize": own.point_step})
        for name, theirs in zip(layout, given.dtype.names, strict=False):
            assert np.array_equal(points[name], given.ravel()[theirs], equal_nan=True)
        assert [*layout][3:] == [
            "Intensity",
            "input_label",
            "t",
            "label",
            "confidence",
            "rgb",
            "obstacle",
            "proposed",
        ]
        labels = np.fromfile(f"files/{name_of(index)}.label", "<u4")
        assert np.array_equal(points["label"], labels)
        assert np.array_equal(
            points["confidence"], np.load(f"files/{name_of(index)}.confidence.npy")
        )
        blue_first = points["rgb"].copy().view("u1").reshape(-1, 4)
        assert np.array_equal(blue_first[:, 2::-1], classes.colours[classes.to_classes(labels, "")])
    with Reader(Path("out.mcap")) as reader:
        assert [own.msgtype for own in reader.connections] == ["sensor_msgs/msg/PointCloud2"]
        assert len(list(reader.messages())) == 3


def test_a_labelled_bag_is_no_truth_and_replaces_nothing_unasked(cli, trained, drive):
    scans = [drive / f"velodyne/00000{frame}.bin" for frame in range(3)]
    cli("predict", trained, *scans, "-o", "out.mcap", "--html", "page.html")
    assert Path("page.html").read_text().count("<svg") == 1
    stamps = [own.header.stamp.nanosec for *_, own in read_back("out.mcap")]
    assert stamps == [10**8, 2 * 10**8, 3 * 10**8]
    cli("extract", "out.mcap", "-o", "frames")
    assert "3 unchanged predictions cannot serve" in cli("init", "frames", "-o", "own")

    before = Path("out.mcap").read_bytes()
    assert "exists already" in cli("predict", trained, *scans, "-o", "out.mcap", code=2)
    assert "a part of" in cli(
        "predict", trained, "out.mcap", "-o", "out.mcap", "--overwrite", code=2
    )
    assert "is a bag" in cli("predict", trained, *scans, "-o", "b.MCAP", "--format", "ply", code=2)
    assert Path("out.mcap").read_bytes() == before and not labels_in(Path())
