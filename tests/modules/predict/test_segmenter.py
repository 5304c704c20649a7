"""`Segmenter` gives the right labels for odd input, and inside other people's programs."""

import os
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from rangeseg import Segmenter, UserError
from rangeseg.common import cpu as spinning
from rangeseg.common import device
from rangeseg.dataset.image.projection import project
from rangeseg.dataset.sensor.statistics import Statistics
from rangeseg.dataset.simulate.streets import street_scan
from rangeseg.modules.inference import labeller
from tests.helpers import cloud_of, kitti, stored


@pytest.fixture(scope="module")
def points():
    scan = street_scan(99, columns=512)
    return np.column_stack([scan.xyz, scan.intensity]).astype(np.float32)


@pytest.fixture
def altered(trained, tmp_path):
    """The trained model, as if its run had had other settings."""

    def load(change, **options):
        content = stored(trained, "best.pt")
        change(content["config"])
        torch.save(content, tmp_path / "model.pt")
        return Segmenter.load(tmp_path / "model.pt", device="cpu", **options)

    return load


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [255, 65535, -1e4, 3e38])
def test_twenty_wild_intensities_change_little(trained, points, value):
    segmenter = Segmenter.load(trained)
    winners = project(cloud_of(points, kitti().sensor), segmenter._labeller.config.sensor).winner
    wild = points.copy()
    wild[winners[8, 10:50:2], 3] = value
    labels, confidence = segmenter(wild, confidence=True)
    assert np.mean(labels != segmenter(points)) < 0.01 and np.isfinite(confidence).all()


def test_a_retroreflector_is_not_wild_and_a_glitch_is_not_measured(points):
    sensor = kitti().sensor
    bright = [10, 0, 0, sensor.img_means[4] + 50 * sensor.img_stds[4]]
    assert project(cloud_of(bright, sensor), sensor).features[4].max() == pytest.approx(50)
    wild = points.copy()
    wild[5000:5020, 3] = 65535
    assert Statistics.of(cloud_of(wild, sensor), sensor, 1).std[4] == pytest.approx(
        points[:, 3].std(), rel=0.01
    )


def test_two_threads_draw_one_warning(trained, points, monkeypatch):
    segmenter, drift = Segmenter.load(trained), labeller.drift

    def slow(*arguments):
        time.sleep(0.05)  # lets the other thread in
        return drift(*arguments)

    monkeypatch.setattr(labeller, "drift", slow)
    with warnings.catch_warnings(record=True) as caught, ThreadPoolExecutor(2) as pool:
        warnings.simplefilter("always")
        one, other = pool.map(segmenter, [points * [1, 1, 1, 255]] * 2)
    assert len(caught) == 1 and np.array_equal(one, other)


@pytest.mark.parametrize("method", ["knn", "nearest", "blend"])
def test_the_programs_default_dtype_does_not_matter(trained, points, method):
    overrides = {"post.method": method, "post.mirror": True}
    wanted = Segmenter.load(trained, overrides=overrides)(points)
    torch.set_default_dtype(torch.float64)
    try:
        labels, confidence = Segmenter.load(trained, overrides=overrides)(points, confidence=True)
    finally:
        torch.set_default_dtype(torch.float32)
    assert np.array_equal(labels, wanted) and confidence.dtype == np.float32


def test_arrays_have_the_documented_order_whatever_the_files_had(trained, altered, points):
    def files_had(*columns):
        return lambda config: config["arch"]["dataset"]["sensor"].update(columns=list(columns))

    wanted = Segmenter.load(trained, device="cpu")(points)
    five = altered(files_had("time", "x", "y", "z", "intensity"))
    assert np.array_equal(five(points), wanted)
    assert np.array_equal(five(np.pad(points, [(0, 0), (1, 0)])), wanted)
    order = ["intensity", "x", "y", "z"]
    with pytest.warns(UserWarning, match="is read as x, y, z, intensity"):
        assert np.array_equal(altered(files_had(*order))(points), wanted)
    told = altered(files_had(*order), overrides={"dataset.sensor.columns": order})
    assert np.array_equal(told(np.roll(points, 1, 1)), wanted)


@pytest.mark.parametrize(
    ("trained_in", "has_bf16", "used"),
    [
        ("fp16", False, "fp32"),
        ("bf16", False, "fp32"),
        ("bf16", True, "bf16"),
        ("fp32", True, "fp32"),
    ],
)
def test_a_stored_precision_gives_way_only_where_it_is_lacking(
    altered, monkeypatch, trained_in, has_bf16, used
):
    monkeypatch.setattr(device, "has_bf16", lambda _: has_bf16)

    def change(config):
        config["arch"]["train"]["precision"] = trained_in

    assert altered(change)._labeller.compute.precision == used
    assert altered(change, overrides=["train.precision=bf16"])._labeller.compute.precision == "bf16"
    with pytest.raises(UserError, match="fp16 needs a GPU"):
        altered(change, overrides=["train.precision=fp16"])


def test_a_nuscenes_model_does_not_call_a_no_return_road(altered, points):
    segmenter = altered(lambda config: config["data"].update(layout="nuscenes"))
    labels = segmenter(np.vstack([points, [np.nan] * 4, [0] * 4]))
    assert labels[-2:].tolist() == [0, 0] and labels[:-2].all()


@pytest.mark.skipif(not spinning.TASKS.is_dir(), reason="needs Linux")
def test_spinning_stops_while_threads_wait_for_a_core(monkeypatch):
    # Nanoseconds run and waited in total: idle, busy, in between, idle again.
    readings = iter([(100, 1), (200, 61), (300, 71), (400, 72)])
    monkeypatch.setattr(spinning, "_thread_times", lambda: {"1": next(readings)})
    monkeypatch.setattr(spinning, "LOOK_SECONDS", 0)
    control, before, states = spinning.SpinControl(), set(threading.enumerate()), []
    control.adapt()  # it takes no reading in a program that has only imported rangeseg
    control.allow()
    tasks = set(spinning.TASKS.iterdir())
    for _ in range(4):
        control.adapt()
        states.append(control.spinning)
        if len(states) == 2:
            (keeper,) = set(threading.enumerate()) - before
            # OpenMP stops spinning only once it has more threads than the machine has cores.
            assert len(set(spinning.TASKS.iterdir()) - tasks) > os.cpu_count()
    keeper.join(60)
    assert states == [True, False, False, True] and not keeper.is_alive()
