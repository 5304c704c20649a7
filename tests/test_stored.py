"""What a released version has stored must open in this one. Never regenerate these files.

Commit e948c0c wrote stored/format1, and c332879 and 88a7099 the folders of their names, on the
same scans.
All labels in them but the scans' own are model-labelled. Each figure is what that commit gives.
"""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from rangeseg import Segmenter, UserError, evaluate, train
from rangeseg.config import cenet, migrate
from rangeseg.config.load import load_config
from rangeseg.config.migrate import FORMAT, lift_checkpoint
from tests.helpers import history, read_points, stored

STORED = Path(__file__).parent / "stored"


@pytest.mark.slow
def test_format_1_predicts_as_it_did_and_resumes_beside_its_scans(tmp_path):
    """A tiny run on three simulated scans, with the labels that it gave one of them."""
    folder = shutil.copytree(STORED / "format1", tmp_path / "moved")
    points = read_points(folder / "scans/sequences/01/velodyne/000000.bin")
    labels = Segmenter.load(folder / "run")(points)
    assert np.mean(labels == np.load(folder / "model-labelled.npy")) > 0.99
    assert train(resume=folder / "run", overrides=["train.max_epochs=31"]).finished
    assert [row["epoch"] for row in history(folder / "run")] == list(range(1, 32))


def test_format_1_stopped_in_mid_epoch_with_the_predictions_that_it_made(cli, tmp_path):
    """The run was stopped after step 3 of 4. Its predictions are model-labelled."""
    shutil.copytree(STORED / "format1", tmp_path, dirs_exist_ok=True)
    for scan in tmp_path.rglob("*.bin"):
        os.utime(scan, (1e9, 1e9))  # as they were; git keeps no times
    flags = ["--root", "scans", "--split", "train"]
    assert "2 were done already" in cli("predict", "stopped", *flags, "-o", "predictions")
    for source in ("stopped", "predictions"):
        assert "SEEN DATA" in cli("evaluate", source, *flags)
    assert "bit-exact" not in cli("train", "--resume", "stopped")
    # Format 1's own code ends the unbroken run with these.
    row = history(tmp_path / "stopped")[-1]
    assert (row["train_loss"], row["valid_loss"]) == pytest.approx((16.88645, 16.90614), rel=1e-4)


@pytest.fixture
def releases(tmp_path, monkeypatch):
    """A copy of all releases' files, as the working folder."""
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    for scan in tmp_path.rglob("*.bin"):
        os.utime(scan, (1e9, 1e9))
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("model", "miou"),
    [
        ("format1/run", 0.0167),
        ("format1/model.onnx", 0.0167),
        ("c332879/stopped", 0.3134),
        ("c332879/model.onnx", 0.3134),
        ("88a7099/stopped", 0.2776),
        ("88a7099/model.onnx", 0.2776),
    ],
)
def test_models_give_their_labels_and_scores(releases, model, miou):
    labels = Segmenter.load(model)(read_points("format1/scans/sequences/01/velodyne/000000.bin"))
    assert np.array_equal(labels, np.load(Path(model).with_name("model-labelled.npy")))
    has_no_split = model in ("format1/model.onnx", "88a7099/model.onnx")
    data = "format1/scans/data.yaml" if has_no_split else None
    assert evaluate(model, data=data, root="format1/scans")["miou"] == pytest.approx(miou, abs=5e-5)


@pytest.mark.parametrize(("model", "miou"), [("format1/run", 0.0184), ("c332879/stopped", 0.2935)])
def test_a_run_scores_slots_without_a_return_as_its_release_did(releases, model, miou):
    path = releases / "format1/scans/sequences/01/velodyne/000000.bin"
    points = read_points(path)
    points[::4, :3] = 0
    points.tofile(path)
    assert evaluate(model, root="format1/scans")["miou"] == pytest.approx(miou, abs=5e-5)


def test_predictions_of_c332879_are_done_and_keep_their_score(releases, cli):
    flags = ["--root", "format1/scans", "--split", "train"]
    model, folder = "c332879/stopped/last.pt", "c332879/predictions"
    assert "2 were done already" in cli("predict", model, *flags, "-o", folder)
    assert "mIoU 0.2738" in (text := cli("evaluate", folder, *flags)) and "SEEN DATA" in text


