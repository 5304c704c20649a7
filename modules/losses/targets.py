"""Helpers of the loss's terms: the pixels' weights, and the subset of pixels that counts."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from rangeseg.common.device import kept_on_device


def pixel_weights(targets: Tensor, class_weights: Tensor) -> Tensor:
    """Return the weight (B, H, W) of each pixel's class, which is 0 where it does not count."""
    table = F.pad(class_weights, (1, 0))  # the first entry serves NO_CLASS
    rows = targets.clamp(min=-1).add_(1)
    return table.index_select(0, rows.flatten()).view_as(targets)


def scattered_pixels(values: Tensor, size: Sequence[int], most: int) -> Tensor:
    """Return `values` (B, C, h, w) at up to `most` scattered pixels, as (B, C, 1, n).

    The pixels are those of an image of `size`. A smaller tensor gives the value of the cell in
    which a pixel lies.
    """
    cells = _scattered_cells(
        size[0], size[1], values.shape[2], values.shape[3], most, values.device
    )
    by_pixel = values.permute(0, 2, 3, 1).flatten(1, 2)  # no copy, since maps are channels-last
    return by_pixel.index_select(1, cells).mT[:, :, None]


@kept_on_device
def _scattered_cells(
    height: int, width: int, map_height: int, map_width: int, most: int, device: torch.device
) -> Tensor:
    """Pick up to `most` evenly spread pixels of an image, for the loss to look at.

    Return their flat indices (n,) in a head's logits, which may be smaller than the image.
    """
    # A step that shares no factor with the width meets every column equally often.
    step = math.ceil(height * width / most)
    while math.gcd(step, width) > 1:
        step += 1
    pixels = torch.arange(0, height * width, step, device=device)
    rows, columns = pixels // width * map_height // height, pixels % width * map_width // width
    return rows * map_width + columns


def weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted mean of `values`, which is 0 and not NaN if all weights are 0."""
    return (values * weights).sum() / weights.sum().clamp(min=1e-30)
