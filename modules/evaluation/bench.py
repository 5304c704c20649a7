"""`bench`: how fast a model labels scans, or how fast this machine loads, trains and validates."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from itertools import chain, count, cycle, islice
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from rangeseg.common.device import (
    LESS_IN_LABELLING,
    LESS_IN_TRAINING,
    Compute,
    advising_on_memory,
    choose_compute,
    peak_memory,
)
from rangeseg.common.errors import UserError
from rangeseg.common.streams import progress, spread
from rangeseg.common.text import counted, report, say, table, warn
from rangeseg.config.load import Config
from rangeseg.dataset.assisted import scans_to_train
from rangeseg.dataset.image.cloud import Cloud, to_cloud
from rangeseg.dataset.image.projection import project
from rangeseg.dataset.layouts import find_scans, loose_scans
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.sampling.samples import Loaded
from rangeseg.dataset.scan import ScanRef
from rangeseg.modules.inference.adaptation import adapted
from rangeseg.modules.inference.pipeline import PointPipeline
from rangeseg.modules.networks import CUSTOM, build_network
from rangeseg.modules.predict.load_labeller import LabellerOptions, open_model
from rangeseg.modules.training.build import trial_trainer
from rangeseg.modules.training.rehearsal import time_validation
from rangeseg.modules.training.request import Request
from rangeseg.modules.training.trainer import Trainer
from rangeseg.modules.user_code import Given, UserCode

MAX_SCANS, WARM_UP = 10, 2
WHOLE = "points to labels"


def bench_labelling(
    model: Path,
    inputs: Sequence[Path],
    root: Path | None,
    topic: str | None,
    options: LabellerOptions,
    count: int,
) -> dict[str, Any]:
    """Label `count` scans. Print and return the median and the worst time of each stage."""
    saved = open_model(model)
    refs = _scans(saved.configured(options.overrides, root), inputs, topic)
    saved = adapted(saved, refs, options.overrides, report)
    config = saved.configured(options.overrides, root)
    scans = {ref: Reader(config).scan(ref) for ref in refs}  # so that the disk takes no part
    times: dict[str, list[float]] = defaultdict(list)

    @contextmanager
    def timed(stage: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        times[stage].append(1000 * (time.perf_counter() - began))

    with advising_on_memory(LESS_IN_LABELLING):
        labeller = options.load(saved, config, warn)
        labeller.prepare()
        turns = WARM_UP + count
        for ref, scan in progress(islice(cycle(scans.items()), turns), turns, "timing"):
            with timed("checking the scan"):
                cloud = to_cloud(scan, config.sensor, ref.source)
            labeller.time_stages(scan, cloud, timed)
            with timed(WHOLE):
                next(labeller.label([(ref, scan, to_cloud(scan, config.sensor, ref.source))]))

    quantiles = {stage: np.quantile(ms[WARM_UP:], (0.5, 0.99)) for stage, ms in times.items()}
    rows = [(stage, f"{usual:.1f}", f"{worst:.1f}") for stage, (usual, worst) in quantiles.items()]
    say(table(("ms", "median", "99th percentile"), rows))
    points = round(np.mean([len(scan) for scan in scans.values()]))
    size = _network_size(config, options.network, cloud)
    threads, rate = torch.get_num_threads(), 1000 / quantiles[WHOLE][0]
    say(
        f"{counted(count, 'scan')} of {points:,} points; {labeller}, "
        f"{counted(threads, 'thread')}; {rate:.1f} scans/s"
    )
    stages = {stage: {"median": usual, "p99": worst} for stage, (usual, worst) in quantiles.items()}
    setting = {"device": str(labeller), "threads": threads, "scans": count, "points": points}
    return setting | size | {"scans_per_second": rate, "milliseconds": stages}


@torch.no_grad()
def _network_size(config: Config, network: Given | None, cloud: Cloud) -> dict[str, int | None]:
    """Print and return the parameters without auxiliary heads, and the FLOPs to label `cloud`."""
    if config.arch.network.name == CUSTOM and network is None:  # an ONNX file hides its code
        return {"parameters": None, "flops": None}
    # The plain layers on a CPU are counted, so that the figure is the same on every machine.
    plain = config.changed({"network.aux_heads": False, "train.cpu_speedups": False})
    module = build_network(plain, None if network is None else UserCode.load("--network", network))
    pipeline = PointPipeline(module, plain, choose_compute("fp32", "cpu"))
    image = project(cloud, pipeline.sensor)
    with FlopCounterMode(display=False) as counter:
        pipeline.run_network(image, pipeline.network_input(image))
    parameters, flops = sum(map(torch.numel, module.parameters())), counter.get_total_flops()
    say(f"{parameters:,} parameters; {flops / 1e9:.2f} GFLOPs a scan, at 2 for each multiply-add")
    return {"parameters": parameters, "flops": flops}


def _scans(config: Config, inputs: Sequence[Path], topic: str | None) -> list[ScanRef]:
    """Return a few scans to time the model on."""
    if inputs:
        refs = loose_scans(inputs, topic)
    else:
        try:
            data = config.data
            refs = find_scans(data, "valid") if data.split.valid else [*scans_to_train(data)]
        except UserError as error:
            raise UserError(f"name some scans to time the model on, or its own: {error}") from error
    return spread(refs, MAX_SCANS)


def bench_training(request: Request, steps: int) -> dict[str, Any]:
    """Time the loader and the device each by itself. Print and return the figures."""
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
        refs = trainer.validator.refs or trainer.samples.refs
        cloud = Reader(trainer.validator.config).cloud(refs[0])
        labelling = _time_labelling(trainer, cloud, steps)
        _, validation = time_validation(trainer, 2 * steps * labelling)
        size = _network_size(trainer.validator.config, request.network, cloud)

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
    return {
        "device": str(compute),
        **size,
        "scans_per_second": {"loader": loading, "training": training},
        "milliseconds": {"labelling": 1000 * labelling, "validation": 1000 * validation},
        "peak_memory_bytes": memory,
        "epoch_seconds": seconds,
    }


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
def _time_labelling(trainer: Trainer, cloud: Cloud, repeats: int) -> float:
    """Return the seconds that it takes to label one validation scan."""
    config, compute = trainer.validator.config, trainer.validator.compute
    pipeline = PointPipeline(trainer.train_step.eval_network, config, compute)
    return _median_seconds(lambda: pipeline(cloud.to(compute.device)), compute, repeats)


def _median_seconds(work: Callable[[], object], compute: Compute, repeats: int) -> float:
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        work()
        compute.synchronize()
        times.append(time.perf_counter() - start)
    return median(times[1:])  # the first was the warm-up
