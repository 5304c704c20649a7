"""Objects, against scenes whose things are known, and the panoptic quality against plain loops."""

from collections import defaultdict

import numpy as np
import pytest

from rangeseg import evaluate
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.image.cloud import rotation
from rangeseg.dataset.simulate.rays import Solid, cast
from rangeseg.dataset.simulate.streets import write_frame
from rangeseg.modules.inference.objects import unknown_instances
from rangeseg.modules.inference.planning import objects_of
from rangeseg.modules.inference.predictor import LabelledScan
from tests.helpers import cloud_of, kitti_classes

CLASSES = kitti_classes()
# The upper bits of a label number its object. The two cars are parked 0.8 m apart.
THINGS = [
    Solid("box", (7, 5, 0.7), (2.1, 0.9, 0.7), 10 | 1 << 16, 0.2, yaw=20),
    Solid("box", (-2.5, -6, 0.7), (2.1, 0.9, 0.7), 10 | 2 << 16, 0.2),
    Solid("box", (2.5, -6, 0.7), (2.1, 0.9, 0.7), 10 | 3 << 16, 0.2),
    Solid("cylinder", (-8, 1, 0.85), (0.2, 0.2, 0.85), 30 | 4 << 16, 0.2),
    Solid("cylinder", (-8, 2.5, 0.85), (0.2, 0.2, 0.85), 30 | 5 << 16, 0.2),
]
CRATE = Solid("box", (8, -1, 0.2), (0.3, 0.3, 0.2), 40, 0.2)  # which the labels take for road
FLOOR = Solid("box", (0, 0, -1), (90, 90, 1), 40, 0.2)


@pytest.fixture(scope="module")
def scan():
    return cast(
        [FLOOR, CRATE, *THINGS], np.array([0, 0, 1.7]), (0, 0, 0), 1024, np.random.default_rng(0)
    )


@pytest.mark.parametrize("mount", [{}, {"rotation": (10, -20, 90), "translation": (1, 0, -1)}])
def test_each_thing_is_one_object_with_its_box_in_the_inputs_frame(scan, mount):
    sensor = Sensor(mount=mount, xyz_scale=0.01)
    turn = rotation(*sensor.mount.rotation)
    in_file = (scan.xyz - sensor.mount.translation) @ turn * 100
    cloud = cloud_of(np.column_stack([in_file, scan.intensity]), sensor)
    classes = CLASSES.to_classes(scan.labels & 0xFFFF, "").astype(int)
    result = LabelledScan(None, scan, cloud, classes, np.full(len(scan), 0.8))
    *things, crate = objects_of(result, CLASSES, sensor)

    assert sorted(int(scan.labels[each.points[0]]) for each in things) == sorted(
        t.label for t in THINGS
    )
    for each in things:
        assert np.array_equal(
            each.points, np.flatnonzero(scan.labels == scan.labels[each.points[0]])
        )
        within = np.abs((in_file[each.points] - each.centre) @ each.axes)
        assert (within <= each.size / 2 + 0.1).all() and each.confidence == pytest.approx(0.8)
    (car,) = (each for each in things if scan.labels[each.points[0]] == THINGS[0].label)
    assert (car.name, car.id) == ("car", 10) and np.linalg.det(car.axes) == pytest.approx(1)
    np.testing.assert_allclose(car.size, [420, 180, 140], atol=15)
    np.testing.assert_allclose(np.abs(turn @ car.axes), np.abs(rotation(0, 0, 20)), atol=0.02)
    assert (crate.name, crate.id) == ("unknown", 65535)
    np.testing.assert_allclose(
        turn @ crate.centre / 100 + sensor.mount.translation, [8, -1, -1.45], atol=0.25
    )


@pytest.mark.parametrize("seed", range(5))
def test_unknown_obstacles_join_over_40_cm_and_part_over_120_cm(seed):
    rng = np.random.default_rng(seed)
    turn, place = rotation(0, 0, rng.uniform(0, 360)), rng.uniform(-30, 30, 3)
    along = np.r_[np.arange(6) * 0.39, np.arange(6) * 0.39 + 5 * 0.39 + 1.2]
    xyz = (np.outer(along, turn[:, 0]) + place).T
    is_unknown = np.ones(12, bool)
    first, second = unknown_instances(xyz, is_unknown, ~is_unknown).reshape(2, 6)
    assert sorted([*set(first), *set(second)]) == [1, 2]
    assert not unknown_instances(xyz, ~is_unknown, is_unknown).any()


