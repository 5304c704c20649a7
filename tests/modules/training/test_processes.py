"""Ranks, signals and kills, with real processes."""

import os
import signal
import socket
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch

from benchmarks import kills
from rangeseg import train
from rangeseg.common.distributed.cluster import launched_as
from rangeseg.common.distributed.ranks import Ranks
from tests.helpers import (
    CHECKOUT,
    TINY,
    command,
    events,
    history,
    logged_steps,
    same_weights,
    spoiling,
    stored,
    wait_for,
)
from tests.modules.training import rank_probe

pytestmark = pytest.mark.slow

LONG = ["train.max_epochs=3", "logging.report_steps=1", "logging.draw_validation=false"]


@pytest.fixture
def start(streets, tmp_path):
    """Starts train.py in a process group of its own, and ends whatever is left afterwards."""
    started = []

    def run(name, *settings, ranks=1, data=streets, before=(), env=None):
        flags = ["-c", "res", "-d", data, "-l", tmp_path, "-n", name, "--resume", "auto"]
        line = command(*flags, "--devices", ranks, "--set", *TINY, *settings)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        environment = (
            os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"} | (env or {})
        )
        started.append(
            subprocess.Popen(
                [line[0], *before, *line[1:]], start_new_session=True, env=environment, **pipes
            )
        )
        return started[-1]

    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    yield run
    signal.signal(signal.SIGHUP, before)
    for process in started:
        if process.poll() is None:
            kills.kill_tree(process)


def finish(process, code=0):
    text = process.communicate(timeout=180)[0]
    assert process.returncode == code and "Traceback" not in text, text
    return text


@pytest.mark.parametrize(
    ("ranks", "signals"),
    [(1, [signal.SIGHUP, signal.SIGTERM]), (2, [signal.SIGINT, signal.SIGUSR1])],
)
def test_a_stopped_run_ends_with_the_same_bits(start, tmp_path, ranks, signals):
    folder = tmp_path / "run"
    finish(start("whole", *LONG, ranks=ranks))
    for epoch, (number, workers) in enumerate(zip(signals, (0, 2), strict=True)):
        process = start("run", *LONG, f"train.workers={workers}", ranks=ranks)
        wait_for(lambda: 5 * epoch + 1 in logged_steps(folder))  # noqa: B023
        os.killpg(process.pid, number)
        assert f"rangeseg train --resume {folder}" in finish(process, 75)
        assert stored(folder)["state"]["done"] > 0
    finish(start("run", *LONG, ranks=ranks))
    assert same_weights(tmp_path / "whole", folder)
    assert history(tmp_path / "whole") == history(folder)
    on_the_board = [event.step for event in events(folder).Scalars("running/loss")]
    assert logged_steps(folder) == on_the_board == list(range(1, 16))


def test_a_signal_to_every_process_still_saves(start, tmp_path):
    process = start("run", *LONG, "train.max_epochs=50", "train.workers=2")
    wait_for(lambda: 1 in logged_steps(tmp_path / "run"))
    parent = psutil.Process(process.pid)
    for each in [parent, *parent.children(recursive=True)]:
        each.terminate()
    assert "stopped and saved" in finish(process, 75)
    assert stored(tmp_path / "run")["state"]["step"] >= 1


def test_kills_lose_no_run(tmp_path):
    assert kills.survive(tmp_path, kills=3)


def test_two_ranks_step_as_one_process_accumulating(start, streets, tmp_path):
    """Batches of 3, 3, 3 and 1: the shares are uneven, and one rank's last share is empty."""
    assert "is shared unevenly" in finish(start("two", "train.batch_size=3", ranks=2))
    settings = [*TINY, "train.batch_size=3", "train.accumulate=2"]
    one = train("res", streets, logs=tmp_path, name="one", overrides=settings).folder
    first, second = stored(one)["state_dict"], stored(tmp_path / "two")["state_dict"]
    assert all(torch.equal(first[k], second[k]) for k in first if k.endswith(("weight", "bias")))
    assert history(one)[0]["train_loss"] == pytest.approx(
        history(tmp_path / "two")[0]["train_loss"]
    )
    assert len(train(resume=tmp_path / "two", overrides=["train.max_epochs=2"]).history) == 2


