"""Convolutions on the voxels of an octree, and a U-Net made of them.

A layer looks up the rows that each voxel reads, and multiplies them by one matrix. Activations are
(M, channels). No layer has a bias, and each voxel is normalised by itself. So the row of empty
space stays 0, and no voxel's result depends on the others of its batch.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rangeseg.common.device import constant
from rangeseg.common.exportable import exporting
from rangeseg.modules.networks.layers import Activation
from rangeseg.modules.networks.octree import (
    NEIGHBOURS,
    ROW_BLOCK,
    SLOTS,
    Level,
    counting,
    look_up_rows,
)

# A CPU takes twice as long if the neighbours' activations do not fit into its cache.
CPU_BYTES = 2**21


def _side_by_side(x: Tensor, rows: Tensor, count: int) -> Tensor:
    """Look up `rows` in x (m, C), and return each `count` of them as one row (M, count * C)."""
    return look_up_rows(x, rows.flatten()).view(-1, count * x.shape[1])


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
        turned = constant(range(NEIGHBOURS)[::-1], neighbours)  # each neighbour's opposite
        by_neighbour = kernel.view(NEIGHBOURS, x.shape[1], -1).mT
        opposite = by_neighbour.index_select(0, turned).flatten(0, 1)
        of_x, products = [], []
        for part, rows in zip(_in_parts(x, x), _in_parts(neighbours, x), strict=True):
            around = _side_by_side(grad, rows, NEIGHBOURS)
            of_x.append(around @ opposite)
            products.append((part.T @ around).T if x.is_cpu else around.T @ part)
        total = products[0] if len(products) == 1 else torch.stack(products).sum(0)
        by_output = total.unflatten(0, (NEIGHBOURS, -1)).transpose(0, 1).index_select(1, turned)
        return _joined(of_x), by_output.flatten(1).T, None


class _OfChildren(torch.autograd.Function):
    """Each voxel's children side by side. A child fills one slot, so the gradient is a lookup."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, children: Tensor, slots: Tensor) -> Tensor:
        ctx.save_for_backward(slots)
        return _side_by_side(x, children, SLOTS)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        by_slot = grad.reshape(-1, grad.shape[1] // SLOTS)
        return look_up_rows(by_slot, ctx.saved_tensors[0]), None, None


class _OfParents(torch.autograd.Function):
    """Each row's parent. The gradient is summed in 32 bits, since a voxel may hold many pixels.

    The row of empty space gets none: normalising its zeros would multiply it by 316 in each layer.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, level: Level, of_pixels: bool) -> Tensor:
        ctx.save_for_backward(level.parents, level.children)
        ctx.shape, ctx.of_pixels = x.shape, of_pixels
        return look_up_rows(x, level.parents)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        parents, children = ctx.saved_tensors
        if not ctx.of_pixels:  # unlike a pixel, each voxel fills a slot of its parent
            firsts = counting(0, len(children), SLOTS, device=grad.device)
            return F.embedding_bag(children, grad, firsts, mode="sum"), None, None
        total = grad.new_zeros(ctx.shape, dtype=torch.float32).index_add_(0, parents, grad.float())
        total[0].zero_()
        return total.to(grad.dtype), None, None


class _WithGradientOfGain(torch.autograd.Function):
    """Passes the layer norm of `x` on, and gives its gain a gradient by a matrix product.

    CUDA's own kernel for that keeps just one multiprocessor busy for each 32 channels.
    """

    @staticmethod
    def forward(ctx: Any, normalised: Tensor, x: Tensor, gain: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return normalised

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor]:
        (x,) = ctx.saved_tensors
        return grad, None, (grad.T @ F.layer_norm(x, x.shape[1:])).diagonal()


class Weights(NamedTuple):
    """One layer's weights, in the type of the activations."""

    kernel: Tensor  # (places * inputs, outputs)
    gain: Tensor  # (outputs,), of the normalisation

    def normalised(self, x: Tensor) -> Tensor:
        if not x.is_cuda or torch.compiler.is_compiling():
            return F.layer_norm(x, self.gain.shape, self.gain)
        normalised = F.layer_norm(x, self.gain.shape, self.gain.detach())
        return _WithGradientOfGain.apply(normalised, x, self.gain)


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

    def by_output(self) -> Tensor:
        """Return the kernel as (outputs, places * inputs). That is no copy, in channels-last."""
        return self.weight.permute(0, 2, 3, 1).flatten(1)

    def freeze(self, dtype: torch.dtype) -> None:
        """Keep the kernel as a matrix. An exported graph can then have it in 8 bits."""
        self.matrix = self.to(dtype).by_output().T.contiguous()

    def extra_repr(self) -> str:
        return f"{self.weight.shape[1]}, {self.weight.shape[0]}"


def weights_of(layers: Sequence[VoxelLayer], dtype: torch.dtype) -> dict[VoxelLayer, Weights]:
    """Return each layer's weights in that type. One cast of them all spares a GPU many launches."""
    frozen = {each: Weights(each.matrix, each.gain) for each in layers if each.matrix is not None}
    if frozen:
        return frozen
    parts = [part for layer in layers for part in (layer.by_output().flatten(), layer.gain)]
    cast = torch.cat(parts).to(dtype).split([len(part) for part in parts])
    return {
        layer: Weights(kernel.view(len(gain), -1).T, gain)
        for layer, kernel, gain in zip(layers, cast[::2], cast[1::2], strict=True)
    }


class Down(VoxelLayer):
    """A 2 x 2 x 2 convolution from a level's children to its voxels."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, (2, 4))

    def forward(self, x: Tensor, level: Level, weights: Weights) -> Tensor:
        return weights.normalised(
            _OfChildren.apply(x, level.children, level.slots) @ weights.kernel
        )


class Across(VoxelLayer):
    """A 3 x 3 x 3 convolution within a level, with a shortcut round it (Graham et al. 2018)."""

    def __init__(self, width: int) -> None:
        super().__init__(width, width, (3, 9))

    def forward(self, x: Tensor, level: Level, weights: Weights) -> Tensor:
        return x + weights.normalised(_OfNeighbours.apply(x, weights.kernel, level.neighbours))


class Up(VoxelLayer):
    """A 1 x 1 x 1 convolution of a level's voxels, whose result goes to their children."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, (1, 1))

    def forward(self, x: Tensor, level: Level, weights: Weights) -> Tensor:
        return _OfParents.apply(weights.normalised(x @ weights.kernel), level, False)


class VoxelStages(nn.Module):
    """A U-Net from the pixels through all levels of their octree, and back to the pixels.

    Each level has `widths` channels, and `depths` convolutions on the way down. On the way up it
    has `merges` more, which the coarsest level lacks.
    """

    def __init__(
        self,
        inputs: int,
        widths: Sequence[int],
        depths: Sequence[int],
        merges: Sequence[int],
        act: Activation,
    ) -> None:
        super().__init__()

        def across(counts: Sequence[int]) -> nn.ModuleList:
            return nn.ModuleList(
                nn.ModuleList(Across(width) for _ in range(count))
                for width, count in zip(widths, counts, strict=False)
            )

        self.act, self.across_finest = act(), bool(depths[0] or merges[0])
        self.down = nn.ModuleList(map(Down, (inputs, *widths), widths))
        self.across = across(depths)
        self.up = nn.ModuleList(map(Up, widths[1:], widths))
        self.merge = across(merges)

    def forward(self, pixels: Tensor, levels: Sequence[Level]) -> Tensor:
        """Return for the pixels' activations (N, inputs) those of their voxels (N, widths[0])."""
        layers = [module for module in self.modules() if isinstance(module, VoxelLayer)]
        weights: Mapping[Any, Weights] = weights_of(layers, pixels.dtype)

        def through(layers: list[nn.Module], x: Tensor, level: Level) -> Tensor:
            for layer in layers:
                x = self.act(layer(x, level, weights[layer]))
            return x

        x, skipped = torch.cat([torch.zeros_like(pixels[:1]), pixels]), []
        for down, across, level in zip(self.down, self.across, levels, strict=True):
            x = through([down, *across.children()], x, level)
            skipped.append(x)
        for finer in reversed(range(len(self.up))):
            up = self.up[finer]
            x = self.act(skipped[finer] + up(x, levels[finer + 1], weights[up]))
            x = through([*self.merge[finer].children()], x, levels[finer])
        return _OfParents.apply(x, levels[0], True)
