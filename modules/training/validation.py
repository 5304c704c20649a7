"""Scoring the validation split as the benchmark would, shared out over the ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from rangeseg.common.device import Compute
from rangeseg.common.ranks import Ranks
from rangeseg.common.streams import in_threads, spread
from rangeseg.config.load import Config
from rangeseg.dataset.projection import split_columns
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import ScanRef
from rangeseg.modules.labeller import Labeller
from rangeseg.modules.losses.criterion import Criterion
from rangeseg.modules.metrics import ConfusionMatrix, count_pairs
from rangeseg.modules.observers.records import Glimpse, Validation

PICTURES = 4


@dataclass
class Validator:
    config: Config
    refs: Sequence[ScanRef]
    compute: Compute
    ranks: Ranks
    seen: bool = False

    @torch.no_grad()
    def __call__(
        self, network: nn.Module, width: int, go_on: Callable[[int, int], bool]
    ) -> Validation | None:
        """None if `go_on(scans done, scans)`, which all ranks call equally often, says no."""
        config = self.config.changed({"dataset.sensor.img_prop.width": width})
        device, ranks, reader = self.compute.device, self.ranks, Reader(config)
        classes, images = reader.classes, config.arch.post.interleave
        # Each rank has running statistics of its own; the checkpoint holds rank 0's.
        ranks.share([b for b in network.buffers() if b.is_floating_point()])
        labeller = Labeller(network, config, self.compute, aux=True)
        criterion = Criterion(config.arch.train, classes, device)

        mine = list(self.refs[ranks.rank :: ranks.size])
        shown = spread(mine, PICTURES) if ranks.is_main else []
        clouds = zip(mine, in_threads(reader.cloud, mine), strict=True)
        counts = torch.zeros(
            2, classes.count + 1, classes.count + 1, dtype=torch.long, device=device
        )
        loss, glimpses = torch.zeros((), dtype=torch.float64, device=device), []
        for done in range(0, len(self.refs), ranks.size):
            if not go_on(done, len(self.refs)):
                return None
            if done + ranks.rank >= len(self.refs):
                continue
            ref, cloud = next(clouds)
            cloud = cloud.to(device)
            assert cloud.classes is not None
            result = labeller(cloud)
            target = result.image.paint(cloud.classes, classes.void)
            predicted = result.probabilities.max(-1).indices
            counts[0] += count_pairs(result.classes, cloud.classes, classes.count)
            counts[1] += count_pairs(predicted, target, classes.count)
            loss += criterion(result.heads, split_columns(target, images))
            if ref in shown:
                glimpses.append(Glimpse.of(ref.id, result.image.features, predicted, target))
        points, pixels = (ConfusionMatrix(c, classes) for c in ranks.sum(counts).numpy())
        return Validation(
            ranks.sum(loss).item() / len(self.refs), points, pixels, self.seen, glimpses
        )
