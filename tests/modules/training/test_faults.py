"""Faults that trainers of this kind are known for."""

import os

import numpy as np
import pytest
import torch

from rangeseg import UserError, train
from rangeseg.common.device import Compute, choose_compute
from rangeseg.common.distributed.ranks import Ranks
from rangeseg.config.load import load_config
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.image.projection import project
from rangeseg.dataset.layouts import find_scans
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.sampling.batches import Batch
from rangeseg.dataset.sampling.epoch_plan import EpochPlan, MicroBatch
from rangeseg.dataset.sensor.statistics import measure
from rangeseg.dataset.simulate.streets import write_streets
from rangeseg.modules.checkpoint.saved_model import open_checkpoint
from rangeseg.modules.inference.torch_labeller import TorchLabeller
from rangeseg.modules.losses import Criterion
from rangeseg.modules.networks import build_network, set_wrapping
from rangeseg.modules.scores.confusion_matrix import ConfusionMatrix
from rangeseg.modules.training.step import TrainStep
from tests.helpers import (
    TINY,
    batch_of,
    cloud_of,
    events,
    history,
    kitti,
    kitti_classes,
    read_points,
    same_weights,
    stored,
)

pytestmark = pytest.mark.slow


def test_validation_never_enters_training_unasked(streets, cli, tmp_path):
    both = ["-c", "res", "-d", streets, "-n", "run", "--set", *TINY, "split.train=[0,1]"]
    assert "share 7 scans" in cli("train", *both, code=2)
    assert not (tmp_path / "logs").exists()
    assert "SEEN DATA" in cli("train", *both, "allow_overlap=true")
    assert history(tmp_path / "logs/run")[0]["valid_seen_data"]
    assert "SEEN DATA" in cli("evaluate", "logs/run")
    cli("predict", "logs/run", "-o", "out")
    assert "SEEN DATA" in cli("evaluate", "out")


def test_mixing_reads_training_scans_only(streets, monkeypatch):
    mixing = [f"train.augment.{key}=1" for key in ("polar_swap", "polar_paste", "laser_mix")]
    config, read, plain = load_config("res", streets, [*TINY, *mixing]), [], Reader.cloud
    monkeypatch.setattr(
        Reader, "cloud", lambda own, ref, **_: read.append(ref.id) or plain(own, ref)
    )
    for position in range(20):
        batch_of(config, (0,), position)
    assert len(set(read)) > 5 and all(name.startswith("00/") for name in read)


def test_resume_restores_more_than_weights(streets, tmp_path):
    whole = train(
        "res", streets, logs=tmp_path, name="a", overrides=[*TINY, "train.max_epochs=2"]
    ).folder
    halved = train("res", streets, logs=tmp_path, name="b", overrides=TINY).folder
    assert not same_weights(whole, halved)
    train(resume=halved, overrides=["train.max_epochs=2"])
    assert same_weights(whole, halved) and history(whole) == history(halved)


def tiny_step(compute=None):
    config = kitti(*TINY)
    compute = compute or Compute(torch.device("cpu"), "fp32")
    train_step = TrainStep(build_network(config), config.arch, kitti_classes(), compute, Ranks())
    return train_step, Batch(
        torch.randn(2, 5, 16, 32),
        torch.randint(20, (2, 16, 32)),
        MicroBatch(0, (0, 1), (0, 1), 2, 1),
    )


def test_the_loss_scaler_is_kept(monkeypatch):
    half = Compute(torch.device("cpu"), "fp16")
    monkeypatch.setattr(Compute, "autocast", lambda _: torch.autocast("cpu", enabled=False))
    (first, batch), (second, _) = tiny_step(half), tiny_step(half)
    assert first.step([batch._replace(images=batch.images * np.nan)], 0.1, 0).skipped
    assert not first.step([batch], 0.1, 1).skipped
    second.restore(first.eval_network.state_dict(), first.optimizer_state())
    assert second.scaler.get_scale() == 65536 / 2


def test_training_iou_pools_the_epoch(streets, tmp_path, monkeypatch):
    counts, plain = [], TrainStep.step

    def step(*arguments):
        outcome = plain(*arguments)
        counts.append(outcome.counts.numpy()[1:7, :7])
        return outcome

    monkeypatch.setattr(TrainStep, "step", step)
    row = train("res", streets, logs=tmp_path, overrides=TINY).history[0]
    total = sum(counts)
    hits = total[:, 1:].diagonal()
    assert row["train_iou"] == pytest.approx(
        (hits / (total.sum(1) + total.sum(0)[1:] - hits)).mean()
    )


def test_validation_scores_points_with_the_training_loss(trained):
    model = open_checkpoint(trained)
    config, row = model.config, history(trained)[-1]
    loaded, network = (
        TorchLabeller(model, config, choose_compute("fp32", "cpu")),
        build_network(config).eval(),
    )
    network.load_state_dict(model.weights)
    set_wrapping(network, True)
    criterion, losses, pairs = Criterion(config.arch.loss, loaded.classes), [], []
    for ref in find_scans(config.data, "valid"):
        scan, cloud = Reader(config).scan_and_cloud(ref)
        image = project(cloud, config.sensor)
        losses.append(
            criterion(
                network(image.features[None]), image.paint(cloud.classes, 0)[None]
            ).total.item()
        )
        pairs.append(np.stack([loaded.predict(scan, cloud)["classes"], cloud.classes]))
    found, truth = np.hstack(pairs)
    iou = [
        ((found == c) & (truth == c)).sum() / ((found == c) | (truth == c)).sum()
        for c in range(1, 7)
    ]
    assert row["valid_iou"] == pytest.approx(np.mean(iou)) != row["valid_pixel_iou"]
    assert row["valid_loss"] == pytest.approx(np.mean(losses), rel=1e-5)


