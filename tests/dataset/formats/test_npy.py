import gc
import multiprocessing
import os
import threading
import time

import numpy as np
import pytest

from rangeseg.common.streams import in_threads
from rangeseg.dataset.formats import npy, read_fields
from rangeseg.dataset.formats.labels import read_labels
from rangeseg.dataset.layouts import loose_scans
from tests.helpers import kitti

POINTS = np.arange(40, dtype="f4").reshape(10, 4)


@pytest.fixture
def switching_threads():
    """Collect garbage often, and let another thread run each time, as a finaliser may."""

    def switch(phase, _info):
        if phase == "start":
            time.sleep(1e-5)

    def every(allocations):
        gc.set_threshold(allocations, 10**6)

    thresholds = gc.get_threshold()
    gc.callbacks.append(switch)
    yield every
    gc.callbacks.remove(switch)
    gc.set_threshold(*thresholds)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["npy", "npz", "labels", "pointcept"])
def test_threads_read_arrays_side_by_side(kind, tmp_path, switching_threads):
    np.save(tmp_path / "scan.npy", POINTS)
    np.savez(tmp_path / "scan.npz", points=POINTS[:, :3], intensity=POINTS[:, 3])
    (tmp_path / "folder").mkdir()
    np.save(tmp_path / "folder/coord.npy", POINTS[:, :3])
    np.save(tmp_path / "folder/strength.npy", POINTS[:, 3])
    sensor, (folder,) = kitti().sensor, loose_scans([tmp_path / "folder/coord.npy"])
    read = {
        "npy": lambda _: read_fields(tmp_path / "scan.npy", sensor)["intensity"],
        "npz": lambda _: read_fields(tmp_path / "scan.npz", sensor)["intensity"],
        "labels": lambda _: read_labels(tmp_path / "folder/strength.npy"),
        "pointcept": lambda _: folder.read_fields(sensor)["strength"],
    }[kind]
    # Only some rhythms bring a collection into the middle of a header.
    for allocations in range(2, 42):
        switching_threads(allocations)
        for values in in_threads(read, range(16), threads=4):
            assert values.tolist() == POINTS[:, 3].tolist()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_worker_forked_while_a_thread_reads_can_read_too(tmp_path):
    np.save(tmp_path / "scan.npy", POINTS)
    started = threading.Event()

    def slow_read():
        with npy.PARSING:
            started.set()
            time.sleep(0.3)

    threading.Thread(target=slow_read).start()
    started.wait()
    worker = multiprocessing.get_context("fork").Process(
        target=npy.load, args=[tmp_path / "scan.npy"]
    )
    worker.start()
    worker.join(60)
    worker.kill()
    assert worker.exitcode == 0
