"""3 x 3 windows that reach across the seam, where a full turn's first and last columns meet.

Padding with the opposite columns copies the whole input, and three times more in the backward
pass. But the windows are linear. So they run with zero padding, and what the zeros have left out
is added to the two outer columns afterwards.

That takes a dozen small operations, each of which costs a GPU a launch. There, `wrap_by_copy` pads
instead, and spares only the copies of the backward pass. `res` then moves an eighth more data.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Operation = Callable[[Tensor], Tensor]


def wrap_columns(x: Tensor, count: int = 1) -> Tensor:
    """(..., W) -> (..., W + 2 * count). Unlike a circular `pad`, this keeps channels-last."""
    return torch.cat([x[..., -count:], x, x[..., :count]], -1)


def _outer(x: Tensor, count: int = 2) -> Tensor:
    """A view of the first column and, if `count` is 2, the last."""
    return x[..., :: x.shape[-1] - 1] if count == 2 else x[..., :1]


class _WrapByCopy(torch.autograd.Function):
    """`wrap_columns` by one column, whose gradient is a view of the padded one."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return wrap_columns(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        inner = grad[..., 1:-1]
        _outer(inner).add_(_outer(grad).flip(-1))  # in place: the one user has just made it
        return inner


def wrap_by_copy(x: Tensor, count: int = 1) -> Tensor:
    """Return `wrap_columns(x, count)` for a single convolution or pooling to read."""
    if count > 1 or x.shape[-1] == 1 or torch.compiler.is_compiling():
        return wrap_columns(x, count)  # a compiler fuses the copies away by itself
    return _WrapByCopy.apply(x)


class _TakeOuter(torch.autograd.Function):
    """x -> x and its outer columns. A slice's own gradient would be a full tensor of zeros."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        return x.view_as(x), _outer(x).contiguous(memory_format=torch.channels_last)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_outer: Tensor) -> Tensor:
        _outer(grad).add_(grad_outer)  # in place: the one operation that used x has just made it
        return grad


class _AddOuter(torch.autograd.Function):
    """Adds to the outer columns in place, without the full copy that autograd would make."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, addend: Tensor) -> Tensor:
        ctx.count = addend.shape[-1]
        ctx.mark_dirty(y)
        _outer(y, ctx.count).add_(addend)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, _outer(grad, ctx.count)


def across_seam(x: Tensor, stride: int, zero_padded: Operation, spaced: Operation) -> Tensor:
    """`zero_padded(x)`, as if x (B, C, H, W) were padded with its opposite columns.

    `spaced` is the same operation with a horizontal stride of 3, and with neither a bias nor
    padded columns. On [0, 0, first, last, 0, 0] it gives what the last and the first output
    column lack.
    """
    x, outer = _TakeOuter.apply(x)
    # Not the operation's own padding: with that, oneDNN's bf16 kernel for AMX gives a wrong weight
    # gradient (seen in torch 2.13).
    missing = spaced(F.pad(outer, (2, 2))).flip(-1)
    if (x.shape[-1] - 1) % stride:
        missing = missing[..., :1]  # the last window ends before the seam
    return _AddOuter.apply(zero_padded(x), missing)