@pytest.mark.parametrize("ranks", [2, 3])
def test_sharded_validation_synchronised_norms_and_a_skip_on_one_rank(trained, tmp_path, ranks):
    line = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        ranks,
        *rendezvous(),
        "-m",
        "tests.modules.training.rank_probe",
        trained,
        tmp_path,
    ]
    subprocess.run(list(map(str, line)), cwd=CHECKOUT, check=True, timeout=180)
    wanted = rank_probe.confusions(trained, Ranks())
    assert rank_probe.skipped_cleanly(trained, Ranks())
    for rank in range(ranks):
        found = np.load(tmp_path / f"{rank}.npz")
        np.testing.assert_array_equal(found["confusions"], wanted)
        assert found["skipped_cleanly"] and found["norm_error"] < 1e-4


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def rendezvous():
    return ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]


def test_a_failing_rank_stops_the_others_with_its_own_message(start, own_streets, tmp_path):
    label = own_streets.parent / "sequences/01/labels/000003.label"  # rank 1 validates this one
    text = finish(start("run", *spoiling(label), ranks=2, data=own_streets), 2)
    assert f"error: {label} holds the label ids [77]" in text and "up to step 5" in text
    assert stored(tmp_path / "run")["state"]["step"] == 5


def test_a_dead_worker_loses_no_step(start, tmp_path):
    process = start("run", *LONG, "train.max_epochs=50", "train.workers=1")
    wait_for(lambda: 1 in logged_steps(tmp_path / "run"))
    for worker in psutil.Process(process.pid).children():
        worker.kill()
    assert "worker has died" in finish(process, 1)
    assert stored(tmp_path / "run")["state"]["step"] == logged_steps(tmp_path / "run")[-1]


def test_synchronised_norms_train_through_a_padding_scan(start, tmp_path):
    """The last batch has one scan for two ranks."""
    finish(start("run", "train.batch_size=3", "train.sync_bn=true", ranks=2))
    assert "batch norm: over all ranks' scans" in (tmp_path / "run/log.txt").read_text()
    (row,) = history(tmp_path / "run")
    assert row["skipped_steps"] == 0 and np.isfinite(row["valid_loss"])


def test_ranks_that_cannot_meet_say_why(start):
    text = finish(start("run", ranks=2, env={"GLOO_SOCKET_IFNAME": "nosuch0"}), 1)
    assert text.count("nosuch0") >= 2 and "set GLOO_SOCKET_IFNAME" in text


def test_two_torchrun_nodes_go_on_after_one_is_killed(start, tmp_path):
    settings = [*LONG, "train.max_epochs=4"]
    finish(start("whole", *settings, ranks=2))
    port, folder = free_port(), tmp_path / "run"

    def node(host):
        options = (
            "-m torch.distributed.run --nnodes 2 --nproc-per-node 1 --max-restarts 3 "
            "--local-addr 127.0.0.1 --rdzv-backend c10d --rdzv-id job "
            f"--rdzv-endpoint 127.0.0.1:{port} --rdzv-conf is_host={host},keep_alive_interval=3"
        )
        return start(
            "run",
            *settings,
            before=options.split(),
            env={"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"},
        )

    first, second = node(1), node(0)
    wait_for(lambda: 7 in logged_steps(folder))
    kills.kill_tree(second)
    assert len(history(folder)) < 4
    second = node(0)
    text = "".join(process.communicate(timeout=180)[0] for process in (first, second))
    assert "resuming from" in text, text
    assert same_weights(tmp_path / "whole", folder) and history(tmp_path / "whole") == history(
        folder
    )


def test_tasks_as_srun_starts_them(start, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "8")
    assert launched_as() is None  # a batch script's own shell
    shared = {
        "SLURM_STEP_NUM_TASKS": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
    }
    tasks = [start("run", env=shared | {"SLURM_PROCID": i, "SLURM_LOCALID": i}) for i in "01"]
    assert "device: 2 x CPU" in finish(tasks[0]) and finish(tasks[1]) == ""
