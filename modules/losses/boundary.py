"""The boundary loss (Bokhovkin and Burnaev 2019)."""

import torch
import torch.nn.functional as F
from torch import Tensor

EPSILON = 1e-7


def boundary(masks: Tensor) -> Tensor:
    """How far each pixel stands above its lowest neighbour. (B, C, H, W) -> the same."""
    return F.max_pool2d(-masks, 3, 1, 1) + masks


class LabelBoundary:
    """The labels' side of the loss, worked out once for all heads.

    The boundary of one-hot labels is 1 in a pixel's own class if a neighbour differs, and 0
    everywhere else, so a mask of pixels describes it.
    """

    def __init__(self, targets: Tensor, classes: int) -> None:
        """`targets` (B, H, W); the value `classes` is in no class."""
        labels = targets[:, None].float()
        both = torch.cat([labels, -labels], 1).contiguous(memory_format=torch.channels_last)
        edge = (F.max_pool2d(both, 3, 1, 1).sum(1) > 0) & (targets < classes)
        self.classes = classes
        self.edge = edge.flatten(1).float()
        self.index = targets.flatten(1).clamp(max=classes - 1)
        self.length = self._by_class(self.edge)

    def _by_class(self, values: Tensor) -> Tensor:
        """(B, P) -> (B, C)."""
        return values.new_zeros(len(values), self.classes).scatter_add(1, self.index, values)

    def loss(self, probabilities: Tensor) -> Tensor:
        """`probabilities` (B, C, H, W), best channels-last."""
        predicted = boundary(probabilities).permute(0, 2, 3, 1).flatten(1, 2)
        overlap = self._by_class(predicted.gather(2, self.index[..., None])[..., 0] * self.edge)
        precision = overlap / (predicted.sum(1) + EPSILON)
        recall = overlap / (self.length + EPSILON)
        return (1 - 2 * precision * recall / (precision + recall + EPSILON)).mean()
