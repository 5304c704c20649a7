"""The boundary loss (Bokhovkin and Burnaev 2019): 1 - F1 of the classes' outlines.

A map's boundary is how far each pixel stands above its lowest neighbour. `plain_boundary` is the
paper's formula, and suits a GPU, since it has few operations. A CPU takes `boundary_scores`, which
gives the same value and gradient faster.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rangeseg.common.device import takes_cpu_kernels

EPSILON = 1e-7
# The 3 x 3 minimum as four minima of pairs, which are faster than `max_pool2d`. Each is
# (axis, direction): a pixel against the one before it, then the result against the one after it.
PAIRS = ((-1, -1), (-1, 1), (-2, -1), (-2, 1))


def plain_boundary(probabilities: Tensor, targets: Tensor) -> Tensor:
    """Return the boundary loss of probabilities (B, C, H, W) against classes (B, H, W).

    As in CENet, an ignored class has an outline too.
    """
    classes = torch.arange(probabilities.shape[1], device=targets.device)[:, None, None]
    one_hot = (targets[:, None] == classes).to(probabilities.dtype)
    true = one_hot + F.max_pool2d(-one_hot, 3, 1, 1)
    predicted = probabilities + F.max_pool2d(-probabilities, 3, 1, 1)
    sums = (x.sum((2, 3)) for x in (predicted * true, predicted, true))
    return 1 - _f1_score(*sums).mean()


def _f1_score(overlap: Tensor, predicted_length: Tensor, true_length: Tensor) -> Tensor:
    precision = overlap / (predicted_length + EPSILON)
    recall = overlap / (true_length + EPSILON)
    return 2 * precision * recall / (precision + recall + EPSILON)


def boundary(logits: Tensor, targets: Tensor, probabilities: Tensor) -> Tensor:
    if not takes_cpu_kernels(logits):
        return plain_boundary(probabilities, targets)
    scores = boundary_scores(probabilities, targets)
    return 1 - scores.mean(0).sum() / logits.shape[1]


def boundary_scores(probabilities: Tensor, targets: Tensor) -> Tensor:
    """Return the outlines' F1 score (B, K) by image and class, for the K classes present."""
    # The true boundary is 1 in a pixel's own class if a neighbour differs, and 0 everywhere else.
    lowest, negated_highest = lowest_neighbour(torch.stack([targets, -targets]).float())[0]
    edge = ((lowest + negated_highest < 0) & (targets >= 0)).flatten(1).float()

    true_class = targets.clamp(min=0).flatten(1)
    is_present = true_class.flatten().bincount() > 0
    probabilities = probabilities.index_select(1, is_present.nonzero()[:, 0])
    true_class = (is_present.cumsum(0) - 1).take(true_class)

    overlap, predicted_length = _BoundarySums.apply(probabilities, true_class, edge)
    true_length = torch.zeros_like(overlap).scatter_add_(1, true_class, edge)
    return _f1_score(overlap, predicted_length, true_length)


class _BoundarySums(torch.autograd.Function):
    """Computes the predicted outline's overlap with the true one, and its length, (B, K) each."""

    @staticmethod
    def forward(
        ctx: Any, probabilities: Tensor, true_class: Tensor, edge: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Take probabilities (B, K, H, W), and each pixel's class and true edge (B, H * W)."""
        lowest, taken = lowest_neighbour(probabilities)
        predicted = torch.sub(probabilities, lowest, out=lowest).flatten(2)
        on_edge = predicted.gather(1, true_class[:, None])[:, 0] * edge
        overlap = predicted.new_zeros(predicted.shape[:2]).scatter_add_(1, true_class, on_edge)
        ctx.shape = probabilities.shape
        ctx.save_for_backward(true_class, edge, *taken)
        return overlap, predicted.sum(2)

    @staticmethod
    def backward(ctx: Any, grad_overlap: Tensor, grad_length: Tensor) -> tuple[Tensor, None, None]:
        true_class, edge, *taken = ctx.saved_tensors
        grad = grad_length[..., None].expand(-1, -1, edge.shape[1]).clone()
        on_edge = grad_overlap.gather(1, true_class) * edge
        grad = grad.scatter_add_(1, true_class[:, None], on_edge[:, None]).view(ctx.shape)

        # A pixel's boundary rises with its own value, and falls with its lowest neighbour's. That
        # neighbour is found by retracing the pairs.
        grad_lowest = grad.clone()
        for (axis, direction), took_neighbour in zip(PAIRS[::-1], taken[::-1], strict=True):
            centre, neighbour = _pair(grad_lowest, axis, direction)
            moved = centre * took_neighbour
            centre -= moved
            neighbour += moved
        return grad.sub_(grad_lowest), None, None


def _pair(x: Tensor, axis: int, direction: int) -> tuple[Tensor, Tensor]:
    """Return views of the pixels that have a neighbour in that direction, and of the neighbours."""
    early, late = (x.narrow(axis, start, x.shape[axis] - 1) for start in (0, 1))
    return (early, late) if direction > 0 else (late, early)


def lowest_neighbour(x: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Return the 3 x 3 minimum of (..., H, W), and four masks for the backward pass.

    The minimum is taken in four steps, each against one neighbour. A mask shows where that
    neighbour was the lower.
    """
    x, taken = x.clone(), []
    for axis, direction in PAIRS:
        centre, neighbour = _pair(x, axis, direction)
        # In a tie the earlier pixel wins, as in `max_pool2d`.
        lower = torch.lt if direction > 0 else torch.le
        taken.append(lower(neighbour, centre, out=x.new_empty(centre.shape)))
        centre.copy_(torch.minimum(centre, neighbour))
    return x, taken
