"""From a planned micro-batch to the tensors that the network trains on."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rangeseg.config.load import Config
from rangeseg.dataset.augment import augment, crop_columns
from rangeseg.dataset.cloud import Cloud
from rangeseg.dataset.epoch_plan import MicroBatch
from rangeseg.dataset.mixing import mix, pasted_classes
from rangeseg.dataset.projection import project
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import ScanRef
from rangeseg.dataset.sectors import SectorSamples


class Batch(NamedTuple):
    """The tensors of one micro-batch."""

    images: Tensor  # (B, channels, H, W), channels-last
    targets: Tensor  # (B, H, W), int16; `ClassMap.void` where empty
    micro_batch: MicroBatch


class TrainingSamples:
    """Reads, mixes, augments, projects and crops the training scans."""

    def __init__(self, config: Config, refs: Sequence[ScanRef], *, labelled: bool = True) -> None:
        self.labelled = labelled  # false only to look at scans that have no labels yet
        self.arch, self.refs = config.arch, refs
        self.reader = Reader(config)
        self.rare = pasted_classes(config.arch.train.augment, self.reader.classes)
        self._sectors: SectorSamples | None = None  # made by the process that first needs them

    def sample(self, scan: int, epoch: int, position: int) -> tuple[Tensor, Tensor]:
        """Image (channels, H, W) and target (H, W), which depend on the seed and the arguments."""
        config = self.arch.train
        images = self.arch.post.interleave
        rng = np.random.default_rng([config.seed, epoch, position, 1])
        width = self.arch.width_at(epoch)
        if config.sectors:
            return self._sectors_at(width).sample(scan, rng)
        sensor = self.arch.dataset.sensor.at_width(width * images)

        def another() -> Cloud:
            return self._cloud(int(rng.integers(len(self.refs))))

        cloud = self._cloud(scan)
        cloud = mix(cloud, another, config.augment, self.rare, sensor, rng)
        cloud = augment(cloud, config.augment, sensor, rng)
        assert cloud.classes is not None
        image = project(cloud, sensor)
        features, target = image.features, image.paint(cloud.classes, self.reader.classes.void)
        if config.crop == 1 and images == 1:
            return features, target
        columns = torch.from_numpy(crop_columns(self.arch, width, rng))
        return features[..., columns], target[..., columns]

    def _sectors_at(self, width: int) -> SectorSamples:
        if self._sectors is None or self._sectors.width != width:
            classes, scans = self.reader.classes, len(self.refs)
            self._sectors = SectorSamples(self.arch, width, classes, self._cloud, scans)
        return self._sectors

    def _cloud(self, scan: int) -> Cloud:
        if self.labelled:
            return self.reader.cloud(self.refs[scan])
        cloud = self.reader.cloud(self.refs[scan], labelled=False)
        return replace(cloud, classes=torch.full(cloud.valid.shape, self.reader.classes.void))

    def batch(self, micro_batch: MicroBatch) -> Batch:
        pairs = zip(micro_batch.scans, micro_batch.positions, strict=True)
        images, targets = zip(
            *(self.sample(s, micro_batch.epoch, p) for s, p in pairs), strict=True
        )
        pixels = torch.stack([image.permute(1, 2, 0) for image in images])
        return Batch(pixels.permute(0, 3, 1, 2), torch.stack(targets), micro_batch)
