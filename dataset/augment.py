"""Random changes to one cloud, and the random crop of its image."""

import math
from dataclasses import replace

import numpy as np
import torch

from rangeseg.config.arch import Arch, Augment
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.cloud import Cloud, norm, rotation, transform
from rangeseg.dataset.projection import pixels_of

SHIFT_LOW, SHIFT_HIGH = (-5, -3, -1), (5, 3, 0)


def mirror_matrix(sensor: Sensor) -> np.ndarray:
    """The reflection that maps the field of view onto itself."""
    return rotation(0, 0, sensor.fov_left + sensor.fov_right) @ np.diag([1.0, -1, 1])


def _factor(reach: float, rng: np.random.Generator) -> float:
    """As likely to halve as to double."""
    return math.exp(rng.uniform(-reach, reach))


def augment(cloud: Cloud, config: Augment, sensor: Sensor, rng: np.random.Generator) -> Cloud:
    if rng.random() >= config.probability:
        return cloud
    count = len(cloud.valid)
    valid = cloud.valid
    if config.drop:
        limit = int(rng.uniform(0, config.drop) * 65536)
        valid = valid & torch.from_numpy(rng.integers(0, 65536, count, np.uint16) >= limit)
    if config.beam_drop:
        size = sensor.img_prop
        beams = pixels_of(cloud, norm(cloud.points), sensor) // size.width
        kept = rng.random(size.height + 1) >= rng.uniform(0, config.beam_drop)
        valid = valid & torch.from_numpy(kept)[beams]

    matrix, shift = np.eye(3), np.zeros(3)
    if rng.random() < config.mirror:
        matrix = mirror_matrix(sensor)
    if rng.random() < config.shift:
        shift = rng.uniform(SHIFT_LOW, SHIFT_HIGH) * config.shift_scale
    if rng.random() < config.rotate:
        # A quarter turn would carry a narrow view's points out of the image.
        turn = rotation(0, 0, rng.normal(0, 90 if sensor.full_circle else sensor.span / 20))
        matrix, shift = turn @ matrix, turn @ shift
    if config.scale:
        matrix = matrix * _factor(config.scale, rng)
    points = transform(cloud.points, matrix, shift)
    if config.jitter:
        noise = rng.standard_normal((3, count), np.float32).clip(-3, 3) * config.jitter
        points[:3] += torch.from_numpy(noise)
    if config.intensity_scale:
        points[3] *= _factor(config.intensity_scale, rng)
    if config.intensity_drop and rng.random() < config.intensity_drop:
        points[3] = sensor.means.get("intensity", 0)
    return replace(cloud, points=points, valid=valid)


def crop_columns(arch: Arch, width: int, rng: np.random.Generator) -> np.ndarray:
    """One of the interleaved images of that width, as prediction sees it, and a stretch of that."""
    images = arch.post.interleave
    kept = max(16, round(width * arch.train.crop))
    starts = width - kept + 1
    if arch.dataset.sensor.full_circle and kept != width:
        starts = width  # a crop may cross the seam
    columns = (rng.integers(starts) + np.arange(kept)) % width
    return columns * images + rng.integers(images)
