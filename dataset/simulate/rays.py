"""A ray caster for boxes, upright cylinders and ellipsoids, seen by a 64-beam sensor."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rangeseg.dataset.image.cloud import rotation
from rangeseg.dataset.scan import Scan

BEAMS, MAX_RANGE = 64, 80.0
Vector = tuple[float, float, float]


@dataclass(frozen=True)
class Solid:
    """One object of a scene, by its centre and its half sizes in metres."""

    shape: str  # box | cylinder | ellipsoid
    centre: Vector
    half: Vector
    label: int
    intensity: float
    yaw: float = 0  # degrees
    gaps: float = 0  # the share of rays that pass through
    depth: float = 0  # how far rays may sink in, as into leaves


def _slabs(origin: np.ndarray, rays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distances at which rays (..., k) enter and leave the cube from -1 to 1."""
    one, other = (-1 - origin) / rays, (1 - origin) / rays
    return np.minimum(one, other).max(-1), np.maximum(one, other).min(-1)


def _ball(origin: np.ndarray, rays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distances at which rays (..., k) enter and leave the unit ball; NaN for a miss."""
    a, b = np.square(rays).sum(-1), rays @ origin
    root = np.sqrt(b * b - a * (origin @ origin - 1))
    return (-b - root) / a, (-b + root) / a


def distances(solid: Solid, origin: np.ndarray, rays: np.ndarray) -> np.ndarray:
    """Return the distance (...) along each unit ray (..., 3) to the solid; infinite for a miss."""
    to_unit = rotation(0, 0, solid.yaw) / solid.half
    start, rays = (origin - solid.centre) @ to_unit, rays @ to_unit
    with np.errstate(divide="ignore", invalid="ignore"):
        if solid.shape == "cylinder":
            (a, b), (c, d) = _ball(start[:2], rays[..., :2]), _slabs(start[2:], rays[..., 2:])
            enter, leave = np.maximum(a, c), np.minimum(b, d)
        else:
            enter, leave = (_slabs if solid.shape == "box" else _ball)(start, rays)
        return np.where((enter > 0) & (enter <= leave), enter, np.inf)


def cast(
    solids: Sequence[Solid],
    origin: np.ndarray,
    attitude: Vector,
    columns: int,
    rng: np.random.Generator,
) -> Scan:
    """Simulate a noisy scan in KITTI's order, by a sensor at `origin` turned by `attitude`."""
    pitch = np.radians(np.linspace(2.78, -24.78, BEAMS) + rng.normal(0, 0.03, BEAMS))[:, None]
    turn = (np.arange(columns) + rng.uniform(0.1, 0.9, (BEAMS, 1))) * (2 * np.pi / columns)
    in_sensor = np.stack([np.cos(turn), np.sin(turn), np.tan(pitch) + 0 * turn], -1)
    in_sensor *= np.cos(pitch)[..., None]
    rays = in_sensor @ rotation(*attitude).T
    headings = turn[0] + np.radians(attitude[2])

    nearest = np.full((BEAMS, columns), np.inf)
    hit = np.zeros((BEAMS, columns), int)
    for index, solid in enumerate(solids):
        x, y = np.subtract(solid.centre, origin)[:2]
        size = np.hypot(*solid.half[:2]) / max(np.hypot(x, y), 1e-6)
        # Only the columns that can meet the solid's bounding circle are cast.
        spread = np.arcsin(size) + 0.05 if size < 1 else np.pi
        view = np.flatnonzero(np.cos(headings - np.arctan2(y, x)) >= np.cos(spread))
        ranges = distances(solid, origin, rays[:, view])
        if solid.gaps or solid.depth:
            ranges += rng.random(ranges.shape) * solid.depth
            ranges[rng.random(ranges.shape) < solid.gaps] = np.inf
        hit[:, view] = np.where(ranges < nearest[:, view], index, hit[:, view])
        nearest[:, view] = np.minimum(ranges, nearest[:, view])

    # Returns get lost more often with distance.
    returned = (nearest < MAX_RANGE) & (rng.random(nearest.shape) > 0.02 + nearest / 800)
    hit, count = hit[returned], int(returned.sum())
    xyz = in_sensor[returned] * (nearest[returned] + rng.normal(0, 0.015, count))[:, None]
    intensity = np.array([s.intensity for s in solids])[hit] + rng.normal(0, 0.05, count)
    labels = np.array([s.label for s in solids], np.uint32)[hit]
    return Scan(xyz.astype(np.float32), intensity.clip(0, 1).astype(np.float32), None, labels)
