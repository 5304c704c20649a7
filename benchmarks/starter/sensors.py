"""Kinds of sensor. Those of one kind share an image's size, and differ in their rays."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks.starter.shapes import Site

# The azimuth and the elevation (lines, n) in degrees. Along a line, the rays follow each other.
Rays = tuple[np.ndarray, np.ndarray]


class Kind(NamedTuple):
    """The image that `init` would choose for such sensors, and how to draw the rays of one."""

    height: int
    width: int
    span: float  # the horizontal field of view
    share: float  # of the training steps
    rays: Callable[[Site, "Kind"], Rays]
    has_beams: bool = True  # each line is a row


def _beams(least: float, most: float, site: Site, kind: Kind) -> Rays:
    """Draw beams over `least` to `most` degrees, evenly or closer together near the horizon."""
    view, rng = site.scale(least, most), site.rng
    above = view * site.pick(
        [0.5, site.between(0.05, 0.5), site.between(0.05, 0.3), site.between(0.05, 0.15)]
    )
    places = np.linspace(above, above - view, kind.height)
    if site.chance(0.35):
        ends = np.where(places > 0, above, view - above)
        places = places * (1 + site.between(0.2, 0.7) * ((places / ends) ** 2 - 1))
    elevation = places + rng.normal(0, site.between(0, 0.08) * view / kind.height, kind.height)
    count = round(kind.width * site.pick([1, site.between(0.92, 1.08)]))
    steps = np.arange(count) + rng.random((kind.height, 1))
    steps = steps + rng.normal(0, site.between(0, 0.7) ** 4, steps.shape)
    azimuth = kind.span * (0.5 - steps / count)
    return azimuth, elevation[:, None] + 0 * azimuth


def _times(site: Site, kind: Kind, lines: int) -> np.ndarray:
    """Return the moments (lines, n) from 0 to 1 of about as many rays as the image is made for."""
    count = round(kind.height * kind.width * site.between(1.2, 1.8) / lines)
    return np.tile(np.linspace(0, 1, count), (lines, 1))


def _rosette(site: Site, kind: Kind) -> Rays:
    """Draw the petals that two prisms trace when they turn against each other."""
    lines, u = site.pick([1, 1, 6]), site.between
    turns = 2 * np.pi * _times(site, kind, lines) * u(20, 60) / lines**0.7
    path = (np.exp(1j * (turns + u(0, 7))) + np.exp(-1j * turns * u(0.55, 0.7))) / 4
    view = kind.span * kind.height / kind.width
    elevation = view * path.imag + np.arange(lines)[:, None] * u(0.2, 0.5)
    return kind.span * path.real, elevation


def _sweeps(site: Site, kind: Kind) -> Rays:
    """Draw the paths of a mirror that swings quickly sideways, and slowly up and down."""
    lines, u = 6, site.between
    times, view = _times(site, kind, lines), kind.span * kind.height / kind.width
    sideways = np.arcsin(np.sin(2 * np.pi * times * u(8, 20)) * 0.95) / 2.5
    upwards = 0.46 * np.sin(2 * np.pi * times * u(1.2, 3.7) + u(0, 7))
    return kind.span * sideways, view * upwards + (np.arange(lines)[:, None] - 2.5) * u(0.25, 0.45)


def _dome(site: Site, kind: Kind) -> Rays:
    """Draw the waves of a sensor that nods while it turns, and looks mostly up or down."""
    times, u = _times(site, kind, 4), site.between
    nods = (
        np.arcsin(np.sin(2 * np.pi * times * u(17, 40) + np.arange(4)[:, None] * u(0, 2))) / np.pi
    )
    azimuth = (times * u(3, 6) * 360 + np.arange(4)[:, None] * u(0, 90)) % 360 - 180
    return azimuth, site.pick([22, 22, -22]) + 59 * nods


KINDS = {
    "16x1800": Kind(16, 1800, 360, 5, partial(_beams, 28, 33)),
    "32x1088": Kind(32, 1088, 360, 24, partial(_beams, 30, 50)),
    "32x2048": Kind(32, 2048, 360, 6, partial(_beams, 22, 45)),
    "64x1024": Kind(64, 1024, 360, 7, partial(_beams, 24, 70)),
    "64x2048": Kind(64, 2048, 360, 32, partial(_beams, 22, 38)),
    "128x2048": Kind(128, 2048, 360, 6, partial(_beams, 22, 60)),
    "raster": Kind(128, 640, 120, 5, partial(_beams, 20, 30)),
    "rosette": Kind(120, 128, 70, 6, _rosette, has_beams=False),
    "sweeps": Kind(72, 240, 82, 6, _sweeps, has_beams=False),
    "dome": Kind(48, 320, 360, 3, _dome, has_beams=False),
}
