"""One cloud from two: PolarMix (Xiao et al. 2022) and LaserMix (Kong et al. 2023)."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rangeseg.common.errors import UserError, suggest
from rangeseg.config.arch import Augment
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.cloud import Cloud, norm, rotation, transform
from rangeseg.dataset.projection import azimuth, pixels_of

# Without `paste_classes`, a class is rare below this share of the points.
RARE = 0.02


def pasted_classes(config: Augment, classes: ClassMap) -> Tensor:
    """A mask (C,) of the classes that `polar_paste` copies."""
    for name in config.paste_classes:
        if name not in classes.names:
            hint = suggest(name, classes.names)
            raise UserError(f"train.augment.paste_classes: '{name}' is no class. {hint}")
    if config.paste_classes:
        return torch.from_numpy(np.isin(classes.names, config.paste_classes))
    return torch.from_numpy(~classes.ignored & (classes.shares < RARE))


def _swap(cloud: Cloud, other: Cloud, region: Callable[[Cloud], Tensor]) -> Cloud:
    return cloud.select(~region(cloud)).join(other.select(region(other)))


def swap_sector(cloud: Cloud, other: Cloud, sensor: Sensor, rng: np.random.Generator) -> Cloud:
    """Half of the view, starting anywhere, comes from `other`."""
    span = math.radians(sensor.span)
    start = rng.uniform(0, span)

    def sector(part: Cloud) -> Tensor:
        turned = (math.radians(sensor.fov_left) - azimuth(*part.points[:2])) % math.tau
        return (turned - start) % span < span / 2

    return _swap(cloud, other, sector)


def band_mask(height: int, rng: np.random.Generator) -> Tensor:
    """The rows (H + 1,) in every second of three to six bands. The last serves unplaced points."""
    bands, parity = int(rng.integers(3, 7)), int(rng.integers(2))
    return torch.arange(height + 1) * bands // height % 2 == parity


def swap_bands(cloud: Cloud, other: Cloud, sensor: Sensor, rng: np.random.Generator) -> Cloud:
    """Every second band of inclination comes from `other`."""
    size = sensor.img_prop
    swapped = band_mask(size.height, rng)

    def alternate(part: Cloud) -> Tensor:
        return swapped[pixels_of(part, norm(part.points), sensor) // size.width]

    return _swap(cloud, other, alternate)


def paste(
    cloud: Cloud, other: Cloud, rare: Tensor, sensor: Sensor, rng: np.random.Generator
) -> Cloud:
    """Add the rare classes of `other` in three copies, turned about the sensor."""
    assert other.classes is not None
    objects = other.select(F.pad(rare, (0, 1))[other.classes.long()] & other.valid)
    angles = (np.arange(3) + rng.random(3) - 1.5) * sensor.span / 3
    turned = [transform(objects.points, rotation(0, 0, angle), np.zeros(3)) for angle in angles]
    return cloud.join(*(replace(objects, points=points) for points in turned))


def mix(
    cloud: Cloud,
    draw: Callable[[], Cloud],
    config: Augment,
    rare: Tensor,
    sensor: Sensor,
    rng: np.random.Generator,
) -> Cloud:
    """`draw` gives another training scan; it is called once at most."""
    other = cache(draw)
    if rng.random() < config.polar_swap:
        cloud = swap_sector(cloud, other(), sensor, rng)
    if rng.random() < config.laser_mix:
        cloud = swap_bands(cloud, other(), sensor, rng)
    if rng.random() < config.polar_paste:
        cloud = paste(cloud, other(), rare, sensor, rng)
    return cloud
