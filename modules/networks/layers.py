"""The layers that the networks share. Attribute names are CENet's checkpoint keys."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from rangeseg.common.device import takes_cpu_kernels
from rangeseg.modules.networks.seam import across_seam, wrap_by_copy

Activation = Callable[[], nn.Module]
ACTIVATIONS: dict[str, Activation] = {
    "LeakyReLU": nn.LeakyReLU,
    "Hardswish": nn.Hardswish,
    "SiLU": nn.SiLU,
    "ReLU": nn.ReLU,
}


def autocasting(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


class Conv(nn.Conv2d):
    """A convolution with an odd kernel that keeps the size, up to its stride.

    With `wraps`, which `set_wrapping` sets, it pads each side with the opposite column.
    """

    wraps = False

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1) -> None:
        super().__init__(inputs, outputs, kernel, stride, kernel // 2, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.wraps and self.kernel_size != (1, 1):
            return self._wrapped(x)
        if self.kernel_size == (1, 1) and self.stride == (2, 2) and self.in_channels < 16:
            # With fewer channels than a vector holds, oneDNN's strided 1x1 backward pass writes
            # out of bounds in channels-last (seen in torch 2.13 with AVX2).
            return F.conv2d(x[..., ::2, ::2], self.weight, self.bias)
        return super().forward(x)

    def _wrapped(self, x: Tensor) -> Tensor:
        reach = self.kernel_size[0] // 2
        if not takes_cpu_kernels(x) or reach > 1 or x.shape[-1] == 1:
            return F.conv2d(wrap_by_copy(x, reach), self.weight, self.bias, self.stride, (reach, 0))
        stride = self.stride[0]
        return across_seam(
            x,
            stride,
            lambda whole: F.conv2d(whole, self.weight, self.bias, stride, 1),
            lambda outer: F.conv2d(outer, self.weight, None, (stride, 3), (1, 0)),
        )


class InputConv(Conv):
    """The first convolution, always in fp32: bf16 would round a range of 50 m by up to 16 cm."""

    def forward(self, x: Tensor) -> Tensor:
        kind = x.device.type
        if not autocasting(x):
            return super().forward(x)
        with torch.autocast(kind, enabled=False):
            return super().forward(x).to(torch.get_autocast_dtype(kind))


class Pool(nn.Module):
    """Halves the size by 3 x 3 means."""

    wraps = False

    def forward(self, x: Tensor) -> Tensor:
        if not self.wraps:
            return F.avg_pool2d(x, 3, 2, 1)
        if not takes_cpu_kernels(x):
            return F.avg_pool2d(wrap_by_copy(x), 3, 2, (1, 0))
        return across_seam(
            x,
            2,
            lambda whole: F.avg_pool2d(whole, 3, 2, 1),
            lambda outer: F.avg_pool2d(outer, 3, (2, 3), (1, 0)),
        )


def fold_norm(parent: nn.Module, conv: str, norm: str) -> None:
    """Merge `parent`'s norm into its convolution. Right only if nothing comes between the two."""
    setattr(parent, conv, fuse_conv_bn_eval(getattr(parent, conv), getattr(parent, norm)))
    setattr(parent, norm, nn.Identity())


class ConvNormAct(nn.Sequential):
    """Convolution, batch norm, activation. `first` marks the one that reads the range image."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int,
        act: Activation,
        *,
        first: bool = False,
        norm_name: str = "bn",
    ) -> None:
        super().__init__()
        self.norm_name = norm_name
        self.conv = (InputConv if first else Conv)(inputs, outputs, kernel)
        self.add_module(norm_name, nn.BatchNorm2d(outputs))
        self.act = act()

    def fold(self) -> None:
        """For prediction; see `deployed`."""
        fold_norm(self, "conv", self.norm_name)
