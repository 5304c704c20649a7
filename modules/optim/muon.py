"""Muon (Jordan et al. 2024): momentum whose every direction is given the same length.

A kernel's gradient is dominated by a few directions. With the others lifted to their size, a short
run learns much more. The step is scaled to AdamW's usual size (Liu et al. 2025), so that the
learning rate and the weight decay carry over.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from rangeseg.common.device import constant, kept_on_device

# Of a polynomial that, applied again and again, drives every singular value to about 1.
NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
ITERATIONS = 4
ADAMW_STEP_SIZE = 0.2  # its usual root mean square, for a learning rate of 1
_identity = kept_on_device(torch.eye)


def suits_muon(parameter: nn.Parameter) -> bool:
    """Tell whether Muon updates this parameter: a kernel larger than 1 x 1. Others get AdamW."""
    return parameter.dim() == 4 and min(parameter.shape[2:]) > 1


def orthogonalised(stacks: Sequence[Tensor]) -> list[Tensor]:
    """Return stacks of matrices (n, rows, columns) with their singular values brought near 1.

    Each step of the iteration multiplies a matrix from the left by a polynomial of its small Gram
    matrix. So the steps are taken on those, padded to one size, for all stacks at once.
    """
    linear, cubic, quintic = NEWTON_SCHULZ
    size = max(x.shape[1] for x in stacks)
    gram = stacks[0].new_zeros(sum(map(len, stacks)), size, size)
    for x, corner in zip(stacks, _corners(gram, stacks), strict=True):
        torch.bmm(x, x.mT, out=corner)
    squared_norm = gram.diagonal(0, 1, 2).sum(1).add_(1e-24)[:, None, None]
    gram /= squared_norm
    product = _identity(gram.shape[1], device=gram.device) * squared_norm.rsqrt()
    for iteration in range(ITERATIONS):
        factor = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        product = torch.baddbmm(product, factor, product, beta=linear)
        if iteration < ITERATIONS - 1:
            gram = torch.baddbmm(gram, factor, gram, beta=linear)
            gram = torch.baddbmm(gram, gram, factor, beta=linear)
    return list(map(torch.bmm, _corners(product, stacks), stacks))


def _corners(padded: Tensor, stacks: Sequence[Tensor]) -> list[Tensor]:
    """Return for each stack its part (n, rows, rows) of the `padded` square matrices of all."""
    parts = zip(padded.split([len(x) for x in stacks]), stacks, strict=True)
    return [part[:, : x.shape[1], : x.shape[1]] for part, x in parts]


class Muon(torch.optim.AdamW):
    """Muon for the kernels that suit it, and AdamW for all other parameters.

    `torch.optim.Muon` takes only matrices, one at a time, and cannot skip a step on the device.
    """

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        gradients = {}
        for group in self.param_groups:
            kernels = {k: k.grad for k in filter(suits_muon, group["params"]) if k.grad is not None}
            if kernels:
                self._move(sorted(kernels, key=lambda kernel: kernel.shape), group)
            gradients.update(kernels)

        # AdamW passes over a parameter without a gradient.
        for kernel in gradients:
            kernel.grad = None
        super().step()
        for kernel, gradient in gradients.items():
            kernel.grad = gradient

    def _move(self, kernels: list[Any], group: dict[str, Any]) -> None:
        """Apply Muon's update to kernels that are sorted by shape."""
        for kernel in kernels:
            if not self.state[kernel]:
                # AdamW expects a step in every state that it loads.
                self.state[kernel].update(step=torch.zeros(()), momentum=torch.zeros_like(kernel))
        momenta = [self.state[kernel]["momentum"] for kernel in kernels]
        # As for a fused optimiser, `found_inf` says on the device that the step is to be skipped.
        taken = 1 - getattr(self, "found_inf", constant(0, kernels[0])).clamp(max=1)
        decay, lr = group["betas"][0], group["lr"]

        # One vector holds the gradients, then the directions, and at last the steps.
        vector = torch.cat([kernel.grad.permute(0, 2, 3, 1).flatten() for kernel in kernels])
        vector.nan_to_num_(0, 0, 0).mul_(taken)
        parts = _shaped_like(kernels, vector)
        torch._foreach_mul_(momenta, 1 - (1 - decay) * taken)
        torch._foreach_add_(momenta, parts, alpha=1 - decay)
        torch._foreach_lerp_(parts, momenta, decay)  # Nesterov's look ahead

        counts = Counter(kernel.shape for kernel in kernels)
        pieces = vector.split([count * shape.numel() for shape, count in counts.items()])
        stacks = [
            piece.view(count, shape[0], -1)
            for piece, (shape, count) in zip(pieces, counts.items(), strict=True)
        ]
        # A CPU saves the padding's arithmetic, and a GPU the launches.
        groups = groupby(stacks, key=lambda stack: stack.shape[1] if stack.is_cpu else 0)
        results = [result for _, alike in groups for result in orthogonalised(list(alike))]
        torch._foreach_mul_(results, [ADAMW_STEP_SIZE * max(x.shape[1:]) ** 0.5 for x in stacks])
        torch._foreach_copy_(stacks, results)

        torch._foreach_add_(parts, kernels, alpha=group["weight_decay"])
        vector *= taken
        torch._foreach_add_(kernels, parts, alpha=-lr)


def _shaped_like(kernels: list[Tensor], vector: Tensor) -> list[Tensor]:
    """Return views of consecutive parts of `vector`, each like a channels-last kernel."""
    parts = vector.split([kernel.numel() for kernel in kernels])
    return [
        part.view(len(kernel), *kernel.shape[2:], -1).permute(0, 3, 1, 2)
        for part, kernel in zip(parts, kernels, strict=True)
    ]
