"""Choosing the size of the range image by the rays of a few scans."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rangeseg.dataset.sensor.beams import azimuth_step

# `check` warns above 10%, and other scans will differ a little from the sample.
MAX_HIDDEN = 0.09
MIN_WIDTH, MAX_WIDTH = 16, 4096
MIN_HEIGHT, MAX_HEIGHT = 8, 512
# An image without beams has so many pixels for each ray. A finer one is mostly empty, which costs
# time, and leaves a pixel no neighbours by which to tell its surface.
PIXELS_PER_RAY = 0.75
# Narrower sectors without a return may be open sky or dark walls in these few scans.
MIN_BLIND_SECTOR = 30


@dataclass(frozen=True)
class Rays:
    """The distinct rays of a few scans, (N,) each, and the horizontal view that holds them."""

    scan: np.ndarray
    azimuth: np.ndarray  # degrees
    elevation: np.ndarray
    far: np.ndarray  # near returns are off their beam's angle, since no beam starts at the origin
    left: float
    right: float

    @property
    def span(self) -> float:
        return self.left - self.right

    def hidden(self, rows: np.ndarray, width: int) -> float:
        """Return the share of the rays that an image with these `rows` (N,) and `width` hides."""
        turned = (self.left - self.azimuth) % 360
        columns = np.minimum(turned * (width / self.span), width - 1).astype(np.int64)
        pixels = (self.scan * (rows.max() + 1) + rows) * width + columns
        occupied = np.zeros(pixels.max() + 1, bool)
        occupied[pixels] = True
        return 1 - np.count_nonzero(occupied) / len(pixels)


@dataclass(frozen=True)
class Rows:
    """One way of giving the rays their rows."""

    kind: str  # for the reader
    keys: dict[str, Any]  # of dataset.sensor
    height: int
    of_rays: np.ndarray  # (N,)
    are_beams: bool = True


@dataclass(frozen=True)
class Image:
    """Rows with a width, and the share of the rays that they hide."""

    rows: Rows
    width: int
    hidden: float
    step: float | None = None  # of the azimuth, in degrees

    @property
    def pixels(self) -> int:
        return self.rows.height * self.width


def horizontal_view(azimuth: np.ndarray) -> tuple[float, float]:
    """Return the view's left and right edge in degrees: a full turn, less any blind sector."""
    degrees = np.unique(np.floor(azimuth) % 360)
    gaps = np.diff(degrees, append=degrees[0] + 360)
    widest = int(gaps.argmax())
    if gaps[widest] < MIN_BLIND_SECTOR:
        return 180, -180
    right = (float(degrees[(widest + 1) % len(degrees)]) + 180) % 360 - 180
    left = right + 361 - float(gaps[widest])
    # One more degree on each side, since other scans may reach a little further.
    left, right = left + 1, right - 1
    return (left - 360, right - 360) if left > 360 else (left, right)


def view_keys(top: float, bottom: float, height: int) -> dict[str, float]:
    """Return `fov_up` and `fov_down` such that the outer rows are centred on `top` and `bottom`."""
    margin = max((top - bottom) / (height - 1) / 2, 0.02)
    return {
        "fov_up": round(float(min(90, top + margin)), 2),
        "fov_down": round(float(max(-90, bottom - margin)), 2),
    }


def even_rows(rays: Rays, top: float, bottom: float, height: int, kind: str) -> Rows:
    keys = view_keys(top, bottom, height)
    up, down = keys["fov_up"], keys["fov_down"]
    rows = ((up - rays.elevation) * (height / (up - down))).clip(0, height - 1).astype(np.int64)
    return Rows(kind, {"rows": "angle", **keys}, height, rows)


def native_image(rays: Rays, rows: Rows) -> Image | None:
    """Return the image with a column for each step in azimuth, or None if the rays show no step."""
    step = azimuth_step(rays.azimuth, rays.scan * rows.height + rows.of_rays)
    if step is None:
        return None
    exact = rays.span / step
    power_of_two = 2 ** round(np.log2(exact))
    native = 8 * round(exact / 8) if abs(8 * round(exact / 8) / exact - 1) < 0.001 else round(exact)
    if abs(power_of_two / exact - 1) < 0.005:
        native = power_of_two
    best = _image(rays, rows, native, step)
    # Scans that have been through a range image before keep to its grid, not to the sensor's.
    if abs(power_of_two / exact - 1) < 0.07:
        other = _image(rays, rows, power_of_two, step)
        best = other if other.hidden < best.hidden - 0.005 else best
    # Rays that lie on the columns' borders collide by rounding, and a few more columns part them.
    for factor in (1.004, 1.02):
        other = _image(rays, rows, 8 * round(exact * factor / 8 + 0.5), step)
        best = other if other.hidden < best.hidden - 0.02 else best
    return best


def _image(rays: Rays, rows: Rows, width: int, step: float | None = None) -> Image:
    width = int(np.clip(width, MIN_WIDTH, MAX_WIDTH))
    return Image(rows, width, rays.hidden(rows.of_rays, width), step)


def enlarged(rays: Rays, native: Image, top: float, bottom: float) -> Image:
    """Return the smallest wider or higher image than `native` that hides few enough rays."""
    widths = [16 * round(native.width * factor / 16) for factor in (1.06, 1.125, 1.25, 1.5, 2)]
    wider = [_image(rays, native.rows, width, native.step) for width in widths]
    if any(image.hidden <= MAX_HIDDEN for image in wider):
        return smallest_that_serves(wider)
    doubled = even_rows(rays, top, bottom, 2 * native.rows.height, "two rows for each beam")
    higher = [_image(rays, doubled, width, native.step) for width in (native.width, *widths)]
    return smallest_that_serves([native, *wider, *higher])


def image_without_beams(rays: Rays) -> Image:
    """Return an image whose pixels are about square, and about as many as a scan's rays."""
    bottom, top = np.quantile(rays.elevation[rays.far], [0.001, 0.999])
    pixels = PIXELS_PER_RAY * np.median(np.bincount(rays.scan))
    height = np.sqrt(pixels * (top - bottom) / rays.span)
    height = int(np.clip(8 * round(height / 8), MIN_HEIGHT, MAX_HEIGHT))
    rows = even_rows(rays, top, bottom, height, "no beams can be told apart")
    return _image(rays, replace(rows, are_beams=False), 8 * round(pixels / height / 8))


def smallest_that_serves(images: Sequence[Image]) -> Image:
    """Return the smallest image that hides few enough rays, or else about as few as the best."""
    limit = max(MAX_HIDDEN, min(image.hidden for image in images))
    if limit > MAX_HIDDEN:
        limit += 0.01
    serving = (image for image in images if image.hidden <= limit)
    return min(serving, key=lambda image: (image.pixels, image.hidden))
