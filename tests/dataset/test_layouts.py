"""The public data sets' layouts, on generated scans."""

import json
import shutil
import zipfile

import numpy as np
import pytest

from rangeseg.config.load import load_config
from rangeseg.dataset.layouts import find_scans
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.simulate.streets import street_scan
from tests.helpers import TINY, history


def put(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    array.tofile(path)


def simulated(seed, ground, other):
    scan = street_scan(seed, columns=32)
    points = np.column_stack([scan.xyz, scan.intensity]).astype("<f4")
    points[0] = 0
    return points, np.where(scan.labels == 40, ground, other)


@pytest.fixture
def round_trip(cli, tmp_path):
    def run(data, *settings):
        flags = ["-c", "res", "-d", data, "--root", "data", "--set", *TINY, *settings]
        assert "no errors" in cli("check", *flags)
        cli("train", "-n", "run", *flags)
        cli("predict", "logs/run", "-o", "out")
        cli("evaluate", "out", "--json", "score.json")
        score = json.loads((tmp_path / "score.json").read_text())
        assert score["miou"] == history(tmp_path / "logs/run")[0]["valid_iou"]
        return score

    return run


def test_kitti_labels_under_another_root(streets, tmp_path, round_trip):
    shutil.copytree(
        streets.parent, tmp_path / "data/dataset", ignore=shutil.ignore_patterns("labels")
    )
    shutil.copytree(streets.parent, tmp_path / "other", ignore=shutil.ignore_patterns("velodyne"))
    assert (
        round_trip(
            "semantic-kitti", "label_root=other", "split={train: [0], valid: [1], test: []}"
        )["scans"]
        == 7
    )


def test_poss_rows_come_from_the_tags(tmp_path, round_trip):
    for sequence in range(6):
        points, labels = simulated(sequence, 22, 15)
        pixels = np.sort(np.random.default_rng(0).choice(72_000, len(points), replace=False))
        folder = tmp_path / f"data/sequences/0{sequence}"
        put(folder / "velodyne/000001.bin", points)
        put(folder / "labels/000001.label", labels.astype("<u4") + (7 << 16))
        put(folder / "tag/000001.tag", np.isin(np.arange(72_000), pixels))
    config = load_config("res", "semantic-poss", ["split.valid=5"], tmp_path / "data")
    rows = Reader(config).cloud(find_scans(config.data, "valid")[0]).rows
    np.testing.assert_array_equal(rows[1:], pixels[1:] // 1800)
    assert round_trip("semantic-poss", "dataset.sensor.img_prop.height=40")["points"]["ground"]


def test_rellis_lists(tmp_path, round_trip, cli):
    for seed, split in enumerate(("train", "val", "test")):
        points, labels = simulated(seed, 3, 4)
        scan = f"0000{seed}/os1_cloud_node_kitti_bin/000104.bin"
        label = f"0000{seed}/os1_cloud_node_semantickitti_label_id/000104.label"
        put(tmp_path / "data" / scan, points)
        put(tmp_path / "data" / label, labels.astype("<u4"))
        (tmp_path / f"data/pt_{split}.lst").write_bytes(f"\ufeff{scan}\t{label}\r\n\r\n".encode())
    assert round_trip("rellis-3d")["points"]["grass"]
    assert (tmp_path / "out/sequences/00001/predictions/000104.label").exists()
    assert "no errors" in cli(
        "check", "-c", "res", "-d", "rellis-3d", "--root", "data", "--set", "layout=semantic-kitti"
    )
    assert "classes: 15" in cli("init", "data", "-o", "own")
    (tmp_path / "few.lst").write_text("00002/000104\n00000/os1_cloud_node_kitti_bin/000104.bin")
    data = load_config(
        None, "rellis-3d", [f"split.train={tmp_path}/few.lst"], tmp_path / "data"
    ).data
    assert [ref.id for ref in find_scans(data, "train")] == ["00002/000104", "00000/000104"]


def test_nuscenes_tables_scoring_and_submission(tmp_path, round_trip, cli):
    root, named = tmp_path / "data", load_config(None, "nuscenes").data.split.valid
    assert len(set(named)) == 150 and {"103", "916"} <= set(named)
    for version, scenes in (("v1.0-trainval", (1, 2, 103)), ("v1.0-test", (77,))):
        tables = {name: [] for name in ("scene", "sample", "sample_data", "lidarseg")}
        tables["sensor"] = [
            {"token": "l", "channel": "LIDAR_TOP"},
            {"token": "c", "channel": "CAM_FRONT"},
        ]
        tables["calibrated_sensor"] = [{"token": t * 2, "sensor_token": t} for t in "lc"]
        for scene in scenes:
            points, labels = simulated(scene, 24, 28)
            scan, label = (
                f"samples/LIDAR_TOP/{scene}.pcd.bin",
                f"lidarseg/{version}/t{scene}_lidarseg.bin",
            )
            put(root / scan, np.column_stack([points, np.arange(len(points), dtype="<f4") % 32]))
            tables["scene"].append({"token": f"n{scene}", "name": f"scene-{scene:04d}"})
            tables["sample"].append({"token": f"s{scene}", "scene_token": f"n{scene}"})
            frame = {
                "token": f"t{scene}",
                "sample_token": f"s{scene}",
                "filename": scan,
                "is_key_frame": True,
                "calibrated_sensor_token": "ll",
            }
            tables["sample_data"] += [
                frame,
                frame | {"is_key_frame": False},
                frame | {"calibrated_sensor_token": "cc"},
            ]
            if scene != 77:
                put(root / label, labels.astype("u1"))
                tables["lidarseg"].append({"sample_data_token": f"t{scene}", "filename": label})
        (root / version).mkdir()
        for name, rows in tables.items():
            (root / version / f"{name}.json").write_text(json.dumps(rows))
    for lines in ("samples/LIDAR_TOP/2.pcd.bin", "t2", "scene-0002"):
        (root / "few.txt").write_text(lines)
        data = load_config(None, "nuscenes", ["split={train: few.txt, valid: 103}"], root).data
        found = [ref.id for split in ("train", "valid") for ref in find_scans(data, split)]
        assert found == ["scene-0002/t2", "scene-0103/t103"]
    score = round_trip("nuscenes", "split.valid=[103]")
    counts = np.array(score["confusion"]["counts"])
    seen = (counts.sum(0) + counts.sum(1)) > 0
    assert score["scans"] == 1 and not seen.all()
    assert score["miou"] == pytest.approx(np.array(list(score["iou"].values()))[seen].mean())
    assert "test split 6,008" in cli(
        "predict", "logs/run", "--split", "test", "-o", "sub", "--zip", "sub.zip"
    )
    archive = zipfile.ZipFile(tmp_path / "sub.zip")
    labels = np.frombuffer(archive.read("lidarseg/test/t77_lidarseg.bin"), "u1")
    assert len(labels) == len(points) and 1 <= labels.min() <= labels.max() <= 16
    assert sum(json.loads(archive.read("test/submission.json"))["meta"].values()) == 1
