"""3x3 convolution on the CPU with fewer multiplications: Winograd's F(m, 3) (Lavin, Gray 2016).

Only the rows are transformed. A band of m output rows then takes m + 2 convolutions of 1x3
instead of 3m, and those run in the library's own kernels at their full speed. Transforming the
columns too saves more arithmetic, but loses as much again in copies and small matrix products.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rangeseg.modules.networks.layers import Conv

ROWS = 8
# Interpolation points, small and in reciprocal pairs to keep the rounding error near 1e-5.
POINTS = (0.0, 1.0, -1.0, 0.5, -0.5, 2.0, -2.0, 4 / 3, -3 / 4)
# Positions transformed at a time: few enough to stay in the cache.
CHUNK = 4096
# The transforms pay only from so many input times output channels, and so many pixels. They pay
# sooner in training, where the library's channels-last weight gradient is slow.
MIN_WEIGHTS_IN_TRAINING = 48 * 48
MIN_WEIGHTS_IN_PREDICTION = 64 * 128
MIN_PIXELS = 2048


@cache
def _transforms(dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Return the Toom-Cook matrices: input (m+2, m+2), kernel (m+2, 3) and output (m, m+2)."""

    def evaluation(terms: int) -> Tensor:
        at_infinity = [0.0] * (terms - 1) + [1.0]
        rows = [[point**k for k in range(terms)] for point in POINTS] + [at_infinity]
        return torch.tensor(rows, dtype=torch.float64)

    matrices = evaluation(ROWS + 2).inverse().T, evaluation(3), evaluation(ROWS).T
    to_input, to_kernel, to_output = (m.to(dtype).contiguous() for m in matrices)
    return to_input, to_kernel, to_output


def _chunks(batch: int, channels: int, height: int, width: int) -> Iterator[list[tuple[int, int]]]:
    """Yield as many bands at a time as fit the cache. A band is (image, first output row)."""
    bands = [(image, top) for image in range(batch) for top in range(0, height, ROWS)]
    size = max(1, CHUNK // width // (2 if channels > 256 else 1))
    return (bands[i : i + size] for i in range(0, len(bands), size))


def _transform(x: Tensor, bands: list[tuple[int, int]], matrix: Tensor, wraps: bool) -> Tensor:
    """Mix the rows of each band of `x` (B, H, W, C) and pad them to (m + 2, bands, W + 2, C)."""
    _, height, width, channels = x.shape
    rows_read = matrix.shape[1]
    out = x.new_empty(ROWS + 2, len(bands), width + 2, channels)
    for i, (image, top) in enumerate(bands):
        first = top - (rows_read - ROWS) // 2
        # Rows outside the image are zero, so their columns of the matrix are left out.
        low, high = max(first, 0), min(first + rows_read, height)
        rows = x[image, low:high].flatten(1)
        torch.mm(matrix[:, low - first : high - first], rows, out=out[:, i, 1:-1].flatten(1))
    out[:, :, 0] = out[:, :, -2] if wraps else 0
    out[:, :, -1] = out[:, :, 1] if wraps else 0
    return out


def _convolve(x: Tensor, weight: Tensor, wraps: bool) -> Tensor:
    """Convolve `x` (B, C, H, W) with `weight` (K, C, 3, 3), giving channels-last (B, K, H, W)."""
    to_input, to_kernel, to_output = _transforms(x.dtype)
    batch, _, height, width = x.shape
    kernels = torch.einsum("ay,kcyx->akxc", to_kernel, weight).contiguous()
    kernels = kernels[:, :, None].permute(0, 1, 4, 2, 3)
    result = torch.empty(
        (batch, len(weight), height, width), dtype=x.dtype, memory_format=torch.channels_last
    )
    pixels, out = x.permute(0, 2, 3, 1).contiguous(), result.permute(0, 2, 3, 1)
    for bands in _chunks(batch, max(weight.shape[:2]), height, width):
        mixed = _transform(pixels, bands, to_input, wraps)[:, None].permute(0, 1, 4, 2, 3)
        products = torch.cat(
            [F.conv2d(m, k).permute(0, 2, 3, 1) for m, k in zip(mixed, kernels, strict=True)]
        )
        for i, (image, top) in enumerate(bands):
            rows = out[image, top : top + ROWS].flatten(1)
            torch.mm(to_output[: len(rows)], products[:, i].flatten(1), out=rows)
        del mixed, products  # or two chunks would be alive at once
    return result


def _weight_gradient(x: Tensor, grad: Tensor, wraps: bool) -> Tensor:
    """Return the kernel's gradient (K, C, 3, 3) from `x` (B, C, H, W) and `grad` (B, K, H, W)."""
    to_input, to_kernel, to_output = _transforms(x.dtype)
    batch, channels, height, width = x.shape
    pixels, errors = (t.permute(0, 2, 3, 1).contiguous() for t in (x, grad))
    total = x.new_zeros(3, ROWS + 2, grad.shape[1], channels)
    for bands in _chunks(batch, channels, height, width):
        mixed = _transform(pixels, bands, to_input, wraps).flatten(1, 2)
        # The errors' zero padding keeps the bands apart, so a tap is a shift of one long row.
        error = _transform(errors, bands, to_output.T, False).flatten(1, 2)[:, 1:-1]
        for tap in range(3):
            total[tap].baddbmm_(error.transpose(1, 2), mixed[:, tap : tap + error.shape[1]])
        del mixed, error
    weight = torch.einsum("ay,xakc->kcyx", to_kernel, total)
    return weight.contiguous(memory_format=torch.channels_last)


class _Winograd(torch.autograd.Function):
    """The convolution and both of its gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, wraps: bool) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.wraps = wraps
        return _convolve(x, weight, wraps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        grad_x = grad_weight = None
        if ctx.needs_input_grad[1]:
            grad_weight = _weight_gradient(x, grad, ctx.wraps)
        del x
        if ctx.needs_input_grad[0]:
            grad_x = _convolve(grad, weight.flip(2, 3).transpose(0, 1), ctx.wraps)
        return grad_x, grad_weight, None


def convolve(x: Tensor, weight: Tensor, wraps: bool) -> Tensor:
    """Convolve (B, C, H, W) by 3 x 3 to (B, K, H, W). With `wraps`, the columns are circular."""
    return _Winograd.apply(x, weight, wraps)


class WinogradConv(Conv):
    """A 3 x 3 `Conv` of stride 1 that takes Winograd's route wherever that is faster."""

    def forward(self, x: Tensor) -> Tensor:
        if not self._pays(x):
            return super().forward(x)
        y = convolve(x, self.weight, self.wraps)
        return y if self.bias is None else y.add_(self.bias[:, None, None])

    def _pays(self, x: Tensor) -> bool:
        if torch.compiler.is_compiling() or not x.is_cpu or torch.is_autocast_enabled("cpu"):
            return False
        least = MIN_WEIGHTS_IN_TRAINING if torch.is_grad_enabled() else MIN_WEIGHTS_IN_PREDICTION
        wide = self.in_channels * self.out_channels >= least
        return wide and x.shape[2] * x.shape[3] >= MIN_PIXELS


def use_winograd(network: nn.Module) -> None:
    """Turn the network's wide 3 x 3 convolutions into `WinogradConv`s, in place."""
    for module in network.modules():
        if type(module) is not Conv or module.kernel_size != (3, 3) or module.stride != (1, 1):
            continue
        if module.in_channels * module.out_channels >= MIN_WEIGHTS_IN_TRAINING:
            module.__class__ = WinogradConv  # keeps its weights and every reference to it
