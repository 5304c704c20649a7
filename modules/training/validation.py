"""Scoring the validation split as the benchmark would, shared out over the ranks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from typing_extensions import Self

from rangeseg.common.cpu import adapt_spinning
from rangeseg.common.device import Compute, constant
from rangeseg.common.distributed.ranks import Ranks
from rangeseg.common.streams import in_threads, spread
from rangeseg.config.load import Config
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.image.cloud import Cloud, stacked
from rangeseg.dataset.image.projection import split_columns
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.sampling.loader import Loader
from rangeseg.dataset.scan import ScanRef
from rangeseg.modules.inference.pipeline import PointPipeline, scans_per_batch
from rangeseg.modules.losses import Criterion
from rangeseg.modules.scores.confusion_matrix import (
    ConfusionMatrix,
    count_pairs,
    count_pairs_by_scan,
)

PICTURES = 4
NOT_VALIDATED = {"valid_loss": None, "valid_acc": None, "valid_iou": None}
# From the scans of some batches to their clouds, in that order.
BatchReader = Callable[[Sequence[Sequence[ScanRef]]], Iterator[Cloud]]


class Snapshot(NamedTuple):
    """One scan's input, prediction and truth, as arrays on the CPU, for drawing a picture."""

    name: str
    features: np.ndarray  # (channels, H, W)
    predicted: np.ndarray  # (H, W)
    truth: np.ndarray  # (H, W)

    @classmethod
    def of(cls, name: str, features: Tensor, predicted: Tensor, truth: Tensor) -> Self:
        return cls(name, features.cpu().numpy(), predicted.cpu().numpy(), truth.cpu().numpy())


@dataclass(frozen=True)
class ValidationResult:
    """The scores of one validation, over all ranks."""

    loss: float
    terms: dict[str, float]  # of the loss, before their weights
    points: ConfusionMatrix
    pixels: ConfusionMatrix
    scans: int
    subset_miou: float  # on the scans that every validation of the run has; it chooses best.pt
    overlaps_training: bool
    snapshots: list[Snapshot]

    def row(self) -> dict[str, Any]:
        """Return the validation's part of a line in metrics.jsonl."""
        return {
            "valid_loss": self.loss,
            **{f"valid_loss_{name}": value for name, value in self.terms.items()},
            "valid_acc": self.points.accuracy,
            "valid_iou": self.points.miou,
            "valid_iou_present": self.points.miou_present,
            "valid_pixel_iou": self.pixels.miou,
            "valid_class_iou": self.points.summary()["iou"],
            "valid_scans": self.scans,
            "valid_seen_data": self.overlaps_training,
        }


def validation_reader(config: Config, compute: Compute, workers: int) -> BatchReader:
    """Return a reader of validation batches: worker processes for a GPU, two threads for a CPU."""
    read = partial(_read_batch, Reader(config))
    if compute.on_gpu and workers:
        return Loader(read, workers, pin=True)
    return partial(in_threads, read)


def _read_batch(reader: Reader, refs: Sequence[ScanRef]) -> Cloud:
    return stacked(list(map(reader.cloud, refs)), reader.classes.void)


@dataclass
class Validator:
    """Scores a network on the validation scans. The result does not depend on the ranks."""

    config: Config
    refs: Sequence[ScanRef]
    read: BatchReader
    criterion: Criterion
    compute: Compute
    ranks: Ranks
    overlaps_training: bool = False

    def batch_size(self) -> int:
        """Return how many scans to validate at once: what memory allows, over `train.accumulate`.

        Every rank must call it, since all take rank 0's answer.
        """
        train = self.config.arch.train
        widest = max([self.config.sensor.img_prop.width, *train.widths.values()])
        config = self.config.changed({"dataset.sensor.img_prop.width": widest})
        # The ranks must agree, though their GPUs may differ.
        scans = self.ranks.on_main(lambda: scans_per_batch(config, self.compute))
        return max(1, scans // train.accumulate)

    def on_subset(self) -> Self:
        """Return a validator for just the `train.validation_scans` of the earlier validations."""
        count = self.config.arch.train.validation_scans or len(self.refs)
        return replace(self, refs=spread(list(self.refs), count))

    @torch.no_grad()
    def __call__(
        self,
        network: nn.Module,
        width: int,
        before_each_batch: Callable[[int, int], None] = lambda done, total: None,
    ) -> ValidationResult:
        """Score `network` at that image width. All ranks call `before_each_batch` equally often."""
        config = self.config.changed({"dataset.sensor.img_prop.width": width})
        device, ranks = self.compute.device, self.ranks
        classes = ClassMap(config.data)
        # Each rank has running statistics of its own; the checkpoint holds rank 0's.
        ranks.share([buffer for buffer in network.buffers() if buffer.is_floating_point()])
        pipeline = PointPipeline(network, config, self.compute)

        size = self.batch_size()
        # The ranks take whole batches in turn, so their number changes no scan's neighbours.
        batches = [self.refs[first : first + size] for first in range(0, len(self.refs), size)]
        of_rank = batches[ranks.rank :: ranks.size]
        shown = spread(list(chain.from_iterable(of_rank)), PICTURES) if ranks.is_main else []
        subset = set(self.on_subset().refs)
        loaded = zip(of_rank, self.read(of_rank), strict=True)

        point_counts = torch.zeros((classes.count + 1,) * 2, dtype=torch.long, device=device)
        pixel_counts, subset_counts = torch.zeros_like(point_counts), torch.zeros_like(point_counts)
        loss_sum = torch.zeros((), dtype=torch.float64, device=device)
        term_sums = loss_sum.new_zeros(len(self.criterion.terms))
        snapshots = []
        for done in range(0, len(self.refs), size * ranks.size):
            try:
                next_batch = list(islice(loaded, 1))  # empty if this rank has none left
            finally:  # a stop signal may have ended the loader's workers, and then comes first
                before_each_batch(done, len(self.refs))
            for refs, cloud in next_batch:
                cloud = cloud.to(device)
                result = pipeline(cloud)
                counts = count_pairs_by_scan(result.classes, cloud.truth, classes.count)
                point_counts += counts.sum(0)
                in_subset = constant([ref in subset for ref in refs], counts)
                subset_counts += (counts * in_subset[:, None, None]).sum(0)

                target = result.image.paint(cloud.truth, classes.void)
                predicted = result.probabilities.max(-1).indices
                pixel_counts += count_pairs(predicted, target, classes.count)
                targets = split_columns(target, config.arch.post.interleave).transpose(0, 1)
                loss = self.criterion.by_scan(result.heads, targets)
                loss_sum += loss.total.double().sum()
                term_sums += loss.terms.double().sum(0)
                snapshots += [
                    Snapshot.of(ref.id, result.features[i], predicted[i], target[i])
                    for i, ref in enumerate(refs)
                    if ref in shown
                ]
            adapt_spinning()

        terms = ranks.sum(term_sums) / len(self.refs)
        return ValidationResult(
            loss=ranks.sum(loss_sum).item() / len(self.refs),
            terms=dict(zip(self.criterion.terms, terms.tolist(), strict=True)),
            points=ConfusionMatrix.of_points(ranks.sum(point_counts).numpy(), classes),
            pixels=ConfusionMatrix(ranks.sum(pixel_counts).numpy(), classes),
            scans=len(self.refs),
            subset_miou=ConfusionMatrix.of_points(ranks.sum(subset_counts).numpy(), classes).miou,
            overlaps_training=self.overlaps_training,
            snapshots=snapshots,
        )
