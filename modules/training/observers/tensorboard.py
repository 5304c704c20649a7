"""TensorBoard. Everything is counted in steps, since a resume cuts all tags at one step."""

import time
from pathlib import Path

import numpy as np
from torch import nn
from torch.utils.tensorboard import SummaryWriter

from rangeseg.modules.drawing import charts
from rangeseg.modules.training.observers import EpochEnd, Observer, Progress


class TensorBoard(Observer):
    """Writes scalars and pictures, and with a `network` histograms of its weights."""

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
