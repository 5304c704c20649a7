"""All observers of a run, as one."""

from pathlib import Path
from typing import Any

from torch import nn

from rangeseg.config.load import Config
from rangeseg.modules.training.observers.console import Console
from rangeseg.modules.training.observers.history import History
from rangeseg.modules.training.observers.pictures import Pictures
from rangeseg.modules.training.observers.records import EpochEnd, Observer, Progress
from rangeseg.modules.training.observers.tensorboard import TensorBoard
from rangeseg.modules.training.snapshot import Snapshot


class ObserverList(Observer):
    """Passes every record on to its members."""

    def __init__(self, *members: Observer) -> None:
        self.members = members

    def note(self, text: str) -> None:
        for member in self.members:
            member.note(text)

    def failure(self, text: str) -> None:
        for member in self.members:
            member.failure(text)

    def progress(self, record: Progress) -> None:
        for member in self.members:
            member.progress(record)

    def snapshot(self, step: int, record: Snapshot) -> None:
        for member in self.members:
            member.snapshot(step, record)

    def validating(self, done: int, total: int) -> None:
        for member in self.members:
            member.validating(done, total)

    def epoch_end(self, record: EpochEnd) -> None:
        for member in self.members:
            member.epoch_end(record)

    def close(self) -> None:
        for member in self.members:
            member.close()


def watch(
    folder: Path, config: Config, network: nn.Module, step: int, history: list[dict[str, Any]]
) -> Observer:
    """What an earlier job logged after `step` is withdrawn, since those steps will be redone."""
    return ObserverList(Console(folder, step), *recorders(folder, config, network, step, history))


def recorders(
    folder: Path, config: Config, network: nn.Module, step: int, history: list[dict[str, Any]]
) -> list[Observer]:
    """The observers that only write files."""
    board = TensorBoard(folder, step, network if config.arch.logging.histograms else None)
    return [History(folder, history), board, Pictures(folder, config, board)]
