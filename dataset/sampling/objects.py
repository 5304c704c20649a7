"""Pastes objects of the rare classes into the training scans, each at a new range.

A few scans show a class at a few ranges only, and the network takes the range for part of it. So
the objects are cut out of the training scans beforehand. One that is pasted stands on the ground,
gets a point for each pixel that it covers there, and hides what lies behind it.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from rangeseg.config.arch import Augment
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.geometry import connected, heights_above_ground
from rangeseg.dataset.image.beam_rows import sample_of
from rangeseg.dataset.image.cloud import Cloud, norm
from rangeseg.dataset.image.projection import pixels_of, with_places
from rangeseg.dataset.image.rows import row_elevations
from rangeseg.dataset.image.surroundings import levelling_matrix

# Without `paste_classes`, the classes below this share of the points are searched for objects.
RARE = 0.05
# Points of one class are one object if boxes of this size round them touch. Beams lie far apart.
BOX = np.array([[0.45], [0.45], [2]], np.float32)
MIN_POINTS = 10
# An object stands if it reaches down to the first height above the ground, and up to the second.
FOOT, TOP = 0.7, 0.4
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
# In pixels. A wider gap in an object is a window, and not for want of rays.
MAX_HOLE = 4
GROUND_SAMPLE = 4096


@dataclass(frozen=True)
class Cutout:
    """An object's n points. x points away from the sensor, and the origin is on the ground."""

    points: np.ndarray  # (4 + F, n), as in `Cloud`
    beside: np.ndarray  # (n,): the point in the next column, or the point itself
    below: np.ndarray  # (n,): likewise in the next row
    range: float  # on the level
    ground: float  # the z of the ground below it
    stands: bool  # unlike a sign or a patch of the ground
    fill: float  # the share of its pixels that hold a point, which is low in a sparse image

    def surplus(self, factor: float) -> float:
        """Return the share of its pixels that would be too many, at `factor` times the range."""
        return 1 - self.fill / (1 - (1 - self.fill) ** max(1, factor**2))

    def finer(self, factor: float) -> np.ndarray:
        """Return enough points (4 + F, more) to fill the pixels at `factor` times the range."""
        points, xyz = self.points, self.points[:3]
        rows, columns = math.ceil(1.5 / factor), math.ceil(1.1 / factor)
        finer = np.empty((len(points), rows, columns, points.shape[1]), np.float32)
        finer[:] = points[:, None, None]
        for others, count, shape in (
            (self.below, rows, (-1, 1, 1)),
            (self.beside, columns, (-1, 1)),
        ):
            if count > 1:
                shares = (np.arange(count, dtype=np.float32) / count).reshape(shape)
                finer[:3] += (xyz.take(others, 1) - xyz)[:, None, None] * shares
        return finer.reshape(len(points), -1)


def _levelled(points: np.ndarray, sensor: Sensor, *, back: bool = False) -> np.ndarray:
    """Turn points (4 + F, n) so that z is upright, or back into the sensor's frame."""
    if not any(sensor.up[:2]):
        return points
    matrix = levelling_matrix(sensor).astype(np.float32)
    return np.vstack([np.einsum("ij,jn->in", matrix.T if back else matrix, points[:3]), points[3:]])


def _part(cloud: Cloud, chosen: np.ndarray) -> Cloud:
    """Return the cloud of the `chosen` points (n,)."""
    parts = {
        name: torch.from_numpy(values.numpy().take(chosen, -1))
        for name, values in vars(cloud).items()
        if isinstance(values, Tensor)
    }
    return replace(cloud, **parts)  # type: ignore[arg-type]


def _pixels(cloud: Cloud, sensor: Sensor) -> np.ndarray:
    return pixels_of(cloud, norm(cloud.points), sensor).numpy()


def _evenly(cloud: Cloud) -> np.ndarray:
    return sample_of(cloud.valid.numpy(), GROUND_SAMPLE)


def cutouts(cloud: Cloud, wanted: np.ndarray, sensor: Sensor) -> list[tuple[int, Cutout]]:
    """Return a scan's objects with their classes. `wanted` (C + 1,) masks the classes."""
    rare = np.flatnonzero(wanted[cloud.truth.numpy()] & cloud.valid.numpy())
    if len(rare) < MIN_POINTS:
        return []
    part = _part(cloud, np.append(rare, _evenly(cloud)))
    points, pixels = _levelled(part.points.numpy(), sensor), _pixels(part, sensor)
    heights, classes = heights_above_ground(points[:3]), part.truth.numpy()[: len(rare)]
    in_view = pixels[: len(rare)] < sensor.img_prop.height * sensor.img_prop.width

    found = []
    for index in np.unique(classes).tolist():
        own = np.flatnonzero((classes == index) & in_view)
        own = own[np.unique(pixels[own], return_index=True)[1]]  # one for each pixel, in order
        cluster = connected(points[:3, own] / BOX)
        for number in np.flatnonzero(np.bincount(cluster) >= MIN_POINTS):
            kept = own[cluster == number]
            found.append((index, _cutout(points[:, kept], pixels[kept], heights[kept], sensor)))
    return found


