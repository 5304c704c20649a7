"""`starter`, and any model on another sensor. The streets are the demo's, which it never saw."""

import json
import zipfile

import numpy as np
import pytest
import torch

from rangeseg import Segmenter, evaluate, train
from rangeseg.config.load import load_config
from rangeseg.dataset.simulate.streets import street_scan
from rangeseg.modules.checkpoint.saved_model import STARTER_PATH
from tests.helpers import read_points, stored
from tests.sensors import Spinner, points_of, rosette

COARSE = np.zeros(65536, int)
for number, ids in enumerate([(40, 48, 72), (70, 71), (50, 51, 80, 81), (10, 18), (30, 31)], 1):
    COARSE[list(ids)] = number
SENSORS = {
    "16 beams": Spinner(np.linspace(-15, 15, 16), 1800).scan,
    "uneven beams": Spinner(np.r_[-25:-6:8j, -5:3:20j, 4:14:4j], 1200).scan,
    "tilted": Spinner(np.linspace(-22, 22, 32), 1024, attitude=(0, 15, 0)).scan,
    "upside down": Spinner(np.linspace(-10, 25, 32), 1024, attitude=(180, 0, 0)).scan,
    "solid state": rosette,
}
SHORTEST = ["train.max_epochs=1", "train.epoch_steps=1", "train.workers=0"]
SHORTEST += ["dataset.sensor.img_prop={width: 128, height: 64}"]


def right(labels, truth):
    return np.mean(COARSE[labels] == COARSE[truth])


def recorded_sensor(folder):
    return json.loads((folder / "rangeseg.json").read_text())["config"]["arch"]["dataset"]["sensor"]


def test_it_is_small_and_knows_no_scan_and_no_intensity():
    content = torch.load(STARTER_PATH, weights_only=True)
    assert STARTER_PATH.stat().st_size < 3e6 and not content["trained_on"]
    assert "intensity" not in content["config"]["arch"]["dataset"]["sensor"]["features"]
    kitti = {entry.ids[0]: entry.name for entry in load_config(None, "semantic-kitti").data.classes}
    names = Segmenter.load("Starter").class_names
    assert sum(names.get(raw_id) == name for raw_id, name in kitti.items()) >= 14


@pytest.mark.parametrize("sensor", SENSORS)
def test_it_labels_any_sensor_without_a_flag(cli, tmp_path, sensor):
    scan = SENSORS[sensor](3)
    points_of(scan)[:, :3].astype("<f4").tofile(tmp_path / "scan.bin")
    assert "the sensor: " in cli("predict", "starter", "scan.bin", "-o", "out")
    labels = np.fromfile(tmp_path / "out/scan.label", "<u4")
    assert right(labels, scan.label) > 0.8
    assert np.array_equal(Segmenter.load("starter")(points_of(scan)[:, :3]), labels)


def test_one_segmenter_follows_a_change_of_sensor_and_outlives_an_empty_scan():
    segmenter = Segmenter.load("starter")
    assert segmenter(np.zeros((0, 4))).shape == (0,)
    for scan in (rosette(1, 6000), SENSORS["16 beams"](1)):
        assert right(segmenter(points_of(scan)), scan.label) > 0.8


def test_the_other_commands_take_it(cli, streets, tmp_path):
    scans = streets.parent / "sequences/01/velodyne"
    assert "scans/s" in cli("bench", "starter", scans, "--steps", 1)
    assert "cannot be read" not in cli(
        "suggest", scans, "--model", "starter", "--count", 2, "-o", "some"
    )
    assert "has no scans of its own" in cli("evaluate", "starter", code=2)
    with pytest.warns(UserWarning, match="the sensor: 64"):
        assert evaluate("starter", data=streets)["iou"]["building"] > 0.5


def test_its_export_is_fixed_to_the_sample(cli, tmp_path):
    assert "--sample" in cli("export", "starter", "-o", "model.onnx", code=2)
    for name in ("16 beams", "solid state"):
        points_of(SENSORS[name](0)).tofile(tmp_path / f"{name}.bin")
    cli(
        "export",
        "starter",
        "-o",
        "model.onnx",
        "--sample",
        "16 beams.bin",
        "--int8",
        "--max-loss",
        5,
    )
    scan = SENSORS["16 beams"](5)
    assert right(Segmenter.load(tmp_path / "model.onnx")(points_of(scan)), scan.label) > 0.8
    assert "unlike the training data" in cli(
        "predict", "model.onnx", "solid state.bin", "-o", "out"
    )
    assert recorded_sensor(tmp_path / "out")["img_prop"] == {"height": 16, "width": 1800}


def test_its_export_labels_a_real_sensors_scan_as_it_does(cli, shared):
    path = shared / "data/sensors/xt32.pcd"
    cli("export", "starter", "-o", "model.onnx", "--sample", path)
    cli("predict", "starter", path, "-o", "one", "--set", "train.precision=fp32")
    cli("predict", "model.onnx", path, "-o", "other", "--runtime", "onnxruntime")
    one, other = (np.fromfile(f"{folder}/xt32.label", "<u4") for folder in ("one", "other"))
    assert np.mean(one == other) > 0.9995


