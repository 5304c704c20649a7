"""Pastes objects of the rare classes into the training scans, each at a new range.

A few scans show a class at a few ranges only, and the network takes the range for part of it. So
the objects are cut out of the training scans beforehand. One that is pasted stands on the ground,
gets a point for each pixel that it covers there, and hides what lies behind it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rangeseg.config.arch import Augment
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.image.cloud import Cloud, norm
from rangeseg.dataset.image.projection import with_places
from rangeseg.dataset.image.rows import row_elevations
from rangeseg.dataset.sampling.cutouts import (
    NO_RETURN,
    Cutouts,
    ground_sample,
    levelled,
    moved,
    part_of,
    pixels_in,
)

# Without `paste_classes`, the classes below this share of the points are searched for objects.
RARE = 0.05
# A class with fewer objects than this is pasted less often, or they would be learnt by heart.
ENOUGH_OBJECTS = 30
# Below this share of all objects' points, a class is pasted no more often for being rarer.
RAREST = 0.03
# An object's new range is between these multiples of the one at which it was seen.
NEAREST, FURTHEST = 0.25, 3
# Of all objects' ranges, these quantiles bound the new ones.
RANGE_QUANTILES = (0.02, 0.8)
# In radians. The side that the sensor has not seen must stay behind.
MAX_TURN = 0.1
MAX_GROWTH = 0.05


class Placed(NamedTuple):
    """An object at its new place, before the sensor has looked at it."""

    points: np.ndarray  # (4 + F, n), with z upright
    classes: np.ndarray  # (n,)
    margin: float  # a beam meets the points within this share of the gap to the next beam
    noise: float  # to be added to its ranges, as a share of them


class ObjectBank:
    """The objects that have been cut out of the training scans, ready to be pasted."""

    def __init__(self, objects: Cutouts) -> None:
        self.objects = objects
        if not self.objects:
            return
        self._classes = sorted(self.objects)
        counts = np.array([min(len(self.objects[c]), ENOUGH_OBJECTS) for c in self._classes])
        # The rarest classes come most often. They gain most, and hide least of the common ones.
        points = np.array([sum(len(o) for o in self.objects[c]) for c in self._classes])
        self._chances = counts / np.sqrt(points + RAREST * points.sum())
        self._ranges = {
            c: np.array([o.range for o in cutouts]) for c, cutouts in self.objects.items()
        }
        self._sizes = {c: np.sqrt([len(o) for o in cutouts]) for c, cutouts in self.objects.items()}
        every = [cutout for cutouts in self.objects.values() for cutout in cutouts]
        self._bounds = np.quantile([cutout.range for cutout in every], RANGE_QUANTILES)
        self._ground = float(np.median([cutout.ground for cutout in every]))

    def classes(self, count: int) -> np.ndarray:
        """Return a mask (count,) of the classes of which there are objects to paste."""
        return np.isin(range(count), list(self.objects))

    def pasted(
        self,
        cloud: Cloud,
        sectors: np.ndarray,
        config: Augment,
        sensor: Sensor,
        rng: np.random.Generator,
    ) -> Cloud:
        """Return `cloud` with objects pasted into each of its sectors, whose columns are (S, w)."""
        if not (self.objects and len(sectors)):
            return cloud
        spots, columns = self._ground_spots(cloud, sensor)
        width, placed = sensor.img_prop.width, []
        for sector in sectors:
            is_inside = np.zeros(width, bool)
            is_inside[sector] = True
            inside = spots[:, is_inside[columns]]
            # `objects` is for a quarter turn. Chance decides on what is left over.
            count = int(config.objects * len(sector) / width * sensor.span / 90 + rng.random())
            placed += [self._placed(inside, rng) for _ in range(count if inside.size else 0)]
        if not any(placed):
            return cloud
        seen = _as_seen(list(filter(None, placed)), sensor, config.drop, rng)

        def joined(name: str) -> Tensor | None:
            if getattr(cloud, name) is None:
                return None
            return torch.cat([getattr(part, name) for part in (cloud, seen)], -1)

        names = ("points", "valid", "rows", "columns", "classes")
        return Cloud(**{name: joined(name) for name in names})  # type: ignore[arg-type]

    def _ground_spots(self, cloud: Cloud, sensor: Sensor) -> tuple[np.ndarray, np.ndarray]:
        """Return ground points (3, n) on which objects may stand, and their image columns (n,)."""
        part = part_of(cloud, ground_sample(cloud))
        x, y, z = xyz = levelled(part.points.numpy(), sensor)[:3]
        rows, columns = np.divmod(pixels_in(part, sensor), sensor.img_prop.width)
        low = np.abs(z - self._ground) < 0.25 + 0.03 * np.sqrt(x * x + y * y)
        low &= rows < sensor.img_prop.height
        return xyz[:, low], columns[low]

    def _placed(self, spots: np.ndarray, rng: np.random.Generator) -> Placed | None:
        """Return a random object, moved onto one of the ground `spots` (3, n), if any fits."""
        index = self._classes[_drawn(self._chances, rng)]
        nearest, furthest = self._bounds
        wanted = nearest * (furthest / nearest) ** rng.random()
        ranges = np.hypot(spots[0], spots[1])
        # The lowest of a few is least likely to be the foot of a wall or a car.
        misfit = np.abs(ranges / wanted - 1) + 0.15 * rng.random(len(ranges))
        few = misfit.argpartition(min(3, len(misfit) - 1))[:3]
        x, y, z = spots[:, few[spots[2, few].argmin()]].tolist()

        factors = math.hypot(x, y) / self._ranges[index]
        # An object that comes nearer has less detail than a real one would.
        weights = self._sizes[index] * np.minimum(factors, 1) ** 2
        weights *= (factors > NEAREST) & (factors < FURTHEST)
        if not weights.any():
            return None
        chosen = _drawn(weights, rng)
        cutout, factor = self.objects[index][chosen], float(factors[chosen])

        angle = math.atan2(y, x) + rng.uniform(-MAX_TURN, MAX_TURN)
        size, side = math.exp(rng.uniform(-MAX_GROWTH, MAX_GROWTH)), -1 if rng.random() < 0.5 else 1
        points, classes = cutout.finer(factor)
        points = moved(points, angle, size, side, (x, y, z))
        if np.abs(points[:2]).max(0).min() < nearest / 2.5:
            return None  # it would reach into the vehicle
        # Points between two measured ones are smoother than any that the sensor measures.
        noise = cutout.noise / math.hypot(x, y) if factor < 1 else 0
        return Placed(points, classes, min(0.55, 0.05 + 0.6 / factor), noise)


def _drawn(weights: np.ndarray, rng: np.random.Generator) -> int:
    """Draw an index in proportion to its weight. `rng.choice` takes several times as long."""
    sums = weights.cumsum()
    return int(sums.searchsorted(rng.random() * sums[-1], "right"))


def _as_seen(
    objects: Sequence[Placed], sensor: Sensor, drop: float, rng: np.random.Generator
) -> Cloud:
    """Resample pasted objects as the sensor would see them: one point for each pixel.

    Each also loses up to the share `drop` of its points, as the scan may.
    """
    points, classes, margins, noises = zip(*objects, strict=True)
    owners = np.arange(len(objects)).repeat(list(map(len, classes)))
    every = levelled(np.hstack(points), sensor, back=True)
    met, on_beams, rows = _on_beams(every, np.array(margins, np.float32)[owners], sensor)

    distance = norm(on_beams)
    valid = (distance >= sensor.min_range) & (distance <= sensor.max_range)
    cloud = Cloud(on_beams, valid, rows, torch.from_numpy(np.hstack(classes)[met]))
    cloud, owners = with_places(cloud, distance, sensor), owners[met]
    per_image = sensor.img_prop.height * sensor.img_prop.width + 1
    kept = _one_in_each(pixels_in(cloud, sensor) + owners * per_image)
    cloud, owners = part_of(cloud, kept), owners[kept]

    noise = rng.standard_normal(len(kept), np.float32) * np.array(noises, np.float32)[owners]
    cloud.points.numpy()[:3] *= 1 + noise
    is_lost = rng.random(len(kept)) < rng.uniform(0, drop, len(objects))[owners]
    cloud.truth.numpy()[is_lost] = NO_RETURN
    return cloud


def _on_beams(
    points: np.ndarray, margin: np.ndarray, sensor: Sensor
) -> tuple[np.ndarray, Tensor, Tensor]:
    """Snap points (4 + F, n) onto the nearest beam, if within `margin` (n,) of the beams' spacing.

    Return the indices (m,) of those points, their new values (4 + F, m), and their rows (m,).
    """
    slopes = np.tan(np.radians(row_elevations(sensor), dtype=np.float32))
    level = np.sqrt(points[0] * points[0] + points[1] * points[1])
    slope = points[2] / level
    rows = np.searchsorted(-(slopes[:-1] + slopes[1:]) / 2, -slope)
    met = np.flatnonzero(np.abs(slope - slopes[rows]) < margin * np.abs(np.gradient(slopes))[rows])
    points, rows = points.take(met, 1), rows[met]
    points[2] = level[met] * slopes[rows]
    return met, torch.from_numpy(points), torch.from_numpy(rows).float()


def _one_in_each(pixels: np.ndarray) -> np.ndarray:
    """Return the indices of one point for each of the points' `pixels` (n,)."""
    order = np.arange(len(pixels), dtype=np.int32)
    last = np.empty(pixels.max(initial=0) + 1, np.int32)
    last[pixels] = order
    return np.flatnonzero(last[pixels] == order)