def plain_quality(truth, given, raw_id):
    """The benchmark's definition, for one class of one scan."""
    true_segments, segments = defaultdict(set), defaultdict(set)
    for point, (a, b) in enumerate(zip(truth.tolist(), given.tolist(), strict=True)):
        for value, of in ((a, true_segments), (b, segments)):
            if a != 0 and value & 0xFFFF == raw_id:
                of[value].add(point)
    ious = {
        (a, b): len(s & t) / len(s | t)
        for a, s in true_segments.items()
        for b, t in segments.items()
    }
    found = {pair: iou for pair, iou in ious.items() if iou > 0.5}
    missed, invented = (
        sum(
            len(points) >= 50 and all(pair[side] != key for pair in found)
            for key, points in of.items()
        )
        for side, of in enumerate((true_segments, segments))
    )
    quality = sum(found.values()) / (len(found) + (missed + invented) / 2)
    return {"found": len(found), "missed": missed, "invented": invented}, quality


def test_the_panoptic_quality_is_the_benchmarks(scan, tmp_path):
    truth, given = scan.labels.copy(), scan.labels.copy()
    truth[::7] = 0
    given[given == THINGS[2].label] = THINGS[1].label  # two cars as one
    given[np.flatnonzero(given == THINGS[3].label)[::3]] = 40
    given[np.flatnonzero(given == 40)[:200]] = 30 | 9 << 16
    given[np.flatnonzero(given == 40)[:20]] = 10 | 9 << 16  # too small to count
    write_frame(tmp_path / "sequences/08", 0, type(scan)(scan.xyz, scan.intensity, None, truth))
    (folder := tmp_path / "out/sequences/08/predictions").mkdir(parents=True)
    given.tofile(folder / "000000.label")
    scores = evaluate(tmp_path / "out", data="semantic-kitti", root=tmp_path)
    panoptic, wanted = scores["panoptic"], {}
    for name, raw_id in (("car", 10), ("person", 30), ("road", 40)):
        counts, wanted[name] = plain_quality(truth, given, raw_id)
        assert panoptic["by_class"][name] == pytest.approx(wanted[name])
        assert panoptic["objects"].get(name) == (None if name == "road" else counts)
    assert panoptic["objects"]["car"]["missed"] and panoptic["objects"]["person"]["invented"]
    assert panoptic["pq"] == pytest.approx(sum(wanted.values()) / 19) and "invented" in str(scores)


def test_predict_writes_the_instances_that_evaluate_scores(scan, cli, tmp_path):
    write_frame(tmp_path / "kitti/sequences/08", 0, scan)
    cli("predict", "starter", "kitti/sequences/08", "-o", "plain")
    cli("predict", "starter", "kitti/sequences/08", "-o", "out", "--instances")
    assert "instances" in cli("predict", "starter", "kitti/sequences/08", "-o", "out", code=2)
    plain, values = (
        np.fromfile(next((tmp_path / o).rglob("*.label")), "<u4") for o in ("plain", "out")
    )
    assert np.array_equal(values & 0xFFFF, plain) and (values >> 16).max() >= 4
    assert np.array_equal(values >> 16 > 0, np.isin(plain, [10, 11, 18, 30, 31, 99]))
    written, clustered = (
        evaluate(tmp_path / out, data="semantic-kitti", root=tmp_path / "kitti")["panoptic"]
        for out in ("out", "plain")
    )
    cars = written["objects"]["car"]
    assert written == clustered and cars["found"] + cars["missed"] == 3

    cli(
        "predict", "starter", "kitti/sequences/08", "-o", "clouds", "--format", "pcd", "--instances"
    )
    fields = (
        pytest.importorskip("pypcd4")
        .PointCloud.from_path(next(tmp_path.glob("clouds/**/*.pcd")))
        .pc_data
    )
    assert np.array_equal(fields["instance"], values >> 16)
    assert (
        fields["obstacle"][scan.labels > 0xFFFF].mean()
        > 0.9
        > 0.05
        > fields["obstacle"][scan.labels == 40].mean()
    )