def resuming(release, command, preset, keys):
    """The flags that resume a release's stopped run, which began with that preset and keys."""
    run = f"{release}/stopped"
    files = ["-c", f"{run}/arch.yaml", "-d", f"{run}/data.yaml", "--root", "format1/scans"]
    first = ["-c", preset, "-d", "format1/scans/data.yaml", "-l", release, "-n", "stopped"]
    first += ["--resume", "auto", "--set", "dataset.sensor.img_prop={width: 64, height: 16}"]
    return {
        "run": ["--resume", run],
        "its own files": ["--resume", run, *files],
        "its first command": [*first, *keys],
    }[command]


@pytest.mark.parametrize("command", ["run", "its own files", "its first command"])
def test_a_stopped_run_of_c332879_resumes_with_its_own_preset(releases, cli, command):
    """It began with `large`, which then meant one sector of each scan and 100 epochs."""
    keys = ["network={channels: 2, blocks: [1, 1, 1, 1]}", "train={batch_size: 1, workers: 0}"]
    keys += ["train={precision: fp32, save_scans: false, report_epoch: 50}"]
    flags = resuming("c332879", command, "large", keys)
    assert "after step 191" in cli("train", *flags)
    run = releases / "c332879/stopped"
    assert history(run)[-1]["step"] == 200 and history(run)[-1]["valid_iou"] > 0.3
    assert stored(run)["rangeseg_format"] == FORMAT
    assert "finished" in cli("train", *flags)  # the same command still fits the new checkpoint


def test_compare_takes_the_runs_of_all_releases(releases, cli):
    text = cli("compare", "format1/run", "c332879/stopped", "88a7099/stopped", "88a7099/custom")
    assert "network.name" in text and "train.sectors" not in text


@pytest.mark.parametrize("run", ["format1/run", "c332879/stopped", "88a7099/stopped"])
def test_a_lifted_checkpoint_has_every_key_and_relies_on_no_default(trained, run):
    def keys(tree, prefix=""):
        inner = (keys(v, f"{prefix}{k}.".lower()) for k, v in tree.items() if isinstance(v, dict))
        return {prefix + key.lower() for key in tree if isinstance(key, str)}.union(*inner)

    lifted, today = lift_checkpoint(stored(STORED / run), run), stored(trained)
    assert lifted.keys() == today.keys() and lifted["state"].keys() == today["state"].keys()
    arch, _ = cenet.translate_keys(lifted["config"]["arch"], "", [])
    assert keys(today["config"]["arch"]) - keys(arch) <= {"loss.terms.boundary"}
    assert keys(today["config"]["data"]) - keys(lifted["config"]["data"]) <= {"classes"}
    assert lift_checkpoint(today, "today") is today


@pytest.mark.slow
@pytest.mark.parametrize(("release", "has_voxels"), [("c332879", False), ("88a7099", True)])
def test_the_files_of_an_earlier_init_train(releases, release, has_voxels):
    settings = ["train.max_epochs=1", "train.epoch_steps=2", "train.workers=0"]
    run = train(f"{release}/own/arch.yaml", f"{release}/own/data.yaml", overrides=settings).folder
    assert any(key.startswith("voxels.") for key in stored(run)["state_dict"]) == has_voxels
    assert stored(run)["config"]["arch"]["train"]["sectors"] == 1
    for name in ("arch.yaml", "data.yaml"):
        assert (run / name).read_text().startswith(f"format: {FORMAT}\n")


@pytest.mark.parametrize("switch", ["true", "False", "yes", "off"])
def test_the_former_switch_for_sectors_means_one_sector(tmp_path, switch):
    (tmp_path / "arch.yaml").write_text(f"Train: {{crop: 0.25, Sectors: {switch}}}")
    (tmp_path / "data.yaml").write_text(
        f"arch_defaults: {{train: {{sectors: {switch}}}}}\n"
        "split: {}\nclasses: [{name: road, ids: [1]}]"
    )
    configs = [
        load_config(tmp_path / "arch.yaml", "nuscenes"),
        load_config(None, tmp_path / "data.yaml"),
    ]
    assert [config.arch.train.sectors for config in configs] == [1, 1]


