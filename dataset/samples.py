"""From a planned piece to the tensors that the network trains on."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rangeseg.config.load import Config
from rangeseg.dataset.augment import augment
from rangeseg.dataset.cloud import Cloud
from rangeseg.dataset.mixing import mix, pasted_classes
from rangeseg.dataset.projection import project
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.sampler import Piece
from rangeseg.dataset.scan import ScanRef


class Batch(NamedTuple):
    images: Tensor  # (B, 5, H, W), channels-last
    targets: Tensor  # (B, H, W), int16; `ClassMap.void` where empty
    piece: Piece


class TrainingSamples:
    def __init__(self, config: Config, refs: Sequence[ScanRef]) -> None:
        self.arch, self.refs = config.arch, refs
        self.reader = Reader(config)
        self.rare = pasted_classes(config.arch.train.augment, self.reader.classes)

    def sample(self, scan: int, epoch: int, position: int) -> tuple[Tensor, Tensor]:
        """Image (5, H, W) and target (H, W). Depends on the seed and the arguments alone."""
        keys, images = self.arch.train, self.arch.post.interleave
        random = np.random.default_rng([keys.seed, epoch, position, 1])
        width = self.arch.width_at(epoch)
        sensor = self.arch.dataset.sensor.at_width(width * images)

        def another() -> Cloud:
            return self.reader.cloud(self.refs[int(random.integers(len(self.refs)))])

        cloud = self.reader.cloud(self.refs[scan])
        cloud = mix(cloud, another, keys.augment, self.rare, sensor, random)
        cloud = augment(cloud, keys.augment, sensor, random)
        assert cloud.classes is not None
        image = project(cloud, sensor)
        features, target = image.features, image.paint(cloud.classes, self.reader.classes.void)
        if keys.crop == 1 and images == 1:
            return features, target

        # One of the interleaved images, as prediction will see it, and a stretch of that.
        kept = max(16, round(width * keys.crop))
        starts = 1 if kept == width else width if sensor.full_circle else width - kept + 1
        columns = (int(random.integers(starts)) + torch.arange(kept)) % width
        columns = columns * images + int(random.integers(images))
        return features[..., columns], target[..., columns]

    def batch(self, piece: Piece) -> Batch:
        pairs = zip(piece.scans, piece.positions, strict=True)
        images, targets = zip(*(self.sample(s, piece.epoch, p) for s, p in pairs), strict=True)
        pixels = torch.stack([image.permute(1, 2, 0) for image in images])
        return Batch(pixels.permute(0, 3, 1, 2), torch.stack(targets), piece)
