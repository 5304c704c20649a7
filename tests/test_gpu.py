"""What only a GPU can show."""

import subprocess

import numpy as np
import pytest
import torch

from rangeseg import Segmenter, train
from rangeseg.common.device import choose_compute
from rangeseg.common.ranks import Ranks
from rangeseg.config.load import load_config
from rangeseg.dataset.batches import Batch
from rangeseg.dataset.epoch_plan import MicroBatch
from rangeseg.modules.losses import TERMS, Criterion
from rangeseg.modules.networks import build_network, set_wrapping
from rangeseg.modules.networks.resize import upsample_and_join
from rangeseg.modules.training.step import TrainStep
from tests.helpers import TINY, command, history, kitti, kitti_classes, read_points, stored

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("precision", ["auto", "fp16", "fp32"])
def test_training_and_resuming(streets, tmp_path, precision):
    run = train(
        "res", streets, logs=tmp_path, overrides=[*TINY, f"train.precision={precision}"]
    ).folder
    rows = train(resume=run, overrides=["train.max_epochs=6"]).history
    assert rows[-1]["train_loss"] < rows[2]["train_loss"]
    assert precision != "fp16" or stored(run)["scaler"]["scale"] > 0


@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_small_trains_for_its_minutes_and_labels_as_the_cpu_does(streets, tmp_path, precision):
    settings = [f"train.precision={precision}", "dataset.sensor.img_prop.width=128"]
    result = train("small", streets, logs=tmp_path, overrides=settings, minutes=0.7)
    assert result.history[-1]["valid_acc"] > 0.8
    points = read_points(streets.parent / "sequences/01/velodyne/000000.bin")
    cpu, gpu = (Segmenter.load(result.folder, device=d)(points) for d in ("cpu", "cuda"))
    assert np.mean(cpu == gpu) > 0.99


@pytest.mark.parametrize("preset", ["res", "small"])
@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_a_step_does_not_wait_for_the_gpu(preset, precision):
    config = load_config(preset, "semantic-kitti", TINY)
    channels = len(config.sensor.features)
    train_step = TrainStep(
        build_network(config),
        config.arch.train,
        kitti_classes(),
        choose_compute(precision),
        Ranks(),
    )
    tensors = torch.randn(2, channels, 16, 256), torch.randint(20, (2, 16, 256))
    batch = Batch(*(tensor.pin_memory() for tensor in tensors), MicroBatch(0, (0, 1), (0, 1), 2, 1))
    train_step.step([batch], 0.01, 0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        outcome = train_step.step([batch], 0.01, 1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert outcome.loss.isfinite()


@pytest.mark.parametrize("term", TERMS)
def test_the_loss_equals_the_cpus(term):
    config = kitti(f"train.losses={{{term}: 1}}")
    logits, targets = torch.randn(2, 20, 16, 64, requires_grad=True), torch.randint(12, (2, 16, 64))
    results = []
    for device in ("cpu", "cuda"):
        loss = Criterion(config.arch.train, kitti_classes(), device)(
            [logits.to(device)], targets.to(device)
        ).total
        results.append((loss.cpu(), torch.autograd.grad(loss, logits)[0]))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("method", ["knn", "nearest", "blend"])
def test_labels_equal_the_cpus(trained, streets, method):
    points = read_points(streets.parent / "sequences/01/velodyne/000000.bin")
    cpu, gpu = (
        Segmenter.load(trained, device=d, overrides={"post.method": method})(points)
        for d in ("cpu", "cuda")
    )
    assert np.mean(cpu == gpu) > 0.995


@pytest.mark.parametrize("name", ["res", "hardnet", "fid"])
def test_wrapped_gradients_equal_the_cpus(name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    config = kitti(*TINY, "train.blocks=[3,4,6,3]", f"train.pipeline={name}", "train.act=SiLU")
    network, image, grads = build_network(config), torch.randn(2, 5, 32, 128), []
    set_wrapping(network, True)
    for device in ("cpu", "cuda"):
        loss = sum(head.square().mean() for head in network.to(device)(image.to(device)))
        parts = torch.autograd.grad(loss, list(network.parameters()))
        grads.append(torch.cat([part.flatten().cpu() for part in parts]))
    assert (grads[0] - grads[1]).norm() < 0.01 * grads[0].norm()


def test_the_join_has_16_bits():
    maps = [torch.randn(1, 8, size, size, device="cuda").half() for size in (16, 4)]
    with torch.autocast("cuda", torch.float16):
        assert upsample_and_join(maps).dtype == torch.float16


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("batch", [3, 4])
def test_two_gpus_with_and_without_synchronised_norms(streets, tmp_path, batch):
    flags = ["-c", "res", "-d", streets, "-l", tmp_path, "-n", "run", "--devices", 2]
    subprocess.run(command(*flags, "--set", *TINY, f"train.batch_size={batch}"), check=True)
    assert ("SyncBatchNorm" in (tmp_path / "run/model.txt").read_text()) == (batch == 3)
    assert np.isfinite(history(tmp_path / "run")[0]["valid_loss"])
