"""Lovasz-softmax (Berman et al. 2018).

Once a class's errors are in falling order, the loss is linear in them. With G pixels of the
class, and f of its own and k other pixels up to a place in that order, the weight of that place is
1 / (G + k) for an own pixel and (G - f) / ((G + k)(G + k - 1)) for another. So only the weights
need the sort, and autograd sees one product.
"""

import numpy as np
import torch
from torch import Tensor


def lovasz(probabilities: Tensor, targets: Tensor, scored: Tensor) -> Tensor:
    """Probabilities (P, C), classes (P,) and the mask (P,) of the pixels that count -> a scalar."""
    find = slopes_by_class if probabilities.is_cpu else slopes_at_once
    slopes, offset = find(probabilities.detach(), targets, scored)
    return (probabilities * slopes).sum() + offset


def slopes_at_once(probabilities: Tensor, targets: Tensor, scored: Tensor) -> tuple[Tensor, Tensor]:
    """The loss's slopes (P, C) and constant term. Fixed shapes, so a GPU never waits for the host."""
    classes = torch.arange(probabilities.shape[1], device=targets.device)[:, None]
    own = (targets == classes) & scored
    # Pixels that do not count come after every own pixel, where all weights are zero.
    errors = torch.where(scored, (own.float() - probabilities.T).abs(), -1)
    order = errors.argsort(dim=1, descending=True)
    own = own.gather(1, order)
    seen = own.cumsum(1, dtype=torch.float32)
    total = seen[:, -1:]
    union = total + torch.arange(1, len(targets) + 1, device=targets.device) - seen
    weights = torch.where(own, -1 / union, (total - seen) / (union * (union - 1)).clamp(min=1))
    weights = weights / (total > 0).sum().clamp(min=1)
    return torch.empty_like(weights).scatter_(1, order, weights).T, -(weights * own).sum()


def slopes_by_class(
    probabilities: Tensor, targets: Tensor, scored: Tensor
) -> tuple[Tensor, Tensor]:
    """The same for a CPU: it sorts only what can have weight, with numpy's vectorised sort."""
    labels = np.where(scored.numpy(), targets.numpy(), -1).astype(np.int16)
    present = np.flatnonzero(np.bincount(labels + 1)[1:])
    table = (probabilities.T.contiguous() * scored).numpy()
    slopes, offset = np.zeros_like(table), 0.0
    for index in present:
        errors, own = table[index], np.flatnonzero(labels == index)
        errors[own] = 1 - errors[own]
        # Other pixels that rank below every own pixel have no weight.
        ranked = np.flatnonzero(errors >= max(errors[own].min(), np.float32(1e-30)))
        # Bits of positive floats sort as integers do, so a key can carry its pixel along.
        keys = np.empty((len(ranked), 2), np.uint32)
        keys[:, 0], keys[:, 1] = ranked, errors[ranked].view(np.uint32)
        keys.view("<u8").sort(0)
        order = keys[::-1, 0].astype(np.intp)
        is_own = labels[order] == index
        places = np.flatnonzero(is_own)
        left = np.repeat(
            np.arange(len(own), len(own) - len(places) - 1, -1, dtype=np.float32),
            np.diff(places, prepend=0, append=len(order)),
        )
        union = np.arange(1, len(order) + 1, dtype=np.float32) + left
        weights = left / np.maximum(union * (union - 1), 1)
        weights[places] = -1 / union[places]
        slopes[index, order] = weights / len(present)
        offset -= weights[places].sum(dtype=float) / len(present)
    return torch.from_numpy(slopes).T.contiguous(), torch.tensor(offset, dtype=torch.float32)
