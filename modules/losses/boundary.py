"""The boundary loss (Bokhovkin and Burnaev 2019).

A map's boundary is how far each pixel stands above its lowest neighbour. The 3x3 minimum is built
from four minima of pairs, which are faster than `max_pool2d` on a map for each class.
"""

import torch
from torch import Tensor

EPSILON = 1e-7
# (axis, direction): a pixel against the one before it, then the result against the one after it.
PAIRS = ((-1, -1), (-1, 1), (-2, -1), (-2, 1))


def _pair(x: Tensor, axis: int, direction: int) -> tuple[Tensor, Tensor]:
    """Views of the pixels that have a neighbour in that direction, and of those neighbours."""
    early, late = (x.narrow(axis, start, x.shape[axis] - 1) for start in (0, 1))
    return (early, late) if direction > 0 else (late, early)


def lowest_neighbour(x: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The 3x3 minimum of (..., H, W), and for each of `PAIRS` where the neighbour was taken."""
    x, taken = x.clone(), []
    for axis, direction in PAIRS:
        own, neighbour = _pair(x, axis, direction)
        # In a tie the earlier pixel wins, as in `max_pool2d`.
        lower = torch.lt if direction > 0 else torch.le
        taken.append(lower(neighbour, own, out=x.new_empty(own.shape)))
        own.copy_(torch.minimum(own, neighbour))
    return x, taken


class Boundary:
    """Holds the labels' side of the loss, worked out once for all heads.

    The boundary of one-hot labels is 1 in a pixel's own class if a neighbour differs, and 0
    everywhere else, so a mask of pixels describes it.
    """

    def __init__(self, rows: Tensor, count: int, classes: int) -> None:
        """`rows` (B, H, W) is each pixel's place among `count` of the `classes`; `count` is none.

        A class that no label has scores 0 whatever the prediction, so it may be left out.
        """
        both = torch.stack([rows, -rows]).float()
        edge = (lowest_neighbour(both)[0].sum(0) < 0) & (rows < count)
        self.count, self.classes = count, classes
        self.edge = edge.flatten(1).float()[None]
        self.index = rows.flatten(1).clamp(max=count - 1)[None]
        self.length = self._by_class(self.edge)

    def _by_class(self, values: Tensor) -> Tensor:
        """(1, B, P) -> (count, B)."""
        sums = values.new_zeros(values.shape[1], self.count)
        return sums.scatter_add_(1, self.index[0], values[0]).T

    def __call__(self, probabilities: Tensor) -> tuple[Tensor, Tensor]:
        """(count, B, H, W) -> the loss, and its slopes of the same shape."""
        lowest, taken = lowest_neighbour(probabilities)
        predicted = torch.sub(probabilities, lowest, out=lowest).flatten(2)
        overlap = self._by_class(predicted.gather(0, self.index) * self.edge)
        sums = torch.stack([overlap, predicted.sum(2)])
        with torch.enable_grad():
            overlap, total = sums.requires_grad_()
            precision, recall = overlap / (total + EPSILON), overlap / (self.length + EPSILON)
            scores = 2 * precision * recall / (precision + recall + EPSILON)
            loss = 1 - scores.mean(1).sum() / self.classes
            of_overlap, of_total = torch.autograd.grad(loss, sums)[0]

        # A pixel's boundary rises with its own value, and falls with its lowest neighbour's.
        slopes = predicted.copy_(of_total[..., None])
        slopes.scatter_add_(0, self.index, of_overlap.T.gather(1, self.index[0]) * self.edge)
        slopes = slopes.view(probabilities.shape)
        routed = slopes.clone()
        for (axis, direction), moved in zip(PAIRS[::-1], taken[::-1], strict=True):
            own, neighbour = _pair(routed, axis, direction)
            own.sub_(moved.mul_(own))
            neighbour.add_(moved)
        return loss.detach(), slopes.sub_(routed)
