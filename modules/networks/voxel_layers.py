"""Convolutions on the voxels of an octree, and a U-Net made of them.

A layer looks up the rows that each voxel reads, and multiplies them by one matrix. Activations are
(M, channels). No layer has a bias, and each voxel is normalised by itself. So the row of empty
space stays 0, and no voxel's result depends on the others of its batch.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rangeseg.common.exportable import exporting
from rangeseg.modules.networks.layers import Activation
from rangeseg.modules.networks.octree import LEVELS, NEIGHBOURS, ROW_BLOCK, SLOTS, Level

# A CPU takes twice as long if the neighbours' activations do not fit into its cache.
CPU_BYTES = 2**21


def _side_by_side(x: Tensor, rows: Tensor, count: int) -> Tensor:
    """Look up `rows` in x (m, C), and return each `count` of them as one row (M, count * C)."""
    return x.index_select(0, rows.flatten()).view(-1, count * x.shape[1])


def _in_parts(values: Tensor, x: Tensor) -> Sequence[Tensor]:
    """Split `values` (M, ...) into the rows that look up their neighbours in `x` at once."""
    if not x.is_cpu or exporting() or torch.compiler.is_compiling():
        return [values]
    blocks = CPU_BYTES // (ROW_BLOCK * NEIGHBOURS * x.shape[1] * x.element_size())
    return values.split(ROW_BLOCK * max(blocks, 2))


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


class _OfNeighbours(torch.autograd.Function):
    """The product of each voxel's neighbours with a kernel (27 * inputs, outputs).

    A voxel is its neighbour's opposite neighbour. So the gradient is a lookup too, and the 27
    copies of the activations need not be kept for it.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: Tensor, neighbours: Tensor) -> Tensor:
        ctx.save_for_backward(x, kernel, neighbours)
        parts = _in_parts(neighbours, x)
        return _joined([_side_by_side(x, rows, NEIGHBOURS) @ kernel for rows in parts])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, kernel, neighbours = ctx.saved_tensors
        opposite = kernel.unflatten(0, (NEIGHBOURS, -1)).mT.flip(0).flatten(0, 1)
        of_x, products = [], []
        for own, rows in zip(_in_parts(x, x), _in_parts(neighbours, x), strict=True):
            around = _side_by_side(grad, rows, NEIGHBOURS)
            of_x.append(around @ opposite)
            products.append(own.T @ around)
        total = products[0] if len(products) == 1 else torch.stack(products).sum(0)
        of_kernel = total.unflatten(1, (NEIGHBOURS, -1)).transpose(0, 1).flip(0).flatten(0, 1)
        return _joined(of_x), of_kernel, None


class _OfChildren(torch.autograd.Function):
    """Each voxel's children side by side. A child fills one slot, so the gradient is a lookup."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, children: Tensor, slots: Tensor) -> Tensor:
        ctx.save_for_backward(slots)
        return _side_by_side(x, children, SLOTS)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        by_slot = grad.reshape(-1, grad.shape[1] // SLOTS)
        return by_slot.index_select(0, ctx.saved_tensors[0]), None, None


class _OfParents(torch.autograd.Function):
    """Each row's parent. The gradient is summed in 32 bits, since a voxel may hold many pixels."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, parents: Tensor) -> Tensor:
        ctx.save_for_backward(parents)
        ctx.shape = x.shape
        return x.index_select(0, parents)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        total = grad.new_zeros(ctx.shape, dtype=torch.float32)
        return total.index_add_(0, ctx.saved_tensors[0], grad.float()).to(grad.dtype), None


class VoxelLayer(nn.Module):
    """A kernel and its normalisation. The kernel is stored as a 2-D one is, for the optimiser."""

    matrix: Tensor | None

    def __init__(self, inputs: int, outputs: int, shape: tuple[int, int]) -> None:
        super().__init__()
        # About a third of the places that it reads hold a point.
        read = inputs * max(1, shape[0] * shape[1] / 3)
        self.weight = nn.Parameter(torch.randn(outputs, inputs, *shape) / (2 * read) ** 0.5)
        self.gain = nn.Parameter(torch.ones(outputs))
        self.register_buffer("matrix", None, persistent=False)

    def kernel(self, x: Tensor) -> Tensor:
        """Return the kernel as a matrix (places * inputs, outputs), in the type of `x`."""
        if self.matrix is not None:
            return self.matrix
        return self.weight.permute(0, 2, 3, 1).flatten(1).T.to(x.dtype)

    def freeze(self, dtype: torch.dtype) -> None:
        """Keep the matrix for prediction. An exported graph can then have it in 8 bits."""
        self.matrix = self.kernel(self.gain.to(dtype)).contiguous()

    def normalised(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.gain.shape, self.gain.to(x.dtype))

    def extra_repr(self) -> str:
        return f"{self.weight.shape[1]}, {self.weight.shape[0]}"


class Down(VoxelLayer):
    """A 2 x 2 x 2 convolution from a level's children to its voxels."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, (2, 4))

    def forward(self, x: Tensor, level: Level) -> Tensor:
        children = _OfChildren.apply(x, level.children, level.slots)
        return self.normalised(children @ self.kernel(x))


class Across(VoxelLayer):
    """A 3 x 3 x 3 convolution within a level, with a shortcut round it (Graham et al. 2018)."""

    def __init__(self, width: int) -> None:
        super().__init__(width, width, (3, 9))

    def forward(self, x: Tensor, level: Level) -> Tensor:
        return x + self.normalised(_OfNeighbours.apply(x, self.kernel(x), level.neighbours))


class Up(VoxelLayer):
    """A 1 x 1 x 1 convolution of a level's voxels, whose result goes to their children."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, (1, 1))

    def forward(self, x: Tensor, level: Level) -> Tensor:
        return _OfParents.apply(self.normalised(x @ self.kernel(x)), level.parents)


class VoxelStages(nn.Module):
    """A U-Net from the pixels through all levels of their octree, and back to the pixels.

    The finest level has as many voxels as all others together, so only those look across.
    """

    def __init__(
        self, inputs: int, widths: Sequence[int], depths: Sequence[int], act: Activation
    ) -> None:
        super().__init__()
        self.act = act()
        self.down = nn.ModuleList(map(Down, (inputs, *widths), widths))
        self.across = nn.ModuleList(
            nn.ModuleList(Across(width) for _ in range(depth))
            for width, depth in zip(widths, (0, *depths), strict=True)
        )
        self.up = nn.ModuleList(map(Up, widths[1:], widths))
        self.merge = nn.ModuleList(Across(width) for width in widths[1:-1])

    def forward(self, pixels: Tensor, levels: Sequence[Level]) -> Tensor:
        """Return for the pixels' activations (N, inputs) those of their voxels (N, widths[0])."""
        x, skipped = F.pad(pixels, (0, 0, 1, 0)), []
        for down, layers, level in zip(self.down, self.across, levels, strict=True):
            x = self.act(down(x, level))
            for layer in layers.children():
                x = self.act(layer(x, level))
            skipped.append(x)
        for finer in reversed(range(LEVELS - 1)):
            x = self.act(skipped[finer] + self.up[finer](x, levels[finer + 1]))
            if finer:
                x = self.act(self.merge[finer - 1](x, levels[finer]))
        return _OfParents.apply(x, levels[0].parents)
