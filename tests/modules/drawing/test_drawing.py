"""Pictures can be read for a sparse sensor that looks ahead."""

import base64

import cv2
import numpy as np
import pytest

from rangeseg.modules.drawing import views
from rangeseg.modules.drawing.pages import both_views
from tests.helpers import cloud_of, kitti, kitti_classes
from tests.sensors import points_of, rosette


def test_the_views_keep_the_sensors_proportions_and_are_filled():
    keys = "{fov_left: 35, fov_right: -35, fov_up: 9, fov_down: -21, img_prop: {height: 512}}"
    sensor, points = kitti(f"dataset.sensor={keys}").sensor, points_of(rosette(0))
    white = np.full((len(points), 3), 255, np.uint8)
    in_range, from_above = (
        cv2.imdecode(np.frombuffer(base64.b64decode(source.partition(",")[2]), np.uint8), 0)
        for source in both_views(cloud_of(points, sensor), sensor, {"a": white}, 200)["a"]
    )
    assert in_range.shape[0] / in_range.shape[1] == pytest.approx(30 / 70, abs=0.01)
    assert np.mean(in_range > 0) > 0.4 > 8 * len(points) / 512**2
    assert from_above[:100].any() and from_above[150:].any()


@pytest.mark.parametrize(("height", "width"), [(512, 768), (96, 4096)])
def test_a_sheet_shows_a_square_view_as_squares_whatever_its_pixels(height, width):
    view = "fov_left: 35, fov_right: -35, fov_up: 35, fov_down: -35"
    sensor = kitti(
        f"dataset.sensor={{{view}, img_prop: {{height: {height}, width: {width}}}}}"
    ).sensor
    features = np.random.default_rng(0).random((1, height, width)) < 0.05
    white = dict.fromkeys("abcdef", np.repeat(features[0, ..., None], 3, 2).astype(np.uint8) * 255)
    sheet = views.sheet(white, features, sensor, kitti_classes(), np.zeros(1, int))
    assert sheet.shape == (2 * (341 + views.LINE) + views.LINE, 3 * 341, 3)
    assert (sheet == 255).mean() > 0.85
