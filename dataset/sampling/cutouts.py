"""Cuts the objects of some classes out of a scan, for objects.py to paste.

The labels have no instance ids, so an object is a cluster of one class's points.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rangeseg.config.sensor import Sensor
from rangeseg.dataset.geometry import connected, heights_above_ground
from rangeseg.dataset.image.beam_rows import sample_of
from rangeseg.dataset.image.cloud import Cloud, norm, transform
from rangeseg.dataset.image.projection import pixels_of
from rangeseg.dataset.image.rows import row_elevations
from rangeseg.dataset.image.surroundings import levelling_matrix

# In the place of a class, this marks a ray that meets an object and does not return. Such a point
# hides what lies behind it, and leaves its pixel empty.
NO_RETURN = -1
# Points of one class are one object if boxes of this size round them touch. Beams lie far apart.
BOX = np.array([[0.45], [0.45], [2]], np.float32)
MIN_POINTS = 10
# An object stands if it reaches down to the first height above the ground, and up to the second.
FOOT, TOP = 0.7, 0.4
# One that does not is carried by a standing one whose middle is this near, as a sign by its pole.
CARRIED_WITHIN = 0.6
GROUND_SAMPLE = 4096
# In metres. A rougher object is so by its shape, and not by the sensor's noise.
MAX_NOISE = 0.02


@dataclass(frozen=True)
class Cutout:
    """A standing object's n points. x points away from the sensor, and z = 0 is the ground."""

    points: np.ndarray  # (4 + F, n), as in `Cloud`
    classes: np.ndarray  # (n,), or `NO_RETURN`
    beside: np.ndarray  # (n,): the next column's point on the same surface, or the point itself
    below: np.ndarray  # (n,): likewise in the next row
    pixel: tuple[float, float]  # a pixel's width and height there, in metres
    noise: float  # of its ranges, in metres
    range: float  # on the level
    ground: float  # the z of the ground below it

    def __len__(self) -> int:
        return len(self.classes)

    def finer(self, factor: float) -> tuple[np.ndarray, np.ndarray]:
        """Upsample the object so that it has no holes when seen at `factor` times its range.

        Return its points (4 + F, m) and their classes (m,).
        """
        xyz, (width, height) = self.points[:3], self.pixel
        rows, columns = math.ceil(1.5 / factor), math.ceil(1.1 / factor)
        finer = np.empty((len(self.points), rows, columns, len(self)), np.float32)
        finer[:] = self.points[:, None, None]
        for others, axis, size, shares in (
            (self.below, 2, height, _shares(rows)[:, None, None]),
            (self.beside, 1, width, _shares(columns)[:, None]),
        ):
            if len(shares) > 1:
                steps = xyz.take(others, 1) - xyz
                # At an edge, a point covers its own pixel, so that no crack opens.
                steps[axis, others == np.arange(len(self))] = -size
                finer[:3] += steps[:, None, None] * shares
        return finer.reshape(len(finer), -1), np.tile(self.classes, rows * columns)


Cutouts = dict[int, list[Cutout]]  # by class


class Cluster(NamedTuple):
    """Some of a scan's n points, with one in each pixel."""

    points: np.ndarray  # (4 + F, n)
    classes: np.ndarray  # (n,)
    pixels: np.ndarray  # (n,), in rising order


def _shares(count: int) -> np.ndarray:
    return np.arange(count, dtype=np.float32) / count


def levelled(points: np.ndarray, sensor: Sensor, *, back: bool = False) -> np.ndarray:
    """Turn points (4 + F, n) so that z is upright, or back into the sensor's frame."""
    if not any(sensor.up[:2]):
        return points
    matrix = levelling_matrix(sensor)
    return transform(torch.from_numpy(points), matrix.T if back else matrix, np.zeros(3)).numpy()


def part_of(cloud: Cloud, chosen: np.ndarray) -> Cloud:
    """Return the cloud of the `chosen` points (n,)."""
    parts = {
        name: torch.from_numpy(values.numpy().take(chosen, -1))
        for name, values in vars(cloud).items()
        if isinstance(values, Tensor)
    }
    return replace(cloud, **parts)  # type: ignore[arg-type]


def pixels_in(cloud: Cloud, sensor: Sensor) -> np.ndarray:
    """Return each point's pixel (N,) as row * W + column, or H * W if it is in none."""
    return pixels_of(cloud, norm(cloud.points), sensor).numpy()


def ground_sample(cloud: Cloud) -> np.ndarray:
    """Return the indices of enough points from all over a scan to show its ground."""
    return sample_of(cloud.valid.numpy(), GROUND_SAMPLE)


def moved(
    points: np.ndarray, angle: float, size: float, side: int, shift: Iterable[float]
) -> np.ndarray:
    """Mirror points (4 + F, n) if `side` is -1, then scale them, turn them about z, and shift."""
    cosine, sine = math.cos(angle) * size, math.sin(angle) * size
    (x, y, z), (ahead, left, up) = points[:3], shift
    result = points.copy()
    result[0] = x * cosine - y * (sine * side) + ahead
    result[1] = x * sine + y * (cosine * side) + left
    result[2] = z * size + up
    return result


def cutouts(clouds: Iterable[Cloud], wanted: np.ndarray, sensor: Sensor) -> Cutouts:
    """Cut out the clusters that stand on the ground, for pasting, and list them by class.

    The mask `wanted` (C + 1,) chooses the classes. One is left out if it mostly does not stand, as
    with grass or tree crowns.
    """
    standing: Cutouts = defaultdict(list)
    surplus: Counter[int] = Counter()  # of the standing objects' points over the others'
    for cloud in clouds:
        for index, cluster, ground in _clusters(cloud, wanted, sensor):
            surplus[index] += len(cluster.pixels) * (-1 if ground is None else 1)
            if ground is not None:
                standing[index].append(_cutout(cluster, ground, sensor))
    return {index: objects for index, objects in standing.items() if surplus[index] > 0}


