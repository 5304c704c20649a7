"""The observers that write TensorBoard's events, metrics.jsonl, curves.png and pictures."""

import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn
from torch.utils.tensorboard import SummaryWriter

from rangeseg.common import files
from rangeseg.config.load import Config
from rangeseg.dataset.classes import ClassMap
from rangeseg.modules.checkpoint import TrainState
from rangeseg.modules.drawing import charts, views
from rangeseg.modules.training.observers import EpochEnd, Observer, Progress
from rangeseg.modules.training.validation import Snapshot


class TensorBoard(Observer):
    """Writes scalars and pictures, and with a `network` histograms of its weights.

    Everything is counted in steps, since a resume cuts all tags at one step.
    """

    def __init__(self, folder: Path, step: int, network: nn.Module | None) -> None:
        self.network = network
        # Event files are read in the order of their names, which begin with whole seconds.
        if any(folder.glob(f"events.out.tfevents.{int(time.time())}.*")):
            time.sleep(1)
        # TensorBoard ignores a run's first marker, so a new run writes one too.
        self.writer = SummaryWriter(str(folder), purge_step=step + 1 if step else 0, flush_secs=10)

    def progress(self, record: Progress) -> None:
        if not record.report:
            return
        scalars = {
            "loss": record.loss,
            **{f"loss_{name}": value for name, value in record.terms.items()},
            "iou": record.iou,
            "accuracy": record.accuracy,
            "rate": record.lr,
            "scans_per_second": record.scans_per_second,
        }
        for name, value in scalars.items():
            self.writer.add_scalar(f"running/{name}", value, record.step)

    def picture(self, tag: str, picture: np.ndarray, step: int) -> None:
        self.writer.add_image(tag, picture, step, dataformats="HWC")

    def epoch_end(self, record: EpochEnd) -> None:
        row, scores = record.history[-1], record.validation
        step = row["step"]
        terms = [key.removeprefix("train_") for key in row if key.startswith("train_loss_")]
        for name in ("loss", *terms, "acc", "iou"):
            self.writer.add_scalar(f"train/{name}", row[f"train_{name}"], step)
        if scores:
            group = "valid_seen_data" if scores.overlaps_training else "valid"
            terms = [f"loss_{name}" for name in scores.terms]
            for name in ("loss", *terms, "acc", "iou", "pixel_iou"):
                self.writer.add_scalar(f"{group}/{name}", row[f"valid_{name}"], step)
            for name, iou in row["valid_class_iou"].items():
                self.writer.add_scalar(f"{group}_class_iou/{name}", iou, step)
            points = scores.points
            chart = charts.confusion(points.scored, points.support, points.classes)
            self.picture(f"{group}/confusion", chart, step)
        if self.network is not None:
            self._histograms(self.network, step)
        self.writer.flush()

    def _histograms(self, network: nn.Module, step: int) -> None:
        for name, weights in network.named_parameters():
            for kind, values in (("weights", weights), ("gradients", weights.grad)):
                if values is not None and values.isfinite().all():
                    self.writer.add_histogram(f"{kind}/{name}", values.detach().flatten(), step)

    def close(self) -> None:
        self.writer.close()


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
        picture = views.sheet(parts, features, sensor, classes, snapshot.predicted, snapshot.truth)
        files.write(self.folder / name, views.png(picture))
        self.board.picture(tag, picture, step)


def file_observers(
    folder: Path, config: Config, network: nn.Module, state: TrainState
) -> list[Observer]:
    """Return the observers that only write files. They drop what was logged after `state`."""
    board = TensorBoard(folder, state.step, network if config.arch.logging.histograms else None)
    return [History(folder, state.history), board, Pictures(folder, config, board)]
