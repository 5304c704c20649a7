"""The simulator behind `starter`, against plain geometry, and its training command."""

import numpy as np
import pytest
import torch

from benchmarks.starter import scanning
from benchmarks.starter.people import person
from benchmarks.starter.scanning import simulate
from benchmarks.starter.scans import Scans
from benchmarks.starter.sensors import KINDS
from benchmarks.starter.shapes import BOX, BUILDING, PLANT, Scene, Site, Surface
from benchmarks.starter.training import recipe, train
from benchmarks.starter.vehicles import car
from rangeseg.common.device import choose_compute


def test_rays_stop_at_a_wall_and_leaves_before_it_take_their_share():
    site = Site(Scene(), np.random.default_rng(0))
    site.put(BOX, (10.5, 0, 0), (1, 40, 40), Surface(BUILDING, brightness=1))
    site.put(BOX, (5.5, 10, 0), (1, 20, 40), Surface(PLANT, 1, depth=1, obstacles=1))
    y, z = np.random.default_rng(1).uniform(-0.3, 0.3, (2, 20_000))
    rays = np.column_stack([np.sqrt(1 - y * y - z * z), y, z]).astype("f4")
    ranges, labels = scanning._ranges(site, np.zeros_like(rays), rays)
    x = ranges * rays[:, 0]
    np.testing.assert_allclose(x[labels == BUILDING], 10, atol=1e-3)
    assert (labels[y < 0] == BUILDING).all()
    assert x[labels == PLANT].min() >= 5 and x[labels == PLANT].max() < 6
    assert np.mean(labels[y > 0] == PLANT) == pytest.approx(1 - np.exp(-1), abs=0.12)


@pytest.mark.parametrize(("maker", "heights"), [(car, (1.3, 2.7)), (person, (0.2, 2.3))])
def test_things_stand_on_the_ground_and_have_their_size(maker, heights):
    for seed in range(30):
        maker(site := Site(Scene(), np.random.default_rng(seed)))
        z = np.concatenate([vertices for vertices, _, _ in site.scene.meshes])[:, 2]
        assert -0.7 < z.min() < 0.1 and heights[0] < z.max() < heights[1]


@pytest.mark.slow
def test_every_kind_of_sensor_gives_a_scan_that_fits_its_image():
    seen = set()
    for kind in KINDS.values():
        xyz, pixels, ids = simulate(kind, [0])
        assert np.isfinite(xyz).all() and (pixels >= 0).all()
        assert (pixels.max(1) < (kind.height, kind.width)).all()
        assert np.unique(pixels, axis=1).shape[1] > 0.15 * kind.height * kind.width
        seen |= set(ids.tolist())
    assert np.array_equal(simulate(kind, [0]).xyz, xyz) and len(simulate(kind, [1]).ids) != len(ids)
    assert len(seen) >= 13 and seen <= recipe().data.class_of_id.keys()


@pytest.mark.slow
def test_the_training_goes_on_after_an_interruption(tmp_path, monkeypatch):
    scans, compute = Scans(tmp_path, 1), choose_compute("fp32", "cpu")
    config, read = recipe(["train.epoch_steps=3"]), Scans.read
    monkeypatch.setattr(Scans, "read", lambda self, kind, _: read(self, kind, 0))
    monkeypatch.setattr("benchmarks.starter.training.SAVED_STEPS", 1)
    unbroken = train(scans, config, tmp_path / "unbroken.pt", compute, 0)

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("builtins.print", interrupt)
        train(scans, config, tmp_path / "last.pt", compute, 0)
    assert torch.load(tmp_path / "last.pt", weights_only=True)["state"]["step"] == 1
    resumed = train(scans, config, tmp_path / "last.pt", compute, 0)
    assert all(torch.equal(w, unbroken.weights[name]) for name, w in resumed.weights.items())
