"""The network's input channels: what `dataset.sensor.features` can name.

A name is looked up in the table `FEATURES`. Any other name is a field of the scans' files.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rangeseg.common.device import constant
from rangeseg.common.exportable import look_up
from rangeseg.config.sensor import BASIC_FEATURES, Sensor
from rangeseg.dataset.image.surroundings import Surroundings, places_of

# The range of an empty pixel: beyond any return, yet its square is finite.
FAR = 1e15
# An intensity or another field further from its mean is a glitch, and counts as the mean: the
# network would pass it on to all of its receptive field. Real retroreflectors reach about 50.
MAX_FIELD_STDS = 64


@dataclass(frozen=True)
class Pixels:
    """The point in each pixel, in the sensor's frame and before any normalisation.

    An empty pixel has the range `FAR`, and 0 for all else. In a batch of B images, each (H, W)
    below is (B, H, W).
    """

    values: Tensor  # (5 + F, H, W): range, x, y, z, intensity, then the F `file_fields`
    occupied: Tensor  # (H, W)
    sensor: Sensor
    # Filled on first use. `cached_property` takes a lock, which a compiler cannot trace.
    _surroundings: list[Surroundings] = field(default_factory=list, init=False, repr=False)

    @property
    def range(self) -> Tensor:
        """Each pixel's range (H, W), in metres."""
        return self.values[0]

    @property
    def xyz(self) -> Tensor:
        """Each pixel's point (3, H, W), in metres."""
        return self.values[1:4]

    @property
    def intensity(self) -> Tensor:
        """Each pixel's intensity (H, W)."""
        return self.values[4]

    @property
    def wraps(self) -> bool:
        """Whether the first and the last column are neighbours."""
        return self.sensor.wraps

    @property
    def surroundings(self) -> Surroundings:
        if not self._surroundings:
            self._surroundings.append(Surroundings(self.xyz, self.occupied, self.sensor))
        return self._surroundings[0]

    def feature(self, name: str) -> Tensor:
        """Compute the input channel `name` (H, W), not yet normalised."""
        if name in FEATURES:
            return FEATURES[name](self)
        return self.values[len(BASIC_FEATURES) + file_fields(self.sensor).index(name)]

    @property
    def features(self) -> Tensor:
        """The network's input (channels, H, W), or (B, channels, H, W) for a batch.

        It is 0 where a pixel is empty. Its features are normalised, and any coordinates are not.
        """
        return torch.cat(list(self.feature_blocks()), -3)

    def feature_blocks(self) -> Iterator[Tensor]:
        """Yield the network's input channels in order, a few at a time."""
        yield from self.normalised(self.sensor.features)
        if self.sensor.coordinates:
            yield self.surroundings.xyz.movedim(0, -3)

    def normalised(self, names: Sequence[str]) -> Iterator[Tensor]:
        """Yield the features of those names, normalised, in blocks (channels, H, W).

        A CPU takes one channel at a time, since they do not fit into its cache together. A GPU
        takes all at once, which saves launches.
        """
        known = (self.sensor.means, self.sensor.stds)
        statistics = constant([[table[name] for name in names] for table in known], self.values)
        means, stds = statistics[..., None, None]
        occupied = self.occupied.float().unsqueeze(-3)
        raw = (self._without_glitches(name).unsqueeze(-3) for name in names)
        if not self.values.is_cpu:
            yield torch.cat(list(raw), -3).sub_(means).div_(stds).mul_(occupied)
            return
        for index, channel in enumerate(raw):
            yield (channel - means[index]).div_(stds[index]).mul_(occupied)

    def at(self, columns: Tensor) -> "Pixels":
        """Return only the pixels in `columns` (H, w), with the features of the whole image."""
        places = places_of(self.occupied.shape, columns)
        values = torch.stack([look_up(self.values[i], places) for i in range(len(self.values))])
        some = _SomePixels(values, values[0] < FAR, self.sensor, self, places)
        some._surroundings.append(self.surroundings.at(some.xyz, some.occupied, columns))
        return some

    def _without_glitches(self, name: str) -> Tensor:
        """Compute a channel (H, W), with its mean in the place of extreme and undefined values."""
        values, mean = self.feature(name), self.sensor.means[name]
        if name == "intensity" and not self.sensor.has_intensity:
            return torch.full_like(values, mean)
        if name != "intensity" and name in FEATURES:
            # A channel of the user's may be undefined in places.
            return values if name in ALWAYS_FINITE else values.where(values.abs() < torch.inf, mean)
        return values.where((values - mean).abs() <= MAX_FIELD_STDS * self.sensor.stds[name], mean)


