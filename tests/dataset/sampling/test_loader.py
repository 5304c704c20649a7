"""Loader workers end in a result or a message, never in a hang."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from rangeseg.common.errors import RunError
from rangeseg.dataset.sampling.loader import Loader
from tests.helpers import CHECKOUT, TINY, command, history, read_points, save_cloud

# A hang must fail its test, not the whole run.
PATIENCE = 240


def counting(job):
    return (torch.arange(100_000) + job,)


def test_a_workers_own_error_keeps_its_cause():
    with pytest.raises(RunError, match=r"RuntimeError: shape .*test_loader.py, line") as caught:
        list(Loader(lambda _: (torch.zeros(3).view(2),), 1)([0]))
    assert "train.workers" not in str(caught.value) and "Traceback" in str(caught.value.__cause__)


@pytest.mark.slow
def test_a_dead_worker_gives_a_message(monkeypatch):
    # torch waits five seconds for an answer before it looks whether its workers live.
    monkeypatch.setattr(_MultiProcessingDataLoaderIter._try_get_data, "__defaults__", (0.2,))
    with pytest.raises(RunError, match="worker has died"):
        list(Loader(lambda _: os._exit(1), 1)([0]))


@pytest.mark.slow
def test_batches_arrive_although_shared_memory_is_full():
    script = """if True:
        import resource, signal
        from rangeseg.dataset.sampling.loader import Loader
        from tests.dataset.sampling.test_loader import counting

        def cramped(job):
            # Shared memory is a file, so this is to the worker what a full device would be.
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
            return counting(job)

        print([int(values[-1]) for values, in Loader(cramped, 2)(range(3))])
    """
    line = [sys.executable, "-c", script]
    done = subprocess.run(line, cwd=CHECKOUT, capture_output=True, text=True, timeout=PATIENCE)
    assert done.stdout == "[99999, 100000, 100001]\n", done.stderr
    assert done.stderr.count("shared memory is full") == 1


def test_laz_scans_train_with_workers(streets, cli, tmp_path):
    for frame in range(5):
        points = read_points(streets.parent / f"sequences/00/velodyne/{frame:06d}.bin")
        labels = np.fromfile(streets.parent / f"sequences/00/labels/{frame:06d}.label", "<u4")
        cloud = np.column_stack([points * [1, 1, 1, 255], labels])
        save_cloud(tmp_path / f"scans/{frame}.laz", np.tile(cloud, (8, 1)))  # several chunks
    cli("init", "scans", "-o", "mine")
    line = command("-c", "mine/arch.yaml", "-d", "mine/data.yaml", "-n", "run", "--set", *TINY)
    line += ["train.workers=1", "train.epoch_steps=10"]
    subprocess.run(line, cwd=tmp_path, check=True, timeout=PATIENCE)
    assert len(history(tmp_path / "logs/run")) == 1


@pytest.mark.slow
def test_a_script_without_a_main_guard_trains_from_a_clone_without_links(streets, tmp_path):
    """As on Windows, where workers are spawned and git writes each link as a small text file."""
    clone = tmp_path / "clone"
    for name in ("common", "config", "dataset", "modules", "rangeseg"):
        shutil.copytree(CHECKOUT / name, clone / name, symlinks=True)
    for link in filter(os.path.islink, list((clone / "rangeseg").iterdir())):
        target = os.readlink(link)
        link.unlink()
        link.write_text(target)
    (clone / "mine.py").write_text(
        "import multiprocessing, rangeseg\n"
        "multiprocessing.set_start_method('spawn', force=True)\n"
        "print('script of', rangeseg.__file__)\n"
        f"rangeseg.train('res', {str(streets)!r}, overrides={[*TINY, 'train.workers=1']})\n"
    )
    line = [sys.executable, clone / "mine.py"]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE)
    assert "finished" in done.stdout, done.stderr
    assert done.stdout.count(f"script of {clone}") == 1
