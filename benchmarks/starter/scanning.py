"""Scanning a random scene with a random sensor, with the faults that real ones have."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from embreex.mesh_construction import TriangleMesh
from embreex.rtcore_scene import EmbreeScene

from benchmarks.starter.places import build_place
from benchmarks.starter.sensors import Kind
from benchmarks.starter.shapes import BALL, BOX, OUTLIER, STICK, Scene, Site, Surface
from benchmarks.starter.vehicles import car
from rangeseg.dataset.image.cloud import rotation

# A ray passes through at most so many hulls of leaves or panes, in so many steps through each.
MAX_HULLS, STEPS = 5, 4
NOTHING = 1e4


class Returns(NamedTuple):
    """A scan's N returns. Its z axis is about upright, as `dataset.sensor.up` would make it."""

    xyz: np.ndarray  # (3, N)
    pixels: np.ndarray  # (2, N): the row and the column
    ids: np.ndarray  # (N,)


class Hits(NamedTuple):
    """Where n rays first meet a triangle."""

    ranges: np.ndarray  # (n,); `NOTHING` for a miss
    surfaces: np.ndarray  # (n,): the numbers of the meshes
    normals: np.ndarray  # (n, 3)


class Triangles:
    """Some of a scene's meshes, ready for Embree."""

    def __init__(self, scene: Scene, numbers: Sequence[int], seen_from: np.ndarray | None) -> None:
        """With `seen_from` (3,), hulls lose their backs, so that a ray meets each only once."""
        vertices, triangles, _ = zip(*(scene.meshes[number] for number in numbers), strict=True)
        counts, firsts = list(map(len, triangles)), np.cumsum([0, *map(len, vertices[:-1])])
        points = np.concatenate(vertices).astype(np.float32)
        corners = (np.concatenate(triangles) + np.repeat(firsts, counts)[:, None]).astype(np.int32)
        self._surfaces = np.repeat(numbers, counts)
        if seen_from is not None:
            a, b, c = points[corners.T]
            is_front = np.einsum("ij,ij->i", np.cross(b - a, c - a), seen_from - a) > 0
            corners, self._surfaces = corners[is_front], self._surfaces[is_front]
        self._scene = EmbreeScene()
        TriangleMesh(self._scene, points, corners)

    def cast(self, origins: np.ndarray, rays: np.ndarray) -> Hits:
        found = self._scene.run(origins, rays, output=1)
        is_hit, normals = found["primID"] >= 0, found["Ng"]
        normals[~is_hit] = 1
        normals /= np.sqrt(_dot(normals, normals))[:, None] + 1e-20
        ranges = np.where(is_hit, found["tfar"], NOTHING)
        return Hits(ranges, self._surfaces[found["primID"]], normals)


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", a, b)


