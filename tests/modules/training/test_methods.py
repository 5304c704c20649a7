"""The methods of examples/methods, which train, resume and are compared with no change here."""

import json
import shutil

import numpy as np
import pytest
import torch

from rangeseg import Segmenter, UserError, load_network
from rangeseg.modules.checkpoint.saved_model import open_checkpoint
from rangeseg.modules.predict.load_labeller import open_model
from rangeseg.modules.training.trainer import Trainer
from tests.helpers import (
    CHECKOUT,
    TINY_IMAGE,
    batch_of,
    history,
    read_points,
    same_weights,
    signal_at,
    stored,
)

pytestmark = pytest.mark.slow

SHORT = [*TINY_IMAGE, "train.max_epochs=2", "train.epoch_steps=4", "train.crop=0.5"]
METHODS = {
    "distillation": ["--network", "methods/distillation.py:Student"],
    "mixing": ["--augment", "methods/mixing.py:swap_ring"],
    "edges": ["--network", "methods/edges/network.py:EdgeNet"],
}


@pytest.fixture
def start(cli, streets, trained, tmp_path):
    shutil.copytree(CHECKOUT / "examples/methods", tmp_path / "methods")
    keys = {
        "distillation": [f"network.args={{teacher: '{trained}', width: 8}}"],
        "mixing": ["network.channels=4", "train.workers=1"],
        "edges": ["network.args.width=8"],
    }

    def run(method, name, *settings, flags=None, code=0):
        flags = METHODS[method] if flags is None else flags
        settings = [*SHORT, *keys[method], *settings]
        return cli(
            "train", "-c", "small", "-d", streets, "-n", name, *flags, "--set", *settings, code=code
        )

    return run


def test_each_is_short():
    folder = CHECKOUT / "examples/methods"
    for files in ([folder / "distillation.py"], [folder / "mixing.py"], folder.glob("edges/*.py")):
        assert 20 < sum(len(file.read_text().splitlines()) for file in files) < 80


@pytest.mark.parametrize(
    ("method", "ablation"),
    [
        ("distillation", "network.args.weight=0"),
        ("mixing", None),
        ("edges", "network.args.weight=0"),
    ],
)
def test_a_method_trains_resumes_and_is_compared(
    start, cli, tmp_path, monkeypatch, method, ablation
):
    whole, broken = tmp_path / "logs/whole", tmp_path / "stopped"
    start(method, "whole")
    with monkeypatch.context() as patch:
        signal_at(patch, Trainer, "step", 3)
        assert METHODS[method][1] in start(method, "broken", code=75)
    shutil.move(tmp_path / "logs/broken", broken)
    assert f"Pass {METHODS[method][0]}" in cli("train", "--resume", broken, code=2)
    assert "warning: --" not in cli("train", "--resume", broken, *METHODS[method])
    assert same_weights(whole, broken) and history(whole) == history(broken)

    start(method, "without", *filter(None, [ablation]), flags=None if ablation else [])
    assert not same_weights(whole, tmp_path / "logs/without")
    start(method, "again", "train.seed=1")
    cli("compare", "logs", "--json", "table.json")
    groups = json.loads((tmp_path / "table.json").read_text())["groups"]
    assert sorted(group["seeds"] for group in groups) == [[0], [0, 1]]
    assert list(groups[0]["differences"]) == ["network.args" if ablation else "--augment"]

    if ablation:
        row = history(whole)[-1]
        parts = row["train_loss_cross_entropy"] + 1.5 * row["train_loss_lovasz"]
        assert row[f"train_loss_{method}"] > 0
        assert row["train_loss"] == pytest.approx(parts + row[f"train_loss_{method}"])


def test_the_package_exports_and_its_edited_module_is_noticed(start, cli, streets, tmp_path):
    start("edges", "first", "train.epoch_steps=20")
    cli("export", "logs/first", "-o", "m.onnx", *METHODS["edges"])
    assert open_model("m.onnx").config.arch.network.args == {}  # which could hold a private path
    points = read_points(streets.parent / "sequences/01/velodyne/000000.bin")
    in_torch = Segmenter.load("logs/first", network=METHODS["edges"][1])(points)
    assert len(set(in_torch)) > 1 and np.mean(Segmenter.load("m.onnx")(points) == in_torch) > 0.99

    (record,) = json.loads((tmp_path / "logs/first/user_code.json").read_text())
    assert record["modules"].keys() == {"edges", "edges.loss"}
    loss = tmp_path / "methods/edges/loss.py"
    (copy,) = tmp_path.glob("logs/first/user_code/edges.loss-*.py")
    assert copy.read_text() == loss.read_text()
    assert "not the code" not in cli("evaluate", "logs/first", *METHODS["edges"])

    loss.write_text(loss.read_text().replace("left != right", "left == right"))
    assert "differs in edges.loss" in cli("evaluate", "logs/first", *METHODS["edges"])
    start("edges", "second", "train.seed=1", "train.epoch_steps=20")
    cli("compare", "logs", "--json", "table.json")
    groups = json.loads((tmp_path / "table.json").read_text())["groups"]
    assert [list(group["differences"]) for group in groups] == [["--network"]] * 2
    text = cli("train", "--resume", "logs/first", *METHODS["edges"], "--set", "train.max_epochs=3")
    assert "differs in edges.loss" in text


def test_a_student_is_stored_and_predicts_without_its_teacher(start, cli, trained, tmp_path):
    teacher = shutil.copytree(trained, tmp_path / "teacher")
    start("distillation", "student", "network.args.teacher=teacher")
    shutil.rmtree(teacher)
    assert not any("teacher" in key for key in stored(tmp_path / "logs/student")["state_dict"])
    cli("evaluate", "logs/student", *METHODS["distillation"])
    (line,) = start("distillation", "other", "network.args.teacher=teacher", code=2).splitlines()
    assert "teacher is neither a checkpoint" in line and not (tmp_path / "logs/other").exists()


def test_a_stored_network_reads_features_in_another_order_and_scale(trained):
    config = open_checkpoint(trained).config
    sensor = config.sensor
    other = config.changed({"dataset.sensor.features": ["z", *reversed(sensor.features)]})
    other = other.with_statistics([1.0] * 15, [3.0] * 15)
    logits = [load_network(trained, c.sensor)(batch_of(c).images) for c in (config, other)]
    assert logits[0].shape == (2, 7, 16, 64) and not logits[0].requires_grad
    assert torch.isclose(*logits, atol=0.02).float().mean() > 0.99
    with pytest.raises(UserError, match=r"needs Traits\(coordinates=True\)"):
        load_network(trained, sensor.model_copy(update={"coordinates": False}))
