"""The training loop: plan the epoch, step, validate, save, stop."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np
import torch

from rangeseg.common.distributed.ranks import Ranks
from rangeseg.common.distributed.signals import StopRequest
from rangeseg.common.errors import RunError
from rangeseg.config.arch import Arch
from rangeseg.dataset.sampling.batches import Batch
from rangeseg.dataset.sampling.epoch_plan import EpochPlan, MicroBatch
from rangeseg.dataset.sampling.loader import Loader
from rangeseg.dataset.sampling.samples import Loaded, TrainingSamples
from rangeseg.modules.checkpoint import TrainState
from rangeseg.modules.optim.schedule import learning_rate
from rangeseg.modules.training.observers import EpochEnd, Observer
from rangeseg.modules.training.saver import LAST, Saver
from rangeseg.modules.training.scorekeeper import Diverged, Scorekeeper
from rangeseg.modules.training.step import Outcome, TrainStep
from rangeseg.modules.training.validation import Snapshot, ValidationResult, Validator


class _Stopped(Exception):
    """Raised when a signal has asked for the run to stop, by all ranks at the same point."""


@dataclass
class Trainer:
    """The training loop. Every rank has one, and they all take the same turns."""

    arch: Arch
    state: TrainState
    plan: EpochPlan  # which scans go into which step
    loader: Loader[MicroBatch, Loaded]  # reads them
    samples: TrainingSamples  # turns them into images and targets
    train_step: TrainStep  # forward, loss, backward and update
    validator: Validator
    scores: Scorekeeper
    saver: Saver
    observers: list[Observer]  # they log and draw on rank 0, and change nothing
    ranks: Ranks
    stop: StopRequest

    def run(self) -> bool:
        """Train to the end and return True, or save and return False if a signal stops the run."""
        try:
            while not self.state.finished(self.arch.train):
                self.train_epoch()
                self.end_epoch(self.validate() if self.validation_due else None)
        except _Stopped:
            self.save()
            return False
        return True

    def train_epoch(self) -> None:
        """Train the rest of the current epoch, which a resumed run has partly done."""
        self.scores.start_clock()
        for batches in self.remaining_steps():
            stopping, save_due = self.ranks.any(bool(self.stop), self.saver.overdue)
            if stopping:
                raise _Stopped
            if save_due:
                self.save()
            self.step(batches)
        self.scores.read_back(self.state)
        self.scores.note_left_out(self.state)

    def remaining_steps(self) -> Iterator[list[Loaded]]:
        """Yield this rank's loaded micro-batches for each remaining step of the epoch."""
        state, ranks = self.state, self.ranks
        steps = self.plan.remaining(state.epoch, state.done, ranks.rank, ranks.size)
        loaded = self.loader(list(chain.from_iterable(steps)))
        for micro_batches in steps:
            try:
                batches = list(islice(loaded, len(micro_batches)))
            except RunError:
                # A scheduler may signal every process, which ends the workers before the trainer.
                if not self.stop:
                    raise
                batches = []
            yield batches

    def step(self, loaded: list[Loaded]) -> None:
        state, train, logging = self.state, self.arch.train, self.arch.logging
        lr = self.learning_rate(self.plan.position(state.epoch, state.done))
        # For a user's network with dropout: its random numbers follow from the step too.
        seeds = np.random.SeedSequence([train.seed, state.step, self.ranks.rank, 2])
        torch.manual_seed(int(seeds.generate_state(1)[0]))

        batches = list(map(self.samples.finish, loaded))
        outcome = self.train_step.step(batches, lr, state.step)
        state.step += 1
        state.done += 1

        self.scores.collect(outcome)
        report = state.done % logging.report_steps == 0 or state.done == self.plan.steps
        # Reading a result waits for a GPU, so there it is done only for a report.
        if report or not self.train_step.compute.on_gpu:
            self.scores.read_back(state)
        if (
            logging.draw_training
            and self.ranks.is_main
            and (state.done - 1) % logging.draw_steps == 0
        ):
            self.show_first_scan(batches[0], outcome)
        for observer in self.observers:
            observer.progress(self.scores.progress(state, lr, report))

    def learning_rate(self, position: int) -> float:
        config, epochs = self.arch.optimizer, self.arch.train.max_epochs
        factor = config.fine_tuning if self.saver.facts.pretrained else 1
        return factor * learning_rate(config, position, self.plan.steps, epochs)

    def show_first_scan(self, batch: Batch, outcome: Outcome) -> None:
        name = self.scores.scan_names[batch.micro_batch.scans[0]]
        snapshot = Snapshot.of(name, batch.images[0], outcome.predicted, batch.targets[0])
        for observer in self.observers:
            observer.snapshot(self.state.step, snapshot)

    @property
    def validation_due(self) -> bool:
        train, finished_epochs = self.arch.train, self.state.epoch + 1
        is_due = finished_epochs % train.validate_epochs == 0 or finished_epochs == train.max_epochs
        return is_due and bool(self.validator.refs)

    def validate(self) -> ValidationResult:
        def before_each_batch(done: int, total: int) -> None:
            for observer in self.observers:
                observer.validating(done, total)
            [stopping] = self.ranks.any(bool(self.stop))
            if stopping:
                raise _Stopped

        began = time.monotonic()
        width = self.arch.width_at(self.state.epoch)
        is_last = self.state.epoch + 1 == self.arch.train.max_epochs
        validator = self.validator if is_last else self.validator.on_subset()
        result = validator(self.train_step.eval_network, width, before_each_batch)
        self.scores.seconds_per_scan = (time.monotonic() - began) / result.scans
        return result

    def end_epoch(self, validation: ValidationResult | None) -> None:
        last_lr = self.learning_rate(self.plan.position(self.state.epoch, self.state.done) - 1)
        next_state, earned = self.scores.after_epoch(self.state, last_lr, validation)
        # last.pt comes last: if the job fails before it, the epoch's end is repeated whole.
        for name in (*earned, LAST):
            self.saver.save(next_state, name)
        self.state = next_state
        for observer in self.observers:
            observer.epoch_end(EpochEnd(tuple(next_state.history), validation, tuple(earned)))

    def note(self, text: str, *, shown: bool = True) -> None:
        for observer in self.observers:
            observer.note(text, shown=shown)

    def save(self) -> None:
        self.scores.read_back(self.state)
        self.scores.note_left_out(self.state)
        self.saver.save(self.state)

    def rescue(self, error: Exception) -> None:
        """After `run` has failed, save a checkpoint, unless the weights may be spoilt.

        The other ranks may be gone, so nothing here involves them. Their share of the unread
        results is lost with them, which costs the epoch's training scores a few steps.
        """
        unsaved = self.ranks.is_main and self.state.step > self.saver.saved_step
        if unsaved and self.train_step.sound and not isinstance(error, Diverged):
            if self.ranks.size == 1:
                self.scores.read_back(self.state)
            self.saver.save_alone(self.state)
