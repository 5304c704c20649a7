"""The faults of worn sensors and of bad weather, which training gives its scans.

Each moves points along their rays, weakens them or loses them, so every point keeps its pixel.
"""

import math
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from rangeseg.config.sensor import Sensor
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.image.cloud import ORIGIN, Cloud, norm
from rangeseg.dataset.image.rows import rows_by_angle

MAX_NOISE = 0.05  # metres
# The least and the most share of the returns that lie behind their surface, or in the air.
GHOSTS, PARTICLES = (0.0005, 0.02), (0.002, 0.06)
# Fog halves the intensity within so many metres, and the number of returns within twice as many.
HALVING_METRES = (12, 80)
# So many of the classes are dark, and keep at least this share of their returns and intensity.
DARK_CLASSES, DARKEST = 0.4, 0.15
MAX_DEAD_BEAMS, MAX_GAIN = 0.4, 3
# Drawing a number for each point takes as long as all the rest, so they come from two tables.
TABLE_SIZE = 2**18


@cache
def _table(distribution: str, size: int) -> np.ndarray:
    return getattr(np.random.default_rng(0), distribution)(size, np.float32)


def _draw(distribution: str, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `count` numbers of one of the generator's distributions, which must not be changed."""
    start = rng.integers(TABLE_SIZE)
    return _table(distribution, TABLE_SIZE * (2 + count // TABLE_SIZE))[start : start + count]


def _log_uniform(low: float, high: float, rng: np.random.Generator) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def with_faults(
    cloud: Cloud, chance: float, sensor: Sensor, known: ClassMap, rng: np.random.Generator
) -> Cloud:
    """Return a labelled cloud that has each fault with that `chance`. False returns are void."""
    faults = rng.random(7) < chance
    count = len(cloud.valid)
    if not (count and faults.any()):
        return cloud
    noise, ghosts, particles, fog, dark, dead_beams, gain = faults
    distance = norm(cloud.points).clamp_(min=ORIGIN)
    points, classes, ranges = cloud.points.numpy().copy(), cloud.truth.numpy(), distance.numpy()
    valid, intensity = cloud.valid.numpy(), points[3]

    if dark:
        # The last entry serves the mark of a pasted object's lost returns, which is negative.
        is_dark = rng.random(known.count + 2) < DARK_CLASSES
        kept, dimmed = np.where(is_dark, rng.uniform(DARKEST, 1, (2, len(is_dark))), 1).astype("f4")
        valid = valid & (_draw("random", count, rng) < kept.take(classes))
        intensity *= dimmed.take(classes)
    if fog:
        left = np.exp2(ranges * (-0.5 / _log_uniform(*HALVING_METRES, rng)))
        valid = valid & (_draw("random", count, rng) < left)
        intensity *= left * left
    if dead_beams:
        rows = cloud.rows
        rows = rows_by_angle(cloud.points[2], distance, sensor) if rows is None else rows
        is_alive = rng.random(sensor.img_prop.height) >= rng.uniform(0, MAX_DEAD_BEAMS)
        valid = valid & is_alive.take(rows.numpy().astype(np.intp), mode="clip")
    if gain:
        intensity *= _log_uniform(1 / MAX_GAIN, MAX_GAIN, rng)
    if noise:
        errors = _draw("standard_normal", count, rng) * rng.uniform(0, MAX_NOISE)
        points[:3] *= (errors / ranges + 1).clip(0.5, 1.5)

    classes = classes.copy()
    if ghosts:
        chosen = rng.integers(count, size=int(count * _log_uniform(*GHOSTS, rng)))
        points[:3, chosen] *= 1 + rng.exponential(0.7, len(chosen))
        classes[chosen] = known.void
    if particles:
        chosen = rng.integers(count, size=int(count * _log_uniform(*PARTICLES, rng)))
        nearer = rng.lognormal(rng.uniform(0.5, 2), 0.6, len(chosen)) / ranges[chosen]
        chosen, nearer = chosen[nearer < 1], nearer[nearer < 1]
        points[:3, chosen] *= nearer
        intensity[chosen] *= rng.random()
        classes[chosen] = known.void
    as_tensor = torch.from_numpy
    return replace(
        cloud, points=as_tensor(points), valid=as_tensor(valid), classes=as_tensor(classes)
    )