@dataclass(frozen=True)
class _SomePixels(Pixels):
    """Some of each row's pixels. Their built-in features are computed for them alone."""

    whole: Pixels
    places: Tensor  # (H, w), counted through the whole image

    def feature(self, name: str) -> Tensor:
        if name in FEATURES and name not in (*ALWAYS_FINITE, "intensity"):
            # A channel of the user's may read any neighbour.
            return look_up(self.whole.feature(name), self.places)
        return super().feature(name)


def log_range(pixels: Pixels) -> Tensor:
    """Return the natural logarithm of the range, which spreads out the many near points."""
    return pixels.range.log()


def elevation(pixels: Pixels) -> Tensor:
    """Return the angle above the sensor's horizon, in radians."""
    return (pixels.xyz[2] / pixels.range).clamp(-1, 1).asin()


# Each gives (H, W). What it gives for an empty pixel does not matter.
FEATURES: dict[str, Callable[[Pixels], Tensor]] = {
    "range": lambda pixels: pixels.range,
    "x": lambda pixels: pixels.xyz[0],
    "y": lambda pixels: pixels.xyz[1],
    "z": lambda pixels: pixels.xyz[2],
    "intensity": lambda pixels: pixels.intensity,
    "log_range": log_range,
    "elevation": elevation,
    "height_above_ground": lambda pixels: pixels.surroundings.height_above_ground(),
    "robust_height": lambda pixels: pixels.surroundings.robust_height(),
    "reach_step_up": lambda pixels: pixels.surroundings.horizontal_step("up"),
    "reach_step_down": lambda pixels: pixels.surroundings.horizontal_step("down"),
    "reach_step_left": lambda pixels: pixels.surroundings.horizontal_step("left"),
    "reach_step_right": lambda pixels: pixels.surroundings.horizontal_step("right"),
    "z_step_up": lambda pixels: pixels.surroundings.z_step("up"),
    "z_step_down": lambda pixels: pixels.surroundings.z_step("down"),
    "slope_up": lambda pixels: pixels.surroundings.slope("up"),
    "slope_down": lambda pixels: pixels.surroundings.slope("down"),
    "slope_left": lambda pixels: pixels.surroundings.recession("left"),
    "slope_right": lambda pixels: pixels.surroundings.recession("right"),
    "roughness": lambda pixels: pixels.surroundings.roughness(),
}
# These are finite at every pixel, and are spared the check that any other entry gets.
ALWAYS_FINITE = frozenset(
    (
        *("range", "x", "y", "z", "log_range", "elevation", "height_above_ground", "roughness"),
        *(
            "robust_height",
            "reach_step_up",
            "reach_step_down",
            "reach_step_left",
            "reach_step_right",
        ),
        *("z_step_up", "z_step_down", "slope_up", "slope_down", "slope_left", "slope_right"),
    )
)


def file_fields(sensor: Sensor) -> list[str]:
    """Return the features that are read from the files, beside x, y, z and the intensity."""
    return [name for name in sensor.features if name not in FEATURES]


def input_columns(sensor: Sensor) -> list[str]:
    """Return the fields that a model needs of each point, in the order of an array's columns."""
    named = sensor.intensity_field.lower() not in ("auto", "none")
    columns = ["x", "y", "z", sensor.intensity_field.lower() if named else "intensity"]
    if sensor.rows == "ring":
        columns.append(sensor.ring_field.lower())
    return columns + [name for name in file_fields(sensor) if name not in columns]
