"""What the terms need to know about their targets."""

import itertools
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

# torch's own `ignore_index`, so that its losses leave such a pixel out by themselves.
NO_CLASS = -100


def pixel_weights(targets: Tensor, class_weights: Tensor) -> Tensor:
    """(B, H, W): the weight of each pixel's class. It is 0 where the pixel does not count."""
    table = F.pad(class_weights, (1, 0))  # the first entry serves NO_CLASS
    rows = targets.clamp(min=-1).add_(1)
    return table.index_select(0, rows.flatten()).view_as(targets)


def scattered_pixels(maps: Tensor, size: Sequence[int], most: int) -> Tensor:
    """(B, C, h, w) -> (B, C, 1, n): the values at up to `most` pixels of an image of `size`.

    Maps that are smaller than the image give the value of the cell in which a pixel lies.
    """
    height, width = size
    # A step that shares no factor with the width meets every column equally often.
    steps = itertools.count(math.ceil(height * width / most))
    step = next(step for step in steps if math.gcd(step, width) == 1)
    pixels = torch.arange(0, height * width, step, device=maps.device)
    rows = pixels // width * maps.shape[2] // height
    columns = pixels % width * maps.shape[3] // width
    by_pixel = maps.permute(0, 2, 3, 1).flatten(1, 2)  # no copy, since maps are channels-last
    return by_pixel.index_select(1, rows * maps.shape[3] + columns).mT[:, :, None]


def weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """0, not NaN, if no pixel counts."""
    return (values * weights).sum() / weights.sum().clamp(min=1e-30)
