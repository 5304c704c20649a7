"""A user's augmentation on the route to a batch."""

import random

import numpy as np
import pytest
import torch

from rangeseg import UserError
from rangeseg.config.load import load_config
from rangeseg.dataset.layouts import find_scans
from rangeseg.dataset.sampling.epoch_plan import MicroBatch
from rangeseg.dataset.sampling.samples import TrainingSamples
from tests.helpers import read_points

PLAIN = ["train.augment.probability=0", "dataset.sensor.img_prop={width: 128, height: 64}"]


def batch(streets, function, *settings, positions=(0, 1)):
    config = load_config("res", streets, [*PLAIN, *settings])
    augmentations = {"--augment mine": function} if function else {}
    samples = TrainingSamples(config, find_scans(config.data, "train"), augmentations=augmentations)
    return samples.batch(MicroBatch(0, positions, (0, 1)[: len(positions)], len(positions), 1))


BEAMS = np.linspace(2, -24.8, 64).round(3).tolist()


@pytest.mark.parametrize(
    "settings",
    [
        [],
        ["dataset.sensor.rows=unfold"],
        ["dataset.sensor.rows=beams", f"dataset.sensor.beams={BEAMS}"],
        ["train.crop=0.5", "train.augment={probability: 1, shift: 0, rotate: 0, laser_mix: 1}"],
    ],
)
@pytest.mark.parametrize("positions", [(0, 1), (4,)])
def test_reversing_the_points_changes_no_batch(streets, settings, positions):
    def reverse(points, labels, rng, draw_scan):
        rng.random()
        return points[::-1], labels[::-1]

    plain, changed = (batch(streets, f, *settings, positions=positions) for f in (None, reverse))
    assert torch.equal(plain.images, changed.images) and torch.equal(plain.targets, changed.targets)


def test_it_gets_the_files_points_and_its_result_is_projected(streets):
    given = []

    def only_cars(points, labels, rng, draw_scan, class_names, sensor):
        given.append((points.copy(), draw_scan()[0]))
        points[:, :3] *= 2
        points[0, 0] = np.nan
        cars = labels == class_names.index("car")
        return points[cars], labels[cars] - 1

    plain, changed = batch(streets, None), batch(streets, only_cars)
    files = [read_points(path) for path in sorted(streets.parent.glob("sequences/00/velodyne/*"))]
    assert np.array_equal(given[0][0][:, :4], files[0]) and (given[0][0][:, 4] == -1).all()
    assert all(any(np.array_equal(other[:, :4], f) for f in files) for _, other in given)
    car = load_config("res", streets).data.class_of_id[10]
    cars = plain.targets == car
    assert cars.any() and changed.targets.unique().tolist() == [0, car - 1]
    sensor = load_config("res", streets).sensor
    ranges = [
        b.images[:, 0][cars] * sensor.img_stds[0] + sensor.img_means[0] for b in (plain, changed)
    ]
    torch.testing.assert_close(2 * ranges[0], ranges[1], rtol=1e-4, atol=1e-4)


def test_new_points_get_rows_by_their_elevation_and_the_built_in_noise(streets):
    def one_far_point_more(points, labels, rng, draw_scan):
        return np.vstack([points[:0], *[[[50, 0, -50, 0, -1]]] * 9000]), np.full(9000, 2)

    noise = "train.augment={probability: 1, jitter: 0.01, drop: 0, mirror: 0, shift: 0, rotate: 0}"
    targets = batch(streets, one_far_point_more, "dataset.sensor.rows=unfold", noise).targets
    assert targets.nonzero()[:, 1].unique().tolist() == [63]
    assert not batch(streets, lambda points, labels, *_: (points[:0], labels[:0])).targets.any()


def test_all_random_numbers_follow_from_the_place_in_the_plan(streets):
    draws = []

    def draw(points, labels, rng, draw_scan):
        draws.append((rng.random(), np.random.rand(), random.random(), torch.rand(1).item()))
        return points, labels

    for positions in ((0, 1), (1, 7)):
        batch(streets, draw, positions=positions)
    assert draws[1] == draws[2] and len(set(np.ravel(draws))) == 12


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda points, labels: (points, labels), "TypeError.*2 positional"),
        (lambda points, *_: points, r"points \(N, 5\) and labels \(N,\); got ndarray"),
        (lambda points, labels, *_: (points[:, :4], labels), r"got \(\d+, 4\)"),
        (lambda points, labels, *_: (points, labels[1:]), "must return"),
        (lambda points, labels, *_: (points, labels + 40), "not the ids"),
        (lambda points, labels, *_: (points, labels + 0.5), "classes 0 to 6"),
    ],
)
def test_a_wrong_function_is_named(streets, function, message):
    with pytest.raises(UserError, match=f"--augment mine.*{message}"):
        batch(streets, function)
