"""The third stage of `train`: take the folder, run the trainer, and say how it ended."""

from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rangeseg.common import files
from rangeseg.common.device import idle_gpu_note
from rangeseg.common.errors import add_note, describe
from rangeseg.config import yaml_io
from rangeseg.config.migrate import FORMAT
from rangeseg.modules.training.build import Parts
from rangeseg.modules.training.code_records import write_records
from rangeseg.modules.training.job import Job
from rangeseg.modules.training.observers.observer_list import watch
from rangeseg.modules.training.observers.records import Observer
from rangeseg.modules.training.request import Request
from rangeseg.modules.training.run_folder import RunFolder
from rangeseg.modules.training.scorekeeper import Scorekeeper
from rangeseg.modules.training.trainer import Trainer
from rangeseg.modules.user_code import UserCode


@dataclass(frozen=True)
class TrainResult:
    """What `train` returns."""

    folder: Path
    finished: bool  # false after a stop on request
    history: list[dict[str, Any]]  # the lines of metrics.jsonl


def run(
    parts: Parts, request: Request, code: Sequence[UserCode], job: Job, held: ExitStack
) -> TrainResult:
    folder = parts.saver.folder
    if parts.is_new:
        job.ranks.on_main(lambda: _claim(folder, held))
        # Before any other file, so that a folder that is not empty can always be resumed.
        parts.saver.save(parts.state)
    observer = _describe_and_watch(parts, code) if job.ranks.is_main else Observer()
    trainer = build_trainer(parts, observer, job)
    resume_command = request.resume_command(folder.path, code)

    with closing(observer):
        for note in (f"run folder: {folder.path}", *parts.notes):
            observer.note(note)
        if request.device is None and (idle := idle_gpu_note()):
            observer.note(f"warning: no GPU is used. {idle}")
        try:
            finished = trainer.run()
        except Exception as error:
            _salvage(trainer, error, resume_command)
            raise
        if finished:
            _report_finish(trainer)
        else:
            observer.note(f"stopped and saved. To continue: {resume_command}")
    return TrainResult(folder.path, finished, trainer.state.history)


def _claim(folder: RunFolder, held: ExitStack) -> None:
    held.enter_context(files.locked(folder.path))
    folder.refuse_if_used()  # another job may have begun since the first look


def _describe_and_watch(parts: Parts, code: Sequence[UserCode]) -> Observer:
    """Write the files that tell a reader what the run is, and open its logs."""
    path, facts = parts.saver.folder.path, parts.saver.facts
    network = parts.train_step.network
    for kind, content in facts.config.items():
        files.write(path / f"{kind}.yaml", yaml_io.dump({"format": FORMAT, **content}))
    files.write(path / "model.txt", f"{network}\n")
    write_records(path, facts.user_code, code)
    return watch(path, parts.run_data.config, network, parts.state.step, parts.state.history)


def build_trainer(parts: Parts, observer: Observer, job: Job) -> Trainer:
    run_data, train_step = parts.run_data, parts.train_step
    scores = Scorekeeper(
        arch=run_data.config.arch,
        plan=parts.plan,
        classes=train_step.classes,
        scan_names=[ref.id for ref in run_data.train],
        term_names=list(train_step.criterion.terms),
        validation_scans=len(run_data.valid),
        ranks=job.ranks,
        note=observer.note,
    )
    return Trainer(
        arch=run_data.config.arch,
        state=parts.state,
        plan=parts.plan,
        loader=parts.loader,
        samples=parts.samples,
        train_step=train_step,
        validator=parts.validator,
        scores=scores,
        saver=parts.saver,
        observer=observer,
        ranks=job.ranks,
        stop=job.stop,
    )


def _report_finish(trainer: Trainer) -> None:
    state, observer = trainer.state, trainer.observer
    if trainer.state.out_of_patience(trainer.arch.train):
        observer.note(f"stopped early: no better score in {state.stale} validations")
    seen = " on SEEN DATA" if trainer.validator.overlaps_training else ""
    best = trainer.saver.folder.path / "best.pt"
    scans, subset = len(trainer.validator.refs), len(trainer.validator.on_subset().refs)
    part = f" on {subset:,} of {scans:,} scans" if subset < scans else ""
    observer.note(f"finished; best mIoU {state.best_valid:.4f}{part}{seen}, in {best}")


def _salvage(trainer: Trainer, error: Exception, resume_command: str) -> None:
    """Save what can be saved, and say in the error and in the log how to go on."""
    try:
        trainer.rescue(error)
    except Exception as second:
        add_note(error, f"Saving failed too: {describe(second)}")
    if not trainer.ranks.is_main:
        return
    advice = (
        f"The run is saved up to step {trainer.saver.saved_step}. Once the cause is mended or the "
        f"damaged scan removed, continue with: {resume_command}"
    )
    add_note(error, advice)
    with suppress(OSError):  # a full disk has no room for the log either
        trainer.observer.failure(f"error: {describe(error)}\n{advice}")
