"""Bags that other programs have written give exactly the points that went in."""

import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rangeseg.config.load import load_config
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.formats import read_fields
from rangeseg.dataset.layouts import loose_scans
from tests import bags
from tests.bags import WRITERS, cloud, name_of, write_mcap, xyzi
from tests.editors import read_pcd
from tests.helpers import BOTH, CHECKOUT, read_points

pytest.importorskip("rosbags")
OUSTER = {
    "names": ["x", "y", "z", "intensity", "t", "ring", "timestamp"],
    "formats": ["f4", "f4", "f4", "f4", "u4", "u1", "f8"],
    "offsets": [0, 4, 8, 16, 20, 26, 31],
    "itemsize": 48,
}


def random_points(shape, kind=OUSTER, seed=0):
    points, rng = np.zeros(shape, np.dtype(kind)), np.random.default_rng(seed)
    for name in points.dtype.names:
        points[name] = rng.uniform(1, 100, points[name].shape)
    return points


def assert_same(path, points):
    found, height = read_pcd(path)
    assert found.dtype.names == points.dtype.names and height == len(np.atleast_2d(points))
    for name in points.dtype.names:
        assert found.dtype[name] == points.dtype[name].newbyteorder("<")
        np.testing.assert_array_equal(found[name], points[name].ravel())


def stems(folder):
    return sorted(path.stem for path in folder.iterdir())


@pytest.mark.parametrize("kind", ["ros1", "mcap, zstd", "sqlite"])
def test_real_scans_come_out_exactly(shared, cli, tmp_path, kind):
    paths = sorted(shared.glob("data/kitti/sequences/00/velodyne/*"))
    scans = [xyzi(read_points(path)) for path in paths]
    bag = WRITERS[kind](tmp_path, [cloud(points, i) for i, points in enumerate(scans)])
    assert "wrote 3 scans of /points" in cli("extract", bag, "-o", "out")
    for index, points in enumerate(scans):
        assert_same(tmp_path / f"out/{name_of(index)}.pcd", points)


@pytest.mark.parametrize("kind", WRITERS)
def test_any_fields_padding_and_shape(cli, tmp_path, kind):
    organised, flat = random_points((4, 9)), random_points(50, seed=1)
    organised["x"][1, 2] = np.nan
    big_endian = random_points((3, 5), [(axis, ">f4") for axis in "xyz"] + [("ring", ">u2")])
    messages = [
        cloud(organised, 0),
        cloud(organised, 1, row_padding=7),
        cloud(organised, 2, row_step=0),
        cloud(flat, 3),
        cloud(big_endian, 4),
        cloud(flat[:0], 5),
    ]
    bag = WRITERS[kind](tmp_path, messages)
    assert "warning" not in cli("extract", bag, "-o", "out")
    for index, points in enumerate([organised] * 3 + [flat, big_endian]):
        assert_same(tmp_path / f"out/{name_of(index)}.pcd", points)

    # Without `extract`, a message reads as its file does.
    for ref in loose_scans([bag]):
        own, of_file = (
            ref.read_fields(Sensor()),
            read_fields(tmp_path / f"out/{ref.id}.pcd", Sensor()),
        )
        np.testing.assert_equal(own, of_file)


@pytest.mark.parametrize("kind", ["ros1", "mcap"])
def test_livox(cli, tmp_path, kind):
    fields = [("offset_time", "u4"), *((axis, "f4") for axis in "xyz")]
    points = random_points(21, fields + [(n, "u1") for n in ("reflectivity", "tag", "line")])
    # In ROS 2, the length of the frame's name decides how much padding follows it.
    messages = [bags.livox(points, length, "f" * length) for length in range(9)]
    cli("extract", WRITERS[kind](tmp_path, messages), "-o", "out")
    for index in range(9):
        assert_same(tmp_path / f"out/{name_of(index)}.pcd", points)


