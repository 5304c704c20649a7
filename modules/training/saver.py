"""Writing a run's checkpoints."""

import time
from dataclasses import dataclass, field

from rangeseg.modules.checkpoint import Checkpoint, RunFacts, TrainState
from rangeseg.modules.checkpoint.run_folder import RunFolder
from rangeseg.modules.training.step import TrainStep

LAST = "last.pt"


@dataclass
class Saver:
    """Writes checkpoints into the run's folder, and knows when the next one is due."""

    folder: RunFolder
    facts: RunFacts
    train_step: TrainStep
    saved_step: int  # that of last.pt
    _saved_at: float = field(default_factory=time.monotonic)

    @property
    def overdue(self) -> bool:
        minutes = self.train_step.arch.logging.save_minutes
        return minutes > 0 and time.monotonic() - self._saved_at > 60 * minutes

    def save(self, state: TrainState, name: str = LAST) -> None:
        """Write a checkpoint. Every rank calls this; rank 0 writes, and all fail if it does."""
        self.train_step.ranks.on_main(lambda: self.save_alone(state, name))
        self._saved_at = time.monotonic()

    def save_alone(self, state: TrainState, name: str = LAST) -> None:
        # Between two epochs, the weights still belong to the width of the earlier one.
        last_trained_epoch = state.epoch if state.done else max(0, state.epoch - 1)
        checkpoint = Checkpoint(
            facts=self.facts,
            weights=self.train_step.eval_network.state_dict(),
            width=self.train_step.arch.width_at(last_trained_epoch),
            state=state,
            optimizer=self.train_step.optimizer_state(),
        )
        self.folder.save(name, checkpoint)
        if name == LAST:
            self.saved_step = state.step
