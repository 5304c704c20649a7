"""From a cloud to a class for each point. Validation, prediction and export all run this code.

The shapes are given for one scan. For a batch of B scans, (N,) is (B, N) and (H, W) is (B, H, W).
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rangeseg.common.device import DTYPES, Compute, constant, total_memory
from rangeseg.common.exportable import look_up, look_up_by_scan
from rangeseg.config.load import Config
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.image.cloud import Cloud, rotation
from rangeseg.dataset.image.features import Pixels
from rangeseg.dataset.image.projection import RangeImage, merge_columns, project, split_columns
from rangeseg.dataset.sampling.augment import mirror_matrix
from rangeseg.modules.inference.back_projection import smooth, to_points
from rangeseg.modules.networks import deployed
from rangeseg.modules.networks.columns import ColumnGroups, GroupedNetwork, GroupsOfPixels
from rangeseg.modules.networks.cpu import speed_up
from rangeseg.modules.networks.outputs import CheckedNetwork
from rangeseg.modules.networks.traits import traits_of

# In one batch on a GPU: enough that it has work between the launches.
MAX_BATCH_SCANS = 16
GPU_MEMORY_SHARE = 0.25
# The most activations of `channels` channels, and fp32 tensors of all classes, that exist at once.
ACTIVATIONS, CLASS_TENSORS = 24, 6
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
        pixel_bytes += CLASS_TENSORS * len(config.data.classes) * 4 + BACK_PROJECTION_BYTES
        pixels = int(GPU_MEMORY_SHARE * (total_memory(compute.device) or 0) / pixel_bytes)
    size = config.whole_sensor.img_prop
    return max(1, min(pixels // (size.height * size.width), MAX_BATCH_SCANS))


class Prediction(NamedTuple):
    """The points' classes, with the image and the pixels' probabilities from which they come.

    With K interleaved images, `image` and `probabilities` are K times as wide as the heads.
    """

    classes: Tensor  # (N,)
    image: RangeImage
    features: Tensor  # (channels, H, W * K), or (B, channels, H, W * K)
    probabilities: Tensor  # (H, W * K, C); 0 for ignored classes
    heads: list[Tensor]  # logits, (K, C, h, w) each, or (B * K, C, h, w)


class PointLabels(NamedTuple):
    """The prediction for a scan of N points."""

    classes: Tensor  # (N,)
    placed: Tensor  # (N,): the points that are in the image
    # This computes the probability (N,) of each point's class at its pixel; 0 for a no-return.
    confidence: Callable[[], Tensor]


def _looked_up(probabilities: Tensor, pixel: Tensor, classes: Tensor) -> Tensor:
    """Return each point's probability (N,) of its class in (H, W, C), or 0 if it has no pixel."""
    table, count = probabilities.flatten(-3), probabilities.shape[-1]
    place = (pixel * count + classes).clamp(max=table.shape[-1])
    return look_up_by_scan(F.pad(table, (0, 1)), place)


