"""`unet`, and the layers that it shares with voxel_unet.py.

A U-Net (Ronneberger et al. 2015) that reads every pixel of a wide image, but does its work on a
narrow one: the first layer takes several columns together, and the last parts them again.

Neighbouring pixels may lie far apart, and a car fills ten times as many rows nearby as far away.
So the network also looks at its own activations from above, on a polar grid, where what is close
in the street is close on the grid (as in GFNet, Qiu et al. 2022).
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from rangeseg.common.exportable import mix_rows
from rangeseg.modules.networks.columns import ColumnGroups, GroupedNetwork
from rangeseg.modules.networks.layers import (
    ACTIVATIONS,
    Activation,
    ConvNormAct,
    InputConv,
    fold_norm,
    without_autocast,
)
from rangeseg.modules.networks.resnet import BasicBlock
from rangeseg.modules.networks.traits import Traits

# The view from above has this many range bins, evenly spaced in the image's first feature. That is
# the logarithm of the range, in standard deviations from its mean, so the bins suit any sensor.
RANGE_BINS = 48
NEAREST_BIN, FURTHEST_BIN = -2.0, 3.5


class Stem(nn.Module):
    """The first layers, which read the nearest pixel and the mean of each group of columns."""

    def __init__(self, in_channels: int, width: int, act: Activation) -> None:
        super().__init__()
        self.of_nearest = InputConv(in_channels, width, 1)
        self.of_mean = InputConv(in_channels, width, 1)
        self.bn = nn.BatchNorm2d(width)
        self.act = act()
        self.layer = ConvNormAct(width, width, 3, act)

    def forward(self, nearest: Tensor, mean: Tensor) -> Tensor:
        return self.layer(self.act(self.bn(self.of_nearest(nearest) + self.of_mean(mean))))

    def fold(self) -> None:
        """Fold the batch norm's factor into both convolutions, and its offset into one."""
        self.of_mean = fuse_conv_bn_eval(self.of_mean, self.bn)
        self.of_mean.bias = None
        fold_norm(self, "of_nearest", "bn")


def stage(inputs: int, width: int, depth: int, act: Activation) -> nn.Module:
    """Return an encoder stage: a convolution that halves the size, and `depth` residual blocks."""
    blocks = [BasicBlock(width, width, act) for _ in range(depth)]
    return nn.Sequential(ConvNormAct(inputs, width, 3, act, stride=2), *blocks)


def doubled(x: Tensor, like: Tensor) -> Tensor:
    """Upsample `x` by exactly two, and trim it to the size of `like`.

    With a fixed factor, a sector and a whole image are treated alike.
    """
    # A GPU's autocast would widen the result, and all that it is added to, to 32 bits.
    with without_autocast(x):
        return F.interpolate(x, scale_factor=2)[..., : like.shape[2], : like.shape[3]]


class ViewFromAbove(nn.Module):
    """A block that pools each column's pixels into range bins, and convolves that polar grid."""

    def __init__(self, width: int, depth: int, act: Activation) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            ConvNormAct(width, width, 3, act),
            *(BasicBlock(width, width, act) for _ in range(depth)),
            nn.Conv2d(width, width, 1),
        )

    def forward(self, x: Tensor, log_range: Tensor) -> Tensor:
        """Add the view from above to `x` (B, C, h, w). `log_range` (B, h, w) is 0 where empty."""
        by_column = log_range.mT[:, :, None]  # (B, w, 1, h)
        place = (by_column - NEAREST_BIN) * ((RANGE_BINS - 1) / (FURTHEST_BIN - NEAREST_BIN))
        bins = torch.arange(RANGE_BINS, device=x.device)[:, None]
        # A pixel is shared between the two bins that it lies between.
        shares = (1 - (place.clamp(0, RANGE_BINS - 1) - bins).abs()).relu() * by_column.sign().abs()
        means = shares / (shares.sum(3, keepdim=True) + 0.5)  # (B, w, bins, h)

        polar = mix_rows(means, x)  # (B, C, bins, w)
        polar = self.layers(polar.contiguous(memory_format=torch.channels_last))
        return x + mix_rows(shares.mT, polar)


class UNet(GroupedNetwork):
    """A stem, three stages that halve the size, and a decoder that adds their activations up."""

    traits = Traits(
        keys=("channels", "blocks", "activation", "column_stride", "aux_heads"),
        optimise=True,
        first_features=("log_range", "range"),
    )

    def __init__(
        self,
        in_channels: int,
        classes: int,
        channels: int,
        blocks: Sequence[int],
        activation: str,
        column_stride: int,
        aux_heads: bool,
    ) -> None:
        super().__init__()
        width, act = channels, ACTIVATIONS[activation]
        self.stride = column_stride

        self.stem = Stem(in_channels, width, act)
        self.stage1 = stage(width, 2 * width, blocks[0], act)
        self.above = ViewFromAbove(2 * width, blocks[1], act)
        self.stage2 = stage(2 * width, 3 * width, blocks[2], act)
        self.stage3 = stage(3 * width, 4 * width, blocks[3], act)

        self.side2 = nn.Conv2d(3 * width, 2 * width, 1)
        self.side3 = nn.Conv2d(4 * width, 2 * width, 1)
        self.merge = ConvNormAct(2 * width, 2 * width, 3, act)
        self.narrow = nn.Conv2d(2 * width, width, 1)
        self.head = ConvNormAct(width, 2 * width, 1, act)
        self.semantic_output = nn.Conv2d(2 * width, classes, 1)
        self.aux_head = nn.Conv2d(2 * width, classes, 1) if aux_heads else None

    def of_groups(self, groups: ColumnGroups) -> list[Tensor]:
        """Return the logits (B, classes, H, W / stride) of the groups, and any auxiliary ones."""
        nearest = groups.nearest()
        stem = self.stem(nearest, groups.mean())  # H x W/stride
        half = self.above(self.stage1(stem), nearest[:, 0, ::2, ::2])
        quarter = self.stage2(half)
        eighth = self.stage3(quarter)

        x = self.side2(quarter) + doubled(self.side3(eighth), quarter)
        x = self.merge(half + doubled(x, half))
        x = self.head(stem + doubled(self.narrow(x), stem))
        logits = self.semantic_output(x)
        # The auxiliary head sees little context, so it makes the early layers learn local shape.
        return [logits] if self.aux_head is None else [logits, self.aux_head(half)]
