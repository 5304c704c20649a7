"""Training `small` on scans of many sensors, with the trainer's own batches and steps.

A batch has one kind of sensor, since its images must have one size.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from benchmarks.starter.scans import SHARES, Scans
from benchmarks.starter.sensors import KINDS, Kind
from rangeseg.common.device import Compute
from rangeseg.common.distributed.ranks import Ranks
from rangeseg.config.load import Config, Overrides, load_config
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.image.cloud import Cloud
from rangeseg.dataset.sampling.batches import Batch
from rangeseg.dataset.sampling.epoch_plan import MicroBatch
from rangeseg.dataset.sampling.samples import TrainingSamples
from rangeseg.modules.checkpoint import Checkpoint, RunFacts, TrainState
from rangeseg.modules.networks import build_network, set_wrapping
from rangeseg.modules.optim.schedule import learning_rate
from rangeseg.modules.training.step import TrainStep

HERE = Path(__file__).parent
# A step has about so many groups of columns, and a sector at least this many degrees.
GROUPS_IN_A_STEP, SECTOR = 3 * 64 * 128, 90
SAVED_STEPS = 500
# For this last share of the steps, batch norm keeps its statistics, as it will in prediction.
# Before, it takes those of each batch, which tell the sensors apart.
FIXED_NORMS = 0.25


def recipe(overrides: Overrides = ()) -> Config:
    return load_config(HERE / "arch.yaml", HERE / "data.yaml", overrides)


def config_for(kind: Kind, config: Config) -> Config:
    """Return the recipe with the image of one kind of sensor, and a batch size that suits it."""
    sensor = {"img_prop.width": kind.width, "img_prop.height": kind.height}
    sensor |= {"fov_left": kind.span / 2, "fov_right": -kind.span / 2}
    keys = {f"dataset.sensor.{key}": value for key, value in sensor.items()}
    crop = SECTOR / kind.span if kind.span == 360 else 1
    groups = kind.height * kind.width * crop / config.changed(keys).arch.column_stride
    size = max(1, round(GROUPS_IN_A_STEP / groups))
    return config.changed(keys | {"train.crop": crop, "train.batch_size": size, "train.sectors": 1})


class SimulatedSamples(TrainingSamples):
    """The batches of one kind of sensor."""

    def __init__(self, kind: str, scans: Scans, config: Config) -> None:
        super().__init__(config_for(KINDS[kind], config), range(scans.count_of(kind)))
        self.kind, self.scans = kind, scans

    def _cloud(self, scan: int, sensor: Sensor) -> Cloud:
        xyz, pixels, ids = self.scans.read(self.kind, scan)
        points = torch.from_numpy(np.r_[xyz, np.zeros_like(xyz[:1])])
        rows, columns = torch.from_numpy(pixels).float()
        classes = torch.from_numpy(self.reader.classes.to_classes(ids, self.kind).astype(np.int16))
        return Cloud(points, torch.ones(len(ids), dtype=torch.bool), rows, classes, columns=columns)


class Batches(torch.utils.data.Dataset):
    """The batch of each step, with the number of columns in its groups."""

    def __init__(self, scans: Scans, config: Config) -> None:
        self.samples = [SimulatedSamples(kind, scans, config) for kind in KINDS]
        self.seed = config.arch.train.seed

    def __getitem__(self, step: int) -> tuple[Batch, int]:
        rng = np.random.default_rng([self.seed, step])
        # Steps of the golden ratio give every kind its share within any few steps.
        samples = self.samples[SHARES.cumsum().searchsorted(step * 0.618034 % 1)]
        size = samples.arch.train.batch_size
        scans = tuple(rng.integers(len(samples.refs), size=size).tolist())
        batch = samples.batch(MicroBatch(step, tuple(range(size)), scans, size, weight=1))
        return batch, samples.arch.column_stride


def train(scans: Scans, config: Config, last: Path, compute: Compute, workers: int) -> Checkpoint:
    """Train for `train.epoch_steps` steps, or go on from the checkpoint `last`, and return it."""
    arch, steps = config.arch, config.arch.train.epoch_steps
    torch.manual_seed(arch.train.seed)
    network = build_network(config, None)
    set_wrapping(network, False)
    trainer = TrainStep(network, arch, ClassMap(config.data), compute, Ranks())
    parameters = sum(parameter.numel() for parameter in network.parameters())
    facts = RunFacts(config.plain(), {}, [], [], [], "", {}, ".", parameters=parameters)
    saved = Checkpoint(facts, {}, config.sensor.img_prop.width, TrainState(), None)
    if last.exists():
        saved = Checkpoint.read(last)
        trainer.restore(saved.weights, saved.optimizer)

    left = range(saved.state.step, steps)
    batches = torch.utils.data.DataLoader(
        Batches(scans, config), None, sampler=left, num_workers=workers, collate_fn=lambda x: x
    )
    losses = []
    for step, (batch, stride) in zip(left, batches, strict=True):
        network.stride = stride
        for norm in (part for part in network.modules() if isinstance(part, nn.BatchNorm2d)):
            norm.momentum = 0.01
            norm.train(step < steps * (1 - FIXED_NORMS))
        rate = learning_rate(arch.optimizer, step, steps, 1)
        losses.append(trainer.step([batch], rate, step).loss)
        if (step + 1) % SAVED_STEPS == 0 or step + 1 == steps:
            weights, optimizer = network.state_dict(), trainer.optimizer_state()
            saved = replace(
                saved, weights=weights, state=TrainState(step=step + 1), optimizer=optimizer
            )
            saved.save(last)
            print(f"step {step + 1:,}: loss {torch.stack(losses).mean():.3f}", flush=True)
            losses = []
    return saved
