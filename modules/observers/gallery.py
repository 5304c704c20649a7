"""Range, prediction and truth as pictures, in the run folder and in TensorBoard."""

from pathlib import Path

from rangeseg.common import files
from rangeseg.config.load import Config
from rangeseg.dataset import pictures
from rangeseg.dataset.classes import ClassMap
from rangeseg.modules.observers.board import Board
from rangeseg.modules.observers.records import EpochEnd, Glimpse, Observer


class Gallery(Observer):
    def __init__(self, folder: Path, config: Config, board: Board) -> None:
        self.folder, self.config, self.board = folder, config, board
        self.classes = ClassMap(config.data)

    def glimpse(self, step: int, record: Glimpse) -> None:
        self._draw(record, f"train-predictions/step_{step:07d}.png", "train/scan", step)

    def epoch_end(self, record: EpochEnd) -> None:
        row = record.history[-1]
        if record.validation and self.config.arch.train.save_scans:
            for i, glimpse in enumerate(record.validation.glimpses):
                name = f"predictions/epoch_{row['epoch']:04d}_{i}.png"
                self._draw(glimpse, name, f"valid/scan_{i}", row["step"])

    def _draw(self, glimpse: Glimpse, name: str, tag: str, step: int) -> None:
        features, classes = glimpse.features, self.classes
        views = {
            f"range: {self.config.data.name} {glimpse.name}": pictures.range_view(
                features, self.config.sensor
            ),
            "prediction": pictures.class_view(glimpse.predicted, features, classes),
            "truth": pictures.class_view(glimpse.truth, features, classes),
        }
        picture = pictures.sheet(views, classes, glimpse.predicted, glimpse.truth)
        files.write(self.folder / name, pictures.png(picture))
        self.board.picture(tag, picture, step)