def test_the_real_ouster_bag(shared, cli, tmp_path):
    from mcap.reader import make_reader

    bag = shared / "data/bags/ouster.mcap"
    cli("extract", bag, "-o", "out")
    with bag.open("rb") as file:
        found = make_reader(file).iter_messages(["/os1_cloud_node/points"])
        messages = [message.data for _, _, message in found]
    paths = sorted((tmp_path / "out").iterdir())
    assert len(paths) == len(messages) == 2
    for path, data in zip(paths, messages, strict=True):
        points, height = read_pcd(path)
        assert (height, len(points)) == (64, 64 * 2048) and "ring" in points.dtype.names
        # Ouster's points have 48 bytes each, and one byte follows the last.
        raw = np.frombuffer(data[-1 - 48 * len(points) : -1], "<f4").reshape(-1, 12)
        np.testing.assert_array_equal(np.column_stack([points[a] for a in "xyz"]), raw[:, :3])

    text = cli("init", bag, "-o", "own", "-c", "small")
    assert "64 beams" in text and "rangeseg suggest" in text
    cli("preview", *BOTH, "--count", 1)


def test_raw_packets_are_refused(shared, cli, tmp_path):
    folder = shared / "data/bags/packets-only"
    for place in (folder, *folder.glob("*.db3")):
        for line in (["extract"], ["init"], ["suggest", "--count", 1]):
            text = cli(*line, place, "-o", "out", code=2)
            assert "/velodyne_packets" in text and "driver" in text and text.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_topics_and_every(cli, tmp_path):
    front, back = random_points(5), random_points(7)
    messages = [m for i in range(7) for m in (cloud(front, i, "/front"), cloud(back, i, "/back"))]
    bag = write_mcap(tmp_path / "two.mcap", messages)
    text = cli("extract", bag, "-o", "out", code=2)
    assert "/back (sensor_msgs/msg/PointCloud2, 7 messages)" in text and "--topic" in text
    assert "/front" in cli("extract", bag, "-o", "out", "--topic", "/side", code=2)
    cli("extract", bag, "-o", "out", "--topic", "back", "--every", 3)
    assert stems(tmp_path / "out") == [name_of(i) for i in (0, 3, 6)]
    assert_same(tmp_path / f"out/{name_of(3)}.pcd", back)

    # The job may be repeated, but the other sensor's clouds do not take these files' place.
    cli("extract", bag, "-o", "out", "--topic", "/back")
    assert "never replaced" in cli("extract", bag, "-o", "out", "--topic", "/front", code=2)
    assert_same(tmp_path / f"out/{name_of(0)}.pcd", back)
    assert stems(tmp_path / "out") == [name_of(i) for i in range(7)]


def test_clouds_of_one_time_or_of_none_all_get_a_name(cli, tmp_path):
    points = random_points(5)
    unstamped = {"stamp": {"sec": 0, "nanosec": 0}, "frame_id": ""}
    messages = [cloud(points, 0), cloud(points, 0), cloud(points, 1, header=unstamped)]
    cli("extract", write_mcap(tmp_path / "a.mcap", messages), "-o", "out")
    assert stems(tmp_path / "out") == [name_of(0), f"{name_of(0)}_2", f"{bags.START}_100001234"]


def test_a_recording_in_several_files(cli, tmp_path):
    (tmp_path / "drive").mkdir()
    for part in (0, 2, 10):
        write_mcap(tmp_path / f"drive/drive_{part}.mcap", [cloud(random_points(5), part)])
    assert [ref.id for ref in loose_scans([tmp_path / "drive"])] == list(map(name_of, (0, 2, 10)))