def test_predicting_the_ignored_class_is_wrong():
    scores = ConfusionMatrix.of(
        torch.tensor([1, 0, 20, 1]), torch.tensor([1, 1, 1, 0]), kitti_classes()
    )
    assert (scores.miou_present, scores.miou) == pytest.approx((1 / 3, 1 / 3 / 19))


def test_point_zero_the_origin_and_a_view_below_the_horizon():
    sensor = kitti("dataset.sensor.fov_up=-10", "dataset.sensor.fov_down=-42").sensor
    down = np.tan(np.radians(26.25))
    image = project(cloud_of([(1, 0, -down, 1), (0, 0, 0, 1), (np.inf, 0, 0, 1)], sensor), sensor)
    assert image.occupied.nonzero().tolist() == [[32, 256]] and image.winner[32, 256] == 0
    assert image.features.isfinite().all()


def test_labels_are_paired_by_name(own_streets):
    sequence = own_streets.parent / "sequences/00"
    (sequence / "velodyne/000002.bin").unlink()
    (sequence / "labels/000005.label").unlink()
    assert all(
        r.scan.stem == r.label.stem
        for r in find_scans(load_config(None, own_streets).data, "train")
    )
    for fault in (r"000002\.label has no scan", r"000005\.label is missing"):
        with pytest.raises(UserError, match=fault):
            train("res", own_streets, logs=own_streets.parent / "logs", overrides=TINY)
        (sequence / "labels/000002.label").unlink(missing_ok=True)


def test_a_used_folder_and_a_mistyped_checkpoint_are_refused(streets, cli, tmp_path):
    (tmp_path / "logs/old").mkdir(parents=True)
    (tmp_path / "logs/old/notes.txt").write_text("mine")
    assert "not empty" in cli("train", "-c", "res", "-d", streets, "-n", "old", code=2)
    assert "not empty" in cli(
        "train", "-c", "res", "-d", streets, "-n", "old", "--resume", "auto", code=2
    )
    assert "bset.pt is neither" in cli("train", "-c", "res", "-d", streets, "-p", "bset.pt", code=2)
    assert os.listdir(tmp_path / "logs") == ["old"] and os.listdir(tmp_path / "logs/old") == [
        "notes.txt"
    ]


def test_no_labelled_pixel_and_another_ignored_class():
    config = kitti("learning_ignore={0: false, 5: true}")
    classes = ClassMap(config.data)
    heads = [torch.randn(1, 20, 8, 8, requires_grad=True) for _ in range(4)]
    criterion = Criterion(config.arch.loss, classes)
    nothing = criterion(heads, torch.full((1, 8, 8), classes.void)).total
    assert classes.void == 5 and nothing == 4  # only each head's boundary term, at its constant
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(nothing, heads))
    assert criterion(heads, torch.zeros(1, 8, 8)).total > 12


def test_workers_do_not_run_dry(tmp_path):
    data = write_streets(tmp_path / "two", 2, 1, columns=64)
    settings = [*TINY, "train.workers=2", "train.max_epochs=10", "train.validate_epochs=10"]
    rows = train("res", data, logs=tmp_path, overrides=settings).history
    assert [row["step"] for row in rows] == list(range(1, 11))


@pytest.mark.parametrize(
    ("last", "used", "final"), [("keep", 100, 4), ("pad", 100, 32), ("drop", 96, 32)]
)
def test_the_short_batch(last, used, final):
    steps = EpochPlan(
        100, kitti("train.batch_size=32", f"train.last_batch={last}").arch.train
    ).remaining(0, 0)
    scans = [scan for (micro_batch,) in steps for scan in micro_batch.scans[: micro_batch.real]]
    assert len(scans) == len(set(scans)) == used and len(steps[-1][0].scans) == final


def test_statistics_are_pooled(streets):
    config = load_config(None, streets)
    refs = find_scans(config.data, "train")
    points = np.vstack([read_points(ref.scan) for ref in refs]).astype(float)
    values = np.column_stack([np.linalg.norm(points[:, :3], axis=1), points])
    found = measure(Reader(config), refs)
    np.testing.assert_allclose([found.mean, found.std], [values.mean(0), values.std(0)], rtol=1e-10)
    labels = np.concatenate([np.fromfile(ref.label, "<u4") for ref in refs])
    assert found.classes.tolist() == [(labels == i).sum() for i in config.data.class_of_id]


@pytest.mark.parametrize("act", ["LeakyReLU", "Hardswish", "SiLU"])
def test_histograms_and_fid_with_any_activation_run_without_cuda(streets, tmp_path, act):
    settings = [*TINY, "network.name=fid", f"network.activation={act}", "logging.histograms=true"]
    run = train("res", streets, logs=tmp_path, overrides=settings).folder
    assert {"weights/conv4.conv.weight", "gradients/conv4.conv.weight"} <= set(
        events(run).Tags()["histograms"]
    )
    assert all(tensor.isfinite().all() for tensor in stored(run)["state_dict"].values())


def test_a_step_never_reads_from_the_device(monkeypatch):
    """Meta tensors hold no values, so any read would raise. They also take the GPU's code paths."""
    # Torch has no fused optimiser for them; tests/test_gpu.py covers that part.
    monkeypatch.setattr(torch.optim.SGD, "step", lambda _: None)
    monkeypatch.setattr(Compute, "autocast", lambda _: torch.autocast("cpu", enabled=False))
    train_step, batch = tiny_step(Compute(torch.device("meta"), "fp32"))
    assert all(tensor.is_meta for tensor in train_step.step([batch], 0.1, 0))
