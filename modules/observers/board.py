"""TensorBoard. Everything is counted in steps, since a resume cuts all tags at one step."""

import time
from pathlib import Path

import numpy as np
from torch import nn
from torch.utils.tensorboard import SummaryWriter

from rangeseg.modules import charts
from rangeseg.modules.observers.records import EpochEnd, Observer, Progress


class Board(Observer):
    def __init__(self, folder: Path, step: int, network: nn.Module | None) -> None:
        self.network = network
        # Event files are read in the order of their names, which begin with whole seconds.
        if any(folder.glob(f"events.out.tfevents.{int(time.time())}.*")):
            time.sleep(1)
        # TensorBoard ignores a run's first marker, so a new run writes one too.
        self.writer = SummaryWriter(str(folder), purge_step=step + 1 if step else 0, flush_secs=10)

    def progress(self, record: Progress) -> None:
        if record.report:
            for name in ("loss", "iou", "accuracy", "rate", "scans_per_second"):
                self.writer.add_scalar(f"running/{name}", getattr(record, name), record.step)

    def picture(self, tag: str, picture: np.ndarray, step: int) -> None:
        self.writer.add_image(tag, picture, step, dataformats="HWC")

    def epoch_end(self, record: EpochEnd) -> None:
        row, scores = record.history[-1], record.validation
        step = row["step"]
        for name in ("loss", "acc", "iou"):
            self.writer.add_scalar(f"train/{name}", row[f"train_{name}"], step)
        if scores:
            group = "valid_seen_data" if scores.seen else "valid"
            for name in ("loss", "acc", "iou", "pixel_iou"):
                self.writer.add_scalar(f"{group}/{name}", row[f"valid_{name}"], step)
            for name, iou in row["valid_class_iou"].items():
                self.writer.add_scalar(f"{group}_class_iou/{name}", iou, step)
            self.picture(f"{group}/confusion", charts.confusion(scores.points), step)
        for name, weights in self.network.named_parameters() if self.network else ():
            for kind, values in (("weights", weights), ("gradients", weights.grad)):
                if values is not None and values.isfinite().all():
                    self.writer.add_histogram(f"{kind}/{name}", values.detach().flatten(), step)
        self.writer.flush()

    def close(self) -> None:
        self.writer.close()
