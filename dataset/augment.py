"""Changes to one cloud, in 3-D before projection."""

import math
from dataclasses import replace

import numpy as np
import torch

from rangeseg.config.arch import Augment
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.cloud import Cloud, norm, rotation, transform
from rangeseg.dataset.projection import pixels_of

SHIFT_LOW, SHIFT_HIGH = (-5, -3, -1), (5, 3, 0)


def mirror_matrix(sensor: Sensor) -> np.ndarray:
    """The reflection that maps the field of view onto itself."""
    return rotation(0, 0, sensor.fov_left + sensor.fov_right) @ np.diag([1.0, -1, 1])


def augment(cloud: Cloud, keys: Augment, sensor: Sensor, random: np.random.Generator) -> Cloud:
    if random.random() >= keys.probability:
        return cloud
    count = len(cloud.valid)
    valid = cloud.valid
    if keys.drop:
        limit = int(random.uniform(0, keys.drop) * 65536)
        valid = valid & torch.from_numpy(random.integers(0, 65536, count, np.uint16) >= limit)
    if keys.beam_drop:
        size = sensor.img_prop
        beams = pixels_of(cloud, norm(cloud.points), sensor) // size.width
        kept = random.random(size.height + 1) >= random.uniform(0, keys.beam_drop)
        valid = valid & torch.from_numpy(kept)[beams]

    matrix, shift = np.eye(3), np.zeros(3)
    if random.random() < keys.mirror:
        matrix = mirror_matrix(sensor)
    if random.random() < keys.shift:
        shift = random.uniform(SHIFT_LOW, SHIFT_HIGH) * keys.shift_scale
    if random.random() < keys.rotate:
        # A quarter turn would carry a narrow view's points out of the image.
        turn = rotation(0, 0, random.normal(0, 90 if sensor.full_circle else sensor.span / 20))
        matrix, shift = turn @ matrix, turn @ shift
    if keys.scale:
        matrix = matrix * math.exp(random.uniform(-keys.scale, keys.scale))
    points = transform(cloud.points, matrix, shift)
    if keys.jitter:
        noise = random.standard_normal((3, count), np.float32).clip(-3, 3) * keys.jitter
        points[:3] += torch.from_numpy(noise)
    return replace(cloud, points=points, valid=valid)
