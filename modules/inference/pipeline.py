"""From a cloud to a class for each point: the one route of validation, prediction and export."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rangeseg.common.device import DTYPES, Compute, constant
from rangeseg.config.load import Config
from rangeseg.dataset.augment import mirror_matrix
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.cloud import Cloud, rotation
from rangeseg.dataset.features import Pixels
from rangeseg.dataset.projection import RangeImage, merge_columns, project, split_columns
from rangeseg.modules.inference.postprocess import smooth, to_points
from rangeseg.modules.networks import deployed
from rangeseg.modules.networks.columns import ColumnGroups
from rangeseg.modules.networks.cpu import speed_up
from rangeseg.modules.networks.unet import UNet


class Labelled(NamedTuple):
    """With K interleaved images, `image` and `probabilities` are K times as wide as the heads."""

    classes: Tensor  # (N,)
    image: RangeImage
    probabilities: Tensor  # (H, W * K, C); 0 for ignored classes
    heads: list[Tensor]  # logits, (K, C, h, w) each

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
        group = self.image.read(self.groups.sources()[0], self.logits[0].numel())
        return _looked_up(self.logits.permute(1, 2, 0).softmax(-1), group, self.classes)


def _looked_up(probabilities: Tensor, pixel: Tensor, classes: Tensor) -> Tensor:
    """Of (H, W, C), at points (N,). 0 for one that is in no pixel, which may have no class."""
    table, count = probabilities.flatten(), probabilities.shape[2]
    place = (pixel * count + classes).clamp(max=len(table))
    return F.pad(table, (0, 1)).index_select(0, place)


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
        return self.batch([cloud])[0]

    def batch(self, clouds: Sequence[Cloud]) -> list[Labelled]:
        """The network sees all clouds at once; each result is that of its cloud alone."""
        images = [project(cloud, self.sensor) for cloud in clouds]
        probabilities, heads = self._look_at_all_views(images, [i.features for i in images])
        count = self.post.interleave
        return [
            self._by_pixels(
                image, probabilities[i], [h[i * count : (i + 1) * count] for h in heads]
            )
            for i, image in enumerate(images)
        ]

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
        if not (one_view and post.chosen == "smooth" and type(self.network) is UNet):
            probabilities, heads = self._look_at_all_views([image], [features])
            return partial(self._by_pixels, image, probabilities[0], heads)
        # `smooth` needs no answer for each pixel, which would cost as much as the network.
        groups = ColumnGroups(
            features[None].contiguous(memory_format=torch.channels_last), self.stride
        )
        with self.compute.autocast():
            logits = self.network.of_groups(groups)[0][0]
        return partial(self._by_groups, image, logits, groups)

    def _by_pixels(self, image: RangeImage, probabilities: Tensor, heads: list[Tensor]) -> Labelled:
        classes = to_points(probabilities, image, self.post, self.classes, self.stride)
        return Labelled(classes, image, probabilities, heads)

    def _by_groups(
        self, image: RangeImage, logits: Tensor, groups: ColumnGroups
    ) -> LabelledByGroups:
        logits = logits.float().contiguous() + self.barred[:, None, None]
        classes = smooth(logits, image.narrowed(self.stride)[0], self.classes)
        return LabelledByGroups(classes, image, logits, groups)

    def _look_at_all_views(
        self, images: list[RangeImage], features: list[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """As `_look`, with the probabilities' mean over the mirrored and the turned views."""
        probabilities, heads = self._look(features)
        mirrors = (False, True) if self.post.mirror else (False,)
        views = [(m, turn) for m in mirrors for turn in range(self.post.rotations)]
        if len(views) > 1:
            others = (self._look_moved(images, *view) for view in views[1:])
            probabilities = sum(others, probabilities) / len(views)
        return probabilities, heads

    def _look(self, features: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """B inputs (channels, H, W * K) -> probabilities (B, H, W * K, C), and the heads."""
        count = self.post.interleave
        images = torch.cat([split_columns(image, count) for image in features])
        with self.compute.autocast():
            heads = self.network(images.contiguous(memory_format=torch.channels_last))
        by_image = heads[0].float().unflatten(0, (-1, count)).transpose(0, 1)
        logits = merge_columns(by_image).permute(0, 2, 3, 1)
        return (logits + self.barred).softmax(-1), heads

    def _look_moved(self, images: list[RangeImage], mirrored: bool, turn: int) -> Tensor:
        """Turning by whole columns and mirroring only move pixels, so both are undone exactly."""
        columns = self.sensor.img_prop.width * turn // self.post.rotations
        moved = [self._moved(image, mirrored, columns) for image in images]
        probabilities = self._look(moved)[0].roll(-columns, 2)
        return probabilities.flip(2) if mirrored else probabilities

    def _moved(self, image: RangeImage, mirrored: bool, columns: int) -> Tensor:
        """The features (channels, H, W * K) of the cloud, were it mirrored and then turned."""
        sensor = self.sensor
        matrix = rotation(0, 0, -360 * columns / sensor.img_prop.width)
        matrix = matrix @ (mirror_matrix(sensor) if mirrored else np.eye(3))
        xyz = torch.einsum("ij,jhw->ihw", constant(matrix, image.values), image.xyz)
        values = torch.cat([image.values[:1], xyz, image.values[4:]])

        def placed(maps: Tensor) -> Tensor:
            return (maps.flip(-1) if mirrored else maps).roll(columns, -1)

        return Pixels(placed(values), placed(image.occupied), sensor).features
