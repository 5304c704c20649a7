"""The host's part of a training batch: reading its scans, and drawing all that is random."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rangeseg.common.device import to_device
from rangeseg.common.streams import progress, spread
from rangeseg.config.load import Config
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.image.cloud import Cloud, norm, stacked
from rangeseg.dataset.image.projection import with_places
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.sampling import objects
from rangeseg.dataset.sampling.augment import as_tensors, draw_changes
from rangeseg.dataset.sampling.batches import Batch, ScanBatch, build_batch, network_inputs
from rangeseg.dataset.sampling.cutouts import Cutouts, cutouts
from rangeseg.dataset.sampling.epoch_plan import MicroBatch, balanced_chances
from rangeseg.dataset.sampling.faults import with_faults
from rangeseg.dataset.sampling.mixing import as_mixing, draw_swap, pasted_classes
from rangeseg.dataset.sampling.objects import ObjectBank
from rangeseg.dataset.sampling.sectors import draw_sectors
from rangeseg.dataset.sampling.transforms import OnArrays, Sample, Transform, drop_points
from rangeseg.dataset.scan import ScanRef

CPU = torch.device("cpu")
# On a CPU, a set that fits into this is kept in memory. The loader's workers share the amount.
KEPT_BYTES = 1.5e9
# The last number in the seed of a planned scan, a spare one, a scan's objects, and its faults.
PLANNED, SPARE, OBJECTS, FAULTS = 1, 3, 4, 5
# The user's augmentations have the numbers from this one on.
USERS = 16
# The objects to paste are cut out of at most so many scans.
OBJECT_SCANS = 300
# What a loader's worker hands to the trainer.
Loaded = ScanBatch | Batch


class TrainingSamples:
    """Makes a run's batches, in two parts: `load` in a loader's worker, `finish` in the trainer.

    For a GPU the workers only read, and the device builds the batch. For a CPU they build it too,
    while the trainer is at the step before. The batch is the same either way.
    """

    def __init__(
        self,
        config: Config,
        refs: Sequence[ScanRef],
        device: torch.device = CPU,
        workers: int = 0,
        *,
        labelled: bool = True,
        augmentations: Mapping[str, Callable[..., Any]] | None = None,
        known_objects: Cutouts | None = None,
    ) -> None:
        self.arch, self.refs, self.device = config.arch, refs, device
        self.labelled = labelled  # false only to look at scans that have no labels yet
        self.reader = Reader(config)
        train = config.arch.train
        pasted = pasted_classes(train.augment, self.reader.classes)
        self.pasted = pasted if train.augment.polar_paste else None
        # Reading takes a noticeable share of the time only if a step sees little of each scan.
        self._keeps = device == CPU and train.crop < 1
        self._room_per_scan = KEPT_BYTES / max(1, workers) / len(refs)
        self._kept: dict[int, tuple[int, Cloud]] = {}  # by scan: an image width, and its cloud
        self.searched_scans = 0  # for objects
        pastes = labelled and train.augment.objects
        self.bank = ObjectBank((known_objects or self._objects()) if pastes else {})
        self.whole = self.bank.classes(self.reader.classes.count + 1)
        users = [
            OnArrays(function, where, stream, self.reader.classes)
            for stream, (where, function) in enumerate((augmentations or {}).items(), USERS)
        ]
        # Each scan passes through these in turn. Pasted objects must hide whatever lies behind.
        self.transforms: list[Transform] = [drop_points, *users, self._paste_objects, self._spoil]

    def _objects(self) -> Cutouts:
        """Cut the objects to paste out of up to `OBJECT_SCANS` evenly spaced training scans."""
        wanted = pasted_classes(self.arch.train.augment, self.reader.classes, objects.RARE)
        sensor = self._sensor(max(self.arch.train.widths, default=0))
        scans = spread(list(range(len(self.refs))), OBJECT_SCANS) if wanted.any() else []
        self.searched_scans = len(scans)
        clouds = (self._cloud(scan, sensor) for scan in scans)
        return cutouts(progress(clouds, len(scans), "finding objects"), wanted, sensor)

    def _paste_objects(self, cloud: Cloud, sample: Sample) -> Cloud:
        rng = np.random.default_rng([*sample.seed, OBJECTS])
        return self.bank.pasted(cloud, sample.sectors, self.arch.train.augment, sample.sensor, rng)

    def _spoil(self, cloud: Cloud, sample: Sample) -> Cloud:
        rng, chance = np.random.default_rng([*sample.seed, FAULTS]), self.arch.train.augment.faults
        return with_faults(cloud, chance, sample.sensor, self.reader.classes, rng)

    def load(self, micro_batch: MicroBatch) -> Loaded:
        if self.device == CPU and not self.arch.train.compile:
            return self.batch(micro_batch)
        return self.read(micro_batch)

    def finish(self, loaded: Loaded) -> Batch:
        if isinstance(loaded, Batch):
            return loaded
        inputs_of = _compiled_inputs() if self.arch.train.compile else network_inputs
        return self._build(to_device(loaded, self.device), inputs_of)

    def batch(self, micro_batch: MicroBatch) -> Batch:
        """Read the scans of one pass, and build their images and targets on the CPU."""
        return self._build(self.read(micro_batch), network_inputs)

    def _build(self, scans: ScanBatch, inputs_of: Callable[..., tuple[Tensor, Tensor]]) -> Batch:
        sensor = self._sensor(scans.micro_batch.epoch)
        return build_batch(scans, sensor, self.reader.classes.void, inputs_of)

    def _sensor(self, epoch: int) -> Sensor:
        """Return the sensor's keys with the image width that this epoch trains at."""
        arch = self.arch
        sensor = arch.dataset.sensor.at_width(arch.width_at(epoch) * arch.post.interleave)
        return sensor.model_copy(update={"wrap": arch.wraps_in_training})

    def read(self, micro_batch: MicroBatch) -> ScanBatch:
        """Read a micro-batch's scans, and draw their augmentations from the seed and the epoch."""
        arch, train, epoch = self.arch, self.arch.train, micro_batch.epoch
        config, sensor = train.augment, self._sensor(epoch)
        scans = list(micro_batch.scans)
        rngs = [
            np.random.default_rng([train.seed, epoch, p, PLANNED]) for p in micro_batch.positions
        ]
        crop_size = (
            sensor.img_prop.height,
            arch.crop_width(arch.width_at(epoch)) * arch.post.interleave,
        )
        swaps = [
            draw_swap(*crop_size, config, rng)
            for rng in rngs
            for _ in range(train.sectors_per_scan)
        ]
        if config.mixes and len(scans) == 1:  # a spare scan is read, only to be mixed in
            rngs.append(np.random.default_rng([train.seed, epoch, *micro_batch.positions, SPARE]))
            scans.append(int(rngs[1].integers(len(self.refs))))

        clouds = [self._cloud(scan, sensor) for scan in scans]
        draws = [
            draw_changes(len(cloud.valid), config, sensor, rng)
            for cloud, rng in zip(clouds, rngs, strict=True)
        ]
        plan = draw_sectors(arch, micro_batch, np.array([d.mirrored for d in draws]), rngs)

        def draw_scan(rng: np.random.Generator) -> Cloud:
            return self._cloud(int(rng.integers(len(self.refs))), sensor)

        for row, draw in enumerate(draws):
            seed, sectors = (
                [train.seed, epoch, *micro_batch.positions, SPARE],
                np.zeros((0, 0), int),
            )
            if row < len(micro_batch.positions):
                seed = [train.seed, epoch, micro_batch.positions[row]]
                sectors = plan.columns[row, : train.sectors_per_scan].numpy()
            for transform in self.transforms:
                clouds[row] = transform(clouds[row], Sample(seed, sensor, draw, sectors, draw_scan))
        cloud = stacked(clouds, self.reader.classes.void)
        return ScanBatch(
            cloud=cloud,
            changes=as_tensors(draws, config, cloud.valid.shape[1]),
            plan=plan,
            mixing=as_mixing(swaps, self.pasted, self.whole) if config.mixes else None,
            micro_batch=micro_batch,
        )

    def _cloud(self, scan: int, sensor: Sensor) -> Cloud:
        """Read a scan's cloud, or take it from memory. A small set is kept with its pixels."""
        width, cloud = self._kept.get(scan, (0, None))
        if cloud and width == sensor.img_prop.width:
            return cloud
        cloud = self.reader.cloud(self.refs[scan], labelled=self.labelled)
        if not self.labelled:
            cloud = replace(cloud, classes=torch.full(cloud.valid.shape, self.reader.classes.void))
        if not self._keeps:
            return cloud
        if not self.arch.train.augment.moves_points:
            cloud = with_places(cloud, norm(cloud.points), sensor)
        size = sum(part.nbytes for part in vars(cloud).values() if isinstance(part, Tensor))
        if size < self._room_per_scan:
            self._kept[scan] = sensor.img_prop.width, cloud
        return cloud


def sampling_chances(config: Config, refs: Sequence[ScanRef]) -> np.ndarray | None:
    """Return each scan's chance of being drawn under `train.sampler`, or None if all are equal."""
    if config.arch.train.sampler == "uniform":
        return None
    reader = Reader(config)
    return balanced_chances(reader.class_counts(refs), reader.classes.scored)


@cache
def _compiled_inputs() -> Callable[..., tuple[Tensor, Tensor]]:
    return torch.compile(network_inputs, dynamic=False)
