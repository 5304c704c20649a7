"""`unet`: the network of the presets `small` and `large`.

A U-Net (Ronneberger et al. 2015) that reads every pixel of a wide image, but does its work on a
narrow one: the first layer takes several columns together, and the last parts them again.

Neighbouring pixels may lie far apart, and a car fills ten times as many rows nearby as far away.
So the network also looks at its own maps from above, on a polar grid, where what is close in the
street is close in the map (as in GFNet, Qiu et al. 2022).
"""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from rangeseg.common.exportable import exporting, swapped_axes
from rangeseg.config.arch import Network
from rangeseg.modules.networks.columns import ColumnGroups
from rangeseg.modules.networks.layers import (
    ACTIVATIONS,
    Activation,
    Conv,
    InputConv,
    autocasting,
    fold_norm,
)
from rangeseg.modules.networks.resnet import BasicBlock
from rangeseg.modules.networks.traits import Traits

# The view from above has this many rings, evenly spaced in the image's first feature. That is the
# logarithm of the range, in standard deviations from its mean, so the rings suit any sensor.
RINGS = 48
NEAREST_RING, FURTHEST_RING = -2.0, 3.5


class Layer(nn.Sequential):
    """A convolution with its batch norm and its activation."""

    def __init__(self, conv: nn.Conv2d, act: Activation) -> None:
        super().__init__()
        self.conv = conv
        self.bn = nn.BatchNorm2d(conv.out_channels)
        self.act = act()

    def fold(self) -> None:
        """For prediction; see `deployed`."""
        fold_norm(self, "conv", "bn")


class Stem(nn.Module):
    """Reads the nearest pixel and the mean of each group of columns."""

    def __init__(self, in_channels: int, width: int, act: Activation) -> None:
        super().__init__()
        self.of_nearest = InputConv(in_channels, width, 1)
        self.of_mean = InputConv(in_channels, width, 1)
        self.bn = nn.BatchNorm2d(width)
        self.act = act()
        self.layer = Layer(Conv(width, width, 3), act)

    def forward(self, nearest: Tensor, mean: Tensor) -> Tensor:
        return self.layer(self.act(self.bn(self.of_nearest(nearest) + self.of_mean(mean))))

    def fold(self) -> None:
        """The norm's factor goes into both convolutions, and its offset into one."""
        self.of_mean = fuse_conv_bn_eval(self.of_mean, self.bn)
        self.of_mean.bias = None
        fold_norm(self, "of_nearest", "bn")


def stage(inputs: int, width: int, depth: int, act: Activation) -> nn.Module:
    """Halves the size, and then has `depth` residual blocks."""
    blocks = [BasicBlock(width, width, act) for _ in range(depth)]
    return nn.Sequential(Layer(Conv(inputs, width, 3, stride=2), act), *blocks)


def doubled(x: Tensor, like: Tensor) -> Tensor:
    """Undoes a stride of 2, whatever the size. So a crop and a whole image are treated alike."""
    # A GPU's autocast would widen the result, and all that it is added to, to 32 bits.
    with torch.autocast(x.device.type, enabled=False) if autocasting(x) else nullcontext():
        return F.interpolate(x, scale_factor=2)[..., : like.shape[2], : like.shape[3]]


def mixed_rows(weights: Tensor, maps: Tensor) -> Tensor:
    """Maps (B, C, h, w) -> (B, C, n, w), by each column's own matrix (B, w, n, h)."""
    if exporting():  # a runtime is slow to swap three axes at once
        columns = swapped_axes(maps.permute(0, 2, 3, 1))
        return swapped_axes(weights @ columns).permute(0, 3, 1, 2)
    return (weights @ maps.permute(0, 3, 2, 1)).permute(0, 3, 2, 1)


class ViewFromAbove(nn.Module):
    """Pools each column's pixels into rings by their range, convolves that, and hands it back."""

    def __init__(self, width: int, depth: int, act: Activation) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            Layer(Conv(width, width, 3), act),
            *(BasicBlock(width, width, act) for _ in range(depth)),
            nn.Conv2d(width, width, 1),
        )

    def forward(self, x: Tensor, log_range: Tensor) -> Tensor:
        """Maps (B, C, h, w), and their pixels' first feature (B, h, w), which is 0 where empty."""
        by_column = log_range.mT[:, :, None]  # (B, w, 1, h)
        place = (by_column - NEAREST_RING) * ((RINGS - 1) / (FURTHEST_RING - NEAREST_RING))
        rings = torch.arange(RINGS, device=x.device)[:, None]
        # A pixel is shared between the two rings that it lies between.
        shares = (1 - (place.clamp(0, RINGS - 1) - rings).abs()).relu() * by_column.sign().abs()
        means = shares / (shares.sum(3, keepdim=True) + 0.5)  # (B, w, rings, h)

        grid = mixed_rows(means, x)  # (B, C, rings, w)
        grid = self.layers(grid.contiguous(memory_format=torch.channels_last))
        return x + mixed_rows(shares.mT, grid)


class UNet(nn.Module):
    """A stem, three stages that halve the size, and a way back that adds their maps up."""

    traits = Traits(
        first_features=("log_range", "range"),
        unused_keys=("head_channels",),
        full_size_activations=False,
    )

    def __init__(self, config: Network, in_channels: int, classes: int) -> None:
        super().__init__()
        width, act = config.channels, ACTIVATIONS[config.activation]
        self.stride = config.column_stride

        self.stem = Stem(in_channels, width, act)
        self.stage1 = stage(width, 2 * width, config.blocks[0], act)
        self.above = ViewFromAbove(2 * width, config.blocks[1], act)
        self.stage2 = stage(2 * width, 3 * width, config.blocks[2], act)
        self.stage3 = stage(3 * width, 4 * width, config.blocks[3], act)

        self.side2 = nn.Conv2d(3 * width, 2 * width, 1)
        self.side3 = nn.Conv2d(4 * width, 2 * width, 1)
        self.merge = Layer(Conv(2 * width, 2 * width, 3), act)
        self.narrow = nn.Conv2d(2 * width, width, 1)
        self.head = Layer(Conv(width, 2 * width, 1), act)
        self.semantic_output = nn.Conv2d(2 * width, classes, 1)
        self.aux_head = nn.Conv2d(2 * width, classes, 1) if config.aux_heads else None

    def forward(self, image: Tensor) -> list[Tensor]:
        """(B, in_channels, H, W) -> logits (B, classes, H, W), and those of the auxiliary head."""
        groups = ColumnGroups(image, self.stride)
        logits, *auxiliary = self.of_groups(groups)
        return [groups.widened(logits), *auxiliary]

    def of_groups(self, groups: ColumnGroups) -> list[Tensor]:
        """The same with one answer for each group of columns, (B, classes, H, W / stride)."""
        nearest = groups.nearest()
        stem = self.stem(nearest, groups.mean())  # H x W/stride
        half = self.above(self.stage1(stem), nearest[:, 0, ::2, ::2])
        quarter = self.stage2(half)
        eighth = self.stage3(quarter)

        x = self.side2(quarter) + doubled(self.side3(eighth), quarter)
        x = self.merge(half + doubled(x, half))
        x = self.head(stem + doubled(self.narrow(x), stem))
        logits = self.semantic_output(x)
        # The early maps see little context, and an answer from them alone cannot lean on it.
        return [logits] if self.aux_head is None else [logits, self.aux_head(half)]