@pytest.mark.parametrize(("stated", "advice"), [(FORMAT + 1, "Upgrade"), ("new", "from 1 to")])
def test_a_later_format_is_refused_before_its_keys_are_read(trained, tmp_path, stated, advice):
    file = tmp_path / "later.yaml"
    file.write_text(f"unknown: 1\nFormat: {stated}")
    torch.save(stored(trained) | {"rangeseg_format": stated}, tmp_path / "later.pt")
    for load in (
        lambda: load_config(file, "nuscenes"),
        lambda: load_config("res", file),
        lambda: Segmenter.load(tmp_path / "later.pt"),
    ):
        with pytest.raises(UserError, match=f"later.*{advice}"):
            load()


def test_predictions_of_c332879_are_kept_aside_and_are_no_truth(releases, cli):
    folder, model = releases / "c332879/predictions", "c332879/stopped/last.pt"
    files = {path: path.read_bytes() for path in folder.rglob("*.label")}
    for scan in (releases / "format1/scans/sequences/00/velodyne").iterdir():
        shutil.copy(scan, folder / "sequences/00/predictions")
    scans = folder / "sequences/00/predictions"
    assert "unchanged predictions" in cli("evaluate", model, scans, code=2)
    cli(
        "predict", model, "--root", "format1/scans", "--split", "train", "-o", folder, "--overwrite"
    )
    assert {path: path.with_suffix(".label.bak").read_bytes() for path in files} == files


def test_a_run_keeps_the_data_preset_that_it_began_with():
    assert load_config("small", "nuscenes", preset_format=1).sensor.rows == "angle"


@pytest.mark.parametrize("command", ["run", "its own files", "its first command"])
def test_a_stopped_run_of_88a7099_ends_as_it_would_have(releases, cli, command):
    keys = ["train={max_epochs: 2, epoch_steps: 60, workers: 0, precision: fp32, crop: 0.5}"]
    keys += ["network.channels=2", "logging.draw_validation=false"]
    flags = resuming("88a7099", command, "small", keys)
    assert "after step 110" in cli("train", *flags)
    row = history(releases / "88a7099/stopped")[-1]
    assert (row["train_loss"], row["valid_loss"]) == pytest.approx((2.466378, 2.438865), rel=1e-4)


def test_a_run_of_88a7099_with_a_users_code_scores_resumes_and_repeats(releases, cli):
    run, root = "88a7099/custom", ["--root", "format1/scans"]
    code = ["--network", "88a7099/net.py:Net", "--loss", "88a7099/net.py:squares"]
    text = cli("evaluate", run, *root, *code[:2])
    assert "mIoU 0.1203" in text
    text += cli("train", "--resume", run, *code, "--set", "train.max_epochs=2")
    assert "not the code" not in text
    cli("train", "-c", f"{run}/arch.yaml", "-d", f"{run}/data.yaml", *root, *code)


def test_the_predictions_bag_and_export_of_88a7099_keep_their_meaning(releases, cli, monkeypatch):
    flags = ["--root", "format1/scans", "--split", "train"]
    model, folder = "88a7099/stopped/last.pt", "88a7099/predictions"
    assert "2 were done already" in cli("predict", model, *flags, "-o", folder)
    assert "mIoU 0.2649" in cli("evaluate", folder, *flags)

    cli("predict", model, "88a7099/model-labelled.mcap", "-o", "again")
    (labels,) = releases.glob("again/*.label")
    assert np.array_equal(np.fromfile(labels, "<u4"), np.load("88a7099/model-labelled.npy"))

    monkeypatch.setenv("XDG_STATE_HOME", str(releases / "88a7099/state"))  # which has its split
    assert "mIoU 0.2776" in cli("evaluate", "88a7099/model.onnx", "--root", "format1/scans")


def test_no_stored_file_depends_on_an_installed_preset(releases, cli, monkeypatch):
    cli("init", "format1/scans", "-o", "today")
    files = [(f"{folder}/arch.yaml", f"{folder}/data.yaml") for folder in ("88a7099/own", "today")]
    before = [load_config(*pair) for pair in files]
    presets = shutil.copytree(migrate.PRESETS, releases / "presets")
    small = presets / "arch/small.yaml"
    small.write_text(small.read_text().replace("[log_range,", "[log_range, elevation,"))
    monkeypatch.setattr(migrate, "PRESETS", presets)
    assert "elevation" in load_config("small", "nuscenes").sensor.features
    assert [load_config(*pair) for pair in files] == before
