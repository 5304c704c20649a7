"""Lovasz-softmax (Berman et al. 2018), a smooth stand-in for 1 - mIoU.

Training takes one of two kernels, which give the value and the gradient of the paper's formula
several times faster.

Both rest on this: once a class's errors are in falling order, the loss is a weighted sum of them.
Call the pixels of that class positive. Let `missing` be the positives after a place in that order,
and `union` all positives and the negatives up to that place. A positive then weighs 1 / union, and
a negative missing / (union * (union - 1)). For example:

    error    0.9   0.7   0.4   0.2
    positive no    yes   no    yes
    missing  2     1     1     0
    union    3     3     4     4
    weight   1/3   1/3   1/12  1/4
"""

from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rangeseg.common.device import takes_cpu_kernels
from rangeseg.modules.losses.targets import pixel_weights

UNSCORED = -1


def lovasz(logits: Tensor, targets: Tensor, class_weights: Tensor, probabilities: Tensor) -> Tensor:
    """Return the mean Lovasz loss of the classes in the batch. A weight of 0 ignores a class."""
    labels = targets.masked_fill(pixel_weights(targets, class_weights) == 0, UNSCORED)
    kernel = LovaszByClass.apply if takes_cpu_kernels(logits) else lovasz_at_once
    return kernel(probabilities, labels)


def lovasz_at_once(probabilities: Tensor, labels: Tensor) -> Tensor:
    """Compute the loss for a GPU, with one sort of fixed shape and no wait for the host."""
    labels = labels.flatten()
    is_positive = labels == torch.arange(probabilities.shape[1], device=labels.device)[:, None]
    excess = probabilities.transpose(0, 1).flatten(1) - is_positive.float()
    # Pixels that do not count come after every positive, where all weights are zero.
    errors = excess.detach().abs().masked_fill(labels == UNSCORED, -1)
    order = errors.argsort(dim=1, descending=True)
    is_positive = is_positive.gather(1, order)

    passed = is_positive.cumsum(1, dtype=torch.float32)
    missing = passed[:, -1:] - passed
    union = missing + torch.arange(1, len(labels) + 1, device=labels.device)
    # A positive's error falls as its probability rises, hence the sign.
    weights = torch.where(is_positive, -1 / union, missing / (union * (union - 1)).clamp(min=1))
    present = (passed[:, -1] > 0).sum().clamp(min=1)
    # For a given order the loss is linear, so the backward pass needs no sort.
    return (weights.scatter(1, order, weights) * excess).sum() / present


class LovaszByClass(torch.autograd.Function):
    """The loss for a CPU. It sorts, with numpy, only the errors that can have weight."""

    @staticmethod
    def forward(ctx: Any, probabilities: Tensor, labels: Tensor) -> Tensor:
        table = probabilities.detach().numpy()
        flat = labels.flatten().short().numpy()
        unscored = np.flatnonzero(flat == UNSCORED)
        present = np.flatnonzero(np.bincount(flat - UNSCORED)[1:]).tolist()

        def rank(index: int) -> _Ranking:
            return _rank_errors(table[:, index].flatten(), flat == index, unscored)

        with ThreadPoolExecutor(threads := torch.get_num_threads()) as pool:
            rankings = pool.map(rank, present) if threads > 1 else map(rank, present)
            ctx.rankings = dict(zip(present, rankings, strict=True))
        ctx.shape = probabilities.shape
        total = sum(ranking.loss for ranking in ctx.rankings.values())
        return probabilities.new_tensor(total / max(1, len(present)))

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor, None]:
        batch, classes, height, width = ctx.shape
        factor = grad_loss.item() / max(1, len(ctx.rankings))
        grad = grad_loss.new_zeros(classes, batch, height, width)
        rows = grad.flatten(1).numpy()
        for index, ranking in ctx.rankings.items():
            rows[index][ranking.pixels] = ranking.grad * factor
        return grad.transpose(0, 1), None


class _Ranking(NamedTuple):
    """One class's pixels that have weight, by falling error."""

    loss: float
    pixels: np.ndarray
    grad: np.ndarray  # of the loss by their probabilities


def _rank_errors(
    probabilities: np.ndarray, is_positive: np.ndarray, unscored: np.ndarray
) -> _Ranking:
    """Sort one class's errors. Its `probabilities` (P,) are overwritten."""
    positives = np.flatnonzero(is_positive)
    errors = probabilities
    errors[positives] = 1 - errors[positives]
    errors[unscored] = -1
    # Other pixels that rank below every positive have no weight.
    ranked = np.flatnonzero(errors >= errors[positives].min())

    # The bits of positive floats sort as integers do. So an error and its pixel are packed into
    # one integer, which sorts much faster than `argsort` would.
    packed = np.empty((len(ranked), 2), np.uint32)
    packed[:, 0] = ranked
    packed[:, 1] = errors.take(ranked).view(np.uint32)
    packed.view("<u8").sort(0)
    pixels = packed[::-1, 0].astype(np.intp)
    errors = packed[::-1, 1].view(np.float32)

    # `missing` falls by one at each positive, and is constant between them.
    places = np.flatnonzero(is_positive.take(pixels))
    levels = len(positives) - np.arange(len(places) + 1, dtype=np.float32)
    missing = np.repeat(levels, np.diff(places, prepend=0, append=len(pixels)))
    union = np.arange(1, len(pixels) + 1, dtype=np.float32) + missing
    weights = missing / np.maximum(union * (union - 1), 1)
    weights[places] = 1 / union[places]
    loss = float((weights * errors).sum())
    weights[places] *= -1  # a positive's error falls as its probability rises
    return _Ranking(loss, pixels, weights)
