import shutil

import pytest
import torch

from rangeseg import train
from rangeseg.common.device import choose_compute
from rangeseg.config.load import load_config
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.sampling.batches import Unlabelled
from rangeseg.modules.losses import teacher
from rangeseg.modules.networks import build_network
from rangeseg.modules.training.build import trial_trainer
from rangeseg.modules.training.request import Request
from rangeseg.modules.training.step import TrainStep
from tests.helpers import TINY, history, same_weights, signal_at, stored


@pytest.mark.parametrize("preset", ["small", "res"])
def test_it_gives_the_sure_classes_to_the_unlabelled_pixels_alone(preset, monkeypatch):
    config = load_config(preset, "semantic-kitti", [*TINY, "network.column_stride=3"])
    classes = ClassMap(config.data)
    torch.manual_seed(0)
    network = build_network(config).eval()
    head = network.semantic_output
    head.weight.data *= 40
    head.bias.data[classes.void] = 1000  # an ignored class, which it must never give
    images = torch.randn(2, config.sensor.channels, 16, 32)
    pixels, targets = torch.rand(2, 16, 32) < 0.5, torch.randint(20, (2, 16, 32)).short()

    confidence, best = network(images)[0][:, 1:].softmax(1).max(1)
    levels = confidence.unique()
    middle = levels[len(levels) // 2 :][:2].mean().item()
    monkeypatch.setattr(teacher, "MIN_CONFIDENCE", middle)

    own = teacher.Teacher(network, classes, choose_compute("fp32", "cpu"))
    found = own.completed(targets, Unlabelled(images, pixels))
    wanted = (best + 1) * (confidence > middle)
    assert (found != wanted)[pixels].sum() <= 2  # which may round to the other side of the limit
    assert torch.equal(found[~pixels], targets[~pixels])


def test_its_labels_enter_the_loss_and_not_the_scores(with_unlabelled, monkeypatch):
    outcomes = []
    for confidence in (0, 2):  # it is sure of all pixels, or of none
        monkeypatch.setattr(teacher, "MIN_CONFIDENCE", confidence)
        trainer, _ = trial_trainer(Request("small", with_unlabelled, overrides=TINY, device="cpu"))
        outcomes.append(trainer.train_step.step(next(trainer.remaining_steps()), 0.01, 0))
    sure, unsure = outcomes
    assert sure.loss != unsure.loss and torch.equal(sure.counts, unsure.counts)


@pytest.mark.slow
def test_a_run_resumes_exactly_and_reads_no_label_of_the_split(
    with_unlabelled, tmp_path, monkeypatch
):
    monkeypatch.setattr(teacher, "MIN_CONFIDENCE", 0.3)
    root = shutil.copytree(with_unlabelled.parent, tmp_path / "streets")
    settings = [*TINY, "train.epoch_steps=12"]
    whole = train("small", root / "data.yaml", logs=tmp_path, name="a", overrides=settings).folder
    assert "scans: 10 and 5 unlabelled to train" in (whole / "log.txt").read_text()
    assert len(stored(whole)["trained_on"]) == 10

    shutil.copytree(root / "sequences/00/labels", root / "sequences/02/labels")  # wrong ones
    with monkeypatch.context() as patch:
        signal_at(patch, TrainStep, "step", 7)
        run = train("small", root / "data.yaml", logs=tmp_path, name="b", overrides=settings)
    assert not run.finished
    train(resume=run.folder, overrides=["train.workers=1"])
    assert same_weights(whole, run.folder) and history(whole) == history(run.folder)


def test_check_reads_the_split_and_names_a_damaged_scan(with_unlabelled, cli, tmp_path):
    root = shutil.copytree(with_unlabelled.parent, tmp_path / "streets")
    line = ["check", "-c", "small", "-d", root / "data.yaml", "--set", *TINY]
    assert any(row.split()[:2] == ["unlabelled", "5"] for row in cli(*line).splitlines())
    scan = root / "sequences/02/velodyne/000003.bin"
    scan.write_bytes(scan.read_bytes()[:-5])
    assert "000003.bin" in cli(*line, code=2)
    assert "000003.bin" in cli("train", *line[1:], code=2)
