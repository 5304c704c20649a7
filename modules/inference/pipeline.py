"""From a cloud to a class for each point: the one route of validation, prediction and export.

The shapes are given for one scan. For a batch of B scans, (N,) is (B, N) and (H, W) is (B, H, W).
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rangeseg.common.device import DTYPES, Compute, constant
from rangeseg.common.exportable import look_up_by_scan
from rangeseg.common.memory import total_memory
from rangeseg.config.load import Config
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.image.cloud import Cloud, rotation
from rangeseg.dataset.image.features import Pixels
from rangeseg.dataset.image.projection import RangeImage, merge_columns, project, split_columns
from rangeseg.dataset.sampling.augment import mirror_matrix
from rangeseg.modules.inference.back_projection import smooth, to_points
from rangeseg.modules.networks import deployed
from rangeseg.modules.networks.columns import ColumnGroups
from rangeseg.modules.networks.cpu import speed_up
from rangeseg.modules.networks.unet import UNet

# In one batch on a GPU: enough that it has work between the launches.
MAX_BATCH_SCANS = 16
GPU_MEMORY_SHARE = 0.25
# At most so many activations of `channels` channels, and fp32 maps of all classes, exist at once.
ACTIVATIONS, CLASS_MAPS = 24, 6
BACK_PROJECTION_BYTES = 1024  # for each pixel
# A CPU is fastest on no more pixels than its cache holds.
CPU_PIXELS = 2**16


def scans_per_batch(config: Config, compute: Compute) -> int:
    """Return how many scans the pipeline should take at once on that device."""
    pixels = CPU_PIXELS
    if compute.on_gpu:
        pixel_bytes = (
            ACTIVATIONS * config.arch.network.channels * DTYPES[compute.precision].itemsize
        )
        pixel_bytes += CLASS_MAPS * len(config.data.classes) * 4 + BACK_PROJECTION_BYTES
        pixels = int(GPU_MEMORY_SHARE * (total_memory(compute.device) or 0) / pixel_bytes)
    size = config.whole_sensor.img_prop
    return max(1, min(pixels // (size.height * size.width), MAX_BATCH_SCANS))


class Labelled(NamedTuple):
    """With K interleaved images, `image` and `probabilities` are K times as wide as the heads."""

    classes: Tensor  # (N,)
    image: RangeImage
    features: Tensor  # (channels, H, W * K), or (B, channels, H, W * K)
    probabilities: Tensor  # (H, W * K, C); 0 for ignored classes
    heads: list[Tensor]  # logits, (K, C, h, w) each, or (B * K, C, h, w)

    @property
    def placed(self) -> Tensor:
        return self.image.placed

    def confidence(self) -> Tensor:
        """(N,): the probability of each point's class at its pixel; 0 for a no-return."""
        return _looked_up(self.probabilities, self.image.pixel, self.classes)


class LabelledByGroups(NamedTuple):
    """The same answers from the groups of columns in which `unet` works."""

    classes: Tensor  # (N,)
    image: RangeImage
    logits: Tensor  # (C, H, w)
    groups: ColumnGroups

    @property
    def placed(self) -> Tensor:
        return self.image.placed

    def confidence(self) -> Tensor:
        height, width = self.logits.shape[-2:]
        sources = self.groups.sources().view_as(self.image.occupied)
        if sources.dim() == 3:
            sources = sources % (height * width)  # they are counted through the batch
        group = self.image.read(sources, height * width)
        return _looked_up(self.logits.movedim(0, -1).softmax(-1), group, self.classes)


def _looked_up(probabilities: Tensor, pixel: Tensor, classes: Tensor) -> Tensor:
    """Of (H, W, C), at points (N,). 0 for one that is in no pixel, which may have no class."""
    table, count = probabilities.flatten(-3), probabilities.shape[-1]
    place = (pixel * count + classes).clamp(max=table.shape[-1])
    return look_up_by_scan(F.pad(table, (0, 1)), place)


