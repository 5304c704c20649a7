"""Training samples made of sectors (`train.sectors`): the quick route for wide images.

The sector is cut out first. Augmentation then changes its points and leaves each in its pixel, and
mixing takes pixels from the sectors of other scans.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rangeseg.config.arch import Arch
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.augment import augment, crop_columns, mirror_matrix
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.cloud import Cloud, norm, transform
from rangeseg.dataset.features import Pixels, file_fields
from rangeseg.dataset.mixing import band_mask, pasted_classes
from rangeseg.dataset.panorama import KeptPanorama, Panorama, Sector
from rangeseg.dataset.projection import FAR
from rangeseg.dataset.surroundings import levelling_matrix

# A set whose images fit into this is kept in memory. The loader's workers share the amount.
KEPT_BYTES = 2**30


class View(NamedTuple):
    """A sector as the network is to see it."""

    features: Tensor  # (channels, H, W)
    classes: Tensor  # (H, W)
    range: Tensor  # (H, W); `FAR` where empty


class SectorSamples:
    """Makes the samples of one image width."""

    def __init__(
        self, arch: Arch, width: int, classes: ClassMap, read: Callable[[int], Cloud], scans: int
    ) -> None:
        self.width, self.classes, self.read, self.scans = width, classes, read, scans
        self.arch, self.config = arch, arch.train.augment
        self.sensor = arch.dataset.sensor.at_width(width * arch.post.interleave)
        self.pasted = F.pad(pasted_classes(self.config, classes), (0, 1))
        self.crop_sensor = self.sensor.model_copy(update={"wrap": arch.wraps_in_training})
        # Mirroring moves pixels, so it happens here, and `augment` does the rest.
        self.without_mirror = self.config.model_copy(update={"probability": 1, "mirror": 0})
        # Its plane is upright, so that the ground stays where a tilted sensor has it.
        level = levelling_matrix(self.sensor)
        self.mirror = level.T @ mirror_matrix(self.sensor) @ level

        self.kept = None
        if scans * _image_bytes(self.sensor) * max(1, arch.train.workers) <= KEPT_BYTES:
            self.kept = [KeptPanorama(self._read_panorama(scan)) for scan in range(scans)]

    def _read_panorama(self, scan: int) -> Panorama:
        return Panorama(self.read(scan), self.sensor, self.classes.void)

    def sample(self, scan: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Image (channels, H, W) and target (H, W)."""
        # Both scans look the same way, so that a street runs on where they meet.
        columns = crop_columns(self.arch, self.width, rng)
        # Features are derived from all interleaved images side by side, as in prediction.
        images = self.arch.post.interleave
        mine = slice(int(columns[0]) % images, None, images)
        columns = (columns[:, None] // images * images + np.arange(images)).ravel()
        own = self._view(scan, columns, rng)
        other = cache(lambda: self._view(int(rng.integers(self.scans)), columns, rng))

        swapped = self._swapped_pixels(own, other, rng)
        features, target = own.features, own.classes
        if swapped.any():
            # With weights of 0 and 1 this is exact, and several times faster than `where`.
            features.lerp_(other().features, swapped.float())
            target = other().classes.where(swapped, target)
        return features[..., mine], target[..., mine]

    def _view(self, scan: int, columns: np.ndarray, rng: np.random.Generator) -> View:
        """Features are derived before the mixing, which would put false edges into them."""
        panorama = self.kept[scan] if self.kept else self._read_panorama(scan)
        if rng.random() < self.config.probability:
            sector = self._augmented(panorama, columns, rng)
        else:
            sector = panorama.sector(columns)
        points = sector.points * sector.occupied.float()
        distance = norm(points).add_((~sector.occupied).float(), alpha=FAR)
        pixels = Pixels(torch.cat([distance[None], points]), sector.occupied, self.crop_sensor)
        return View(pixels.features, sector.classes, distance)

    def _augmented(
        self, panorama: Panorama | KeptPanorama, columns: np.ndarray, rng: np.random.Generator
    ) -> Sector:
        mirrored = rng.random() < self.config.mirror
        sector = panorama.sector(columns[::-1] if mirrored else columns)
        points = sector.points.flatten(1)
        if mirrored:
            points = transform(points, self.mirror, np.zeros(3))

        height, width = sector.occupied.shape
        rows = torch.arange(float(height))[:, None].expand(height, width)
        cloud = Cloud(points, sector.occupied.flatten(), rows.flatten())
        cloud = augment(cloud, self.without_mirror, self.sensor, rng)
        occupied = cloud.valid.view(height, width)
        classes = sector.classes.masked_fill(~occupied, self.classes.void)
        return Sector(cloud.points.view(-1, height, width), occupied, classes)

    def _swapped_pixels(
        self, own: View, other: Callable[[], View], rng: np.random.Generator
    ) -> Tensor:
        """A mask (H, W) of those that come from the other scan, by the rules of `mixing.mix`."""
        height, width = own.classes.shape
        swapped = torch.zeros(height, width, dtype=torch.bool)
        if rng.random() < self.config.polar_swap:
            swapped[:, round(rng.uniform(0.25, 0.75) * width) :] = True
        if rng.random() < self.config.laser_mix:
            swapped ^= band_mask(height, rng)[:-1, None]
        if rng.random() < self.config.polar_paste:
            swapped |= self.pasted[other().classes.long()] & (other().range < own.range)
        return swapped


def _image_bytes(sensor: Sensor) -> int:
    """Of a `KeptPanorama`."""
    pixel = 4 * (4 + len(file_fields(sensor))) + 1 + 2
    return sensor.img_prop.height * sensor.img_prop.width * pixel
