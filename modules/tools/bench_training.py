"""`bench -c ARCH -d DATA`: how fast this machine loads, trains, labels and validates."""

import time
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from itertools import chain, count, islice
from statistics import median

import torch

from rangeseg.common.device import Compute
from rangeseg.common.memory import LESS_IN_TRAINING, advising_on_memory, peak_memory
from rangeseg.common.text import say
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.sampling.samples import Loaded
from rangeseg.modules.inference.pipeline import PointPipeline
from rangeseg.modules.training.build import trial_trainer
from rangeseg.modules.training.request import Request
from rangeseg.modules.training.trainer import Trainer


def bench_training(request: Request, steps: int) -> None:
    """Time the loader and the device each by itself, and print which of them limits training."""
    with advising_on_memory(LESS_IN_TRAINING):
        trainer, notes = trial_trainer(request)
        for note in notes:
            say(note)
        step, compute = trainer.train_step, trainer.train_step.compute
        loaded, loading = _time_loader(trainer, steps)

        def train() -> None:
            step.step(list(map(trainer.samples.finish, loaded)), 1e-4, 0)

        scans = sum(batch.micro_batch.real for batch in loaded)
        training = scans / _median_seconds(train, compute, steps)
        memory = peak_memory(compute.device)
        labelling, validation = _time_validation(trainer, steps)

    limit = "the device limits training"
    if loading < training:
        limit = "the loader limits training: raise train.workers, or use a faster disk"
    seconds = trainer.plan.samples / min(loading, training)
    seconds += len(trainer.validator.refs) * validation / trainer.arch.train.validate_epochs
    say(
        f"loader:      {loading:.1f} scans/s with {trainer.loader.workers} workers\n"
        f"training:    {training:.2f} scans/s on {compute}\n"
        f"peak memory: {f'{memory / 2**20:,.0f} MiB' if memory else 'unknown'}\n"
        f"labelling:   {labelling * 1000:.0f} ms a scan, with untrained weights\n"
        f"validation:  {validation * 1000:.0f} ms a scan\n"
        f"{limit}; an epoch takes about {timedelta(seconds=round(seconds))}, with its share of "
        "validation"
    )


def _time_loader(trainer: Trainer, steps: int) -> tuple[list[Loaded], float]:
    """Return the first step's micro-batches, and the scans that the loader gives in a second."""
    all_steps = chain.from_iterable(trainer.plan.remaining(epoch, 0) for epoch in count())
    # With this many steps, what the workers fetch ahead is a small part.
    timed_steps = list(islice(all_steps, max(steps, 4 * trainer.loader.workers)))
    first_step = list(trainer.loader(timed_steps[0]))
    start = time.perf_counter()
    loaded = trainer.loader(list(chain.from_iterable(timed_steps)))
    scans = sum(len(batch.micro_batch.scans) for batch in loaded)
    return first_step, scans / (time.perf_counter() - start)


@torch.no_grad()
def _time_validation(trainer: Trainer, repeats: int) -> tuple[float, float]:
    """Return the seconds that it takes to label one scan, and to validate one."""
    validator, network = trainer.validator, trainer.train_step.eval_network
    config, compute = validator.config, validator.compute
    pipeline, cloud = (
        PointPipeline(network, config, compute),
        Reader(config).cloud(validator.refs[0]),
    )
    labelling = _median_seconds(
        lambda: pipeline(cloud.to(compute.device)).classes.cpu(), compute, repeats
    )
    some = replace(validator, refs=validator.refs[: 2 * validator.batch_size()])
    width = config.sensor.img_prop.width
    return labelling, _median_seconds(lambda: some(network, width), compute, 1) / len(some.refs)


def _median_seconds(work: Callable[[], object], compute: Compute, repeats: int) -> float:
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        work()
        compute.synchronize()
        times.append(time.perf_counter() - start)
    return median(times[1:])  # the first was the warm-up
