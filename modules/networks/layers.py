"""The layers that the networks share. Attribute names are CENet's checkpoint keys."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

Activation = Callable[[], nn.Module]
ACTIVATIONS: dict[str, Activation] = {
    "LeakyReLU": nn.LeakyReLU,
    "Hardswish": nn.Hardswish,
    "SiLU": nn.SiLU,
    "ReLU": nn.ReLU,
}


def autocasting(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def without_autocast(x: Tensor) -> AbstractContextManager[object]:
    """Return a context in which each result keeps the type of its inputs, on the device of `x`."""
    return torch.autocast(x.device.type, enabled=False) if autocasting(x) else nullcontext()


def _with_opposite_columns(x: Tensor, count: int) -> Tensor:
    # Unlike `pad`, this stays channels-last.
    return torch.cat([x[..., -count:], x, x[..., :count]], -1)


class _WrapOneColumn(torch.autograd.Function):
    """Circular padding by one column. Its gradient is a view, where autograd makes three copies."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return _with_opposite_columns(x, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        inner, width = grad[..., 1:-1], grad.shape[-1] - 2
        # This may work in place, since the one layer that read the padded tensor has just made it.
        inner[..., :: width - 1].add_(grad[..., :: width + 1].flip(-1))
        return inner


def wrap_columns(x: Tensor, count: int = 1) -> Tensor:
    """Pad each side of (..., W) with `count` columns from the other, for one layer to read."""
    if count > 1 or x.shape[-1] == 1 or torch.compiler.is_compiling():
        return _with_opposite_columns(x, count)  # a compiler fuses the copies away by itself
    return _WrapOneColumn.apply(x)


class Conv(nn.Conv2d):
    """A convolution with an odd kernel that keeps the size, up to its stride.

    With `wraps`, which `set_wrapping` sets, it pads each side with the opposite column.
    """

    wraps = False

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1) -> None:
        super().__init__(inputs, outputs, kernel, stride, kernel // 2, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.wraps and self.kernel_size != (1, 1):
            border = self.kernel_size[0] // 2
            return F.conv2d(
                wrap_columns(x, border), self.weight, self.bias, self.stride, (border, 0)
            )
        if self.kernel_size == (1, 1) and self.stride == (2, 2) and self.in_channels < 16:
            # With fewer channels than a vector holds, oneDNN's strided 1x1 backward pass writes
            # out of bounds in channels-last (seen in torch 2.13 with AVX2).
            return F.conv2d(x[..., ::2, ::2], self.weight, self.bias)
        return super().forward(x)


class InputConv(Conv):
    """The first convolution, always in fp32: bf16 would round a range of 50 m by up to 16 cm."""

    def forward(self, x: Tensor) -> Tensor:
        kind = x.device.type
        if not autocasting(x):
            return super().forward(x)
        with torch.autocast(kind, enabled=False):
            return super().forward(x).to(torch.get_autocast_dtype(kind))


class Pool(nn.Module):
    """A 3 x 3 average pooling that halves the size."""

    wraps = False

    def forward(self, x: Tensor) -> Tensor:
        if self.wraps:
            return F.avg_pool2d(wrap_columns(x), 3, 2, (1, 0))
        return F.avg_pool2d(x, 3, 2, 1)


def fold_norm(parent: nn.Module, conv: str, norm: str) -> None:
    """Merge the batch norm called `norm` in `parent` into the convolution right before it."""
    setattr(parent, conv, fuse_conv_bn_eval(getattr(parent, conv), getattr(parent, norm)))
    setattr(parent, norm, nn.Identity())


class ConvNormAct(nn.Sequential):
    """A convolution, its batch norm and its activation. The `first` reads the range image."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int,
        act: Activation,
        *,
        stride: int = 1,
        first: bool = False,
        norm_name: str = "bn",
    ) -> None:
        super().__init__()
        self.norm_name = norm_name
        self.conv = (InputConv if first else Conv)(inputs, outputs, kernel, stride)
        self.add_module(norm_name, nn.BatchNorm2d(outputs))
        self.act = act()

    def fold(self) -> None:
        """Merge the batch norm into the convolution, for prediction."""
        fold_norm(self, "conv", self.norm_name)


class _NarrowUpsample(torch.autograd.Function):
    """Bilinear upsampling that stays in 16 bits, where a GPU's autocast would widen it to 32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, size: tuple[int, ...]) -> Tensor:
        ctx.shape = x.shape
        with torch.autocast(x.device.type, enabled=False):
            return F.interpolate(x, size, mode="bilinear", align_corners=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        # Each input sums up to 256 gradients one by one, which 16 bits cannot do.
        wide = torch.ops.aten.upsample_bilinear2d_backward(
            grad.float(), grad.shape[2:], ctx.shape, True
        )
        return wide.to(grad.dtype), None


def upsample(x: Tensor, size: Sequence[int]) -> Tensor:
    """Resize (B, C, h, w) to (B, C, *size) by bilinear interpolation."""
    if x.shape[2:] == tuple(size):
        return x
    if autocasting(x) and not x.is_cpu:
        return _NarrowUpsample.apply(x, tuple(size))
    return F.interpolate(x, tuple(size), mode="bilinear", align_corners=True)


def upsample_and_join(tensors: Sequence[Tensor]) -> Tensor:
    """Upsample tensors (B, C, h, w) to the size of the first, and join their channels."""
    size = tensors[0].shape[2:]
    return torch.cat([upsample(x, size) for x in tensors], 1)
