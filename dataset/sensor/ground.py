"""The ground plane under a scan. examples/robot has a copy of this file."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

SAMPLE_POINTS, GUESSES = 1024, 256
THICKNESS = 0.12  # metres on either side of the plane
# Anything steeper is taken for a wall.
MAX_TILT = 50
MIN_SHARE = 0.12
# A plane that is nearer to the origin may be the sensor's own level beams, in a room.
MIN_DEPTH = 0.2


@dataclass(frozen=True)
class Ground:
    """A plane on which many points lie, and beyond which next to none do."""

    up: np.ndarray  # its unit normal (3,), on the side of the scene
    depth: float  # how far it lies below the origin, in metres

    @property
    def tilt(self) -> float:
        """The angle between `up` and the z axis in degrees; near 180 for a flipped sensor."""
        return angle_between(self.up, np.array([0, 0, 1]))


def angle_between(one: np.ndarray, other: np.ndarray) -> float:
    return float(np.degrees(np.arctan2(np.linalg.norm(np.cross(one, other)), one @ other)))


def levelling(up: np.ndarray) -> tuple[float, float, float]:
    """Return a roll and a pitch in degrees that turn `up` onto the z axis, and a yaw of 0."""
    roll = np.degrees(np.arctan2(up[1] + 0, up[2] + 0))  # adding 0 turns -0.0 into 0.0
    pitch = -np.degrees(np.arctan2(up[0], np.hypot(up[1], up[2])))
    return float(roll if roll > -179.5 else roll + 360), float(pitch), 0.0


def written(values: Iterable[float]) -> str:
    """Format numbers as a list for `--set`, without a space at which the shell would split it."""
    return "[" + ",".join(f"{value + 0:g}" for value in values) + "]"


def fit_ground(xyz: np.ndarray) -> Ground | None:
    """Return the ground under returns (3, N), or None if no plane is plainly the ground."""
    # A sensor's view is flattest along the upright axis. In a simulator's frame that need not be z.
    some = xyz[:, :: max(1, xyz.shape[1] // SAMPLE_POINTS) | 1]
    extents = np.square(some / (np.linalg.norm(some, axis=0) + 1e-9)).sum(1)
    flattest = int(extents.argmin())
    if extents[flattest] < extents[2] / 4:
        to_z = 2 - flattest
        if turned := _fit_level_ground(np.roll(xyz, to_z, 0)):
            return Ground(np.roll(turned.up, -to_z), turned.depth)
    return _fit_level_ground(xyz)


def _fit_level_ground(xyz: np.ndarray) -> Ground | None:
    """Return the ground within `MAX_TILT` of level, above or below the sensor, by RANSAC."""
    rng = np.random.default_rng(0)
    if xyz.shape[1] > 4 * SAMPLE_POINTS:
        xyz = xyz[:, rng.integers(xyz.shape[1], size=4 * SAMPLE_POINTS)]
    distance = np.linalg.norm(xyz, axis=0)
    if len(distance) < 100:
        return None
    # The nearest points may be the vehicle, and a far road may have bent away from its plane.
    points = xyz[:, (distance > min(1, np.median(distance) / 2)) & (distance < 40)].T
    if len(points) < 100:
        return None
    points = points[rng.integers(len(points), size=SAMPLE_POINTS)].astype(np.float32)

    first, second, third = points[rng.integers(SAMPLE_POINTS, size=(3, GUESSES))]
    normals = np.cross(second - first, third - first)
    normals /= np.linalg.norm(normals, axis=1, keepdims=True) + 1e-12
    # Not a matrix product, whose threads would go on spinning beside the network's.
    heights = np.einsum("gi,in->gn", normals, points.T.copy()) - (normals * first).sum(
        1, keepdims=True
    )
    on_plane = (np.abs(heights) < THICKNESS).mean(1)
    above, below = (heights > 3 * THICKNESS).mean(1), (heights < -3 * THICKNESS).mean(1)
    scores = on_plane - 2 * np.minimum(above, below)
    scores[np.abs(normals[:, 2]) < np.cos(np.radians(MAX_TILT))] = 0

    # The scene is on the side of the origin, unless the origin itself lies on the ground.
    origin_height = -(normals * first).sum(1)
    sides = np.where(np.abs(origin_height) > 0.3, origin_height, above - below)
    normals[sides < 0] *= -1
    # A ceiling may have more points than the floor, so a fair plane below the sensor wins.
    upright = np.where(normals[:, 2] > 0, scores, 0)
    best = int(upright.argmax() if upright.max() > scores.max() / 5 else scores.argmax())
    needed = MIN_SHARE if normals[best, 2] > 0 else 2 * MIN_SHARE
    if scores[best] < needed:
        return None
    return _refined(points.astype(float), normals[best], first[best])


def _refined(points: np.ndarray, normal: np.ndarray, anchor: np.ndarray) -> Ground:
    """Refit a plane by least squares to the points (n, 3) that lie near it."""
    for _ in range(3):
        near = points[np.abs((points - anchor) @ normal) < THICKNESS]
        anchor = near.mean(0)
        thinnest = np.linalg.eigh(np.cov(near.T))[1][:, 0]
        normal = thinnest if thinnest @ normal > 0 else -thinnest
    return Ground(normal, float(-anchor @ normal))
