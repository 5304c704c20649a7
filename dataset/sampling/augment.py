"""Random changes to the training scans: drawn for each scan, and applied to a whole batch.

The host draws them, so that they are the same on any device. A shift, a turn and jitter take points
into other pixels, and come before the projection. Mirroring and scaling leave every point's
neighbours as they are, and so wait until the sectors are cut, when fewer points are left.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rangeseg.config.arch import Augment
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.image.cloud import Cloud, rotation
from rangeseg.dataset.image.surroundings import levelling_matrix

SHIFT_LOW, SHIFT_HIGH = (-5, -3, -1), (5, 3, 0)


class Draw(NamedTuple):
    """The random changes to one scan of N points."""

    kept_points: np.ndarray | None  # (N,)
    move: np.ndarray  # (3, 4): the turn and the shift
    jitter: np.ndarray | None  # (3, N)
    kept_rows: np.ndarray  # (H,)
    mirrored: bool
    resize: np.ndarray  # (3, 3): the mirroring and the scaling
    intensity: tuple[float, float]  # a factor and an offset


class Changes(NamedTuple):
    """The draws of B scans as tensors. A part is None where no scan can ever have it."""

    move: Tensor | None  # (3, 4, B, 1)
    jitter: Tensor | None  # (3, B, N)
    kept_rows: Tensor | None  # (B, H)
    resize: Tensor  # (3, 3, B, 1)
    intensity: Tensor  # (2, B, 1)


def mirror_matrix(sensor: Sensor) -> np.ndarray:
    """Return the reflection (3, 3) that maps the field of view onto itself."""
    return rotation(0, 0, sensor.fov_left + sensor.fov_right) @ np.diag([1.0, -1, 1])


def _factor(spread: float, rng: np.random.Generator) -> float:
    """Draw a random factor whose logarithm is uniform between -`spread` and `spread`."""
    return math.exp(rng.uniform(-spread, spread)) if spread else 1


def draw_changes(points: int, config: Augment, sensor: Sensor, rng: np.random.Generator) -> Draw:
    """Draw one scan's random augmentation: its dropped points, mirror, scale and so on."""
    kept_points = jitter = None
    kept_rows = np.ones(sensor.img_prop.height, bool)
    if rng.random() >= config.probability:
        return Draw(kept_points, np.eye(3, 4), jitter, kept_rows, False, np.eye(3), (1, 0))

    if config.drop:
        limit = int(rng.uniform(0, config.drop) * 65536)
        kept_points = rng.integers(0, 65536, points, np.uint16) >= limit
    if config.beam_drop:
        kept_rows = rng.random(len(kept_rows)) >= rng.uniform(0, config.beam_drop)

    resize, turn, shift = np.eye(3), np.eye(3), np.zeros(3)
    if mirrored := rng.random() < config.mirror:
        # Its plane is upright, so that the ground stays where a tilted sensor has it.
        level = levelling_matrix(sensor)
        resize = level.T @ mirror_matrix(sensor) @ level
    if rng.random() < config.shift:
        shift = rng.uniform(SHIFT_LOW, SHIFT_HIGH) * config.shift_scale
    if rng.random() < config.rotate:
        # A quarter turn would carry a narrow view's points out of the image.
        turn = rotation(0, 0, rng.normal(0, 90 if sensor.full_circle else sensor.span / 20))
    resize = resize * _factor(config.scale, rng)
    # The shift and the turn are meant for the mirrored and scaled scene, though they come first.
    move = np.linalg.inv(resize) @ turn @ np.column_stack([resize, shift])
    if config.jitter:
        jitter = rng.standard_normal((3, points), np.float32).clip(-3, 3) * config.jitter

    intensity = _factor(config.intensity_scale, rng), 0.0
    if config.intensity_drop and rng.random() < config.intensity_drop:
        intensity = 0, sensor.means.get("intensity", 0)
    return Draw(kept_points, move, jitter, kept_rows, mirrored, resize, intensity)


def as_tensors(draws: Sequence[Draw], config: Augment, points: int) -> Changes:
    """Stack the scans' random augmentations into tensors, padded to that many `points`."""

    def by_scan(name: str) -> Tensor:
        values = np.stack([getattr(draw, name) for draw in draws], -1)
        return torch.tensor(values[..., None], dtype=torch.float32)

    jitter = kept_rows = None
    if config.jitter:
        jitter = torch.zeros(3, len(draws), points)
        for scan, draw in enumerate(draws):
            if draw.jitter is not None:
                # Points that an augmentation has added get the noise of the first ones again.
                jitter[:, scan] = torch.from_numpy(np.resize(draw.jitter.T, (points, 3)).T)
    if config.beam_drop:
        kept_rows = torch.from_numpy(np.stack([draw.kept_rows for draw in draws]))
    move = by_scan("move") if config.moves_points else None
    return Changes(move, jitter, kept_rows, by_scan("resize"), by_scan("intensity"))


def move_points(cloud: Cloud, changes: Changes) -> Cloud:
    """Turn, shift and jitter the points of a batch."""
    if changes.move is None:
        return cloud
    xyz = _multiplied(changes.move, cloud.points).add_(changes.move[:, 3])
    if changes.jitter is not None:
        xyz += changes.jitter
    return replace(cloud, points=torch.cat([xyz, cloud.points[3:]]))


def change_pixels(points: Tensor, changes: Changes) -> Tensor:
    """Mirror and scale the points (4 + F, B, n) that have won a pixel, and their intensities."""
    factor, offset = changes.intensity
    intensity = (points[3:4] * factor).add_(offset)
    return torch.cat([_multiplied(changes.resize, points), intensity, points[4:]])


def _multiplied(matrices: Tensor, points: Tensor) -> Tensor:
    """Multiply each scan's x, y, z (3, B, n) by its own matrix (3, 3 or more, B, 1).

    A matrix product's rounding would depend on the threads, and a GPU may do it in 19 bits.
    """
    x, y, z = (matrices[:, axis] * points[axis] for axis in range(3))
    return x.add_(y).add_(z)
