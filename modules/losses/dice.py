"""The soft Dice loss (Milletari et al. 2016)."""

import torch
from torch import Tensor

from rangeseg.modules.losses.targets import pixel_weights, weighted_mean


def dice(logits: Tensor, targets: Tensor, class_weights: Tensor, probabilities: Tensor) -> Tensor:
    """Return 1 - 2 |P * T| / (|P| + |T|) over the batch, as a mean over the classes in it."""
    counted = (pixel_weights(targets, class_weights) > 0)[:, None]
    classes = torch.arange(logits.shape[1], device=logits.device)[:, None, None]
    truth = (targets[:, None] == classes) & counted
    predicted = probabilities * counted

    pixels = (0, 2, 3)
    overlap = (predicted * truth).sum(pixels)
    true_size = truth.sum(pixels)
    scores = 2 * overlap / (predicted.sum(pixels) + true_size).clamp(min=1)
    return weighted_mean(1 - scores, (true_size > 0).float())
