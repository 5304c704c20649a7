"""The one route from a batch of scans to what the network trains on.

`build_batch` moves the points, projects them, cuts out the sectors and changes their pixels, and
derives the features and mixes them. It works on all scans at once and on any device, and no shape
in it depends on a value. All that is random has been drawn by then; see samples.py.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rangeseg.common.device import constant
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.image.cloud import Cloud, norm
from rangeseg.dataset.image.features import FAR, Pixels
from rangeseg.dataset.image.projection import nearest_in_pixels, pixels_of
from rangeseg.dataset.sampling.augment import Changes, change_pixels, move_points
from rangeseg.dataset.sampling.cutouts import NO_RETURN
from rangeseg.dataset.sampling.epoch_plan import MicroBatch
from rangeseg.dataset.sampling.mixing import Mixing, mix
from rangeseg.dataset.sampling.sectors import SectorPlan


class ScanBatch(NamedTuple):
    """The B scans of one pass as they were read, with all random choices for them."""

    cloud: Cloud
    changes: Changes
    plan: SectorPlan
    mixing: Mixing | None
    micro_batch: MicroBatch


class Sectors(NamedTuple):
    """The pixels of V sectors, before they have features."""

    values: Tensor  # (5 + F, V, H, w), as in `Pixels`
    occupied: Tensor  # (V, H, w)
    classes: Tensor  # (V, H, w)


class Batch(NamedTuple):
    """The images and targets of the S sectors of one pass, scan by scan."""

    images: Tensor  # (S, channels, H, w), channels-last
    targets: Tensor  # (S, H, w), int16; `ClassMap.void` where empty
    micro_batch: MicroBatch

    @property
    def sectors_per_scan(self) -> int:
        return len(self.images) // len(self.micro_batch.scans)

    @property
    def real(self) -> int:
        """The number of sectors that enter the loss. They come first."""
        return self.micro_batch.real * self.sectors_per_scan


def network_inputs(
    sectors: Sectors, sensor: Sensor, plan: SectorPlan, mixing: Mixing | None
) -> tuple[Tensor, Tensor]:
    """Derive the cropped pixels' features, mix them, and return the images and targets.

    The shapes are fixed, so this can be compiled. A mixed pixel keeps the features that it has in
    its scan, since deriving them from the mixed image would put a false edge along every cut.
    """
    pixels = Pixels(sectors.values, sectors.occupied, sensor)
    blocks: Iterable[Tensor] = pixels.feature_blocks()
    targets = sectors.classes
    if mixing is not None and plan.partners is not None:
        blocks, targets = mix(blocks, targets, pixels.range, plan.partners, mixing)
    images = torch.cat(list(blocks), 1)
    if plan.shown is not None:
        images = images.take_along_dim(plan.shown[:, None, None], 3)
        targets = targets.take_along_dim(plan.shown[:, None], 2)
    return images.contiguous(memory_format=torch.channels_last), targets


def build_batch(
    scans: ScanBatch,
    sensor: Sensor,
    void: int,
    inputs_of: Callable[..., tuple[Tensor, Tensor]] = network_inputs,
) -> Batch:
    """Augment, project, crop and mix a batch of scans into the network's images and targets."""
    cloud = move_points(scans.cloud, scans.changes)
    winner = _winners(cloud, scans.plan.columns, sensor)
    sectors = _cut(cloud, winner, scans.changes, void)
    if (order := scans.plan.order) is not None:
        sectors = Sectors(*(part.index_select(-3, order) for part in sectors))
    images, targets = inputs_of(sectors, sensor, scans.plan, scans.mixing)
    return Batch(images, targets, scans.micro_batch)


def _winners(cloud: Cloud, columns: Tensor, sensor: Sensor) -> Tensor:
    """Project the scans, and return the nearest point's index in each pixel of the crops.

    The result is (B, crops, H, w), and N for an empty pixel.
    """
    height, width = sensor.img_prop.height, sensor.img_prop.width
    distance = norm(cloud.points).clamp_(max=FAR)
    _, winner = nearest_in_pixels(pixels_of(cloud, distance, sensor), distance, height * width)
    row_starts = torch.arange(0, height * width, width, device=columns.device)
    wanted = row_starts[:, None] + columns[:, :, None]
    return winner.gather(1, wanted.flatten(1)).view_as(wanted)


def _cut(cloud: Cloud, winner: Tensor, changes: Changes, void: int) -> Sectors:
    """Gather the points that are in the sectors' pixels, and mirror and scale them."""
    count = cloud.valid.shape[1]
    if changes.kept_rows is not None:
        winner = winner.where(changes.kept_rows[:, None, :, None], count)
    shape, winner = (-1, *winner.shape[2:]), winner.flatten(1)
    classes = F.pad(cloud.truth, (0, 1), value=NO_RETURN).gather(1, winner)
    occupied = classes != NO_RETURN
    filled = occupied.float()

    index = winner.clamp(max=count - 1).expand(len(cloud.points), -1, -1)
    points = change_pixels(cloud.points.gather(2, index), changes).mul_(filled)
    ranges = norm(points).add_(1 - filled, alpha=FAR)
    values = torch.cat([ranges[None], points])
    classes = classes.where(occupied, constant(void, classes))
    return Sectors(values.view(len(values), *shape), occupied.view(shape), classes.view(shape))
