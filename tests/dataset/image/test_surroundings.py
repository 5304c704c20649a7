"""The derived channels, against scenes whose geometry is known and against plain loops."""

import numpy as np
import pytest
import torch

from rangeseg.config.sensor import Sensor
from rangeseg.dataset.image.cloud import rotation
from rangeseg.dataset.image.features import Pixels
from rangeseg.dataset.image.projection import project
from rangeseg.dataset.simulate.streets import street_scan
from tests.helpers import cloud_of

ON_SURROUNDINGS = [
    "height_above_ground",
    "robust_height",
    *(f"reach_step_{side}" for side in ("up", "down", "left", "right")),
    *(f"{kind}_{side}" for kind in ("z_step", "slope") for side in ("up", "down")),
    "roughness",
]


def metres(softened, fine):
    return np.sign(softened) * np.expm1(np.abs(softened)) * fine


def courtyard(sensor, height, radius):
    """Level ground `height` below the sensor, inside a round wall."""
    size = sensor.img_prop
    edges = np.radians(np.linspace(sensor.fov_up, sensor.fov_down, size.height + 1))
    elevation = ((edges[1:] + edges[:-1]) / 2)[:, None]
    azimuth = (np.arange(size.width) + 0.5) * 2 * np.pi / size.width
    reach = np.where(elevation < 0, np.minimum(height / np.tan(-elevation), radius), radius)
    axes = reach * np.cos(azimuth), reach * np.sin(azimuth), reach * np.tan(elevation), 0
    return project(cloud_of(np.stack(np.broadcast_arrays(*axes), -1), sensor), sensor)


@pytest.mark.parametrize(
    ("beams", "columns", "height", "radius"),
    [(64, 2048, 1.7, 10), (16, 900, 0.4, 1.5), (128, 512, 30, 90)],
)
def test_ground_and_wall_look_alike_to_any_sensor(beams, columns, height, radius):
    size = {"height": beams, "width": columns}
    image = courtyard(Sensor(img_prop=size, fov_up=10, fov_down=-30, wrap=True), height, radius)
    z, reach = image.xyz[2].numpy(), image.xyz[:2].norm(dim=0).numpy()
    ground, wall = reach < 0.999 * radius, reach > 0.9999 * radius
    assert image.occupied.all() and ground.any() and wall.any()

    above = metres(image.feature("height_above_ground").numpy(), 0.1)
    foot = z[wall].min()  # the ground itself may be further from the wall than the cells reach
    assert (z + height + 1e-3 >= above).all() and (above >= z - foot - 1e-3)[wall].all()
    slope = image.feature("slope_up").numpy()[1:]
    np.testing.assert_allclose(slope[ground[:-1]], 0, atol=1e-3)
    np.testing.assert_allclose(slope[wall[1:]], 1, atol=0.01)
    assert image.feature("slope_left").abs().max() < 1e-2
    assert metres(image.feature("roughness").numpy(), 0.005).max() < 1e-3


@pytest.mark.parametrize("wrap", [False, True])
@pytest.mark.parametrize(("width", "across"), [(256, 1), (1536, 3)])
def test_steps_equal_a_plain_loop_over_the_pixels(wrap, width, across):
    sensor = Sensor(img_prop={"height": 4, "width": width}, wrap=wrap)
    rng = np.random.default_rng(0)
    occupied = rng.random((4, width)) < 0.7
    xyz = rng.normal(0, 5, (3, 4, width)) * occupied
    values = torch.tensor(np.stack([np.linalg.norm(xyz, axis=0), *xyz, xyz[0]])).float()
    pixels, reach = Pixels(values, torch.tensor(occupied), sensor), np.hypot(*xyz[:2])

    def step(maps, row, column, candidates):
        for down, right in candidates:
            r, c = row + down, (column + right) % width if wrap else column + right
            if 0 <= r < 4 and 0 <= c < width and occupied[r, c]:
                return maps[r, c] - maps[row, column]
        return 0

    for name, maps, candidates in [
        ("reach_step_left", reach, [(0, -across), (0, -across - 1)]),
        ("reach_step_right", reach, [(0, across), (0, across + 1)]),
        ("reach_step_up", reach, [(-1, 0), (-2, 0)]),
        ("z_step_down", xyz[2], [(1, 0), (2, 0)]),
    ]:
        wanted = [step(maps, *pixel, candidates) for pixel in np.argwhere(occupied)]
        found = metres(pixels.feature(name).numpy()[occupied], 0.025)
        np.testing.assert_allclose(found, wanted, atol=1e-4)


def test_a_tilted_sensor_with_its_up_sees_what_a_level_one_does():
    scan, sensor = street_scan(0, columns=256), Sensor(img_prop={"width": 256})
    level = project(cloud_of(np.column_stack([scan.xyz, scan.intensity]), sensor), sensor)
    turn = rotation(0, -20, 0)
    xyz = torch.einsum("ij,jhw->ihw", torch.tensor(turn).float(), level.xyz)
    values = torch.cat([level.values[:1], xyz, level.values[4:]])

    def agreeing(up, name):
        tilted = Pixels(values, level.occupied, sensor.model_copy(update={"up": up}))
        gaps = (tilted.feature(name) - level.feature(name))[level.occupied]
        return (gaps.abs() < 0.01).float().mean()

    assert all(agreeing(tuple(turn[:, 2]), name) > 0.995 for name in ON_SURROUNDINGS)
    assert agreeing((0, 0, 1), "height_above_ground") < 0.5


@pytest.mark.parametrize("distance", [4, 30])
def test_a_straight_wall_recedes_by_the_azimuth_at_any_distance(distance):
    size = {"height": 2, "width": 400}
    sensor = Sensor(img_prop=size, fov_left=60, fov_right=-60, fov_up=1, fov_down=-1)
    azimuth = np.radians(60 - (np.arange(400) + 0.5) * 0.3)
    points = np.stack(np.broadcast_arrays(1, np.tan(azimuth), 0.001, 0), -1) * distance
    image = project(cloud_of(points, sensor), sensor)
    for name, side in (("slope_left", 1), ("slope_right", -1)):
        found = image.feature(name)[0, 3:-3]
        np.testing.assert_allclose(found, side * np.sin(azimuth[3:-3]), atol=0.015)


def test_stray_returns_under_the_ground_leave_the_robust_height_as_it_was():
    scan, sensor = street_scan(0), Sensor(img_prop={"width": 1024}, wrap=True)
    clean = project(cloud_of(np.column_stack([scan.xyz, scan.intensity]), sensor), sensor)
    is_stray = torch.from_numpy(np.random.default_rng(0).random((64, 1024)) < 0.01)
    values = clean.values.clone()
    values[3] -= 2 * (is_stray & clean.occupied)
    spoilt, others = Pixels(values, clean.occupied, sensor), clean.occupied & ~is_stray

    def moved(name):
        heights = [metres(image.feature(name)[others].numpy(), 0.1) for image in (clean, spoilt)]
        return np.mean(np.abs(heights[0] - heights[1]) > 0.1)

    assert moved("robust_height") < 0.02 and moved("height_above_ground") > 0.5
    true_height = (clean.xyz[2] + 1.73).numpy()
    is_low = clean.occupied.numpy() & (true_height < 1) & (clean.range < 15).numpy()
    errors = metres(clean.feature("robust_height").numpy(), 0.1) - true_height
    assert np.quantile(np.abs(errors[is_low]), 0.9) < 0.2