class PointPipeline(nn.Module):
    """Projection, a frozen copy of the network, its further views, and post-processing."""

    barred: Tensor

    def __init__(self, network: nn.Module, config: Config, compute: Compute) -> None:
        super().__init__()
        self.post, self.compute = config.arch.post, compute
        self.classes = ClassMap(config.data)
        self.sensor = config.whole_sensor
        self.stride = config.arch.whole_stride
        frozen = deployed(network, self.sensor.wraps, DTYPES[compute.precision])
        self.network = speed_up(frozen, config.arch.train, compute.device)
        # An ignored class is always a wrong answer, so it is never given.
        self.register_buffer("barred", torch.from_numpy(self.classes.ignored).float() * -1e30)
        self.to(compute.device).eval()

    def forward(self, cloud: Cloud) -> Labelled:
        """Label one scan or a batch. Each scan's result is what it would be alone."""
        image = project(cloud, self.sensor)
        features = image.features
        return self._by_pixels(image, features, *self._look_at_all_views(image, features))

    def label(self, cloud: Cloud) -> Labelled | LabelledByGroups:
        """Only what concerns the points, which may be quicker."""
        image = project(cloud, self.sensor)
        return self.look(image, image.features)()

    def look(
        self, image: RangeImage, features: Tensor
    ) -> Callable[[], Labelled | LabelledByGroups]:
        """Runs the network, and gives the way back to the points as a function."""
        post = self.post
        one_view = (post.interleave, post.rotations, post.mirror) == (1, 1, False)
        if not (one_view and post.method == "smooth" and type(self.network) is UNet):
            looked = self._look_at_all_views(image, features)
            return partial(self._by_pixels, image, features, *looked)
        # `smooth` needs no answer for each pixel, which would cost as much as the network.
        images = features if features.dim() == 4 else features[None]
        groups = ColumnGroups(images.contiguous(memory_format=torch.channels_last), self.stride)
        with self.compute.autocast():
            logits = self.network.of_groups(groups)[0]
        logits = logits.transpose(0, 1) if features.dim() == 4 else logits[0]
        return partial(self._by_groups, image, logits, groups)

    def _by_pixels(
        self, image: RangeImage, features: Tensor, probabilities: Tensor, heads: list[Tensor]
    ) -> Labelled:
        classes = to_points(probabilities, image, self.post, self.classes, self.stride)
        return Labelled(classes, image, features, probabilities, heads)

    def _by_groups(
        self, image: RangeImage, logits: Tensor, groups: ColumnGroups
    ) -> LabelledByGroups:
        logits = logits.float().contiguous() + self.barred.view(-1, *[1] * (logits.dim() - 1))
        classes = smooth(logits, image.narrowed(self.stride)[0], self.classes)
        return LabelledByGroups(classes, image, logits, groups)

    def _look_at_all_views(
        self, image: RangeImage, features: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """As `_look`, with the probabilities' mean over the mirrored and the turned views."""
        probabilities, heads = self._look(features)
        mirrors = (False, True) if self.post.mirror else (False,)
        views = [(m, turn) for m in mirrors for turn in range(self.post.rotations)]
        if len(views) > 1:
            others = (self._look_moved(image, *view) for view in views[1:])
            probabilities = sum(others, probabilities) / len(views)
        return probabilities, heads

    def _look(self, features: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the probabilities (H, W * K, C) and the heads for `Labelled.features`."""
        count = self.post.interleave
        images = split_columns(features, count).movedim(0, -4).flatten(0, -4)
        with self.compute.autocast():
            heads = self.network(images.contiguous(memory_format=torch.channels_last))
        by_image = heads[0].float().unflatten(0, (*features.shape[:-3], count)).movedim(-4, 0)
        logits = merge_columns(by_image).movedim(-3, -1)
        return (logits + self.barred).softmax(-1), heads

    def _look_moved(self, image: RangeImage, mirrored: bool, turn: int) -> Tensor:
        """Turning by whole columns and mirroring only move pixels, so both are undone exactly."""
        columns = self.sensor.img_prop.width * turn // self.post.rotations
        probabilities = self._look(self._moved(image, mirrored, columns))[0]
        axis = probabilities.dim() - 2
        probabilities = probabilities.roll(-columns, axis)
        return probabilities.flip(axis) if mirrored else probabilities

    def _moved(self, image: RangeImage, mirrored: bool, columns: int) -> Tensor:
        """The features (channels, H, W * K) of the cloud, were it mirrored and then turned."""
        sensor = self.sensor
        matrix = rotation(0, 0, -360 * columns / sensor.img_prop.width)
        matrix = matrix @ (mirror_matrix(sensor) if mirrored else np.eye(3))
        xyz = constant(matrix, image.values).mm(image.xyz.flatten(1)).view_as(image.xyz)
        values = torch.cat([image.values[:1], xyz, image.values[4:]])

        def placed(maps: Tensor) -> Tensor:
            return (maps.flip(-1) if mirrored else maps).roll(columns, -1)

        return Pixels(placed(values), placed(image.occupied), sensor).features
