"""Simulated sensors of any make, in the demo's streets."""

from dataclasses import dataclass, field

import numpy as np

from rangeseg.dataset.image.cloud import rotation
from rangeseg.dataset.simulate.rays import distances
from rangeseg.dataset.simulate.streets import Street

HEIGHT = 1.73
NAMES = "x,y,z,intensity,ring,label"


@dataclass
class Spinner:
    """A rotating sensor."""

    beams: np.ndarray = field(default_factory=lambda: np.linspace(-25, 5, 16))
    columns: int = 360  # of a full turn
    left: float = 180
    span: float = 360
    attitude: tuple = (0, 0, 0)  # of the sensor in the street
    lost: float = 0
    dual: float = 0
    noise: float = 0.002  # of the angles, in degrees

    def scan(self, seed):
        rng = np.random.default_rng(seed)
        step = 360 / self.columns
        turns = self.left - step * (np.arange(int(self.span / step)) + rng.random())
        ring = np.repeat(np.arange(len(self.beams)), len(turns))
        azimuth = np.tile(turns, len(self.beams)) + rng.normal(0, self.noise, len(ring))
        elevation = np.asarray(self.beams)[ring] + rng.normal(0, self.noise, len(ring))
        scan = cast(seed, azimuth, elevation, ring, self.attitude)
        scan = scan[rng.random(len(scan)) >= self.lost]
        second = scan[rng.random(len(scan)) < self.dual]
        further = rng.uniform(1, 1.3, len(second)).astype("f4")
        for axis in "xyz":
            second[axis] *= further
        return np.concatenate([scan, second]).view(np.recarray)


def rosette(seed, count=12_000):
    """A solid-state sensor, each of whose six lasers sweeps the whole view."""
    time, laser = 2 * np.pi * (np.arange(count) / count + 0.37 * seed), np.arange(count) % 6
    azimuth = 17 * (np.cos(121.6 * time) + np.cos(77.7 * time))
    elevation = -6 + 7 * (np.sin(121.6 * time) - np.sin(77.7 * time)) + 0.2 * laser
    return cast(seed, azimuth, elevation, laser)


def cast(seed, azimuth, elevation, ring, attitude=(0, 0, 0)):
    """The returns of those rays, in the sensor's frame."""
    street = Street(np.random.default_rng([seed, 1]), False)
    a, e = np.radians(azimuth), np.radians(elevation)
    rays = np.column_stack([np.cos(e) * np.cos(a), np.cos(e) * np.sin(a), np.sin(e)])
    origin, in_street = np.array([0, 0, HEIGHT]), rays @ rotation(*attitude).T
    ranges = np.array([distances(solid, origin, in_street) for solid in street.solids])
    labels = np.array([solid.label for solid in street.solids])[ranges.argmin(0)]
    hit = ranges.min(0) < 80
    xyz = (rays[hit] * ranges.min(0)[hit, None]).astype("f4")
    intensity = np.random.default_rng(seed).uniform(0.1, 0.5, len(xyz)).astype("f4")
    return np.rec.fromarrays(
        [*xyz.T, intensity, ring[hit].astype("u2"), labels[hit].astype("u4")], names=NAMES
    )


def points_of(scan):
    """(N, 4)."""
    return np.column_stack([scan.x, scan.y, scan.z, scan.intensity])


def moved(points, angles=(0, 0, 0), shift=(0, 0, 0)):
    xyz = points[:, :3] @ rotation(*angles).T + shift
    return np.column_stack([xyz, points[:, 3:]]).astype("f4")
