"""The observers, which log and draw a run. They change neither weights nor checkpoints."""

from dataclasses import dataclass
from typing import Any

from rangeseg.modules.training.validation import Snapshot, ValidationResult


@dataclass(frozen=True)
class Progress:
    """The state of training after a step. The scores are those of the epoch so far, on pixels."""

    epoch: int
    epochs: int
    done: int
    steps: int
    step: int
    lr: float
    loss: float
    terms: dict[str, float]  # of the loss, before their weights
    iou: float
    accuracy: float
    scans_per_second: float
    seconds_left: float  # of training, until the last epoch ends
    report: bool  # every `logging.report_steps` steps, and at the epoch's end


@dataclass(frozen=True)
class EpochEnd:
    """The results of an epoch, after its checkpoints have been written."""

    history: tuple[dict[str, Any], ...]  # the lines of metrics.jsonl
    validation: ValidationResult | None
    saved: tuple[str, ...]  # the checkpoints beside last.pt


class Observer:
    """The events of a run. A subclass overrides the methods for those that it records."""

    def note(self, text: str, *, shown: bool = True) -> None:
        """Log a line. Unless it is `shown`, it goes into log.txt alone."""

    def progress(self, record: Progress) -> None:
        """Log the loss, the scores and the speed after a training step."""

    def snapshot(self, step: int, record: Snapshot) -> None:
        """Record a training scan that is to be drawn."""

    def validating(self, done: int, total: int) -> None:
        """Record how many of the validation scans have been scored."""

    def epoch_end(self, record: EpochEnd) -> None:
        """Record an epoch, whose checkpoints have been written."""

    def close(self) -> None:
        """Flush and close the observer's log files and progress bars, at the end of the run."""
