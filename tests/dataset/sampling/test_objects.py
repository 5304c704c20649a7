"""Pasted objects, against what a simulated sensor would see of them."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from rangeseg.config.arch import Augment
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.image.cloud import Cloud, rotation
from rangeseg.dataset.image.features import FAR
from rangeseg.dataset.image.projection import project
from rangeseg.dataset.image.rows import row_elevations
from rangeseg.dataset.sampling.cutouts import NO_RETURN, cutouts
from rangeseg.dataset.sampling.mixing import Swap, as_mixing, mix
from rangeseg.dataset.sampling.objects import ObjectBank

GROUND, BOARD, SIGN = 0, 1, 2
DEPTH, WIDTH, TALL = 1.7, 2.0, 1.5
SIZE = {"height": 64, "width": 720}
WANTED = np.array([True, True, True, False])


def scene(sensor, boards):
    """Flat ground, and boards (class, range, azimuth, lowest height) that face the sensor."""
    up = np.radians(row_elevations(sensor))[:, None]
    left = np.radians(180 - (np.arange(720) + 0.5) / 2)
    rays = np.stack(
        np.broadcast_arrays(np.cos(up) * np.cos(left), np.cos(up) * np.sin(left), np.sin(up))
    ).reshape(3, -1)
    x, y, z = level_of(sensor) @ rays
    ranges, classes = np.where(z < -0.02, -DEPTH / z, np.inf), np.full(len(z), GROUND)
    for index, distance, azimuth, lowest in boards:
        c, s = np.cos(np.radians(azimuth)), np.sin(np.radians(azimuth))
        own = distance / np.maximum(x * c + y * s, 1e-6)
        height = own * z + DEPTH - lowest
        hit = (abs(own * (y * c - x * s)) < WIDTH / 2) & (height > 0) & (height < TALL)
        ranges[hit], classes[hit] = own[hit], index
    seen = ranges < np.inf
    points = np.vstack([rays[:, seen] * ranges[seen], classes[seen] + 0.5])
    valid = torch.ones(int(seen.sum()), dtype=torch.bool)
    return Cloud(torch.tensor(points).float(), valid, classes=torch.tensor(classes[seen]).short())


def level_of(sensor):
    return rotation(0, np.degrees(np.arcsin(-sensor.up[0])), 0)


@pytest.mark.parametrize("up", [(0, 0, 1), (-0.1, 0, 0.995)])
def test_an_object_stands_on_the_ground_with_the_right_density_and_shadow(up):
    sensor = Sensor(fov_up=10, fov_down=-30, img_prop=SIZE, up=up)
    boards = [(BOARD, distance, 60 * i - 150, 0) for i, distance in enumerate((5, 8, 14, 18))]
    found = cutouts([scene(sensor, [*boards, (SIGN, 12, 120, 1.2)])], WANTED, sensor)
    bank = ObjectBank(found)
    assert {index: len(own) for index, own in bank.objects.items()} == {BOARD: 4}

    empty, sector, ranges = scene(sensor, []), np.arange(200, 380)[None], []
    for seed in range(12):
        cloud = bank.pasted(
            empty, sector, Augment(objects=1, drop=0), sensor, np.random.default_rng(seed)
        )
        count = len(empty.valid)
        assert torch.equal(cloud.points[:, :count], empty.points)
        assert (cloud.truth[:count] == GROUND).all() and (cloud.truth[count:] == BOARD).all()
        assert (cloud.points[3, count:] == BOARD + 0.5).all()  # its own intensity

        x, y, z = level_of(sensor) @ cloud.points[:3, count:].numpy()
        distance, azimuth = np.hypot(x.mean(), y.mean()), np.degrees(np.arctan2(y.mean(), x.mean()))
        ranges.append(distance)
        assert -15 < azimuth < 85
        assert z.min() == pytest.approx(-DEPTH, abs=0.3) and np.ptp(z) == pytest.approx(
            TALL, abs=0.35
        )
        # The pixels in which the object hides the ground are those of a board that stands there.
        true = scene(sensor, [(BOARD, distance, azimuth, 0)])
        shown, wanted = (project(c, sensor).paint(c.truth, 0) == BOARD for c in (cloud, true))
        assert (shown & wanted).sum() > 0.65 * (shown | wanted).sum()
    assert min(ranges) < 7 and max(ranges) > 11


def test_scans_without_objects_stay_as_they_are():
    sensor = Sensor(fov_up=10, fov_down=-30, img_prop=SIZE)
    cloud = scene(sensor, [])
    nothing = replace(cloud, valid=cloud.valid & False)
    bank = ObjectBank(cutouts([cloud, nothing], WANTED, sensor))
    rng = np.random.default_rng(0)
    assert bank.pasted(cloud, np.arange(180)[None], Augment(objects=9), sensor, rng) is cloud


def test_mixing_cuts_no_object_that_is_in_front_and_fills_none_of_its_holes():
    void = 3
    classes = torch.tensor([[[BOARD, void, BOARD, GROUND, GROUND, GROUND, void]], [[SIGN] * 7]])
    ranges = torch.tensor([[[5.0, FAR, 9, 5, 5, 5, FAR]], [[7] * 7]])
    swap_all = Swap(np.ones(1, bool), np.zeros(7, bool), False)
    mixing = as_mixing([swap_all], None, np.arange(4) == BOARD)
    depths = ranges.where(ranges < FAR, 0)[:, None]
    (features,), targets = mix([depths], classes, ranges, torch.tensor([1]), mixing)
    assert targets.tolist() == [[[BOARD, void, *[SIGN] * 5]]]
    assert features.flatten().tolist() == [5, 0, 7, 7, 7, 7, 7]


@pytest.mark.parametrize("distance", [5, 14])
def test_an_object_from_a_sparse_scan_is_as_sparse_and_hides_all_behind_it(distance):
    sensor, rng = Sensor(fov_up=10, fov_down=-30, img_prop=SIZE), np.random.default_rng(0)
    cloud = scene(sensor, [(BOARD, distance, 0, 0), (BOARD, 9, 90, 0)])
    sparse = replace(cloud, valid=torch.from_numpy(rng.random(len(cloud.valid)) < 0.5))
    bank, empty = ObjectBank(cutouts([sparse], WANTED, sensor)), scene(sensor, [])
    returns = lost = shining_through = 0
    for _ in range(20):
        cloud = bank.pasted(
            empty, np.arange(200, 380)[None], Augment(objects=1, drop=0), sensor, rng
        )
        shown = project(cloud, sensor).paint(cloud.truth, GROUND)
        returns, lost = returns + (shown == BOARD).sum(), lost + (shown == NO_RETURN).sum()
        covered = (shown != GROUND).cumsum(1)
        inside = (covered > 0) & (covered < covered[:, -1:])
        shining_through += (inside & (shown == GROUND)).sum()
    assert returns / (returns + lost) == pytest.approx(0.5, abs=0.08)
    assert shining_through < 0.05 * returns


def test_a_sign_comes_with_what_carries_it():
    sensor = Sensor(fov_up=15, fov_down=-30, img_prop=SIZE)
    boards = [(BOARD, 8, 0, 0), (SIGN, 8, 0, TALL), (BOARD, 8, 90, 0), (SIGN, 8, -90, TALL)]
    bank = ObjectBank(cutouts([scene(sensor, boards)], np.array([0, 1, 1, 0], bool), sensor))
    (bare,), (carried,) = bank.objects[BOARD], bank.objects[SIGN]
    assert set(bare.classes) == {BOARD}
    heights = carried.points[2]
    assert heights[carried.classes == BOARD].max() < heights[carried.classes == SIGN].min()
