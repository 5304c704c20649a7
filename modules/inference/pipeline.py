"""From a cloud to a class for each point: the one route of validation, prediction and export."""

from collections.abc import Sequence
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
from rangeseg.modules.inference.postprocess import to_points
from rangeseg.modules.networks import deployed
from rangeseg.modules.networks.cpu import speed_up


class Labelled(NamedTuple):
    """With K interleaved images, `image` and `probabilities` are K times as wide as the heads."""

    classes: Tensor  # (N,)
    image: RangeImage
    probabilities: Tensor  # (H, W * K, C); 0 for ignored classes
    heads: list[Tensor]  # logits, (K, C, h, w) each

    def confidence(self) -> Tensor:
        """(N,): the probability of each point's class at its pixel; 0 for a no-return."""
        table = F.pad(self.probabilities.flatten(0, 1), (0, 1, 0, 1))
        return table[self.image.pixel, self.classes]

    def mean_confidence(self) -> float:
        """Over the points that are in the image. 1 if there are none, as nothing is in doubt."""
        placed = self.image.placed
        return float(self.confidence()[placed].mean()) if placed.any() else 1.0


class PointPipeline(nn.Module):
    """Projection, a frozen copy of the network, its further views, and post-processing."""

    barred: Tensor

    def __init__(self, network: nn.Module, config: Config, compute: Compute) -> None:
        super().__init__()
        self.post, self.compute = config.arch.post, compute
        self.classes = ClassMap(config.data)
        self.sensor = config.whole_sensor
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
        probabilities, heads = self._look([image.features for image in images])
        mirrors = (False, True) if self.post.mirror else (False,)
        views = [(m, turn) for m in mirrors for turn in range(self.post.rotations)]
        if len(views) > 1:
            others = (self._look_moved(images, *view) for view in views[1:])
            probabilities = sum(others, probabilities) / len(views)
        count = self.post.interleave
        results = []
        for i, image in enumerate(images):
            classes = to_points(probabilities[i], image, self.post, self.classes)
            own_heads = [head[i * count : (i + 1) * count] for head in heads]
            results.append(Labelled(classes, image, probabilities[i], own_heads))
        return results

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
