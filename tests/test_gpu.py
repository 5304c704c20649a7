"""What only a GPU can show."""

import subprocess

import numpy as np
import pytest
import torch

from rangeseg import Segmenter, train
from rangeseg.common.device import choose_compute
from rangeseg.common.ranks import Ranks
from rangeseg.dataset.sampler import Piece
from rangeseg.dataset.samples import Batch
from rangeseg.modules.losses.criterion import Criterion
from rangeseg.modules.networks import build_network
from rangeseg.modules.training.learner import Learner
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
def test_a_step_does_not_wait_for_the_gpu(precision):
    keys = kitti(*TINY).arch.train
    learner = Learner(
        build_network(keys, 20), keys, kitti_classes(), choose_compute(precision), Ranks()
    )
    tensors = torch.randn(2, 5, 16, 64).pin_memory(), torch.randint(20, (2, 16, 64)).pin_memory()
    batch = Batch(*tensors, Piece(0, (0, 1), (0, 1), 2, 1))
    learner.step([batch], 0.01, 0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        outcome = learner.step([batch], 0.01, 1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert outcome.loss.isfinite()


def test_the_loss_equals_the_cpus():
    logits, targets = torch.randn(2, 20, 16, 64, requires_grad=True), torch.randint(12, (2, 16, 64))
    results = []
    for device in ("cpu", "cuda"):
        loss = Criterion(kitti().arch.train, kitti_classes(), device)(
            [logits.to(device)], targets.to(device)
        )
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


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_all_gpus_are_used_with_synchronised_norms(streets, tmp_path):
    subprocess.run(
        command("-c", "res", "-d", streets, "-l", tmp_path, "-n", "run", "--set", *TINY), check=True
    )
    assert "SyncBatchNorm" in (tmp_path / "run/model.txt").read_text()
    assert np.isfinite(history(tmp_path / "run")[0]["valid_loss"])
