"""Scoring the validation split as the benchmark would, shared out over the ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch
from torch import nn
from typing_extensions import Self

from rangeseg.common.device import Compute
from rangeseg.common.ranks import Ranks
from rangeseg.common.sampling import spread
from rangeseg.common.spinning import adapt_spinning
from rangeseg.common.streams import in_threads
from rangeseg.config.load import Config
from rangeseg.dataset.projection import split_columns
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import ScanRef
from rangeseg.modules.inference.pipeline import PointPipeline
from rangeseg.modules.losses import Criterion
from rangeseg.modules.metrics import ConfusionMatrix, count_pairs
from rangeseg.modules.training.snapshot import Snapshot

PICTURES = 4
# In one batch: enough to fill a GPU, and little beside what training has needed.
BATCH_PIXELS = 2**19
NOT_VALIDATED = {"valid_loss": None, "valid_acc": None, "valid_iou": None}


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
        """Its part of a line in metrics.jsonl."""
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


def scans_per_batch(config: Config) -> int:
    train, size = config.arch.train, config.sensor.img_prop
    fitting = BATCH_PIXELS // (size.height * size.width * config.arch.post.interleave)
    return max(1, min(fitting, train.batch_size // train.accumulate))


@dataclass
class Validator:
    """Called with a network, scores it on `refs`. The result does not depend on the ranks."""

    config: Config
    refs: Sequence[ScanRef]
    criterion: Criterion
    compute: Compute
    ranks: Ranks
    overlaps_training: bool = False

    def on_subset(self) -> Self:
        """For the scans that `train.validation_scans` leaves."""
        count = self.config.arch.train.validation_scans or len(self.refs)
        return replace(self, refs=spread(list(self.refs), count))

    @torch.no_grad()
    def __call__(
        self,
        network: nn.Module,
        width: int,
        before_each_batch: Callable[[int, int], None] = lambda done, total: None,
    ) -> ValidationResult:
        """All ranks call `before_each_batch(scans done, scans)` equally often."""
        config = self.config.changed({"dataset.sensor.img_prop.width": width})
        device, ranks = self.compute.device, self.ranks
        reader = Reader(config)
        classes = reader.classes
        # Each rank has running statistics of its own; the checkpoint holds rank 0's.
        ranks.share([buffer for buffer in network.buffers() if buffer.is_floating_point()])
        pipeline = PointPipeline(network, config, self.compute)

        size = scans_per_batch(config)
        mine = self._own_scans(size)
        shown = spread(mine, PICTURES) if ranks.is_main else []
        scans = zip(mine, in_threads(reader.cloud, mine, ahead=2 * size), strict=True)

        point_counts = torch.zeros((classes.count + 1,) * 2, dtype=torch.long, device=device)
        pixel_counts = torch.zeros_like(point_counts)
        subset_counts, subset = torch.zeros_like(point_counts), set(self.on_subset().refs)
        loss_sum = torch.zeros((), dtype=torch.float64, device=device)
        term_sums = loss_sum.new_zeros(len(self.criterion.terms))
        snapshots = []
        for done in range(0, len(self.refs), size * ranks.size):
            before_each_batch(done, len(self.refs))
            batch = {ref: cloud.to(device) for ref, cloud in islice(scans, size)}
            results = pipeline.batch(list(batch.values())) if batch else []
            for (ref, cloud), result in zip(batch.items(), results, strict=True):
                assert cloud.classes is not None
                target = result.image.paint(cloud.classes, classes.void)
                predicted = result.probabilities.max(-1).indices
                counts = count_pairs(result.classes, cloud.classes, classes.count)
                point_counts += counts
                if ref in subset:
                    subset_counts += counts
                pixel_counts += count_pairs(predicted, target, classes.count)
                targets = split_columns(target, config.arch.post.interleave)
                loss = self.criterion(result.heads, targets)
                loss_sum += loss.total
                term_sums += loss.terms
                if ref in shown:
                    snapshots.append(Snapshot.of(ref.id, result.image.features, predicted, target))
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

    def _own_scans(self, size: int) -> list[ScanRef]:
        """The ranks take whole batches in turn, so their number changes no scan's neighbours."""
        batches = [self.refs[first : first + size] for first in range(0, len(self.refs), size)]
        return [ref for batch in batches[self.ranks.rank :: self.ranks.size] for ref in batch]
