"""Operations on tensors that are quick in torch one way, and in an exported graph another.

ONNX runtimes are quick at arithmetic on whole planes, at lookups in a flat table and at transposing
a matrix. They are slow at anything along a short last axis.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

_exporting = False  # torch 2.6's own `is_in_onnx_export` stays false while its exporter traces


def exporting() -> bool:
    return _exporting


@contextmanager
def as_in_a_graph() -> Iterator[None]:
    """Within this, each operation takes the way that suits an exported graph."""
    global _exporting
    before, _exporting = _exporting, True
    try:
        yield
    finally:
        _exporting = before


def finite(values: Tensor) -> Tensor:
    """With 0 in the place of NaN and the infinities."""
    if exporting():  # in one selection and not three, and OpenVINO 2026 can get IsNaN wrong
        return values.where(values.abs() < torch.inf, 0)
    return values.nan_to_num(0, 0, 0)


def look_up(table: Tensor, index: Tensor) -> Tensor:
    """`table.flatten()[index]`."""
    return table.flatten().index_select(0, index.flatten()).view_as(index)


def look_up_by_scan(table: Tensor, index: Tensor) -> Tensor:
    """Return `table[index]` for one scan's (M,) and (N,), or for each row of (B, M) and (B, N)."""
    return table.index_select(0, index) if index.dim() == 1 else table.gather(1, index)


def least(values: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """`values.min(dim)` of finite values, for the first or the last dimension."""
    if not exporting():
        return values.min(dim)
    count = values.shape[dim]
    shape = values.shape[1:] if dim == 0 else values.shape[:-1]
    planes = values.flatten(1) if dim == 0 else values.flatten(0, -2).T
    lowest = planes.amin(0)
    places = (planes > lowest).float() * count + torch.arange(count)[:, None]
    return lowest.view(shape), places.amin(0).long().view(shape)


def sums_of_columns(image: Tensor, count: int) -> Tensor:
    """(..., W) -> (..., W / count), as a product with a matrix of ones and zeros."""
    sums = next(n for n in (8, 4, 2, 1) if image.shape[-1] % (n * count) == 0)
    matrix = torch.eye(sums).repeat_interleave(count, 0)
    return (image.reshape(-1, sums * count) @ matrix).view(*image.shape[:-1], -1)


def swapped_axes(maps: Tensor) -> Tensor:
    """(B, a, b, C) -> (B, b, a, C), as a lookup of whole pixels."""
    places = torch.arange(maps.shape[:3].numel()).view(maps.shape[:3]).mT
    return maps.flatten(0, 2).index_select(0, places.flatten()).unflatten(0, places.shape)
