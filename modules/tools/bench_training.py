"""`bench`: how fast this machine trains on the user's own configuration."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from itertools import chain, count, islice
from statistics import median

import torch

from rangeseg.common.device import Compute, choose_compute
from rangeseg.common.distributed.ranks import Ranks
from rangeseg.common.memory import LESS_IN_TRAINING, advising_on_memory, peak_memory
from rangeseg.common.streams import cores
from rangeseg.common.text import say
from rangeseg.config.load import Config
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.sampling.epoch_plan import EpochPlan
from rangeseg.dataset.sampling.loader import Loader
from rangeseg.dataset.sampling.samples import Loaded, TrainingSamples
from rangeseg.modules.inference.pipeline import PointPipeline
from rangeseg.modules.losses.user_terms import with_user_terms
from rangeseg.modules.training.build import build_train_step
from rangeseg.modules.training.limits import check_accumulation, check_memory
from rangeseg.modules.training.run_data import RunData, find_run_data
from rangeseg.modules.training.validation import Validator, validation_reader
from rangeseg.modules.user_code import UserCode


@dataclass(frozen=True)
class Speeds:
    """What `bench` has measured."""

    workers: int
    loader: float  # scans a second
    device: float
    memory: int | None  # bytes
    labelling: float  # seconds a scan
    validation: float


def bench(config: Config, code: Sequence[UserCode], device: str | None, steps: int) -> None:
    config = with_user_terms(config, [own for own in code if own.flag == "--loss"])
    check_accumulation(config.arch.train)
    compute = choose_compute(config.arch.train.precision, device)
    run_data = find_run_data(config)
    for note in check_memory(config, len(run_data.train), compute):
        say(note)
    with advising_on_memory(LESS_IN_TRAINING):
        speeds = measure_speeds(run_data, code, compute, steps)
    say(verdict(speeds, run_data, compute))


def verdict(speeds: Speeds, run_data: RunData, compute: Compute) -> str:
    limit = "the device limits training"
    if speeds.loader < speeds.device:
        limit = "the loader limits training: raise train.workers, or use a faster disk"
    plan = EpochPlan(len(run_data.train), run_data.config.arch.train)
    training = plan.samples / min(speeds.loader, speeds.device)
    validation = (
        len(run_data.valid) * speeds.validation / run_data.config.arch.train.validate_epochs
    )
    epoch = timedelta(seconds=round(training + validation))
    memory = f"{speeds.memory / 2**20:,.0f} MiB" if speeds.memory else "unknown"
    return (
        f"loader:      {speeds.loader:.1f} scans/s with {speeds.workers} workers\n"
        f"training:    {speeds.device:.2f} scans/s on {compute}\n"
        f"peak memory: {memory}\n"
        f"labelling:   {speeds.labelling * 1000:.0f} ms a scan, with untrained weights\n"
        f"validation:  {speeds.validation * 1000:.0f} ms a scan\n"
        f"{limit}; an epoch takes about {epoch}, with its share of validation"
    )


def measure_speeds(
    run_data: RunData, code: Sequence[UserCode], compute: Compute, steps: int
) -> Speeds:
    """The loader and the device are each timed alone, after a warm-up."""
    config = run_data.config
    train_step, _ = build_train_step(config, code, compute, Ranks())
    workers = min(config.arch.train.workers, cores())
    samples = TrainingSamples(config, run_data.train, compute.device, workers)
    loaded, loading = _time_loader(run_data, samples, workers, steps)

    def step() -> None:
        train_step.step(list(map(samples.finish, loaded)), 1e-4, 0)

    scans = sum(batch.micro_batch.real for batch in loaded)
    stepping = scans / _median_seconds(step, compute, steps)
    memory = peak_memory(compute.device)

    network = train_step.eval_network
    pipeline = PointPipeline(network, config, compute)
    cloud = Reader(config).cloud(run_data.valid[0])
    with torch.no_grad():
        labelling = _median_seconds(
            lambda: pipeline(cloud.to(compute.device)).classes.cpu(), compute, steps
        )

    read = validation_reader(config, compute, workers)
    validator = Validator(config, run_data.valid, read, train_step.criterion, compute, Ranks())
    sample = validator.refs = run_data.valid[: 2 * validator.batch_size()]
    width = config.sensor.img_prop.width
    validation = _median_seconds(lambda: validator(network, width), compute, 1) / len(sample)
    return Speeds(workers, loading, stepping, memory, labelling, validation)


def _time_loader(
    run_data: RunData, samples: TrainingSamples, workers: int, steps: int
) -> tuple[list[Loaded], float]:
    """The first step's micro-batches, and the scans that the loader gives in a second."""
    plan = EpochPlan(len(run_data.train), run_data.config.arch.train, run_data.chances)
    all_steps = chain.from_iterable(plan.remaining(epoch, 0) for epoch in count())
    # Enough steps that what the workers fetch ahead is a small part.
    timed_steps = list(islice(all_steps, max(steps, 4 * workers)))
    loader = Loader(samples.load, workers, pin=samples.device.type == "cuda")
    first_step = list(loader(timed_steps[0]))
    start = time.perf_counter()
    loaded = loader(list(chain.from_iterable(timed_steps)))
    scans = sum(len(batch.micro_batch.scans) for batch in loaded)
    return first_step, scans / (time.perf_counter() - start)


def _median_seconds(work: Callable[[], object], compute: Compute, repeats: int) -> float:
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        work()
        compute.synchronize()
        times.append(time.perf_counter() - start)
    return median(times[1:])  # the first was the warm-up
