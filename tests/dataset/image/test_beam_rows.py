"""Rows that come with a scan are held against its points' elevation."""

import numpy as np
import pytest

from examples.copy_to_robot import copies
from rangeseg import UserError
from rangeseg.config.load import load_config
from rangeseg.dataset.image.cloud import to_cloud
from rangeseg.dataset.layouts import find_scans
from rangeseg.dataset.scan import Scan
from rangeseg.dataset.sensor.statistics import with_measured_beams
from tests.helpers import TINY, kitti, read_points
from tests.sensors import Spinner, moved, points_of

BEAMS = np.r_[np.linspace(4, -6, 16), np.linspace(-7.5, -25, 16)]


def sensor_with(rows, beams=BEAMS, **keys):
    keys |= {"rows": rows, "beams": list(beams), "img_prop": {"height": 32}}
    return kitti().changed({"dataset.sensor": keys}).sensor


@pytest.fixture(scope="module")
def scan():
    """In KITTI's order, with each point's true row as its ring."""
    scan = Spinner(BEAMS).scan(3)
    return scan[np.lexsort((np.arctan2(scan.y, scan.x) % (2 * np.pi), scan.ring))]


@pytest.fixture
def rows_of(robot_module):
    """Gives the rows of some points, after checking that the robot examples find the same."""
    example = robot_module("model_input")

    def rows(points, sensor, ring=None):
        cloud = to_cloud(Scan(points[:, :3], points[:, 3], ring), sensor, "scan")
        fields = dict(zip("xyz", points.T, strict=False)) | {"ring": ring}
        plain = sensor.model_dump()
        on_a_robot = example.image_rows(fields, plain, example.calibrated(fields, plain))
        np.testing.assert_array_equal(on_a_robot[cloud.valid], cloud.rows[cloud.valid])
        return cloud.rows.numpy()

    return rows


def orders(xyz, rows):
    """By name, the indices of the points that an odd scan has."""
    every, (x, y) = np.arange(len(rows)), xyz.T[:2]
    return {
        "bottom first": np.argsort(-rows.astype(int), kind="stable"),
        "alternating": np.argsort(rows % (rows.max() // 2 + 1), kind="stable"),
        "reversed": every[::-1],
        "camera's view": every[np.abs(y) < 0.84 * x],
        "left half": every[y > 0],
        "near": every[np.linalg.norm(xyz, axis=1) < 10],
        "cut off": every[-len(rows) // 4 :],
        "merged": np.argsort((x > 0) & (x < 20) & (y > -12) & (y < -2), kind="stable"),
        "twice": np.r_[every, every],
        "shuffled": np.random.default_rng(0).permutation(every),
    }


def test_the_examples_have_the_same_file():
    for copy, text in copies().items():
        assert copy.read_text() == text, "run python -m examples.copy_to_robot"


def test_any_order_gives_the_true_rows(scan, rows_of):
    for name, order in orders(points_of(scan)[:, :3], scan.ring).items():
        found = rows_of(points_of(scan)[order], sensor_with("unfold"))
        assert np.mean(found == scan.ring[order]) > 0.99, name


def test_wrong_rings_give_the_true_rows(scan, rows_of):
    permuted = np.random.default_rng(0).permutation(32)[scan.ring]
    for ring in (31 - scan.ring, scan.ring * 0, permuted, scan.ring + 100):
        found = rows_of(points_of(scan), sensor_with("ring"), ring)
        assert np.mean(found == scan.ring) > 0.99


def test_the_rings_of_a_moved_scan_stand_and_an_upside_down_sensors_are_turned(scan, rows_of):
    for move in ({"angles": (0, 15, 0)}, {"shift": (1, 0, 1.73)}):
        found = rows_of(moved(points_of(scan), **move), sensor_with("ring", []), scan.ring)
        np.testing.assert_array_equal(found, scan.ring)
    hanging = sensor_with("ring", mount={"rotation": [180, 0, 0]})
    found = rows_of(moved(points_of(scan), (180, 0, 0)), hanging, 31 - scan.ring)
    np.testing.assert_array_equal(found, scan.ring)


def test_without_the_angles_only_whole_beams_are_placed(scan, rows_of):
    odd, sensor = orders(points_of(scan)[:, :3], scan.ring), sensor_with("unfold", [])
    found = rows_of(points_of(scan)[odd["bottom first"]], sensor)
    np.testing.assert_array_equal(found, scan.ring[odd["bottom first"]])
    with pytest.raises(UserError, match="not in KITTI's order"):
        rows_of(points_of(scan)[odd["shuffled"]], sensor)
    with pytest.raises(UserError, match="field 'ring'"):
        rows_of(points_of(scan), sensor_with("ring", []), scan.ring * 0)


def test_real_scans_in_odd_orders(shared):
    def rows(points, sensor):
        return to_cloud(Scan(points[:, :3], points[:, 3]), sensor, "scan").rows.numpy()

    known, other = (
        read_points(shared / f"data/kitti/sequences/{place}/velodyne/000000.bin")
        for place in ("00", "08")
    )
    sensor = kitti("dataset.sensor.rows=unfold").sensor
    elevation = np.degrees(np.arctan2(known[:, 2], np.hypot(*known.T[:2])))
    of_known, true = rows(known, sensor), rows(other, sensor)
    beams = [np.median(elevation[of_known == row]) for row in range(64)]
    sensor = sensor.model_copy(update={"beams": beams})
    for name, order in orders(other[:, :3], true).items():
        assert np.mean(np.abs(rows(other[order], sensor) - true[order]) <= 1) > 0.85, name


def test_a_shuffled_scan_among_the_training_scans_is_taken(own_streets, cli):
    for sequence in ("00", "01"):
        scan = own_streets.parent / f"sequences/{sequence}/velodyne/000000.bin"
        np.random.default_rng(0).permutation(read_points(scan)).tofile(scan)
    both = ["-c", "res", "-d", own_streets, "--set", *TINY]
    both += ["dataset.sensor={rows: unfold, img_prop: {height: 64}}"]
    assert "no errors" in cli("check", *both) and "10 to train" in cli("train", *both)


def test_a_scan_without_returns_adds_nothing_to_the_measured_beams(own_streets):
    config = load_config("res", own_streets, ["dataset.sensor.rows=unfold"])
    refs = find_scans(config.data, "train")
    np.zeros((500, 4), "f4").tofile(refs[0].scan)
    beams = with_measured_beams(config, refs)[0].sensor.beams
    assert len(beams) == 64 and beams == with_measured_beams(config, refs[1:])[0].sensor.beams
