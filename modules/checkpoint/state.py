"""Where a run stands."""

from dataclasses import dataclass, field
from typing import Any

from rangeseg.config.arch import Train


@dataclass
class TrainState:
    """The counters and scores of a run. The names are those that checkpoints store."""

    epoch: int = 0  # finished epochs
    done: int = 0  # steps of the current epoch; times batch_size, the samples consumed
    step: int = 0

    # The current epoch so far, over all ranks.
    loss_sum: float = 0
    samples: int = 0
    term_sums: dict[str, float] = field(default_factory=dict)
    term_samples: int = 0  # the samples that `term_sums` covers
    counts: list[list[int]] | None = None
    skipped: int = 0
    seconds: float = 0

    skipped_in_a_row: int = 0
    best_train: float = -1
    best_valid: float = -1
    stale: int = 0  # validations since the best one
    history: list[dict[str, Any]] = field(default_factory=list)

    def out_of_patience(self, train: Train) -> bool:
        return train.patience > 0 and self.stale >= train.patience

    def finished(self, train: Train) -> bool:
        return self.epoch >= train.max_epochs or self.out_of_patience(train)

    def next_epoch(self) -> None:
        self.epoch += 1
        self.done = self.samples = self.term_samples = self.skipped = 0
        self.loss_sum = self.seconds = 0
        self.term_sums = {}
        self.counts = None
