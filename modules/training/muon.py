"""Muon (Jordan et al. 2024): momentum whose every direction is given the same length.

A kernel's gradient is dominated by a few directions. With the others lifted to their size, a short
run learns much more. The step is scaled to AdamW's usual size (Liu et al. 2025), so that the
learning rate and the weight decay carry over.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

# Of a polynomial that, applied again and again, drives every singular value to about 1.
NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
ITERATIONS = 4
ADAMW_STEP_SIZE = 0.2  # its usual root mean square, for a learning rate of 1


def suits_muon(parameter: nn.Parameter) -> bool:
    """The kernels that span rows and columns. First and last layers do better with AdamW."""
    return parameter.dim() == 4 and min(parameter.shape[2:]) > 1


def orthogonalised(matrices: Tensor) -> Tensor:
    """(n, rows, columns) with their singular values all near 1, and their directions kept."""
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
    """Muon for the kernels that suit it, and AdamW for all other parameters."""

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        gradients = {}
        for group in self.param_groups:
            # Kernels of one shape go through the iteration together, which saves many small calls.
            by_shape = defaultdict(list)
            for kernel in filter(suits_muon, group["params"]):
                if kernel.grad is not None:
                    by_shape[kernel.shape].append(kernel)
                    gradients[kernel] = kernel.grad
            for kernels in by_shape.values():
                self._move(kernels, group)

        # AdamW passes over a parameter without a gradient.
        for kernel in gradients:
            kernel.grad = None
        super().step()
        for kernel, gradient in gradients.items():
            kernel.grad = gradient

    def _move(self, kernels: list[Tensor], group: dict[str, Any]) -> None:
        # As for a fused optimiser, `found_inf` says on the device that the step is to be skipped.
        taken = 1 - getattr(self, "found_inf", kernels[0].new_zeros(())).clamp(max=1)
        decay = group["betas"][0]
        directions = []
        for kernel in kernels:
            assert kernel.grad is not None
            state = self.state[kernel]
            if not state:
                # AdamW expects a step in every state that it loads.
                state.update(step=torch.zeros(()), momentum=torch.zeros_like(kernel))
            gradient = kernel.grad.nan_to_num(0, 0, 0) * taken
            state["momentum"].lerp_(gradient, (1 - decay) * taken)
            directions.append(gradient.lerp(state["momentum"], decay))  # Nesterov's look ahead

        steps = orthogonalised(torch.stack([direction.flatten(1) for direction in directions]))
        steps *= ADAMW_STEP_SIZE * max(steps.shape[1:]) ** 0.5
        for kernel, step in zip(kernels, steps, strict=True):
            change = step.reshape(kernel.shape).add(kernel, alpha=group["weight_decay"])
            kernel.addcmul_(change, taken, value=-group["lr"])
