"""Muon (Jordan et al. 2024): momentum whose every direction is given the same length.

A kernel's gradient is dominated by a few directions. With the others lifted to their size, a short
run learns much more. The step is scaled to AdamW's usual size (Liu et al. 2025), so that the
learning rate and the weight decay carry over.
"""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

# Of a polynomial that, applied again and again, drives every singular value to about 1.
NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
ITERATIONS = 4
ADAMW_STEP_SIZE = 0.2  # its usual root mean square, for a learning rate of 1


def suits_muon(parameter: nn.Parameter) -> bool:
    """Tell whether Muon updates this parameter: a kernel larger than 1 x 1. Others get AdamW."""
    return parameter.dim() == 4 and min(parameter.shape[2:]) > 1


def orthogonalised(matrices: Tensor) -> Tensor:
    """Return matrices (n, rows, columns) with the same directions, but singular values near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    linear, cubic, quintic = NEWTON_SCHULZ
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        factor = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        x = torch.baddbmm(x, factor, x, beta=linear)
    return x


class Muon(torch.optim.AdamW):
    """Muon for the kernels that suit it, and AdamW for all other parameters.

    `torch.optim.Muon` takes only matrices, one at a time, and cannot skip a step on the device.
    """

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        gradients = {}
        for group in self.param_groups:
            own = {k: k.grad for k in filter(suits_muon, group["params"]) if k.grad is not None}
            if own:
                self._move(sorted(own, key=lambda kernel: kernel.shape), group)
            gradients.update(own)

        # AdamW passes over a parameter without a gradient.
        for kernel in gradients:
            kernel.grad = None
        super().step()
        for kernel, gradient in gradients.items():
            kernel.grad = gradient

    def _move(self, kernels: list[Any], group: dict[str, Any]) -> None:
        """Apply Muon's update to kernels that are sorted by shape, all of one shape at once."""
        for kernel in kernels:
            if not self.state[kernel]:
                # AdamW expects a step in every state that it loads.
                self.state[kernel].update(step=torch.zeros(()), momentum=torch.zeros_like(kernel))
        momenta = [self.state[kernel]["momentum"] for kernel in kernels]
        # As for a fused optimiser, `found_inf` says on the device that the step is to be skipped.
        taken = 1 - getattr(self, "found_inf", kernels[0].new_zeros(())).clamp(max=1)
        decay, lr = group["betas"][0], group["lr"]

        # One vector holds the gradients, then the directions, and at last the steps.
        vector = torch.cat([kernel.grad.permute(0, 2, 3, 1).flatten() for kernel in kernels])
        vector.nan_to_num_(0, 0, 0).mul_(taken)
        parts = _shaped_like(kernels, vector)
        torch._foreach_mul_(momenta, 1 - (1 - decay) * taken)
        torch._foreach_add_(momenta, parts, alpha=1 - decay)
        torch._foreach_lerp_(parts, momenta, decay)  # Nesterov's look ahead

        # Kernels of one shape go through the iteration together.
        counts = Counter(kernel.shape for kernel in kernels)
        stacks = vector.split([count * shape.numel() for shape, count in counts.items()])
        for stack, (shape, count) in zip(stacks, counts.items(), strict=True):
            matrices = stack.view(count, shape[0], -1)
            size = ADAMW_STEP_SIZE * max(matrices.shape[1:]) ** 0.5
            torch.mul(orthogonalised(matrices), size, out=matrices)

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
