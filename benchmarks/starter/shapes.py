"""Scenes as triangles, built from a few convex shapes. Lengths are in metres, angles in degrees."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial import ConvexHull

T = TypeVar("T")

# SemanticKITTI's ids.
OUTLIER, CAR, BICYCLE, TRUCK, PERSON, CYCLIST, ROAD, SIDEWALK = 1, 10, 11, 18, 30, 31, 40, 48
BUILDING, FENCE, PLANT, TRUNK, TERRAIN, POLE, SIGN, OBJECT = 50, 51, 70, 71, 72, 80, 81, 99


class Surface(NamedTuple):
    """What a ray meets in a triangle."""

    label: int
    brightness: float = 0.3  # a dark surface returns only nearby, and not at a glancing angle
    holes: float = 0  # the share of it that returns nothing, in patches
    relief: float = 0  # the height of its bumps
    fuzz: float = 0  # the height of what is finer than a ray, such as grass; leaves lie below it
    grain: float = 0.3  # the size of its patches, bumps and clumps
    mirror: float = 0  # the share of it that reflects rays onwards
    # Leaves, glass and wire let rays in. The mean ray meets so many obstacles within the depth.
    depth: float = 0
    obstacles: float = 0


class Shape(NamedTuple):
    """A mesh within the cube from -0.5 to 0.5, whose triangles face outwards."""

    vertices: np.ndarray  # (n, 3)
    triangles: np.ndarray  # (m, 3)


def _hull(points: ArrayLike) -> Shape:
    hull = ConvexHull(points)
    a, b, c = hull.points[hull.simplices.T]
    is_inward = (np.cross(b - a, c - a) * hull.equations[:, :3]).sum(1) < 0
    return Shape(hull.points, np.where(is_inward[:, None], hull.simplices[:, ::-1], hull.simplices))


def _ball(count: int, squareness: float = 1) -> Shape:
    z, turn = np.linspace(-1, 1, count), np.arange(count) * np.pi * (3 - np.sqrt(5))
    points = np.c_[np.sqrt(1 - z * z) * np.cos(turn), np.sqrt(1 - z * z) * np.sin(turn), z]
    return _hull(points / np.linalg.norm(points, 2 * squareness, 1, keepdims=True) / 2)


def _prism(sides: int, top: float = 1) -> Shape:
    turn = np.arange(sides) * 2 * np.pi / sides
    ring = np.c_[np.cos(turn), np.sin(turn), np.ones(sides)] / 2
    return _hull(np.r_[ring * (1, 1, -1), ring * (top, top, 1)])


BOX = _hull(list(product((-0.5, 0.5), repeat=3)))
ROOF = _hull([(x, y, 0.5 - 2 * abs(y)) for x in (-0.5, 0.5) for y in (-0.5, 0, 0.5)])
BALL, CUSHION = _ball(28), _ball(60, squareness=2)
CYLINDER, STICK, TAPER, CONE = _prism(12), _prism(5), _prism(8, top=0.72), _prism(8, top=0.15)


def grid_triangles(rows: int, columns: int) -> np.ndarray:
    """Return the two triangles (rows - 1, columns - 1, 2, 3) of each cell of a grid of vertices."""
    corner = np.arange(rows - 1)[:, None] * columns + np.arange(columns - 1)
    return corner[..., None, None] + np.array([[0, columns, 1], [1, columns, columns + 1]])


def turned(yaw: float, pitch: float = 0) -> np.ndarray:
    """Return the matrix (3, 3) that turns rows of x, y, z about y, and then about z."""
    a, b = np.radians((yaw, pitch))
    ca, sa, cb, sb = np.cos(a), np.sin(a), np.cos(b), np.sin(b)
    return np.array([[ca * cb, sa * cb, -sb], [-sa, ca, 0], [ca * sb, sa * sb, cb]])


@dataclass
class Scene:
    """Meshes with one surface each, and the circles on the ground that things have taken."""

    meshes: list[tuple[np.ndarray, np.ndarray, Surface]] = field(default_factory=list)
    taken: np.ndarray = field(default_factory=lambda: np.zeros((0, 3)))  # x, y and radius


@dataclass(frozen=True)
class Site:
    """A frame of coordinates in a scene, in which to build, with the dice to build by."""

    scene: Scene
    rng: np.random.Generator
    origin: np.ndarray = field(default_factory=lambda: np.zeros(3))
    axes: np.ndarray = field(default_factory=lambda: np.eye(3))

    def between(self, low: float, high: float) -> float:
        return low + (high - low) * self.rng.random()

    def scale(self, low: float, high: float) -> float:
        """Draw a number whose logarithm is uniform."""
        return low * (high / low) ** self.rng.random()

    def chance(self, share: float) -> bool:
        return self.rng.random() < share

    def pick(self, choices: Sequence[T]) -> T:
        return choices[int(self.rng.random() * len(choices))]

    def some(self, mean: float) -> range:
        return range(self.rng.poisson(max(mean, 0)))

    def at(
        self, x: float, y: float, z: float = 0, yaw: float = 0, pitch: float = 0, size: float = 1
    ) -> "Site":
        origin = self.origin + np.array([x, y, z]) @ self.axes
        return replace(self, origin=origin, axes=size * turned(yaw, pitch) @ self.axes)

    def claim(self, radius: float, length: float = 0) -> bool:
        """Take the ground within `radius` of a `length` along x, unless a part of it is taken."""
        along = np.linspace(-length / 2, length / 2, 1 + round(length / radius / 1.5))
        centres, taken = (self.origin + along[:, None] * self.axes[0])[:, :2], self.scene.taken
        if (np.linalg.norm(centres[:, None] - taken[:, :2], axis=2) < radius + taken[:, 2]).any():
            return False
        self.scene.taken = np.r_[taken, np.c_[centres, np.full(len(centres), radius)]]
        return True

    def mesh(self, vertices: np.ndarray, triangles: np.ndarray, surface: Surface) -> None:
        placed = vertices.reshape(-1, 3) @ self.axes + self.origin
        self.scene.meshes.append((placed, triangles.reshape(-1, 3), surface))

    def put(self, shape: Shape, centres: ArrayLike, sizes: ArrayLike, surface: Surface) -> None:
        """Add a shape at one centre (3,) or at several (n, 3), with one size or with one each."""
        vertices = np.reshape(centres, (-1, 1, 3)) + shape.vertices * np.reshape(sizes, (-1, 1, 3))
        self._copies(shape, vertices, surface)

    def rods(
        self, shape: Shape, starts: ArrayLike, ends: ArrayLike, width: float, surface: Surface
    ) -> None:
        """Add a shape with its z axis from each start (n, 3) to its end."""
        starts, ends = np.broadcast_arrays(np.reshape(starts, (-1, 3)), np.reshape(ends, (-1, 3)))
        along = ends - starts
        # Any direction that no rod takes serves to find one across it.
        across = along @ np.array([[0, 0.1, -1], [-0.1, 0, 0.03], [1, -0.03, 0]])
        third = (
            along[:, [1, 2, 0]] * across[:, [2, 0, 1]] - along[:, [2, 0, 1]] * across[:, [1, 2, 0]]
        )
        sides = np.stack([across, third], 1)
        sides *= width / (np.linalg.norm(sides, axis=2, keepdims=True) + 1e-9)
        axes = np.concatenate([sides, along[:, None]], 1)
        self._copies(shape, shape.vertices @ axes + (starts + ends)[:, None] / 2, surface)

    def _copies(self, shape: Shape, vertices: np.ndarray, surface: Surface) -> None:
        firsts = np.arange(len(vertices))[:, None, None] * len(shape.vertices)
        self.mesh(vertices, shape.triangles + firsts, surface)


def lattice(x: ArrayLike, y: ArrayLike, z: ArrayLike) -> np.ndarray:
    """Return the points (n, 3) that have one of the values of `x`, of `y` and of `z`."""
    x, y, z = (np.ravel(values) for values in (x, y, z))
    points = np.empty((len(x), len(y), len(z), 3))
    points[..., 0], points[..., 1], points[..., 2] = x[:, None, None], y[:, None], z
    return points.reshape(-1, 3)