def _patches(points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a smooth random value from 0 to 1 at points (..., 3), in patches about 1 wide."""
    waves = np.sin(points @ rng.normal(0, 2, (3, 6)).astype(np.float32))
    return 0.5 + 0.5 * np.sin(waves @ np.float32([1, 0.9, 0.8, 0.7, 0.6, 0.5]) + rng.uniform(0, 7))


def _into_hulls(
    hulls: Triangles, table: Surface, origins: np.ndarray, rays: np.ndarray, hits: Hits, site: Site
) -> None:
    """Change the `hits` of those rays that return from within leaves, wire or glass before them."""
    active, travelled = np.arange(len(rays)), np.zeros(len(rays), np.float32)
    for _ in range(MAX_HULLS):
        entry = hulls.cast(origins[active] + rays[active] * travelled[:, None], rays[active])
        enters = np.flatnonzero(travelled + entry.ranges < hits.ranges[active])
        active, travelled = active[enters], (travelled + entry.ranges)[enters]
        surface, way = entry.surfaces[enters], rays[active]
        # A ray that meets a round hull at its rim has a short way through it.
        crossed = np.abs(_dot(entry.normals[enters], way)) ** 0.7
        step = table.depth[surface] * crossed / STEPS
        along = travelled + step * (np.arange(STEPS, dtype=np.float32)[:, None] + 0.5)
        places = (origins[active] + way * along[..., None]) / table.grain[surface, None]
        clumps = 0.1 + 2.4 * _patches(places, site.rng) ** 2
        obstacles = clumps * (table.obstacles[surface] * crossed / STEPS) + 1e-9
        before, free = obstacles.cumsum(0) - obstacles, site.rng.exponential(size=len(active))
        steps = ((free - before) / obstacles).clip(0, 1).sum(0)
        ranges = travelled + step * steps
        stops = (steps < STEPS) & (ranges < hits.ranges[active])
        stopped = active[stops]
        hits.ranges[stopped], hits.surfaces[stopped] = ranges[stops], surface[stops]
        hits.normals[stopped] = -way[stops]
        active, travelled = active[~stops], travelled[~stops] + 0.01
        if not len(active):
            return


def _ranges(site: Site, origins: np.ndarray, rays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the range (n,) of each ray, which is `NOTHING` without a return, and its label."""
    rng, scene = site.rng, site.scene
    table = Surface(*np.array([mesh[2] for mesh in scene.meshes], np.float32).T)
    solids = Triangles(scene, np.flatnonzero(table.depth == 0), None)
    hits = solids.cast(origins, rays)
    if table.depth.any():
        hulls = Triangles(scene, np.flatnonzero(table.depth), origins.mean(0))
        _into_hulls(hulls, table, origins, rays, hits, site)
    met = Surface(*(column[hits.surfaces] for column in table))
    points, facing = origins + rays * hits.ranges[:, None], _dot(hits.normals, rays)
    bumps, patches = (_patches(points / met.grain[:, None], rng) for _ in range(2))
    chances = rng.random((3, len(rays)), np.float32)
    raised = met.relief * bumps + met.fuzz * chances[0] ** 2 * (0.3 + 1.4 * patches)
    slant = np.maximum(np.abs(facing), np.where(np.minimum(met.relief, met.fuzz) < 0, 0.6, 0.12))
    ranges, labels = hits.ranges - raised / slant, met.label.astype(np.uint8)

    # The patches' values gather near 0 and 1, and this spreads them evenly.
    patchiness = site.between(0.7, 1)
    lot = np.where(chances[1] < patchiness, np.arccos(1 - 2 * patches) / np.pi, chances[2])
    echo = met.brightness * np.abs(facing) ** 0.7 * (0.3 + chances[2]) * (0.5 + patches)
    is_lost = (lot < met.holes) | (hits.ranges > site.scale(110, 450) * np.sqrt(echo))
    mirrored = np.flatnonzero((1 - lot < met.mirror) & ~is_lost)
    if len(mirrored):
        onwards = rays[mirrored] - 2 * facing[mirrored, None] * hits.normals[mirrored]
        ranges[mirrored] += solids.cast(points[mirrored] + 0.02 * onwards, onwards).ranges
        labels[mirrored] = OUTLIER
    return np.where(is_lost, NOTHING, ranges), labels


def _with_faults(site: Site, ranges: np.ndarray, labels: np.ndarray) -> None:
    """Give the ranges and labels (lines, n) the faults of a sensor and of the weather."""
    u, rng = site.between, site.rng
    # A beam has a width. At an edge it returns from the nearer side, or from between the two.
    shift, widened, blurred = site.pick([-1, 1]), u(0, 0.7), u(0, 0.6)
    beside, chances = np.roll(ranges, shift, 1), rng.random((2, *ranges.shape), np.float32)
    gap = ranges - beside
    is_widened = (gap > 0.3 + 0.03 * beside) & (gap < NOTHING / 2) & (chances[0] < widened)
    is_mixed = (np.abs(gap) < u(0.3, 1.5)) & (chances[0] > 1 - blurred)
    ranges -= gap * np.where(is_mixed, chances[1] * 0.7, is_widened)
    labels[:] = np.where(is_widened & ~is_mixed, np.roll(labels, shift, 1), labels)

    # Each beam has an error of its own, which changes over the first metres.
    offsets = rng.normal(
        0, u(0.015, 0.06) if site.chance(0.45) else u(0, 0.01), (2, len(ranges), 1)
    )
    ranges += offsets[0] + 0.5 * offsets[1] * np.exp(ranges * (-1 / 8))
    ranges += rng.standard_normal(ranges.shape, np.float32) * site.scale(0.002, 0.018)
    ranges[rng.random(ranges.shape, np.float32) < u(0, 0.6) ** 6] = NOTHING
    if site.chance(0.15):
        flakes = rng.lognormal(np.log(u(1.5, 6)), 0.6, ranges.shape)
        is_flake = (rng.random(ranges.shape) < site.scale(0.001, 0.04)) & (flakes < ranges)
        ranges[is_flake], labels[is_flake] = flakes[is_flake], OUTLIER


def _carrier(site: Site, height: float, is_robot: bool) -> None:
    """Add what carries the sensor, and perhaps a cloud of dust."""
    u, body = site.between, Surface(OUTLIER, holes=site.between(0, 0.5))
    if is_robot:
        top = height - u(0.1, 0.6)
        site.put(BOX, (u(-0.4, 0.1), 0, top / 2), (u(0.4, 1.2), u(0.4, 0.8), top), body)
    elif height > 1.7 and site.chance(0.5):
        car(site.at(u(-0.3, 0.6), 0, size=min(1, height / 2.1)), OUTLIER)
    for _ in site.some(0.5):
        site.put(STICK, (u(-0.6, -0.2), u(-0.4, 0.4), height), (0.04, 0.04, u(0.2, 1)), body)
    if site.chance(0.04):
        dust = Surface(OUTLIER, grain=1, depth=2, obstacles=site.scale(0.05, 0.5))
        site.put(BALL, (u(-7, -3), u(-3, 3), 0.5), site.rng.uniform(1.5, 4, 3), dust)


def _attempt(kind: Kind, rng: np.random.Generator) -> Returns:
    site = Site(Scene(), rng)
    u, is_robot = site.between, site.chance(0.25)
    height, foot = u(0.3, 1.5) if is_robot else u(1.5, 2.5), build_place(site, is_robot)
    heading = u(0, 360) if is_robot or site.chance(0.2) else rng.normal(0, 6)
    _carrier(site.at(*foot, yaw=heading), height, is_robot)
    pitch = u(-5, 25) if site.chance(0.15) else 0
    to_scene = rotation(0, pitch, heading).T

    azimuth, elevation = kind.rays(site, kind)
    turn, rise = np.radians([azimuth.ravel(), elevation.ravel()], dtype=np.float32)
    in_sensor = np.c_[np.cos(turn) * np.cos(rise), np.sin(turn) * np.cos(rise), np.sin(rise)]
    # The carrier moves during a turn. Some drivers correct the points for that.
    moved = np.outer(azimuth.ravel() / 360, (u(0, 1.2) * (not is_robot), 0, 0))
    rays, origins = in_sensor @ to_scene, foot + (0, 0, height) + moved @ to_scene
    ranges, labels = _ranges(site, origins.astype(np.float32), rays.astype(np.float32))
    _with_faults(site, ranges.reshape(azimuth.shape), labels.reshape(azimuth.shape))

    kept = np.flatnonzero((ranges > site.scale(0.2, 2.5)) & (ranges < u(60, 120)))
    xyz = in_sensor[kept] * ranges[kept, None] + moved[kept] * site.chance(0.4)
    columns = (0.5 - np.degrees(np.arctan2(xyz[:, 1], xyz[:, 0])) / kind.span) * kind.width
    rows = kept // azimuth.shape[1]
    if not kind.has_beams:
        rows = (elevation.max() - elevation.ravel()[kept]) / np.ptp(elevation) * kind.height
    pixels = np.stack([rows.clip(0, kind.height - 1), columns.clip(0, kind.width - 1)])
    # A tilt of a few degrees passes for a sloping street, and stays.
    levelled = rotation(*rng.normal(0, site.scale(0.3, 2.5), 2), 0) @ rotation(0, pitch, 0) @ xyz.T
    return Returns(levelled.astype(np.float32), pixels.astype(np.int16), labels[kept])


def simulate(kind: Kind, seed: Sequence[int]) -> Returns:
    """Return the scan of a new scene by a new sensor of that kind."""
    rng = np.random.default_rng(seed)
    while True:
        scan = _attempt(kind, rng)
        # The sensor may have been put into a house or a bush.
        if (np.linalg.norm(scan.xyz, axis=0) > 4).sum() > 0.15 * kind.height * kind.width:
            return scan
