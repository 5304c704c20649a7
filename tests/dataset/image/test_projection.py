"""The projection, against a loop written from its definition."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rangeseg import UserError
from rangeseg.dataset.image.cloud import rotation, to_cloud
from rangeseg.dataset.image.projection import project
from rangeseg.dataset.scan import Scan
from rangeseg.dataset.simulate.rays import Solid, distances
from rangeseg.dataset.simulate.streets import street_scan
from tests.helpers import cloud_of, kitti, read_points

SMALL = "dataset.sensor.img_prop={width: 16, height: 6}"
SENSORS = {wraps: kitti(SMALL, f"dataset.sensor.wrap={wraps}").sensor for wraps in (False, True)}


def scene(seed, wraps=False):
    rng = np.random.default_rng(seed)
    points = rng.normal((0, 0, -1, 0), (4, 4, 1, 1), (150, 4)).astype(np.float32)
    points[::17, :3], points[5, 0], points[40] = 0, np.nan, points[41]
    labels = torch.from_numpy(rng.choice(4, (6, 16), p=[0.05, 0.8, 0.1, 0.05]))
    return points, project(cloud_of(points, SENSORS[wraps]), SENSORS[wraps]), labels


@given(st.integers(0, 1000))
def test_projection_follows_the_formula(seed):
    points, image, _ = scene(seed)
    winners = {}
    for index, (x, y, z, _) in enumerate(points.tolist()):
        r = math.hypot(x, y, z)
        if not r > 0:
            assert not image.placed[index]
            continue
        column = min(15, int(16 * (1 - math.atan2(y, x) / math.pi) / 2))
        row = int(np.clip(6 * (3 - math.degrees(math.asin(z / r))) / 28, 0, 5))
        assert image.pixel[index] == row * 16 + column
        winners[row, column] = min(winners.get((row, column), (np.inf, 0)), (r, index))
    assert image.occupied.sum() == len(winners)
    assert all(image.winner[pixel] == index for pixel, (_, index) in winners.items())
    assert not image.features[:, ~image.occupied].any()


def test_a_narrow_view_spreads_over_all_columns_and_may_cross_the_back():
    for left, right in ((60, -60), (240, 120)):
        view = (f"dataset.sensor.fov_left={left}", f"dataset.sensor.fov_right={right}")
        sensor = kitti(SMALL, *view, "dataset.sensor.wrap=true").sensor
        angles = np.radians([left - 1, left - 61, right + 1, left + 5, right - 5])
        image = project(cloud_of([(np.cos(a), np.sin(a), 0, 0) for a in angles], sensor), sensor)
        assert image.pixel.tolist() == [0, 8, 15, 96, 96]
        assert not image.wraps


def test_rows_from_rings():
    sensor = kitti(SMALL, "dataset.sensor.rows=ring", "dataset.sensor.rings=[5,3,1,0,2,4]").sensor
    xyz = np.array([(1.0, 0, 0)] * 3)
    assert to_cloud(Scan(xyz, ring=np.array([5, 0, 4])), sensor, "x").rows.tolist() == [0, 3, 5]
    with pytest.raises(UserError, match="field 'ring'"):
        to_cloud(Scan(xyz, ring=np.array([5, 9, 4])), sensor, "x")


def test_unfolding_finds_the_simulated_beams_and_refuses_another_order():
    scan, sensor = street_scan(1, columns=256), kitti("dataset.sensor.rows=unfold").sensor
    pitch = np.degrees(np.arcsin(scan.xyz[:, 2] / np.linalg.norm(scan.xyz, axis=1)))
    beams = np.round((2.78 - pitch) / (27.56 / 63))
    np.testing.assert_array_equal(to_cloud(scan, sensor, "x").rows, beams)
    with pytest.raises(UserError, match="not in KITTI's"):
        to_cloud(Scan(np.random.default_rng(0).permutation(scan.xyz)), sensor, "x")


@pytest.mark.parametrize("limit", ["max_range=6", "min_range=6"])
def test_a_beam_beyond_the_range_limits_keeps_its_row(limit):
    scan, unfolded = street_scan(1, columns=256), "dataset.sensor.rows=unfold"
    whole = to_cloud(scan, kitti(unfolded).sensor, "x")
    limited = to_cloud(scan, kitti(unfolded, f"dataset.sensor.{limit}").sensor, "x")
    behind = limited.valid & (limited.points[0] < 0)
    assert len(limited.rows[behind].unique()) < 64
    np.testing.assert_array_equal(limited.rows, whole.rows)


def test_fillers_that_the_range_limits_keep_out_do_not_move_a_row():
    xyz = street_scan(1, columns=256).xyz
    sensor = kitti("dataset.sensor={rows: unfold, min_range: 0.5}").sensor
    wanted = to_cloud(Scan(xyz), sensor, "x").rows
    xyz[5::20] = 0.1, 0, 0
    cloud = to_cloud(Scan(xyz), sensor, "x")
    np.testing.assert_array_equal(cloud.rows[cloud.valid], wanted[cloud.valid])


def test_unfolding_hides_fewer_real_points(shared, values):
    points = read_points(shared / "data/kitti/sequences/08/velodyne/000000.bin")
    sensor = kitti("dataset.sensor.rows=unfold").sensor.at_width(2048)
    cloud = cloud_of(points, sensor)
    assert len(cloud.rows.unique()) == 64
    by_angle = values["projection"]["2048"]["filled_pixels"]
    assert project(cloud, sensor).occupied.sum() > 1.1 * by_angle


def test_mount_rotates_then_translates():
    mount = "dataset.sensor.mount={rotation: [90, 0, 90], translation: [0, 0, 1]}"
    cloud = cloud_of(
        [(1, 2, 3, 10), (0, 0, 0, 10)], kitti(mount, "dataset.sensor.intensity_scale=0.1").sensor
    )
    assert cloud.points[:, 0].tolist() == pytest.approx([3, 1, 3, 1])
    assert cloud.valid.tolist() == [True, False]
    np.testing.assert_allclose(rotation(0, 90, 0) @ [1, 0, 0], [0, 0, -1], atol=1e-12)


@pytest.mark.parametrize("shape", ["box", "cylinder", "ellipsoid"])
def test_ray_caster(shape):
    rays = np.array([(1.0, 0, 0), (-1, 0, 0), (0, 1, 0)])
    solid = Solid(shape, (10, 0, 0), (1, 2, 3), 0, 0, yaw=90)
    assert distances(solid, np.zeros(3), rays).tolist() == pytest.approx([8, np.inf, np.inf])
