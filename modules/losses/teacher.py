"""The mean teacher (Tarvainen and Valpola 2017), which labels the scans of `split.unlabelled`.

The teacher is the moving average of the network's weights. It sees a sector of an unlabelled scan
whole, and the network must find the same classes in the pieces that are mixed into a labelled one
(LaserMix, Kong et al. 2023). Its labels serve the loss of one step, and are never stored.
"""

import torch
from torch import Tensor, nn

from rangeseg.common.device import Compute, constant
from rangeseg.common.exportable import look_up
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.sampling.batches import Unlabelled
from rangeseg.modules.networks.columns import ColumnGroups, GroupedNetwork

# The decay of the average, unless `optimizer.ema` gives one.
TEACHER_DECAY = 0.99
# A pixel whose best class is less probable stays without a label.
MIN_CONFIDENCE = 0.8


class Teacher:
    """Fills in the targets of the pixels that come from unlabelled scans."""

    def __init__(self, average: nn.Module, classes: ClassMap, compute: Compute) -> None:
        self.network, self.void, self.compute = average, classes.void, compute
        self.barred = torch.from_numpy(classes.ignored).to(compute.device)[:, None, None] * -1e30

    @torch.no_grad()
    def completed(self, targets: Tensor, unlabelled: Unlabelled) -> Tensor:
        """Return the `targets` (S, H, w) with the teacher's classes in the unlabelled pixels."""
        network, images = self.network, unlabelled.images
        with self.compute.autocast():
            if isinstance(network, GroupedNetwork):  # which spares the logits of every pixel
                groups = ColumnGroups(images, network.stride, network.averaged)
                by_group = self._sure_classes(network.of_groups(groups)[0])
                classes = look_up(by_group, groups.sources())
            else:
                classes = self._sure_classes(network(images)[0])
        return classes.to(targets.dtype).where(unlabelled.pixels, targets)

    def _sure_classes(self, logits: Tensor) -> Tensor:
        """Return the best class (S, H, w) of logits (S, C, H, w), or `void` where it is unsure."""
        confidence, classes = (logits.float() + self.barred).softmax(1).max(1)
        return classes.where(confidence > MIN_CONFIDENCE, constant(self.void, classes))
