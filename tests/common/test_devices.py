"""Choosing devices and counting ranks, on mocked GPUs and schedulers."""

import os

import pytest
import torch

from rangeseg import Segmenter, UserError
from rangeseg.common.device import choose_device
from rangeseg.common.distributed import cluster, launch
from rangeseg.common.distributed.cluster import Seat
from rangeseg.config.arch import Train
from rangeseg.config.load import load_config
from rangeseg.modules.training.devices import useful_gpus
from rangeseg.modules.training.step import synchronises_norms
from tests.helpers import TINY, kitti

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="mocks the GPUs")


@pytest.fixture
def gpus(monkeypatch):
    def install(count, capability=(8, 0), built_for=("sm_75", "sm_80", "sm_90")):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: list(built_for))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Card")

    return install


def test_a_gpu_that_torch_cannot_start(streets, trained, cli, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    flags = ["train", "-c", "res", "-d", streets, "--set", *TINY]
    assert "install torch's cu126 build" in cli(*flags, code=2)
    assert "device: 1 x CPU" in cli(*flags, "--device", "cpu")
    with pytest.warns(UserWarning, match="the CPU is used.*cu126"):
        Segmenter.load(trained)
    with pytest.raises(UserError, match="cu126"):
        Segmenter.load(trained, device="cuda")


def test_a_gpu_that_torch_has_no_code_for(gpus):
    for capability, build in (((7, 0), "cu126"), ((12, 0), "cu130")):
        gpus(1, capability)
        with pytest.raises(UserError, match=f"no code for the Card.*{build}"):
            choose_device()
    gpus(2, (8, 9))
    assert choose_device("cuda:1") == torch.device("cuda:1")
    gpus(1, (12, 0), ["sm_90", "compute_90"])
    assert choose_device().type == "cuda"


@pytest.mark.parametrize(("batch", "ranks"), [(6, 3), (16, 8), (64, 8)])
def test_by_default_every_gpu_gets_two_scans_and_plain_norms(gpus, cli, monkeypatch, batch, ranks):
    gpus(8)
    launched = []
    monkeypatch.setattr(launch, "launch", lambda _, count: launched.append(count))
    text = cli("train", "-c", "res", "-d", "nuscenes", "--set", f"train.batch_size={batch}")
    assert launched == [ranks] and ("of 8 GPUs" in text) == (ranks < 8)
    assert not synchronises_norms(Train(batch_size=batch), True, ranks)


@pytest.mark.parametrize(
    ("settings", "ranks"),
    [
        ([], 2),
        (["train.batch_size=32"], 10),
        (["train.batch_size=32", "train.accumulate=2"], 5),
        (["train.batch_size=32", "train.sectors=1"], 3),
        (["network.name=custom"], 3),
    ],
)
def test_a_further_gpu_is_taken_only_for_enough_work(settings, ranks):
    """One scan of `large` moves 2.2 GB through the network, so a GPU needs three for its 6."""
    assert useful_gpus(load_config("large", "semantic-kitti", settings)) == ranks


def test_sync_bn_follows_the_scans_on_each_gpu():
    assert synchronises_norms(Train(batch_size=6), True, 4)
    assert not synchronises_norms(Train(batch_size=6), False, 4)
    assert not synchronises_norms(kitti("train.sync_bn=off").arch.train, True, 8)
    assert synchronises_norms(kitti("train.sync_bn=True").arch.train, False, 2)


def test_cores_that_srun_has_bound_are_not_divided_again():
    bound = [Seat("a", frozenset(range(8 * i, 8 * i + 8)), None) for i in range(4)]
    free = [Seat(host, frozenset(range(32)), None) for host in "aaaabbbb"]
    assert cluster.share_of_cores(bound[1], bound) == cluster.share_of_cores(free[1], free) == 8


def test_two_ranks_may_not_share_a_gpu():
    seats = [Seat("a", frozenset(), gpu) for gpu in ("GPU-1", "GPU-2", "GPU-1")]
    cluster.refuse_shared_gpus(seats[:2])
    with pytest.raises(UserError, match="ranks 0 and 2 would share"):
        cluster.refuse_shared_gpus(seats)


def test_a_count_of_tasks_is_not_always_one_of_ranks(streets, cli, monkeypatch):
    for name, value in {"STEP_NUM_TASKS": "8", "PROCID": "0", "LOCALID": "0"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    flags = ["train", "-c", "res", "-d", streets, "--set", *TINY]
    assert "pass --devices" in cli(*flags, code=2)
    with monkeypatch.context() as shell:
        shell.setenv("SLURM_PTY_PORT", "1")
        assert cluster.launched_as() is None
        shell.setenv("SLURM_TASK_PID", str(os.getpid()))  # srun --pty has started rangeseg itself
        assert cluster.launched_as().size == 8
    assert "device: 1 x CPU" in cli(*flags, "--devices", 1)


def test_devices_that_a_launcher_overrules_are_reported(streets, cli, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "1")
    text = cli("train", "-c", "res", "-d", streets, "--devices", 4, "--set", *TINY)
    assert "only 1 of 4 devices are used" in text