@pytest.mark.parametrize("kind", WRITERS)
def test_a_bag_that_was_cut_short(cli, tmp_path, kind):
    # SQLite puts its list of the first few messages behind them, so that bag must be longer.
    count = 40 if "sqlite" in kind else 10
    scans = [random_points(6000, seed=i) for i in range(count)]
    bag = WRITERS[kind](tmp_path, [cloud(points, i) for i, points in enumerate(scans)])
    file = next(bag.glob("*.db3")) if bag.is_dir() else bag
    content = file.read_bytes()
    for percent in (45, 77):
        file.write_bytes(content[: len(content) * percent // 100 + 1])
        assert "was cut short" in cli("extract", bag, "-o", percent)
        found = stems(tmp_path / str(percent))
        # A compressed block gives nothing until it is whole, and may hold three of these.
        whole = percent * count // 100
        assert whole - (3 if "," in kind else 2) <= len(found) <= whole
        for index in range(len(found)):
            assert_same(tmp_path / f"{percent}/{name_of(index)}.pcd", scans[index])


@pytest.mark.parametrize("kind", ["mcap, zstd", "sqlite"])
def test_single_clouds_are_read_again_from_threads_and_after_pickling(tmp_path, kind):
    scans = [random_points(300, seed=i) for i in range(9)]
    bag = WRITERS[kind](tmp_path, [cloud(points, i) for i, points in enumerate(scans)])
    refs = pickle.loads(pickle.dumps(loose_scans([bag])))
    with ThreadPoolExecutor(4) as pool:
        fields = list(pool.map(lambda ref: ref.read_fields(Sensor()), refs[::-1]))
    np.testing.assert_equal([f["x"] for f in fields], [points["x"] for points in scans[::-1]])


def test_a_recorder_that_was_killed(cli, tmp_path):
    messages = [cloud(random_points(6000, seed=i), i) for i in range(5)]
    bag = bags.write_ros1(tmp_path / "drive.bag.active", messages, killed=True)
    assert "was cut short" in cli("extract", bag, "-o", "out")
    assert stems(tmp_path / "out") == [name_of(i) for i in range(5)]


@pytest.mark.parametrize("name", ["a.bag", "a.mcap", "a.db3", "a.db3.zstd", "a.txt"])
@pytest.mark.parametrize("content", [b"", b"some other file" * 99])
def test_what_is_no_bag(cli, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    text = cli("extract", name, "-o", "out", code=2)
    assert name in text and text.count("\n") == 1


def test_damage_inside_a_whole_bag_is_no_silent_end(cli, tmp_path):
    messages = [cloud(random_points(6000, seed=i), i) for i in range(4)]
    bag = write_mcap(tmp_path / "a.mcap", messages, "none")
    content = bytearray(bag.read_bytes())
    content[len(content) // 2] ^= 1
    bag.write_bytes(content)
    assert "damaged" in cli("extract", bag, "-o", "out", code=2)


def test_a_cloud_with_too_few_bytes(cli, tmp_path):
    bag = write_mcap(tmp_path / "a.mcap", [cloud(random_points(5), 0, width=6)])
    assert "too few bytes" in cli("extract", bag, "-o", "out", code=2)


@pytest.mark.filterwarnings("ignore:.*unlike the training data")
def test_predict_and_init_take_a_bag(trained, streets, cli, tmp_path):
    paths = sorted(streets.parent.glob("sequences/01/velodyne/*"))[:3]
    messages = [cloud(xyzi(read_points(path)), i) for i, path in enumerate(paths)]
    bag = write_mcap(tmp_path / "drive.mcap", messages)
    cli("predict", trained, bag, "-o", "of-bag")
    cli("predict", trained, *paths, "-o", "of-files")
    for index, path in enumerate(paths):
        labels = next(tmp_path.glob(f"of-files/**/{path.stem}.label")).read_bytes()
        assert (tmp_path / f"of-bag/{name_of(index)}.label").read_bytes() == labels

    shutil.copy(bag, tmp_path / "other.mcap")
    cli("predict", trained, bag, "other.mcap", "-o", "of-two", "--every", 2)
    assert len(list(tmp_path.glob("of-two/*.mcap/*.label"))) == 3

    cli("init", bag, "-o", "own")
    config = load_config(tmp_path / "own/arch.yaml", tmp_path / "own/data.yaml")
    assert config.sensor.img_prop.height == 64 and config.data.layout == "bag"


@pytest.mark.slow
def test_extract_does_not_load_torch(tmp_path):
    """Torch alone would take most of the memory that `extract` may use."""
    bag = write_mcap(tmp_path / "a.mcap", [cloud(random_points(5), 0)])
    script = "import sys, rangeseg.cli as c; sys.exit(c.main() or 'torch' in sys.modules)"
    line = [sys.executable, "-c", script, "extract", bag, "-o", tmp_path / "out"]
    subprocess.run(line, cwd=CHECKOUT, check=True)


def test_two_sensors_on_one_topic(cli, tmp_path):
    clouds = {"rear": random_points(5), "roof": random_points(7)}
    messages = [cloud(points, i) for i, points in enumerate([*clouds.values()] * 2)]
    for message, frame in zip(messages, [*clouds] * 2, strict=True):
        message[3]["header"]["frame_id"] = frame
    bag = write_mcap(tmp_path / "a.mcap", messages)
    assert "rear and roof" in cli("extract", bag, "-o", "out", code=2)
    cli("extract", bag, "-o", "out", "--topic", "/points@roof")
    assert stems(tmp_path / "out") == [name_of(1), name_of(3)]


def test_a_backup_is_no_part_and_an_open_zstd_frame_is_read_whole(cli, tmp_path):
    import zstandard

    (tmp_path / "bag").mkdir()
    bag = write_mcap(tmp_path / "bag/a.mcap", [cloud(random_points(5), i) for i in range(3)])
    bag.with_name("a.orig.mcap").write_bytes(bag.read_bytes())
    stream = zstandard.ZstdCompressor().compressobj()
    packed = stream.compress(bag.read_bytes()) + stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
    (tmp_path / "a.mcap.zstd").write_bytes(packed)
    for number, place in enumerate(("bag", "a.mcap.zstd")):
        cli("extract", place, "-o", number)
        assert stems(tmp_path / str(number)) == [name_of(i) for i in range(3)]


def test_a_field_beyond_its_point_is_named(cli, tmp_path):
    message = cloud(xyzi(np.ones((3, 4))), 0, point_step=16)
    text = cli("extract", write_mcap(tmp_path / "a.mcap", [message]), "-o", "out", code=2)
    assert "'intensity' has the offset 16" in text and "point_step of 16" in text


@pytest.mark.parametrize("suffix", ["pcd", "ply", "las"])
def test_files_for_an_editor_keep_every_field_apart_and_have_an_empty_label(cli, tmp_path, suffix):
    names = ["时间", "距离", "a b", "a_b", "n" * 40 + "1", "n" * 40 + "2"]
    points = np.ones(4, [*((n, "f4") for n in "xyz"), *((n, "u2") for n in names), ("v", "f4", 2)])
    for value, name in enumerate(names, 11):
        points[name] = value
    points["v"] = 17, 18
    bag = write_mcap(tmp_path / "a.mcap", [cloud(points, 0)])
    cli("extract", bag, "-o", "out", "--format", suffix)
    (file,) = (tmp_path / "out").iterdir()
    fields = read_fields(file, Sensor())
    assert {values[0] for values in fields.values()} >= set(range(11, 19))
    assert set(fields["label"]) == {0 if suffix == "pcd" else -1}
    if suffix == "ply":  # Open3D skips these types
        assert not {b"ushort", b"uint"} & set(file.read_bytes().split())
    if suffix == "las":
        import laspy

        assert laspy.read(file).header.global_encoding.wkt and fields["return_number"].all()


def test_a_bags_labels_come_from_a_field(tmp_path):
    points = np.zeros(3, [*((name, "<f4") for name in ("x", "y", "z", "intensity")), ("id", "<u2")])
    points["x"], points["id"] = 5, [40, 10, 70]
    write_mcap(tmp_path / "a.mcap", [cloud(points, 0)])
    (ref,) = loose_scans([tmp_path / "a.mcap"])
    assert ref.labels_of(ref.read(Sensor()), Sensor(), "ID").tolist() == [40, 10, 70]
