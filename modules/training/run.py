"""`train`: resolve the request, build the trainer, take the run's folder, run, and report."""

import json
import shlex
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from rangeseg.common import files
from rangeseg.common.device import has_precision, idle_gpu_note
from rangeseg.common.distributed.cluster import Job, joining_job
from rangeseg.common.errors import UserError, add_note, describe
from rangeseg.common.text import counted, say
from rangeseg.config import yaml_io
from rangeseg.config.load import Overrides, sets
from rangeseg.config.migrate import FORMAT
from rangeseg.dataset.sampling.object_cache import save_objects
from rangeseg.modules.checkpoint.run_folder import CODE_LISTING, RunFolder
from rangeseg.modules.training.budget import check_minutes
from rangeseg.modules.training.build import build_trainer
from rangeseg.modules.training.observers.console import Console
from rangeseg.modules.training.observers.run_files import file_observers
from rangeseg.modules.training.rehearsal import fitted_to_minutes
from rangeseg.modules.training.request import Place, Request
from rangeseg.modules.training.scorekeeper import MIN_CHOOSING_SCANS
from rangeseg.modules.training.start import Start, resolve
from rangeseg.modules.training.trainer import Trainer
from rangeseg.modules.user_code import Given, UserCode

# So many scans are searched for objects within a second or two.
QUICKLY_SEARCHED = 100


@dataclass(frozen=True)
class TrainResult:
    """The outcome of `train`."""

    folder: Path
    finished: bool  # false after a stop on request
    history: list[dict[str, Any]]  # the lines of metrics.jsonl


def train(
    arch: Place | None = None,
    data: Place | None = None,
    *,
    root: Place | None = None,
    logs: Place = "logs",
    name: str | None = None,
    overrides: Overrides = (),
    pretrained: Place | None = None,
    resume: Place | None = None,
    network: Given | None = None,
    loss: Given | Sequence[Given] | None = None,
    augment: Given | Sequence[Given] | None = None,
    device: str | torch.device | None = None,
    minutes: float | None = None,
) -> TrainResult:
    """Train a model in this process, as one rank of the job if torchrun or srun started it."""
    request = Request(**locals())
    with joining_job(device) as job:
        return run(request, job)


def run(request: Request, job: Job) -> TrainResult:
    """Train one run as a part of `job`. Bad input is refused before the run's folder is made."""
    if request.minutes is not None:
        check_minutes(request.minutes, request.overrides)
    code = request.code  # every rank imports it
    with ExitStack() as held:  # the lock on the run's folder, and the observers
        start = job.ranks.on_main(lambda: resolve(request, held))
        if request.minutes and not (start.resumed or request.as_long_as):
            start = fitted_to_minutes(start, request, job)
        trainer, notes = build_trainer(start, code, job)
        is_new = start.resumed is None
        # This frees the copy of the weights that the start holds.
        start = replace(start, pretrained=None, resumed=None, notes=start.notes + notes)
        if is_new:
            job.ranks.on_main(lambda: _claim(start.folder, held))
            # Before any other file, so that a folder that is not empty can always be resumed.
            trainer.saver.save(trainer.state)
        if job.ranks.is_main:
            _describe_run(trainer, code)
            _keep_objects(trainer)
            folder, state = start.folder.path, trainer.state
            recorders = file_observers(folder, start.config, trainer.train_step.network, state)
            for observer in (Console(folder, state.step), *recorders):
                trainer.observers.append(held.enter_context(closing(observer)))
            _log_settings(trainer, start)
            if request.device is None and (idle := idle_gpu_note()):
                trainer.note(f"warning: no GPU is used. {idle}")
        finished = _train_or_salvage(trainer, request.resume_command(start.folder.path))
        if finished and job.ranks.is_main:
            start.folder.objects.unlink(missing_ok=True)
    return TrainResult(start.folder.path, finished, trainer.state.history)


def _claim(folder: RunFolder, held: ExitStack) -> None:
    held.enter_context(files.locked(folder.path))
    folder.refuse_if_used()  # another job may have begun since the first look


def _describe_run(trainer: Trainer, code: Sequence[UserCode]) -> None:
    """Write the configuration, the network's layers and the user's code into the run's folder."""
    folder, facts = trainer.saver.folder.path, trainer.saver.facts
    for kind, content in facts.config.items():
        files.write(folder / f"{kind}.yaml", yaml_io.dump({"format": FORMAT, **content}))
    files.write(folder / "model.txt", f"{trainer.train_step.network}\n")
    for copy, source in chain.from_iterable(part.copies().items() for part in code):
        files.write(folder / copy, source)
    if facts.user_code:
        listing = json.dumps([asdict(record) for record in facts.user_code], indent=1)
        files.write(folder / CODE_LISTING, listing + "\n")


def _keep_objects(trainer: Trainer) -> None:
    """Save the objects to paste, if finding them again would hold up a resume for seconds."""
    samples, saver = trainer.samples, trainer.saver
    if samples.searched_scans > QUICKLY_SEARCHED and samples.bank.objects:
        save_objects(saver.folder.objects, saver.facts.files_digest, samples.bank.objects)


