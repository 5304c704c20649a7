"""The observers that write metrics.jsonl, curves.png and the pictures of scans."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from rangeseg.common import files
from rangeseg.config.load import Config
from rangeseg.dataset.classes import ClassMap
from rangeseg.modules.checkpoint import TrainState
from rangeseg.modules.drawing import charts, views
from rangeseg.modules.training.observers import EpochEnd, Observer
from rangeseg.modules.training.observers.tensorboard import TensorBoard
from rangeseg.modules.training.validation import Snapshot


class History(Observer):
    """Rewrites metrics.jsonl and curves.png after each epoch."""

    def __init__(self, folder: Path, rows: Sequence[dict[str, Any]]) -> None:
        self.folder = folder
        self._write(rows)

    def epoch_end(self, record: EpochEnd) -> None:
        self._write(record.history)

    def _write(self, rows: Sequence[dict[str, Any]]) -> None:
        files.write(self.folder / "metrics.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
        if rows:
            files.write(self.folder / "curves.png", views.png(charts.curves(rows)))


class Pictures(Observer):
    """Draws the snapshots of training and validation."""

    def __init__(self, folder: Path, config: Config, board: TensorBoard) -> None:
        self.folder, self.config, self.board = folder, config, board
        self.classes = ClassMap(config.data)

    def snapshot(self, step: int, record: Snapshot) -> None:
        self._draw(record, f"train-predictions/step_{step:07d}.png", "train/scan", step)

    def epoch_end(self, record: EpochEnd) -> None:
        row = record.history[-1]
        if record.validation and self.config.arch.logging.draw_validation:
            for i, snapshot in enumerate(record.validation.snapshots):
                name = f"predictions/epoch_{row['epoch']:04d}_{i}.png"
                self._draw(snapshot, name, f"valid/scan_{i}", row["step"])

    def _draw(self, snapshot: Snapshot, name: str, tag: str, step: int) -> None:
        features, classes = snapshot.features, self.classes
        sensor = self.config.sensor
        shown = "range" if "range" in sensor.features else sensor.features[0]
        title = f"{shown}: {self.config.data.name} {snapshot.name}"
        parts = {
            title: views.feature_view(features, shown, sensor),
            "prediction": views.class_view(snapshot.predicted, features, classes),
            "truth": views.class_view(snapshot.truth, features, classes),
        }
        picture = views.sheet(parts, classes, snapshot.predicted, snapshot.truth)
        files.write(self.folder / name, views.png(picture))
        self.board.picture(tag, picture, step)


def file_observers(
    folder: Path, config: Config, network: nn.Module, state: TrainState
) -> list[Observer]:
    """Return the observers that only write files. They drop what was logged after `state`."""
    board = TensorBoard(folder, state.step, network if config.arch.logging.histograms else None)
    return [History(folder, state.history), board, Pictures(folder, config, board)]
