"""`predict` and `evaluate` in several processes, against the same command in one."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from benchmarks.kills import kill_tree
from rangeseg.dataset.simulate.drive import drive_scans, write_drive
from tests.bags import cloud, write_mcap
from tests.helpers import CHECKOUT, heed_ctrl_c, read_points, wait_for
from tests.modules.drive.test_bag_output import organised

pytestmark = pytest.mark.slow
ON_CPUS = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}


@pytest.fixture
def start(tmp_path):
    """Starts Python in a process group of its own, and ends whatever is left afterwards."""
    started = []

    def run(*arguments, env=ON_CPUS, python=("-m", "rangeseg")):
        line = [sys.executable, *python, *map(str, arguments)]
        paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(CHECKOUT)]))
        process = subprocess.Popen(
            line,
            cwd=tmp_path,
            env=os.environ | env | {"PYTHONPATH": paths},
            start_new_session=True,
            preexec_fn=heed_ctrl_c,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        started.append(process)
        return process

    yield run
    for process in started:
        if process.poll() is None:
            kill_tree(process)


def finish(process, code=0):
    text = process.communicate(timeout=180)[0]
    assert process.returncode == code and "Traceback" not in text, text
    return text


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def test_two_ranks_write_the_same_files_and_name_an_unreadable_scan(
    trained, own_streets, cli, start
):
    scans = own_streets.parent / "sequences/01/velodyne"
    (read_points(scans / "000005.bin") * 1000).tofile(scans / "000005.bin")  # of rank 1's share
    flags = ["predict", trained, scans, "--confidence", "--probabilities"]
    alone = cli(*flags, "-o", "one", "--html", "one.html", code=2)
    text = finish(start(*flags, "-o", "two", "--html", "two.html", "--devices", 2), 2)
    assert "000005.bin" in text and sorted(text.splitlines()) == sorted(
        alone.replace("one", "two").splitlines()
    )
    assert contents("one") == contents("two") and len(contents("two")) > 3 * 6
    assert Path("one.html").read_bytes() == Path("two.html").read_bytes()


def test_a_fused_bag_and_its_page_are_the_same(trained, cli, start, tmp_path):
    drive = write_drive(tmp_path / "drive", drive_scans(3, 5, step=0.5, columns=256))
    scans = sorted(drive.glob("velodyne/*"))
    bag = write_mcap(Path("in.mcap"), [cloud(organised(scan), i) for i, scan in enumerate(scans)])
    flags = ["predict", trained, bag, "--fuse", "--poses", drive / "poses.txt"]
    cli(*flags, "-o", "one.mcap", "--html", "one.html")
    assert "labelled 5 scans" in finish(
        start(*flags, "-o", "two.mcap", "--html", "two.html", "--devices", 2)
    )
    for kind in ("mcap", "html"):
        assert Path(f"one.{kind}").read_bytes() == Path(f"two.{kind}").read_bytes()


def as_srun(start, preparation, *arguments):
    """Start a command as two tasks of srun, each after running the Python code `preparation`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    step = ON_CPUS | {"SLURM_STEP_NUM_TASKS": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    python = ("-c", f"{preparation}\nimport sys, rangeseg.cli; sys.exit(rangeseg.cli.main())")
    tasks = (step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in "01")
    return [start(*arguments, env=env, python=python) for env in tasks]


def test_tasks_of_srun_give_the_same_scores_and_one_prints(trained, cli, start):
    alone = cli("evaluate", trained, "--json", "one.json")
    # Of seven scans, one is left for the two ranks' last turn.
    small_blocks = "import rangeseg.common.distributed.ranks as ranks; ranks.BLOCK = 3"
    tasks = as_srun(start, small_blocks, "evaluate", trained, "--json", "two.json")
    assert list(map(finish, tasks)) == [alone, ""]
    assert Path("one.json").read_text() == Path("two.json").read_text()


def test_a_rank_without_memory_stops_the_other(trained, start):
    too_much = (
        "import os, torch, rangeseg.modules.inference.pipeline as pipeline\n"
        "if os.environ['SLURM_PROCID'] == '1':\n"
        "    pipeline.smooth = lambda *_: torch.empty(2**60, dtype=torch.uint8)"
    )
    first, second = (
        finish(task, 1) for task in as_srun(start, too_much, "predict", trained, "-o", "out")
    )
    assert first == "" and second.startswith("error: out of memory") and second.count("\n") == 1


def test_one_ranks_failure_is_one_line(trained, own_streets, start):
    last = own_streets.parent / "sequences/01/velodyne/000006.bin"
    (read_points(last) * 1000).tofile(last)
    flags = ["--root", own_streets.parent, "--devices", 2]
    (line,) = finish(start("evaluate", trained, *flags), 2).splitlines()
    assert line.startswith("error:") and "000006.bin" in line


def test_a_job_that_is_interrupted_or_loses_a_rank_goes_on(trained, streets, cli, start, tmp_path):
    scans = tmp_path / "scans"
    scans.mkdir()
    for number in range(300):
        os.link(
            streets.parent / f"sequences/01/velodyne/00000{number % 7}.bin", scans / f"{number}.bin"
        )
    flags = ["predict", trained, scans, "-o", "two", "--devices", 2]

    def at_work():
        before, process = len(list(tmp_path.glob("two/*.label"))), start(*flags)
        wait_for(lambda: len(list(tmp_path.glob("two/*.label"))) > before + 5)
        return process

    os.killpg((process := at_work()).pid, signal.SIGINT)
    assert finish(process, 130) == "interrupted\n"
    psutil.Process((process := at_work()).pid).children()[1].kill()
    assert "rank 0 lost contact" in finish(process, 1)
    assert "were done already" in cli(*flags[:-2])
    cli("predict", trained, scans, "-o", "one")
    assert contents("one") == contents("two")


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_take_one_rank_each(trained, streets, cli, start, tmp_path):
    noting = (
        "import os, sys, rangeseg.cli, rangeseg.modules.inference.torch_labeller as module\n"
        "plain = module.PointPipeline\n"
        "def noted(network, config, compute):\n"
        "    open(f'rank{os.environ[\"RANK\"]}', 'w').write(str(compute.device))\n"
        "    return plain(network, config, compute)\n"
        "module.PointPipeline = noted\n"
        "sys.exit(rangeseg.cli.main())\n"
    )
    (tmp_path / "noting.py").write_text(noting)
    torchrun = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2", "noting.py")
    flags = ["predict", trained, trained, "--probabilities", "--set", "post.mirror=true"]
    cli(*flags, "-o", "one")
    finish(start(*flags, "-o", "two", env={}, python=torchrun))
    assert [Path(f"rank{rank}").read_text() for rank in "01"] == ["cuda:0", "cuda:1"]
    assert contents("one").keys() == contents("two").keys()
    for path in Path("one").rglob("*.npy"):
        np.testing.assert_allclose(
            np.load(path), np.load("two" / path.relative_to("one")), atol=1e-3
        )

    cli("evaluate", trained, "--json", "one.json")
    finish(start("evaluate", trained, "--json", "two.json", "--devices", 2, env={}))
    one, two = (json.loads(Path(f"{name}.json").read_text()) for name in ("one", "two"))
    assert one["points"] == two["points"] and one["miou"] == pytest.approx(two["miou"], abs=1e-3)