def _log_settings(trainer: Trainer, start: Start) -> None:
    """Print what is trained and all warnings, and write the run's main settings into log.txt."""
    step, facts, ranks = trainer.train_step, trainer.saver.facts, trainer.ranks
    arch, sensor, train = trainer.arch, start.config.sensor, trainer.arch.train
    length = counted(train.max_epochs, "epoch") + f" of {counted(trainer.plan.steps, 'step')}"
    purpose = f", for --minutes {facts.minutes:g}" if facts.minutes else ""
    trainer.note(f"run folder: {start.folder.path}")
    trainer.note(f"scans: {len(start.train):,} to train, {len(start.valid):,} to validate")
    trainer.note(f"length: {length}{purpose}; device: {ranks.size} x {step.compute}")
    terms = [f"{weight:g} x {name}" for name, weight in step.criterion.weights.items()]
    details = [
        f"network: {arch.network.name}, {facts.parameters:,} parameters, "
        f"image {sensor.img_prop.height} x {sensor.img_prop.width}",
        f"features: {', '.join(sensor.features)}",
        f"loss: {' + '.join(terms)}",
        f"post-processing: {arch.post}",
        f"a step: {counted(train.sectors_per_scan, 'sector')} of each of {train.batch_size} scans",
        f"loader: {trainer.loader.workers} workers for each rank",
    ]
    if ranks.size > 1:
        scope = "all ranks' scans" if step.synced_norms else "each rank's own scans"
        details.append(f"batch norm: over {scope} (train.sync_bn)")
    for line in details:
        trainer.note(line, shown=False)
    if train.batch_size % ranks.size:
        trainer.note(f"batch_size {train.batch_size} is shared unevenly; each counts by its size")
    if not has_precision(step.compute.device, step.compute.precision):
        trainer.note(f"warning: this device emulates {step.compute.precision}, which is slow")
    if facts.overlaps_training:
        trainer.note("warning: validation scans have been trained on; scores are of SEEN DATA")
    for line in start.notes:
        trainer.note(line, shown=": measured on " not in line)


def _train_or_salvage(trainer: Trainer, resume_command: str) -> bool:
    """Run the trainer and say how it ended. After a failure, save what is sound and raise again."""
    try:
        finished = trainer.run()
    except Exception as error:
        try:
            trainer.rescue(error)
        except Exception as second:
            add_note(error, f"Saving failed too: {describe(second)}")
        if trainer.ranks.is_main:
            advice = (
                f"The run is saved up to step {trainer.saver.saved_step}. Once the cause is "
                f"mended, continue with: {resume_command}"
            )
            add_note(error, advice)
            with suppress(OSError):  # a full disk has no room for the log either
                trainer.note(f"error: {describe(error)}\n{advice}", shown=False)
        raise
    if finished:
        _report_result(trainer)
    else:
        trainer.note(f"stopped and saved. To continue: {resume_command}")
    return finished


def _report_result(trainer: Trainer) -> None:
    state, validator = trainer.state, trainer.validator
    if state.out_of_patience(trainer.arch.train):
        trainer.note(f"stopped early: no better score in {state.stale} validations")
    scans, subset = len(validator.refs), len(validator.on_subset().refs)
    part = f" on {subset:,} of {scans:,} scans" if subset < scans else ""
    seen = " on SEEN DATA" if validator.overlaps_training else ""
    best = trainer.saver.folder.path / "best.pt"
    if scans >= MIN_CHOOSING_SCANS:
        trainer.note(f"finished; best mIoU {state.best_valid:.4f}{part}{seen}, in {best}")
    else:
        score = "nothing was scored, since split.valid is empty"
        if scans:
            score = f"mIoU {state.history[-1]['valid_iou']:.4f} on {counted(scans, 'scan')}{seen}"
        trainer.note(f"finished; {score}. The last weights are in {best}")
    if trainer.ranks.is_main and scans:
        say(f"For each class's IoU: {shlex.join(['rangeseg', 'evaluate', str(best.parent)])}")


def train_runs(request: Request, seeds: Sequence[int] | None) -> bool:
    """Train one run, or one for each of `seeds`. Return False if a signal has stopped one."""
    with joining_job(request.device) as job:
        if not seeds:
            return run(request, job).finished
        _check_seeds(request, seeds)
        name = job.ranks.on_main(request.run_name)  # the ranks' clocks may differ
        runs = [replace(request, name=f"{name}-seed{seed}", seed=seed) for seed in seeds]
        job.ranks.on_main(lambda: _check_folders(runs, name))
        for one in runs:
            begun = job.ranks.on_main(lambda: _first_begun(runs))
            if not run(replace(one, as_long_as=begun), job).finished:
                if job.ranks.is_main:
                    say(f"To continue with all seeds, {_repeating(name)}")
                return False
        if job.ranks.is_main:
            folders = [str(one.folder().path) for one in runs]
            say(f"For the mean and the spread: {shlex.join(['rangeseg', 'compare', *folders])}")
    return True


def _check_seeds(request: Request, seeds: Sequence[int]) -> None:
    if len(set(seeds)) < len(seeds):
        raise UserError("--seeds names a seed twice, and both runs would be the same.")
    if sets(request.overrides, "train.seed"):
        raise UserError("--seeds and --set train.seed both choose the seed. Give one.")
    if request.names_a_run:
        raise UserError(
            "--resume RUN continues one run, whose seed is fixed. To continue with all seeds, "
            "repeat the first command with --resume auto."
        )


def _first_begun(runs: Sequence[Request]) -> RunFolder | None:
    return next((one.folder() for one in runs if one.folder().resumable), None)


def _repeating(name: str) -> str:
    return f"repeat the command with: {shlex.join(['-n', name, '--resume', 'auto'])}"


def _check_folders(runs: Sequence[Request], name: str) -> None:
    """Refuse now, and not hours later, if the folder of any seed's run is in use."""
    for one in runs:
        folder = one.folder()
        if not folder.resumable:
            folder.refuse_if_used()
        elif not one.resume:
            raise UserError(
                f"{folder.path} holds a run already. Choose another name with -n, or to continue, "
                f"{_repeating(name)}"
            )
