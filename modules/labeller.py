"""From a cloud to a class for each point: the one route of validation, prediction and export."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rangeseg.common.device import Compute
from rangeseg.config.load import Config
from rangeseg.dataset.augment import mirror_matrix
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.cloud import Cloud, rotation
from rangeseg.dataset.projection import RangeImage, merge_columns, project, split_columns
from rangeseg.modules.networks import deployed
from rangeseg.modules.postprocess import to_points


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


class Labeller(nn.Module):
    barred: Tensor

    def __init__(
        self, network: nn.Module, config: Config, compute: Compute, *, aux: bool = False
    ) -> None:
        super().__init__()
        self.post, self.compute = config.arch.post, compute
        self.classes = ClassMap(config.data)
        self.sensor = config.sensor.at_width(config.sensor.img_prop.width * self.post.interleave)
        self.network = deployed(network, self.sensor.wraps, aux=aux)
        # An ignored class is always a wrong answer, so it is never given.
        self.register_buffer("barred", torch.from_numpy(self.classes.ignored) * -1e30)
        self.to(compute.device).eval()

    def forward(self, cloud: Cloud) -> Labelled:
        image = project(cloud, self.sensor)
        probabilities, heads = self._look(image.features)
        mirrors = (False, True) if self.post.mirror else (False,)
        views = [(m, turn) for m in mirrors for turn in range(self.post.rotations)]
        if len(views) > 1:
            others = (self._look_moved(image, *view) for view in views[1:])
            probabilities = sum(others, probabilities) / len(views)
        classes = to_points(probabilities, image, self.post, self.classes)
        return Labelled(classes, image, probabilities, heads)

    def _look(self, features: Tensor) -> tuple[Tensor, list[Tensor]]:
        """(5, H, W * K) -> probabilities (H, W * K, C), and the heads' logits."""
        images = split_columns(features, self.post.interleave)
        with self.compute.autocast():
            heads = self.network(images.contiguous(memory_format=torch.channels_last))
        logits = merge_columns(heads[0].float()).permute(1, 2, 0)
        return (logits + self.barred).softmax(-1), heads

    def _look_moved(self, image: RangeImage, mirrored: bool, turn: int) -> Tensor:
        """Turning by whole columns and mirroring only move pixels, so both are undone exactly."""
        sensor = self.sensor
        columns = sensor.img_prop.width * turn // self.post.rotations
        matrix = rotation(0, 0, -360 * columns / sensor.img_prop.width)
        matrix = matrix @ (mirror_matrix(sensor) if mirrored else np.eye(3))
        new = image.features.new_tensor
        xyz = torch.einsum("ij,jhw->ihw", new(matrix), image.geometry[1:])
        means, stds = (new(v[1:4])[:, None, None] for v in (sensor.img_means, sensor.img_stds))
        xyz = (xyz - means) / stds * image.occupied
        features = torch.cat([image.features[:1], xyz, image.features[4:]])
        features = (features.flip(2) if mirrored else features).roll(columns, 2)
        probabilities = self._look(features)[0].roll(-columns, 1)
        return probabilities.flip(1) if mirrored else probabilities
