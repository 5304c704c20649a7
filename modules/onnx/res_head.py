"""The head of `res` in fewer operations, with the same results.

Its first convolution is nearly half of the network's work, and two of its five inputs are the
small maps of the last stages, upsampled. Convolving and upsampling are both linear, so those two
can be convolved before their rows are upsampled, while they have a quarter or an eighth as many.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rangeseg.modules.networks.layers import Conv
from rangeseg.modules.networks.resize import upsample, upsample_and_join
from rangeseg.modules.networks.resnet import ResNet
from rangeseg.modules.networks.seam import wrap_columns

LARGE_MAPS, SMALL_MAPS = 3, 2
# With fewer, the products that are saved cost less than the maps that are added.
MIN_CHANNELS = 64


def shorten_head(network: nn.Module) -> None:
    """Of a `deployed` network. Any but a wide `res` stays as it is."""
    if type(network) is ResNet and network.conv_2.conv.out_channels >= MIN_CHANNELS:
        network.join = tuple
        network.conv_1.add_module("conv", JoiningConv(network.conv_1.conv))


class JoiningConv(nn.Module):
    """`upsample_and_join` and a 3 x 3 convolution in one."""

    def __init__(self, whole: Conv) -> None:
        super().__init__()
        weights = whole.weight.chunk(LARGE_MAPS + SMALL_MAPS, 1)
        self.of_large = Conv(LARGE_MAPS * weights[0].shape[1], whole.out_channels, 3)
        self.of_large.weight = _frozen(torch.cat(weights[:LARGE_MAPS], 1))
        self.of_large.bias, self.of_large.wraps = whole.bias, whole.wraps
        # For each small map, the kernel's top, middle and bottom row.
        self.kernel_rows = nn.ParameterList(
            _frozen(row) for kernel in weights[LARGE_MAPS:] for row in kernel.split(1, 2)
        )

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        """Five maps (B, channels, h, w) -> (B, C, H, W), at the size of the first."""
        height, width = maps[0].shape[2:]
        kernel_rows, sums, shares = iter(self.kernel_rows), [], []
        for small in maps[LARGE_MAPS:]:
            wide = upsample(small, (small.shape[2], width))
            padded = wrap_columns(wide) if self.of_large.wraps else F.pad(wide, (1, 1))
            for shift in (-1, 0, 1):
                sums.append(F.conv2d(padded, next(kernel_rows)).permute(0, 2, 3, 1).flatten(2))
                shares.append(_row_shares(small.shape[2], height, shift))
        of_small = torch.from_numpy(np.hstack(shares)) @ torch.cat(sums, 1)  # (B, H, W * C)
        of_large = self.of_large(upsample_and_join(maps[:LARGE_MAPS]))
        return of_large + of_small.unflatten(2, (width, -1)).permute(0, 3, 1, 2)


def _frozen(weight: Tensor) -> nn.Parameter:
    return nn.Parameter(weight.contiguous().clone(), requires_grad=False)


def _row_shares(rows: int, height: int, shift: int) -> np.ndarray:
    """(height, rows): how much of each small row is in the upsampled row `shift` further down."""
    places = np.linspace(0, rows - 1, height)
    shares = (1 - abs(places[:, None] - np.arange(rows))).clip(min=0)
    return (np.eye(height, k=shift) @ shares).astype(np.float32)
