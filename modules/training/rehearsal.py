"""`train --minutes`: timing this machine on a trainer that is thrown away with all its files."""

import tempfile
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from timeit import repeat

from rangeseg.common.distributed.cluster import Job
from rangeseg.common.streams import spread
from rangeseg.common.text import say
from rangeseg.config.load import Config
from rangeseg.modules.checkpoint.run_folder import RunFolder
from rangeseg.modules.training.budget import Budget, Timings, fit_budget
from rangeseg.modules.training.build import build_trainer
from rangeseg.modules.training.observers.run_files import file_observers
from rangeseg.modules.training.request import Request
from rangeseg.modules.training.start import Start
from rangeseg.modules.training.trainer import Trainer
from rangeseg.modules.training.validation import ValidationResult

# In these, kernels are chosen or compiled, and the loader starts and fills its memory.
WARM_UP_STEPS = 2
MIN_TIMED_STEPS, MAX_TIMED_STEPS = 2, 5000
# Of the run's time, of which no more than an hour counts.
STEP_SHARE, VALIDATION_SHARE = 0.04, 0.01
LONGEST_RUN = 3600


def fitted_to_minutes(start: Start, request: Request, job: Job) -> Start:
    """Time this machine, and return `start` with the length that fills the request's minutes."""
    minutes = request.minutes
    assert minutes
    if job.ranks.is_main:
        say(f"timing this machine, to fit the run into --minutes {minutes:g}")
    timings = _rehearse(start, request, job, min(60 * minutes, LONGEST_RUN))
    # The ranks work in step, so that rank 0's timings hold for all.
    budget = job.ranks.on_main(lambda: fit_budget(minutes, timings, start.config, len(start.valid)))
    return replace(start, config=budget.applied_to(start.config))


def _rehearse(start: Start, request: Request, job: Job, run_seconds: float) -> Timings:
    config = _an_epoch_for_each_width(start.config)
    widths = list(config.arch.train.widths.values())
    with ExitStack() as held:
        folder = Path(held.enter_context(tempfile.TemporaryDirectory()))
        trial = replace(start, config=config, folder=RunFolder(folder))
        trainer, _ = build_trainer(trial, request.code, job)
        if job.ranks.is_main:
            network = trainer.train_step.network
            for observer in file_observers(folder, config, network, trainer.state):
                trainer.observers.append(held.enter_context(closing(observer)))
        warm_up, step = 0.0, {}
        for epoch, width in enumerate(widths):
            trainer.state.epoch, trainer.state.done = epoch, 0
            first, step[width] = _time_steps(trainer, STEP_SHARE * run_seconds / len(widths))
            warm_up += max(0, first - WARM_UP_STEPS * step[width])
        validation, scan = time_validation(trainer, VALIDATION_SHARE * run_seconds)
        # Each try ends the epoch of a copy. The first one also loads fonts and the like.
        epoch_end = min(repeat(lambda: replace(trainer).end_epoch(validation), number=1, repeat=2))
    # The run itself will have to warm up as well.
    return Timings(time.monotonic() - request.began + warm_up, step, scan, epoch_end)


def _an_epoch_for_each_width(config: Config) -> Config:
    arch = config.arch
    changes = [first - 1 for first in sorted(arch.train.widths) if first <= arch.train.max_epochs]
    widths = dict.fromkeys(arch.width_at(epoch) for epoch in [0, *changes])
    budget = Budget(len(widths), WARM_UP_STEPS + MAX_TIMED_STEPS)
    return budget.applied_to(config).changed({"train.widths": dict(enumerate(widths, 1))})


def _time_steps(trainer: Trainer, seconds: float) -> tuple[float, float]:
    """Train for about `seconds`. Return the time of the warm-up, and that of one later step."""
    compute = trainer.train_step.compute
    began = warm = time.monotonic()
    timed = -WARM_UP_STEPS
    for batches in trainer.remaining_steps():
        over = time.monotonic() - warm > seconds or bool(trainer.stop)
        enough = over and timed >= MIN_TIMED_STEPS
        # Without batches, a stop signal has ended the loader's workers.
        if trainer.ranks.any(enough or not batches)[0]:
            break
        trainer.step(batches)
        timed += 1
        if timed == 0:
            compute.synchronize()
            warm = time.monotonic()
    compute.synchronize()
    trainer.scores.read_back(trainer.state)
    return warm - began, (time.monotonic() - warm) / max(timed, 1)


def time_validation(trainer: Trainer, seconds: float) -> tuple[ValidationResult | None, float]:
    """Validate for about `seconds`. Return a result, and the time that one scan takes."""
    validator, ranks = trainer.validator, trainer.ranks
    width = trainer.arch.width_at(trainer.state.epoch)
    if not validator.refs:
        return None, 0

    def validate(scans: int) -> tuple[ValidationResult, float]:
        some = replace(validator, refs=spread(list(validator.refs), scans))
        began = time.monotonic()
        result = some(trainer.train_step.eval_network, width)
        return result, (time.monotonic() - began) / len(some.refs)

    batch = validator.batch_size() * ranks.size
    result, each = validate(batch)
    batches = ranks.on_main(lambda: int(seconds / each / batch))
    # On a CPU, a batch that is so slow has spent next to nothing on warming up.
    if batches or trainer.train_step.compute.on_gpu:
        return validate(batch * max(batches, 1))
    return result, each