def _cutout(points: np.ndarray, pixels: np.ndarray, heights: np.ndarray, sensor: Sensor) -> Cutout:
    """Make an object of its points (4 + F, n), their rising `pixels` and their `heights`."""
    x, y = points[:2].mean(1).tolist()
    distance = max(math.hypot(x, y), 1e-3)
    ground = float(np.sort(points[2] - heights)[len(heights) // 5])

    def neighbours(step: int) -> np.ndarray:
        others = np.searchsorted(pixels, pixels + step).clip(max=len(pixels) - 1)
        gaps = np.linalg.norm(points[:3, others] - points[:3], axis=0)
        on_one_surface = (pixels[others] == pixels + step) & (gaps < 0.3 + 0.05 * distance)
        return np.where(on_one_surface, others, np.arange(len(pixels))).astype(np.int32)

    beside, below = neighbours(1), neighbours(sensor.img_prop.width)
    own = _moved(points, -math.atan2(y, x), 1, 1, (-distance, 0, -ground))
    stands = heights.min() < FOOT and heights.max() > TOP
    gaps = np.diff(pixels, prepend=pixels[0] - 1)
    fill = 1 / gaps[gaps <= MAX_HOLE + 1].mean()
    return Cutout(own, beside, below, distance, ground, stands, float(fill))


def _moved(
    points: np.ndarray, angle: float, size: float, side: int, shift: Iterable[float]
) -> np.ndarray:
    """Mirror points (4 + F, n) if `side` is -1, then scale them, turn them about z, and shift."""
    cosine, sine = math.cos(angle) * size, math.sin(angle) * size
    (x, y, z), (ahead, left, up) = points[:3], shift
    moved = points.copy()
    moved[0] = x * cosine - y * (sine * side) + ahead
    moved[1] = x * sine + y * (cosine * side) + left
    moved[2] = z * size + up
    return moved


class ObjectBank:
    """The standing objects of some scans, of each class whose points mostly belong to such."""

    def __init__(self, found: Iterable[tuple[int, Cutout]]) -> None:
        standing: dict[int, list[Cutout]] = defaultdict(list)
        surplus: Counter[int] = Counter()  # of the standing objects' points over the others'
        for index, cutout in found:
            surplus[index] += len(cutout.below) * (1 if cutout.stands else -1)
            if cutout.stands:
                standing[index].append(cutout)
        self.objects = {index: own for index, own in standing.items() if surplus[index] > 0}
        if not self.objects:
            return
        self._classes = sorted(self.objects)
        counts = np.array([min(len(self.objects[c]), ENOUGH_OBJECTS) for c in self._classes])
        # The rarest classes come most often. They gain most, and hide least of the common ones.
        points = np.array([sum(len(o.below) for o in self.objects[c]) for c in self._classes])
        chances = counts / np.sqrt(points + RAREST * points.sum())
        self._chances = chances / chances.sum()
        self._ranges = {c: np.array([o.range for o in own]) for c, own in self.objects.items()}
        self._sizes = {c: np.sqrt([len(o.below) for o in own]) for c, own in self.objects.items()}
        every = [cutout for own in self.objects.values() for cutout in own]
        self._bounds = np.quantile([cutout.range for cutout in every], RANGE_QUANTILES)
        self._ground = float(np.median([cutout.ground for cutout in every]))

    def classes(self, count: int) -> np.ndarray:
        """Return a mask (count,) of the classes that have objects here."""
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
        if not self.objects:
            return cloud
        spots, columns = self._free_ground(cloud, sensor)
        parts = [cloud]
        for sector in sectors:
            is_inside = np.zeros(sensor.img_prop.width, bool)
            is_inside[sector] = True
            inside = spots[:, is_inside[columns]]
            # `objects` is for a quarter turn. Chance decides on what is left over.
            count = int(
                config.objects * len(sector) * sensor.span / len(is_inside) / 90 + rng.random()
            )
            for _ in range(count if inside.size else 0):
                # An object loses as many of its points as the scan may, or that would give it away.
                if part := self._one_object(inside, sensor, rng.uniform(0, config.drop), rng):
                    parts.append(part)

        def joined(name: str) -> Tensor | None:
            if getattr(cloud, name) is None:
                return None
            return torch.cat([getattr(part, name) for part in parts], -1)

        names = ("points", "valid", "rows", "columns", "classes")
        return Cloud(**{name: joined(name) for name in names})  # type: ignore[arg-type]

    def _free_ground(self, cloud: Cloud, sensor: Sensor) -> tuple[np.ndarray, np.ndarray]:
        """Return some points (3, n) that lie about as low as the ground, and their columns."""
        part = _part(cloud, _evenly(cloud))
        x, y, z = xyz = _levelled(part.points.numpy(), sensor)[:3]
        rows, columns = np.divmod(_pixels(part, sensor), sensor.img_prop.width)
        low = np.abs(z - self._ground) < 0.25 + 0.03 * np.sqrt(x * x + y * y)
        low &= rows < sensor.img_prop.height
        return xyz[:, low], columns[low]

    def _one_object(
        self, spots: np.ndarray, sensor: Sensor, drop: float, rng: np.random.Generator
    ) -> Cloud | None:
        """Draw a class, a range, and an object for it. Stand that on one of the `spots` (3, n)."""
        index = self._classes[rng.choice(len(self._classes), p=self._chances)]
        wanted = math.exp(rng.uniform(*np.log(self._bounds)))
        ranges = np.linalg.norm(spots[:2], axis=0)
        # The lowest of a few is least likely to be the foot of a wall or a car.
        misfit = np.abs(ranges / wanted - 1) + 0.15 * rng.random(len(ranges))
        few = np.argpartition(misfit, min(3, len(misfit) - 1))[:3]
        spot = few[spots[2, few].argmin()]
        factors = ranges[spot] / self._ranges[index]
        # An object that comes nearer has less detail than a real one would.
        weights = self._sizes[index] * np.minimum(factors, 1) ** 2
        weights *= (factors > NEAREST) & (factors < FURTHEST)
        if not weights.any():
            return None
        chosen = rng.choice(len(weights), p=weights / weights.sum())

        factor, (x, y, z) = factors[chosen], spots[:, spot].tolist()
        angle = math.atan2(y, x) + rng.uniform(-MAX_TURN, MAX_TURN)
        size, side = math.exp(rng.uniform(-MAX_GROWTH, MAX_GROWTH)), 2 * int(rng.integers(2)) - 1
        cutout = self.objects[index][chosen]
        points = _moved(cutout.finer(factor), angle, size, side, (x, y, z))
        if np.abs(points[:2]).max(0).min() < self._bounds[0] / 2.5:
            return None  # it would reach into the vehicle
        seen = _as_seen(
            _levelled(points, sensor, back=True), min(0.55, 0.05 + 0.6 / factor), sensor
        )
        kept = torch.from_numpy(
            rng.random(len(seen.valid)) < (1 - drop) * (1 - cutout.surplus(factor))
        )
        classes = torch.full(kept.shape, index, dtype=torch.int16)
        return replace(seen, valid=seen.valid & kept, classes=classes)


def _as_seen(points: np.ndarray, reach: float, sensor: Sensor) -> Cloud:
    """Return what the sensor sees of points (4 + F, n): one for each pixel, on its row's beam.

    A beam meets the points that are within `reach` times the gap between two beams.
    """
    slopes = np.tan(np.radians(row_elevations(sensor), dtype=np.float32))
    level = np.sqrt(points[0] * points[0] + points[1] * points[1])
    own = points[2] / level
    rows = np.searchsorted(-(slopes[:-1] + slopes[1:]) / 2, -own)
    met = np.flatnonzero(np.abs(own - slopes[rows]) < reach * np.abs(np.gradient(slopes))[rows])
    points, rows = points.take(met, 1), rows[met]
    points[2] = level[met] * slopes[rows]

    tensor = torch.from_numpy(points)
    distance = norm(tensor)
    valid = (distance >= sensor.min_range) & (distance <= sensor.max_range)
    cloud = with_places(Cloud(tensor, valid, torch.from_numpy(rows).float()), distance, sensor)
    return _part(cloud, _one_in_each(_pixels(cloud, sensor)))


def _one_in_each(pixels: np.ndarray) -> np.ndarray:
    """Return the indices of one point for each of the points' `pixels` (n,)."""
    order = np.arange(len(pixels))
    last = np.empty(pixels.max(initial=0) + 1, np.intp)
    last[pixels] = order
    return np.flatnonzero(last[pixels] == order)
