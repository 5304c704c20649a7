"""The network's input channels: what `dataset.sensor.features` can name.

A name is looked up in the table `FEATURES`. Any other name is a field of the scans' files.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from rangeseg.common.device import constant
from rangeseg.common.exporting import finite
from rangeseg.config.sensor import BASIC_FEATURES, Sensor
from rangeseg.dataset.surroundings import Surroundings

# An intensity or another field further from its mean is a glitch, and counts as the mean: the
# network would pass it on to all of its receptive field. Real retroreflectors reach about 50.
MAX_FIELD_STDS = 64


@dataclass(frozen=True)
class Pixels:
    """The point in each pixel, in the sensor's frame and before any normalisation.

    An empty pixel has a range of 1e15, and 0 for all else.
    """

    values: Tensor  # (5 + F, H, W): range, x, y, z, intensity, then the F `file_fields`
    occupied: Tensor  # (H, W)
    sensor: Sensor

    @property
    def range(self) -> Tensor:
        """(H, W), in metres."""
        return self.values[0]

    @property
    def xyz(self) -> Tensor:
        """(3, H, W), in metres."""
        return self.values[1:4]

    @property
    def intensity(self) -> Tensor:
        """(H, W)."""
        return self.values[4]

    @property
    def wraps(self) -> bool:
        """Whether the first and the last column are neighbours."""
        return self.sensor.wraps

    @cached_property
    def surroundings(self) -> Surroundings:
        return Surroundings(self.xyz, self.occupied, self.sensor)

    def feature(self, name: str) -> Tensor:
        """One channel (H, W), not yet normalised."""
        if name in FEATURES:
            return FEATURES[name](self)
        return self.values[len(BASIC_FEATURES) + file_fields(self.sensor).index(name)]

    @property
    def features(self) -> Tensor:
        """The network's input (channels, H, W): normalised, and 0 where a pixel is empty."""
        sensor = self.sensor
        means, stds = constant([sensor.img_means, sensor.img_stds], self.values)
        occupied = self.occupied.float()
        # One by one, since a wide image's channels do not fit into the processor's cache together.
        channels = []
        for index, name in enumerate(sensor.features):
            channel = (self._without_glitches(name) - means[index]).div_(stds[index])
            if name in FEATURES and name not in ALWAYS_FINITE:
                channel = finite(channel)  # a channel of the user's may be undefined in places
            channels.append(channel.mul_(occupied))
        return torch.stack(channels)

    def _without_glitches(self, name: str) -> Tensor:
        """The channel (H, W), with its mean in the place of a field's wild values."""
        values, mean = self.feature(name), self.sensor.means[name]
        if name == "intensity" and not self.sensor.has_intensity:
            return torch.full_like(values, mean)
        if name != "intensity" and name in FEATURES:
            return values
        return values.where((values - mean).abs() <= MAX_FIELD_STDS * self.sensor.stds[name], mean)


def log_range(pixels: Pixels) -> Tensor:
    """The natural logarithm of the range, which spreads out the many near points."""
    return pixels.range.log()


def elevation(pixels: Pixels) -> Tensor:
    """The angle above the sensor's horizon, in radians."""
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
    "reach_step_up": lambda pixels: pixels.surroundings.reach_step("up"),
    "reach_step_down": lambda pixels: pixels.surroundings.reach_step("down"),
    "reach_step_left": lambda pixels: pixels.surroundings.reach_step("left"),
    "reach_step_right": lambda pixels: pixels.surroundings.reach_step("right"),
    "z_step_up": lambda pixels: pixels.surroundings.z_step("up"),
    "z_step_down": lambda pixels: pixels.surroundings.z_step("down"),
    "slope_up": lambda pixels: pixels.surroundings.slope("up"),
    "slope_down": lambda pixels: pixels.surroundings.slope("down"),
    "roughness": lambda pixels: pixels.surroundings.roughness(),
}
ALWAYS_FINITE = frozenset(FEATURES)


def file_fields(sensor: Sensor) -> list[str]:
    """The features that are read from the files, beside x, y, z and the intensity."""
    return [name for name in sensor.features if name not in FEATURES]


def input_columns(sensor: Sensor) -> list[str]:
    """The fields that a model needs of each point, in the order of its array inputs."""
    named = sensor.intensity_field.lower() not in ("auto", "none")
    columns = ["x", "y", "z", sensor.intensity_field.lower() if named else "intensity"]
    if sensor.rows == "ring":
        columns.append(sensor.ring_field.lower())
    return columns + [name for name in file_fields(sensor) if name not in columns]