@pytest.fixture(scope="module")
def from_starter(streets, tmp_path_factory):
    return train("small", streets, logs=tmp_path_factory.mktemp("logs"), overrides=SHORTEST).folder


def test_small_starts_from_it_and_says_so(cli, streets, from_starter, tmp_path):
    def distance(run):
        own, first = (s["state_dict"]["merge.conv.weight"] for s in (stored(run), starter))
        return float((own - first).norm() / first.float().norm())

    starter, runs = torch.load(STARTER_PATH, weights_only=True), {}
    for name, flags in {"none": ["-p", "none"], "key": ["--set", "train.pretrained=none"]}.items():
        cli("train", "-c", "small", "-d", streets, "-n", name, *flags, "--set", *SHORTEST)
        runs[name] = tmp_path / "logs" / name
        assert stored(runs[name])["pretrained"] is None and distance(runs[name]) > 0.5
    assert "from starter" in (from_starter / "log.txt").read_text() and distance(from_starter) < 0.1
    cli("compare", from_starter, *runs.values(), "--json", "groups.json")
    assert "-p" in (tmp_path / "groups.json").read_text()

    cli("predict", from_starter, "--split", "valid", "-o", "out", "--zip", "out.zip")
    assert b"pretrained weights" in zipfile.ZipFile(tmp_path / "out.zip").read("description.txt")


def test_another_network_starts_at_random(trained):
    assert "starter has another network.channels" in (trained / "log.txt").read_text()
    for preset in ("res", "hardnet", "fid", "large"):
        assert load_config(preset, "semantic-kitti").arch.train.pretrained == "none"


def test_a_model_takes_an_image_for_another_sensor(cli, from_starter, tmp_path):
    scan = Spinner(np.linspace(-30, 15, 16), 128).scan(0)
    (points_of(scan) * np.float32([1, 1, 1, 255])).tofile(tmp_path / "scan.bin")
    assert "another sensor than" in cli("predict", from_starter, "scan.bin", "-o", "out")
    sensor = recorded_sensor(tmp_path / "out")
    assert sensor["img_prop"] == {"height": 16, "width": 128} and sensor["fov_up"] > 15
    assert sensor["intensity_scale"] == pytest.approx(1 / 255, rel=0.4)
    with pytest.warns(UserWarning, match="another sensor than"):
        labels = Segmenter.load(from_starter)(read_points(tmp_path / "scan.bin"))
    assert np.array_equal(labels, np.fromfile(tmp_path / "out/scan.label", "<u4"))

    chosen = ["--set", "dataset.sensor.rows=angle"]
    assert "another sensor than" not in cli(
        "predict", from_starter, "scan.bin", "-o", "own", *chosen
    )
    assert recorded_sensor(tmp_path / "own")["img_prop"]["height"] == 64


@pytest.mark.parametrize("loss", ["at random", "half the turn", "beyond 8 m"])
def test_a_model_keeps_its_image_when_its_own_sensor_returns_less(
    cli, from_starter, tmp_path, loss
):
    scan = street_scan(40, columns=128)
    kept = {
        "at random": np.random.default_rng(0).random(len(scan)) < 0.5,
        "half the turn": scan.xyz[:, 0] > 0,
        "beyond 8 m": np.linalg.norm(scan.xyz, axis=1) < 8,
    }[loss]
    np.column_stack([scan.xyz, scan.intensity])[kept].tofile(tmp_path / "scan.bin")
    assert "another sensor than" not in cli("predict", from_starter, "scan.bin", "-o", "out")
    assert (
        recorded_sensor(tmp_path / "out")
        == stored(from_starter)["config"]["arch"]["dataset"]["sensor"]
    )


def test_evaluate_brings_the_data_files_sensor_along(cli, from_starter, tmp_path):
    for split, seed in (("train", 0), ("val", 1)):
        scan = Spinner(np.linspace(-30, 15, 16), 128).scan(seed)
        (tmp_path / "scans" / split).mkdir(parents=True)
        np.column_stack([scan.intensity, scan.x, scan.y, scan.z]).tofile(
            tmp_path / f"scans/{split}/0.bin"
        )
        scan.label.tofile(tmp_path / f"scans/{split}/0.label")
    keys = {"layout": "folder", "root": "scans", "split": {"train": ["train"], "valid": ["val"]}}
    keys["classes"] = stored(from_starter)["config"]["data"]["classes"]
    keys["arch_defaults"] = {"dataset": {"sensor": {"columns": ["intensity", "x", "y", "z"]}}}
    (tmp_path / "data.yaml").write_text(json.dumps(keys | {"format": 3}))
    with pytest.warns(UserWarning, match="16 evenly spaced beams"):
        assert evaluate(from_starter, data=tmp_path / "data.yaml")["iou"]["ground"] > 0.5


def test_a_segmenter_takes_in_the_beams_that_its_first_scan_lacked():
    segmenter, scan = Segmenter.load("starter"), Spinner(np.linspace(-25, 10, 32), 1024).scan(2)
    segmenter(points_of(scan[scan.ring < 25]))
    segmenter(points := points_of(scan))
    assert np.array_equal(segmenter(points), Segmenter.load("starter")(points))
