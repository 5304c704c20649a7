"""Range, prediction and truth as pictures, in the run folder and in TensorBoard."""

from pathlib import Path

from rangeseg.common import files
from rangeseg.config.load import Config
from rangeseg.dataset.classes import ClassMap
from rangeseg.modules.drawing import views
from rangeseg.modules.training.observers.records import EpochEnd, Observer
from rangeseg.modules.training.observers.tensorboard import TensorBoard
from rangeseg.modules.training.snapshot import Snapshot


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