class PointPipeline(nn.Module):
    """Projection, a frozen copy of the network, test-time augmentation and back-projection."""

    barred: Tensor

    def __init__(self, network: nn.Module, config: Config, compute: Compute) -> None:
        super().__init__()
        self.post, self.compute = config.arch.post, compute
        self.classes = ClassMap(config.data)
        self.sensor = config.whole_sensor
        self.stride = config.arch.whole_stride
        frozen = deployed(network, self.sensor.wraps, DTYPES[compute.precision])
        self.network = speed_up(frozen, config.arch.train, compute.device)
        self.aux_heads = config.arch.trains_aux_heads
        # An ignored class is always a wrong answer, so it is never given.
        self.register_buffer("barred", torch.from_numpy(self.classes.ignored).float() * -1e30)
        self.to(compute.device).eval()

    def forward(self, cloud: Cloud) -> Prediction:
        """Label one scan or a batch. Each scan's result is what it would be alone."""
        image = project(cloud, self.sensor)
        features = image.features
        probabilities, heads = self._augmented_probabilities(image, features)
        classes = self._by_pixels(image, probabilities).classes
        return Prediction(classes, image, features, probabilities, heads)

    def checked_network(self) -> CheckedNetwork:
        network = self.network
        return CheckedNetwork(network, traits_of(network), self.classes.count, self.aux_heads)

    def label(self, image: RangeImage) -> PointLabels:
        """Label a projected cloud as `forward` would, without the pixels' results if it can."""
        return self.run_network(image, self.network_input(image))()

    def network_input(self, image: RangeImage) -> Tensor | ColumnGroups:
        """Return the features of a projected image, as groups if their logits will do.

        `smooth` needs no logits for each pixel, which would cost as much as the network.
        """
        post, network = self.post, self.network
        one_image = (post.interleave, post.rotations, post.mirror) == (1, 1, False)
        if not (one_image and post.method == "smooth" and isinstance(network, GroupedNetwork)):
            return image.features
        if network.averaged and self.stride > 1:
            return GroupsOfPixels(image, self.stride, network.averaged)
        features = image.features
        images = features if features.dim() == 4 else features[None]
        images = images.contiguous(memory_format=torch.channels_last)
        return ColumnGroups(images, self.stride, network.averaged)

    def run_network(
        self, image: RangeImage, given: Tensor | ColumnGroups
    ) -> Callable[[], PointLabels]:
        """Run the network on its `network_input`. Return a function that back-projects."""
        if isinstance(given, Tensor):
            return partial(self._by_pixels, image, self._augmented_probabilities(image, given)[0])
        assert isinstance(self.network, GroupedNetwork)
        with self.compute.autocast():
            logits = self.network.of_groups(given)[0]
        logits = logits.transpose(0, 1) if image.occupied.dim() == 3 else logits[0]
        return partial(self._by_groups, image, logits, given)

    def _by_pixels(self, image: RangeImage, probabilities: Tensor) -> PointLabels:
        classes = to_points(probabilities, image, self.post, self.classes, self.stride)
        confidence = partial(_looked_up, probabilities, image.pixel, classes)
        return PointLabels(classes, image.placed, confidence)

    def _by_groups(self, image: RangeImage, logits: Tensor, groups: ColumnGroups) -> PointLabels:
        """Back-project the logits (C, H, w) of a `GroupedNetwork`'s column groups."""
        logits = logits.float().contiguous() + self.barred.view(-1, *[1] * (logits.dim() - 1))
        classes = smooth(logits, image.narrowed(self.stride)[0], self.classes)

        def confidence() -> Tensor:
            # The softmax is spelt out, since a runtime would transpose the logits for its own.
            powers = (logits - logits.amax(0)).exp()
            table = powers * (1 / powers.sum(0))
            groups_of_points = image.read(groups.sources().view_as(image.occupied), 0)
            own = classes.clamp(max=len(table) - 1) * table[0].numel() + groups_of_points
            return look_up(table, own) * image.placed

        return PointLabels(classes, image.placed, confidence)

    def _augmented_probabilities(
        self, image: RangeImage, features: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the heads, and the probabilities averaged over the mirrored and turned images."""
        probabilities, heads = self._probabilities(features)
        mirrors = (False, True) if self.post.mirror else (False,)
        variants = [(m, turn) for m in mirrors for turn in range(self.post.rotations)]
        if len(variants) > 1:
            others = (self._moved_probabilities(image, *variant) for variant in variants[1:])
            probabilities = sum(others, probabilities) / len(variants)
        return probabilities, heads

    def _probabilities(self, features: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Run the network on `features`. Return the probabilities (H, W * K, C) and the heads."""
        count = self.post.interleave
        images = split_columns(features, count).movedim(0, -4).flatten(0, -4)
        with self.compute.autocast():
            heads = self.checked_network()(images).heads
        by_image = heads[0].float().unflatten(0, (*features.shape[:-3], count)).movedim(-4, 0)
        logits = merge_columns(by_image).movedim(-3, -1)
        return (logits + self.barred).softmax(-1), heads

    def _moved_probabilities(self, image: RangeImage, mirrored: bool, turn: int) -> Tensor:
        """Return the probabilities of the mirrored and turned image, moved back to their pixels."""
        columns = self.sensor.img_prop.width * turn // self.post.rotations
        probabilities = self._probabilities(self._moved(image, mirrored, columns))[0]
        axis = probabilities.dim() - 2
        probabilities = probabilities.roll(-columns, axis)
        return probabilities.flip(axis) if mirrored else probabilities

    def _moved(self, image: RangeImage, mirrored: bool, columns: int) -> Tensor:
        """Return the network's input for the image's points, mirrored and turned by `columns`.

        Its shape is (channels, H, W * K), for K interleaved images.
        """
        sensor = self.sensor
        matrix = rotation(0, 0, -360 * columns / sensor.img_prop.width)
        matrix = matrix @ (mirror_matrix(sensor) if mirrored else np.eye(3))
        xyz = constant(matrix, image.values).mm(image.xyz.flatten(1)).view_as(image.xyz)
        values = torch.cat([image.values[:1], xyz, image.values[4:]])

        def placed(x: Tensor) -> Tensor:
            return (x.flip(-1) if mirrored else x).roll(columns, -1)

        return Pixels(placed(values), placed(image.occupied), sensor).features
