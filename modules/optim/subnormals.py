"""Keeps subnormal numbers out of the weights and the optimiser's state.

Where a gradient stays zero, as behind a dead channel, momentum and weight decay shrink a number in
every step. Below 1e-38 it is subnormal, and many CPUs then take a hundred times as long for any
arithmetic on it. So such a number is set to zero well before that. `torch.set_flush_denormal`
would do the same, but for the whole program, which may be the user's.
"""

import torch
from torch import Tensor

# Far too small to matter to a network, and the product of two such numbers is still normal.
TINY = 1e-15


@torch.no_grad()
def flush_tiny(tensors: list[Tensor], limit: float = TINY) -> None:
    """Set every entry whose magnitude is at most `limit` to zero, in place."""
    if len(tensors) < 2 or tensors[0].is_cpu:
        for tensor in tensors:
            torch.hardshrink(tensor, limit, out=tensor)
        return
    # The same in five launches for all tensors together.
    kept = torch._foreach_abs(tensors)
    torch._foreach_sub_(kept, limit)
    torch._foreach_clamp_min_(kept, 0)
    torch._foreach_sign_(kept)
    torch._foreach_mul_(tensors, kept)


def flush_optimizer(optimizer: torch.optim.Optimizer) -> None:
    """Set the tiny values in the optimiser's weights and in its state to zero."""
    plain: list[Tensor] = [weight for group in optimizer.param_groups for weight in group["params"]]
    squares = []
    for state in optimizer.state.values():
        for name, tensor in state.items():
            if name == "exp_avg_sq":
                squares.append(tensor)
            elif name != "step" and tensor is not None:
                plain.append(tensor)
    flush_tiny(plain)
    flush_tiny(squares, TINY**2)
