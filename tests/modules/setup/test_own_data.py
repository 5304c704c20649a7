"""init, check, stats, preview and bench."""

import json
import shutil

import cv2
import numpy as np
import pytest
import yaml

from rangeseg.config.load import load_config
from rangeseg.dataset.layouts import find_scans
from rangeseg.dataset.simulate.streets import street_scan
from rangeseg.modules.evaluation import bench
from tests.helpers import BOTH, QUICK, TINY, history, save_cloud


def test_a_real_plain_folder_needs_no_edit(shared, cli, tmp_path):
    cli("init", shared / "data/nuscenes-thin", "-o", "own", "--ignore", "10")
    config = load_config(tmp_path / "own/arch.yaml", tmp_path / "own/data.yaml")
    assert (config.sensor.img_prop.height, config.data.split.valid) == (32, ["val"])
    assert (config.sensor.fov_up, config.sensor.fov_down) == pytest.approx((11, -31), abs=1.5)
    assert "no errors" in cli("check", *BOTH)
    cli("train", *BOTH, "-n", "run", *QUICK)
    cli("predict", "logs/run", "-o", "out")
    cli("evaluate", "out", "--json", "s.json")
    assert (
        json.loads((tmp_path / "s.json").read_text())["miou"]
        == history(tmp_path / "logs/run")[0]["valid_iou"]
    )
    text = cli("predict", "logs/run", shared / "data/single", "-o", "single")
    assert "128-beams.pcd is unlike" in text and "lidar-top.pcd.bin is unlike" not in text
    sizes = {path.name: path.stat().st_size // 4 for path in (tmp_path / "single").glob("*.label")}
    assert sizes == {
        "128-beams.label": 240_000,
        "nuscenes-lidar-top.label": 34_688,
        "rellis-000104.bin.label": 131_072,
        "rellis-000104.ply.label": 131_072,
    }


def test_a_narrow_sensor_without_intensity_or_ignored_class(cli, tmp_path):
    (tmp_path / "scans").mkdir()
    for frame in range(20):
        scan = street_scan(frame, columns=256)
        ahead = scan.xyz[:, 0] > abs(scan.xyz[:, 1])
        np.save(tmp_path / f"scans/{frame}.npy", np.vstack([scan.xyz[ahead], [0, 0, 0]]))
        np.savetxt(
            tmp_path / f"scans/{frame}.txt", [*(scan.labels[ahead] == 40), 1], "%d", newline="\r\n"
        )
    cli("init", "scans", "-o", "own")
    config = load_config(tmp_path / "own/arch.yaml", tmp_path / "own/data.yaml")
    assert config.sensor.span == pytest.approx(90, abs=2) and not config.sensor.has_intensity
    ids = [[int(ref.id) for ref in find_scans(config.data, split)] for split in ("train", "valid")]
    assert ids == [list(range(15)), [16, 17, 18, 19]]
    cli("train", *BOTH, "-n", "run", *QUICK)
    cli("predict", "logs/run", "-o", "out", "--set", "post.mirror=true")
    labels = np.fromfile(tmp_path / "out/19.label", "<u4")
    assert labels[-1] == 65535 and labels[:-1].max() <= 1
    assert "mIoU" in cli("evaluate", "out")
    assert "exists already" in cli("init", "scans", "-o", "own", code=2)


def test_labels_in_a_field_and_a_split_by_folders(cli, tmp_path):
    for drive in range(3):
        scan = street_scan(drive, columns=64)
        save_cloud(
            tmp_path / f"scans/2011_09_2{drive}/0.ply",
            np.column_stack([scan.xyz, scan.intensity, scan.labels]),
        )
    cli("init", "scans", "-o", "own")
    data = load_config(None, tmp_path / "own/data.yaml").data
    assert (data.label_field, data.split.valid) == ("label", ["2011_09_22"])
    assert "no errors" in cli("check", *BOTH)


def test_check_lists_all_problems_at_once(own_streets, cli):
    train, valid = (own_streets.parent / "sequences" / name for name in ("00", "01"))
    (train / "velodyne/000001.bin").write_bytes(bytes(17))
    (train / "labels/000002.label").unlink()
    (train / "velodyne/000003.bin").unlink()
    np.full_like(np.fromfile(train / "labels/000004.label", "<u4"), 77).tofile(
        train / "labels/000004.label"
    )
    shutil.copy(train / "velodyne/000005.bin", valid / "velodyne/000000.bin")
    shutil.copy(train / "labels/000005.label", valid / "labels/000000.label")
    extra = [
        "labels.99=yeti",
        "learning_map.99=7",
        "learning_map_inv.7=99",
        "dataset.sensor.fov_down=-10",
        "dataset.sensor.img_means=[11,0,0,-1,9]",
    ]
    text = cli("check", "-c", "res", "-d", own_streets, "--set", *extra, code=2)
    for part in (
        "5 problems",
        "000001.bin has 17 bytes",
        "000002.label is missing",
        "000003.label has no scan",
        "[77]",
        "same scan as 00/000005",
        "no point of: yeti",
        "outside the field of view",
        "intensity has mean",
    ):
        assert part in text


def test_check_gives_the_hidden_share_and_the_ceiling(shared, values, cli):
    flags = ["--root", shared / "data/kitti", "--set", "split.train=0", "post.method=none"]
    row = next(
        line
        for line in cli("check", "-c", "res", "-d", "semantic-kitti", *flags).splitlines()
        if line.startswith("valid")
    )
    counts = values["projection"]["512"]
    assert f"{1 - counts['filled_pixels'] / counts['points']:.1%}" in row
    wanted = values["perfect_pixels_miou_present_classes"]["08/000000 width 512"]["own_pixel"]
    assert float(row.split()[-1]) == pytest.approx(wanted, abs=1e-3)


def test_stats_prints_yaml_to_paste(streets, cli, tmp_path):
    text = cli("stats", "-c", "res", "-d", streets)
    pasted = yaml.safe_load(text[text.index("# For the architecture") :])
    config = load_config(None, streets)
    scans = [ref.read(config.sensor, labelled=True) for ref in find_scans(config.data, "train")]
    assert pasted["dataset"]["sensor"]["img_stds"][1:4] == pytest.approx(
        np.vstack([s.xyz for s in scans]).std(0, dtype=float)
    )
    assert pasted["content"][10] == pytest.approx(
        (np.concatenate([s.labels for s in scans]) == 10).mean()
    )
    assert "train, balanced" in text
    cli("stats", "-c", "res", "-d", streets)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["stats-2.png", "stats.png"]


def test_preview_shows_the_augmentation(streets, cli, tmp_path):
    for chance in (0, 1):
        cli(
            "preview",
            "-c",
            "res",
            "-d",
            streets,
            "--count",
            1,
            "--set",
            *TINY,
            f"train.augment.probability={chance}",
        )
    plain, changed = (
        cv2.imread(str(tmp_path / name / "000.png")) for name in ("preview", "preview-2")
    )
    assert (plain == (255, 0, 255)).all(-1).mean() > 0.05 and not np.array_equal(plain, changed)


@pytest.mark.parametrize(
    ("loader", "device", "verdict"),
    [(0.1, 5, "the loader limits training"), (5, 0.1, "the device limits training")],
)
def test_bench_names_the_limit(streets, cli, monkeypatch, loader, device, verdict):
    def replaced(name, change):
        """Let that timing run, but give it a result that does not depend on the machine."""
        plain = getattr(bench, name)
        monkeypatch.setattr(bench, name, lambda *arguments: change(plain(*arguments)))

    replaced("_time_loader", lambda found: (found[0], loader))
    replaced("_median_seconds", lambda _: 2 / device)  # for a step of two scans
    replaced("_time_labelling", lambda _: 1e-6)
    replaced("time_validation", lambda found: (found[0], 3))
    text = cli("bench", "-c", "res", "-d", streets, "--steps", 1, "--set", *TINY)
    assert verdict in text and "about 0:02:01" in text  # 10 scans / 0.1 + 7 scans * 3
    settings = [*TINY, "train.epoch_steps=20"]
    text = cli("bench", "-c", "res", "-d", streets, "--steps", 1, "--set", *settings)
    assert "about 0:07:01" in text  # 20 steps * 2 scans / 0.1 + 7 scans * 3