def _clusters(
    cloud: Cloud, wanted: np.ndarray, sensor: Sensor
) -> Iterator[tuple[int, Cluster, float | None]]:
    """Yield the clusters of the `wanted` classes, with their ground's z if they rest on it."""
    size, all_pixels = sensor.img_prop, pixels_in(cloud, sensor)
    in_view = all_pixels < size.height * size.width
    rare = np.flatnonzero(wanted[cloud.truth.numpy()] & in_view)
    if len(rare) < MIN_POINTS:
        return
    is_empty = np.bincount(all_pixels, minlength=size.height * size.width) == 0
    part = part_of(cloud, np.append(rare, ground_sample(cloud)))
    points, classes = levelled(part.points.numpy(), sensor), part.truth.numpy()[: len(rare)]
    pixels, heights = all_pixels[rare], heights_above_ground(points[:3])

    clusters = []
    for index in np.unique(classes).tolist():
        of_class = np.flatnonzero(classes == index)
        cluster = connected(points[:3, of_class] / BOX)
        large = np.flatnonzero(np.bincount(cluster) >= MIN_POINTS)
        clusters += [of_class[cluster == number] for number in large]

    for members in _with_their_carriers(clusters, points, heights):
        kept = members[np.unique(pixels[members], return_index=True)[1]]  # one a pixel, in order
        whole = Cluster(points[:, kept], classes[kept], pixels[kept])
        whole = _with_lost_rays(whole, is_empty, size.width)
        ground = float(np.sort(points[2, kept] - heights[kept])[len(kept) // 5])
        yield int(classes[members[0]]), whole, ground if _stands(heights[kept]) else None


def _stands(heights: np.ndarray) -> bool:
    return bool(heights.min() < FOOT and heights.max() > TOP)


def _with_their_carriers(
    clusters: list[np.ndarray], points: np.ndarray, heights: np.ndarray
) -> list[np.ndarray]:
    """Join each floating cluster, such as a sign, with the standing one below it, such as its pole.

    A cluster is the indices of some of the `points` (4 + F, n), whose `heights` are (n,).
    """
    middles = [points[:2, cluster].mean(1) for cluster in clusters]
    standing = [number for number, cluster in enumerate(clusters) if _stands(heights[cluster])]
    joined = dict(enumerate(clusters))
    for number, cluster in enumerate(clusters):
        if standing and heights[cluster].min() >= FOOT:
            gap, carrier = min((math.dist(middles[number], middles[n]), n) for n in standing)
            if gap < CARRIED_WITHIN:
                joined[number] = np.append(cluster, clusters[carrier])
                joined.pop(carrier, None)
    return list(joined.values())


def _with_lost_rays(cluster: Cluster, is_empty: np.ndarray, width: int) -> Cluster:
    """Add a point of the class `NO_RETURN` for each empty pixel between two of a row's points.

    Without those, the scan that an object is pasted into would show through it in speckles, by
    which the network would know it. `is_empty` (H * W,) masks the scan's empty pixels.
    """
    points, classes, pixels = cluster
    gaps = np.diff(pixels)
    in_one_row = (np.diff(pixels // width) == 0) & (gaps < width / 4)
    lengths = np.append(np.where(in_one_row, gaps, 1), 1)
    before = np.repeat(np.arange(len(pixels)), lengths)
    offsets = np.arange(len(before)) - (lengths.cumsum() - lengths)[before]
    kept = (offsets == 0) | is_empty[pixels[before] + offsets]
    before, offsets = before[kept], offsets[kept]

    steps = np.diff(points, append=points[:, -1:]) / lengths
    filled = (points[:, before] + steps[:, before] * offsets).astype(np.float32)
    classes = np.where(offsets > 0, NO_RETURN, classes[before])
    return Cluster(filled, classes, pixels[before] + offsets)


def _cutout(cluster: Cluster, ground: float, sensor: Sensor) -> Cutout:
    """Move a cluster to the origin with its ground at z = 0, and note its noise and spacing."""
    points, classes, pixels = cluster
    x, y = points[:2].mean(1).tolist()
    distance, width = max(math.hypot(x, y), 1e-3), sensor.img_prop.width
    centred = moved(points, -math.atan2(y, x), 1, 1, (-distance, 0, -ground))

    def neighbours(step: int) -> np.ndarray:
        others = np.searchsorted(pixels, pixels + step).clip(max=len(pixels) - 1)
        gaps = np.linalg.norm(points[:3, others] - points[:3], axis=0)
        on_one_surface = (pixels[others] == pixels + step) & (gaps < 0.3 + 0.05 * distance)
        return np.where(on_one_surface, others, np.arange(len(pixels))).astype(np.int32)

    beside, below = neighbours(1), neighbours(width)
    between_beams = np.abs(np.gradient(row_elevations(sensor)))[pixels // width].mean()
    across, down = np.radians([sensor.span / width, between_beams]) * distance
    # With noise of sigma alone, the median of these bends is 1.65 sigma.
    bends = np.abs(centred[0] - 2 * centred[0, beside] + centred[0, beside[beside]])
    noise = min(float(np.median(bends)) / 1.65, MAX_NOISE)
    classes = classes.astype(np.int16)
    return Cutout(centred, classes, beside, below, (across, down), noise, distance, ground)
