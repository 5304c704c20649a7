"""What the terms need to know about their targets."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from rangeseg.common.device import kept_on_device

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
    cells = _scattered_cells(size[0], size[1], maps.shape[2], maps.shape[3], most, maps.device)
    by_pixel = maps.permute(0, 2, 3, 1).flatten(1, 2)  # no copy, since maps are channels-last
    return by_pixel.index_select(1, cells).mT[:, :, None]


@kept_on_device
def _scattered_cells(
    height: int, width: int, map_height: int, map_width: int, most: int, device: torch.device
) -> Tensor:
    """Return the places (n,) in a map of up to `most` evenly scattered pixels of its image."""
    # A step that shares no factor with the width meets every column equally often.
    step = math.ceil(height * width / most)
    while math.gcd(step, width) > 1:
        step += 1
    pixels = torch.arange(0, height * width, step, device=device)
    rows, columns = pixels // width * map_height // height, pixels % width * map_width // width
    return rows * map_width + columns


def weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """0, not NaN, if no pixel counts."""
    return (values * weights).sum() / weights.sum().clamp(min=1e-30)
