"""The running scores of an epoch, and its line in metrics.jsonl."""

import math
import time
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rangeseg.common.errors import RunError
from rangeseg.dataset.sampling.epoch_plan import EpochPlan
from rangeseg.dataset.scan import ScanRef
from rangeseg.dataset.truth import MIN_CHOOSING_POINTS
from rangeseg.modules.checkpoint import TrainState
from rangeseg.modules.scores.confusion_matrix import ConfusionMatrix
from rangeseg.modules.training.observers import Observer, Progress
from rangeseg.modules.training.step import Outcome, TrainStep
from rangeseg.modules.training.validation import NOT_VALIDATED, ValidationResult

# A score on fewer scans chooses worse weights more often than better ones, so best.pt has the last.
MIN_CHOOSING_SCANS = 10


class Diverged(RunError):
    """The error for weights that give no finite results, and must not be saved."""


class Scorekeeper:
    """Enters the steps' results into a `TrainState`.

    Reading a result waits for a GPU, so results are collected, and then read several at a time.
    """

    def __init__(
        self,
        step: TrainStep,
        plan: EpochPlan,
        train: Sequence[ScanRef],
        validation_scans: int,
        observers: list[Observer],
    ) -> None:
        self.arch, self.classes, self.ranks = step.arch, step.classes, step.ranks
        self.plan, self.validation_scans, self.observers = plan, validation_scans, observers
        self.scan_names, self.step = [ref.id for ref in train], step
        self.seconds_per_scan: float | None = None  # in the latest validation
        self._unread: list[Outcome] = []
        self._read_at = time.monotonic()

    def start_clock(self) -> None:
        """Start measuring the training time from now on."""
        self._read_at = time.monotonic()

    def collect(self, outcome: Outcome) -> None:
        self._unread.append(outcome)

    def read_back(self, state: TrainState) -> None:
        """Move the collected results, summed over the ranks, into the state."""
        unread, self._unread = self._unread, []
        if not unread:
            return

        def by_step(part: str) -> Tensor:
            return torch.stack([getattr(outcome, part) for outcome in unread])

        columns = [by_step(part) for part in ("skipped", "unsound", "loss", "terms")]
        rows = self.ranks.sum(torch.column_stack(columns).double()).tolist()
        counts = self.ranks.sum(by_step("counts").sum(0))

        state.counts = (self._confusion(state).counts + counts.numpy()).tolist()
        now = time.monotonic()
        state.seconds += now - self._read_at
        self._read_at = now
        first = state.done - len(unread)
        for index, (skipped, unsound, loss, *terms) in enumerate(rows, first):
            if skipped:
                self._enter_skip(state, index, bool(unsound))
            else:
                self._enter_loss(state, index, loss, terms)

    def note_left_out(self, state: TrainState) -> None:
        """Log the points that a network with the counter `left_out` has had no room for."""
        if (counter := getattr(self.step.network, "left_out", None)) is None:
            return
        missed, kept = self.ranks.sum(counter).tolist()
        counter.zero_()
        text = f"step {state.step}: no room for {missed:,} of the latest {missed + kept:,} points"
        for observer in self.observers if missed else ():
            observer.note(text, shown=missed > kept / 100)  # a few are normal

    def _enter_loss(self, state: TrainState, index: int, loss: float, terms: list[float]) -> None:
        """Add the loss of the epoch's step `index` to the state, weighted by its scans."""
        batch_size = self.arch.train.batch_size
        scans = min(batch_size, self.plan.samples - index * batch_size)
        state.loss_sum += loss * scans
        state.samples += scans
        for name, value in zip(self.step.term_names, terms, strict=True):
            state.term_sums[name] = state.term_sums.get(name, 0) + value * scans
        state.term_samples += scans
        state.skipped_in_a_row = 0

    def _enter_skip(self, state: TrainState, index: int, unsound: bool) -> None:
        state.skipped += 1
        step = state.step - state.done + index + 1
        names = ", ".join(self.scan_names[i] for i in self.plan.scans_of(state.epoch, index))
        cause = ", and the loss scale lowered, as is normal in fp16"
        if unsound:
            state.skipped_in_a_row += 1
            cause = f" for a non-finite loss or gradient; scans {names}"
        for observer in self.observers:
            observer.note(f"step {step}: skipped{cause}")
        if state.skipped_in_a_row >= self.arch.train.max_skipped:
            raise Diverged(
                f"{state.skipped_in_a_row} steps in a row were not finite, the last on {names}. "
                "Run `rangeseg check`, lower the learning rate, or set train.precision=fp32."
            )

    def _confusion(self, state: TrainState) -> ConfusionMatrix:
        if state.counts is None:
            return ConfusionMatrix.empty(self.classes)
        return ConfusionMatrix(np.array(state.counts), self.classes)

    def progress(self, state: TrainState, lr: float, report: bool) -> Progress:
        scores = self._confusion(state)
        speed = state.samples / state.seconds if state.seconds else 0
        return Progress(
            epoch=state.epoch + 1,
            epochs=self.arch.train.max_epochs,
            done=state.done,
            steps=self.plan.steps,
            step=state.step,
            lr=lr,
            loss=state.loss_sum / max(state.samples, 1),
            terms={name: total / state.term_samples for name, total in state.term_sums.items()},
            iou=scores.miou,
            accuracy=scores.accuracy,
            scans_per_second=speed,
            seconds_left=self._seconds_left(state, speed) if speed else 0,
            report=report,
        )

    def _seconds_left(self, state: TrainState, scans_per_second: float) -> float:
        train, plan = self.arch.train, self.plan
        steps = train.max_epochs * plan.steps - plan.position(state.epoch, state.done)
        scans = steps * plan.samples / plan.steps
        all_validations = math.ceil(train.max_epochs / train.validate_epochs)
        validations = all_validations - state.epoch // train.validate_epochs
        subset = min(train.validation_scans or self.validation_scans, self.validation_scans)
        validated = (validations - 1) * subset + self.validation_scans
        # Until one is timed, a scan is taken to cost as much in validation as in training.
        each = self.seconds_per_scan or 1 / scans_per_second
        return scans / scans_per_second + validated * each

    def after_epoch(
        self, state: TrainState, lr: float, validation: ValidationResult | None
    ) -> tuple[TrainState, list[str]]:
        """Return the next epoch's state, and the names of the checkpoints that this one earns."""
        train, logging = self.arch.train, self.arch.logging
        last = self.progress(state, lr, report=True)
        after = deepcopy(state)
        after.history.append(self._row(state, last, validation))
        after.next_epoch()

        earned = []
        if last.iou > state.best_train:
            after.best_train = last.iou
            earned.append("best_train.pt")
        if validation and validation.subset_miou > state.best_valid:
            after.best_valid, after.stale = validation.subset_miou, 0
        elif validation and last.epoch >= max(train.widths, default=0):
            after.stale += 1  # patience starts with the last width
        cannot_choose = self.validation_scans < MIN_CHOOSING_SCANS or (
            validation and validation.points.support.sum() < MIN_CHOOSING_POINTS
        )
        if after.best_valid > state.best_valid or cannot_choose:
            earned.append("best.pt")
        if logging.save_epochs and last.epoch % logging.save_epochs == 0:
            earned.append(f"epoch_{last.epoch:04d}.pt")
        return after, earned

    def _row(
        self, state: TrainState, last: Progress, validation: ValidationResult | None
    ) -> dict[str, Any]:
        """Return the epoch's line in metrics.jsonl."""
        return {
            "epoch": last.epoch,
            "step": last.step,
            "width": self.arch.width_at(state.epoch),
            "lr": last.lr,
            "train_loss": last.loss,
            **{f"train_loss_{name}": value for name, value in last.terms.items()},
            "train_acc": last.accuracy,
            "train_iou": last.iou,
            "skipped_steps": state.skipped,
            "train_seconds": state.seconds,
            **(validation.row() if validation else NOT_VALIDATED),
        }
