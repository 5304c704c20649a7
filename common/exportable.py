"""Tensor operations that have one fast form in torch, and another in an exported graph.

ONNX runtimes are quick at arithmetic on whole planes, at lookups in a flat table and at transposing
a matrix. They are slow at anything along a short last axis.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

_exporting = False  # torch 2.6's own `is_in_onnx_export` stays false while its exporter traces
_fixed = False


def exporting() -> bool:
    return _exporting


@contextmanager
def as_in_a_graph() -> Iterator[None]:
    """Within this context, each operation takes the form that suits an exported graph."""
    global _exporting
    before, _exporting = _exporting, True
    try:
        yield
    finally:
        _exporting = before


def has_fixed_shapes() -> bool:
    return _fixed


@contextmanager
def fixed_shapes(wanted: bool) -> Iterator[None]:
    """Within this context, if `wanted`, no shape in a graph depends on the values of its input."""
    global _fixed
    before, _fixed = _fixed, wanted
    try:
        yield
    finally:
        _fixed = before


def finite(values: Tensor) -> Tensor:
    """Return `values` with 0 in the place of NaN and the infinities."""
    if exporting():  # in one selection and not three, and OpenVINO 2026 can get IsNaN wrong
        return values.where(values.abs() < torch.inf, 0)
    return values.nan_to_num(0, 0, 0)


def look_up(table: Tensor, index: Tensor) -> Tensor:
    """Return `table.flatten()[index]`, in the shape of `index`."""
    table = table.flatten() if table.dim() > 1 else table  # an export is slower for every step
    if index.dim() == 1:
        return table.index_select(0, index)
    return table.index_select(0, index.flatten()).view_as(index)


def look_up_by_scan(table: Tensor, index: Tensor) -> Tensor:
    """Return `table[index]` for one scan's (M,) and (N,), or for each row of (B, M) and (B, N)."""
    return table.index_select(0, index) if index.dim() == 1 else table.gather(1, index)


def least(
    values: Tensor, dim: int, tolerance: Tensor | float | None = None
) -> tuple[Tensor, Tensor]:
    """Return the minima of finite `values` and their indices, along the first or the last axis.

    The index is that of the first value which is within `tolerance` of the minimum.
    """
    if not exporting():
        lowest, places = values.min(dim)
        if tolerance is not None:
            places = values.maximum((lowest + tolerance).unsqueeze(dim)).min(dim).indices
        return lowest, places
    count = values.shape[dim]
    shape = values.shape[1:] if dim == 0 else values.shape[:-1]
    planes = values.flatten(1) if dim == 0 else values.flatten(0, -2).T
    lowest = planes.amin(0)
    limit = lowest if tolerance is None else lowest + tolerance
    places = (planes > limit).float() * count + torch.arange(count)[:, None]
    return lowest.view(shape), places.amin(0).long().view(shape)


def pick_in_groups(image: Tensor, place: Tensor, count: int) -> Tensor:
    """Return one pixel (B, C, H, w) of each `count` columns of (B, C, H, W): that at `place`.

    `place` (B, H, w) counts from 0 within each group.
    """
    batch, channels, height, width = image.shape
    if exporting():  # there the channels come first in memory
        starts = torch.arange(0, image.numel(), count).view(batch, channels, height, -1)
        return look_up(image, starts + place[:, None])
    starts = torch.arange(0, batch * height * width, count, device=image.device)
    pixels = image.permute(0, 2, 3, 1).reshape(-1, channels)
    chosen = pixels.index_select(0, starts + place.flatten())
    return chosen.view(batch, height, -1, channels).permute(0, 3, 1, 2)


def mean_in_groups(image: Tensor, occupied: Tensor) -> Tensor:
    """Average (B, C, H, W) over each group's `occupied` pixels (B, H, w, n) to (B, C, H, w)."""
    count = occupied.shape[3]
    if exporting():
        points = _sums_of_columns(occupied.flatten(2), count)[:, None]
        return _sums_of_columns(image, count) / points.clamp(min=1)
    first, *others = image.permute(0, 2, 3, 1).unflatten(2, (-1, count)).unbind(3)
    points = occupied.sum(3, keepdim=True).clamp(min=1)
    return (sum(others, first) / points).permute(0, 3, 1, 2)


def mix_rows(weights: Tensor, x: Tensor) -> Tensor:
    """Multiply each column of `x` (B, C, h, w) by its matrix (B, w, n, h), giving (B, C, n, w)."""
    if exporting():  # a runtime is slow to swap three axes at once
        return _swapped_axes(weights @ _swapped_axes(x.permute(0, 2, 3, 1))).permute(0, 3, 1, 2)
    return (weights @ x.permute(0, 3, 2, 1)).permute(0, 3, 2, 1)


def _sums_of_columns(image: Tensor, count: int) -> Tensor:
    """Sum each `count` columns of (..., W) to (..., W / count), as a matrix product."""
    sums = next(n for n in (8, 4, 2, 1) if image.shape[-1] % (n * count) == 0)
    matrix = torch.eye(sums).repeat_interleave(count, 0)
    return (image.reshape(-1, sums * count) @ matrix).view(*image.shape[:-1], -1)


def _swapped_axes(x: Tensor) -> Tensor:
    """Turn (B, a, b, C) into (B, b, a, C), as a lookup of whole pixels."""
    places = torch.arange(x.shape[:3].numel()).view(x.shape[:3]).mT
    return x.flatten(0, 2).index_select(0, places.flatten()).unflatten(0, places.shape)
