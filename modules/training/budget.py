"""`train --minutes`: from this machine's timings to a run of fixed length."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from typing_extensions import Self

from rangeseg.common.errors import UserError
from rangeseg.config.arch import MAX_EPOCH_STEPS
from rangeseg.config.load import Config, Overrides, restore_config, sets
from rangeseg.modules.checkpoint import RunFacts

MAX_MINUTES = 30 * 24 * 60
# Of the run, for validation, checkpoints and pictures.
REPORTING_SHARE = 0.1
# Before the last one. Fewer scans are validated if that makes room for so many validations.
WANTED_VALIDATIONS, MAX_VALIDATIONS = 4, 19
MIN_VALIDATION_SCANS = 4
MIN_STEPS = 5
# The time that a refusal names must still be enough when the machine is a little slower.
MARGIN = 1.3


@dataclass(frozen=True)
class Timings:
    """The seconds that the parts of a run take."""

    start: float  # all that comes before the first step
    step: Mapping[int, float]  # at each of the run's widths
    validated_scan: float
    epoch_end: float  # checkpoints, curves and pictures

    def report(self, scans: int) -> float:
        """Return the seconds that an epoch's end takes with a validation of so many scans."""
        return self.epoch_end + scans * self.validated_scan


@dataclass(frozen=True)
class Budget:
    """The length of a run, in the keys that fix it."""

    max_epochs: int
    epoch_steps: int
    validation_scans: int = 0

    @classmethod
    def stored_in(cls, facts: RunFacts, run: Path, minutes: float) -> Self:
        """Return the length that a run was given for `minutes`. It is never timed again."""
        if facts.minutes != minutes:
            began = f"with --minutes {facts.minutes:g}" if facts.minutes else "without --minutes"
            raise UserError(
                f"{run} began {began}, and its length is fixed. Repeat that, or start a new run."
            )
        train = restore_config(facts.config, str(run)).arch.train
        return cls(train.max_epochs, train.epoch_steps, train.validation_scans)

    def applied_to(self, config: Config) -> Config:
        """Return `config` with this budget's epochs and steps, and its schedules stretched."""
        train = config.arch.train
        stretch = self.max_epochs / train.max_epochs

        def epochs(count: int) -> int:
            return count and max(1, round(count * stretch))

        widths = {
            min(self.max_epochs, 1 + round((first - 1) * stretch)): width
            for first, width in sorted(train.widths.items())
            if first <= train.max_epochs
        }
        cosine, decay = config.arch.optimizer.cosine, config.arch.optimizer.decay
        keys: dict[str, Any] = {
            **{f"train.{key}": value for key, value in vars(self).items()},
            "train.validate_epochs": 1,
            "train.patience": epochs(train.patience * train.validate_epochs),
            "train.widths": widths,
            "logging.save_epochs": epochs(config.arch.logging.save_epochs),
            "optimizer.cosine.first_cycle": cosine.first_cycle * stretch,
            "optimizer.cosine.restarts": [1 + epochs(first - 1) for first in cosine.restarts],
            "optimizer.cosine.warmup_epochs": cosine.warmup_epochs * stretch,
            "optimizer.decay.warmup_epochs": decay.warmup_epochs * stretch,
            # The floor keeps a steep decay from rounding to 0, which the key does not take.
            "optimizer.decay.lr_decay": max(decay.lr_decay ** (1 / stretch), 1e-300),
        }
        without_widths = config.changed({"train.widths": {}})  # or the tables would be merged
        return without_widths.changed(keys)


def check_minutes(minutes: float, overrides: Overrides) -> None:
    """Refuse a time beyond the limits, and `overrides` that fix the run's length as well."""
    if not 0 < minutes <= MAX_MINUTES:
        raise UserError(f"--minutes {minutes:g}: give a time above 0 and up to {MAX_MINUTES:,}.")
    for key in ("train.max_epochs", "train.epoch_steps", "train.validation_scans"):
        if sets(overrides, key):
            raise UserError(f"--minutes chooses {key} itself. Leave out one of the two.")


def fit_budget(minutes: float, timings: Timings, config: Config, valid_scans: int) -> Budget:
    """Return the length of the longest run that ends within `minutes`, or refuse too few."""
    seconds = 60 * minutes
    last_report = timings.report(valid_scans)
    slowest_step = max(timings.step.values())
    least = timings.start + MIN_STEPS * slowest_step + last_report
    if seconds < least:
        raise UserError(
            f"--minutes {minutes:g} is too short here: the start takes {timings.start:.0f} s, a "
            f"step {slowest_step:.2f} s and the last validation {last_report:.0f} s. Give at "
            f"least --minutes {math.ceil(MARGIN * least / 6) / 10:g}."
        )

    spare = REPORTING_SHARE * seconds - last_report
    # An epoch has a limit on its steps, so a very long run cannot do with fewer.
    fewest = int((seconds - last_report) / min(timings.step.values())) // MAX_EPOCH_STEPS
    validations, scans = _earlier_validations(spare, timings, valid_scans, fewest)
    shortest_epoch = MIN_STEPS * slowest_step + timings.report(scans)
    validations = max(fewest, min(validations, int((seconds - least) / shortest_epoch)))
    training = seconds - timings.start - last_report - validations * timings.report(scans)
    epochs = 1 + validations

    arch = Budget(epochs, 1).applied_to(config).arch
    step = fmean(timings.step[arch.width_at(epoch)] for epoch in range(epochs))
    subset = scans if epochs > 1 and scans < valid_scans else 0
    return Budget(epochs, round(training / step / epochs), subset)


def _earlier_validations(
    seconds: float, timings: Timings, valid_scans: int, fewest: int
) -> tuple[int, int]:
    """Return how many validations fit into `seconds`, and how many scans each one scores."""
    wanted = max(WANTED_VALIDATIONS, fewest)
    affordable = (seconds / wanted - timings.epoch_end) / max(timings.validated_scan, 1e-9)
    scans = min(valid_scans, max(MIN_VALIDATION_SCANS, int(affordable)))
    count = int(seconds / timings.report(scans))
    return min(max(count, 0), MAX_VALIDATIONS), scans
