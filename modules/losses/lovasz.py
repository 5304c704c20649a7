"""Lovasz-softmax (Berman et al. 2018).

Once a class's errors are in falling order, the loss is linear in them. With G pixels of the
class, and f of its own and k other pixels up to a place in that order, the weight of that place is
1 / (G + k) for an own pixel and (G - f) / ((G + k)(G + k - 1)) for another.

Both classes here take the classes (P,) and the mask (P,) of the pixels that count. A call takes
probabilities (C, P), adds `weight` times the loss's slopes to `slopes` (C, P), and gives the loss.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor


class LovaszAtOnce:
    """One sort of fixed shape, so that a GPU never waits for the host."""

    def __init__(self, targets: Tensor, scored: Tensor) -> None:
        self.targets, self.scored = targets, scored

    def __call__(self, probabilities: Tensor, slopes: Tensor, weight: float) -> Tensor:
        count, device = len(self.targets), self.targets.device
        classes = torch.arange(len(probabilities), device=device)[:, None]
        own = (self.targets == classes) & self.scored
        # Pixels that do not count come after every own pixel, where all weights are zero.
        errors = torch.where(self.scored, (own.float() - probabilities).abs(), -1)
        errors, order = errors.sort(dim=1, descending=True)
        own = own.gather(1, order)
        seen = own.cumsum(1, dtype=torch.float32)
        left = seen[:, -1:] - seen
        union = left + torch.arange(1, count + 1, device=device)
        weights = torch.where(own, -1 / union, left / (union * (union - 1)).clamp(min=1))
        weights /= (seen[:, -1] > 0).sum().clamp(min=1)
        slopes.add_(torch.empty_like(weights).scatter_(1, order, weights), alpha=weight)
        return (errors * weights.abs()).sum()


class LovaszByClass:
    """For a CPU: sorts only what can have weight, with numpy's vectorised sort."""

    def __init__(self, targets: Tensor, scored: Tensor) -> None:
        self.labels = np.where(scored.numpy(), targets.numpy(), -1).astype(np.int16)
        self.unscored = np.flatnonzero(self.labels < 0)
        present = np.flatnonzero(np.bincount(self.labels + 1)[1:]).tolist()
        self.pixels = {index: np.flatnonzero(self.labels == index) for index in present}

    def __call__(self, probabilities: Tensor, slopes: Tensor, weight: float) -> Tensor:
        share = 1 / max(1, len(self.pixels))
        table, sums = probabilities.numpy(), slopes.numpy()

        def add_class(index: int) -> float:
            loss, order, weights = self._of_class(table[index].copy(), index)
            np.add.at(sums[index], order, weights * (weight * share))
            return loss

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return torch.tensor(sum(pool.map(add_class, self.pixels)) * share)

    def _of_class(self, errors: np.ndarray, index: int) -> tuple[float, np.ndarray, np.ndarray]:
        """The class's probabilities (P,) -> its loss, the pixels that have a slope, and those."""
        own = self.pixels[index]
        errors[own] = own_errors = 1 - errors[own]
        errors[self.unscored] = -1
        # Other pixels that rank below every own pixel have no weight.
        ranked = np.flatnonzero(errors >= own_errors.min())
        # Bits of positive floats sort as integers do, so a key can carry its pixel along.
        keys = np.empty((len(ranked), 2), np.uint32)
        keys[:, 0], keys[:, 1] = ranked, errors.take(ranked).view(np.uint32)
        keys.view("<u8").sort(0)
        order = keys[::-1, 0].astype(np.intp)
        places = np.flatnonzero(self.labels.take(order) == index)
        left = np.repeat(
            np.arange(len(own), len(own) - len(places) - 1, -1, dtype=np.float32),
            np.diff(places, prepend=0, append=len(order)),
        )
        union = np.arange(1, len(order) + 1, dtype=np.float32) + left
        weights = left / np.maximum(union * (union - 1), 1)
        weights[places] = 1 / union[places]
        loss = (weights * keys[::-1, 1].view(np.float32)).sum()
        weights[places] *= -1
        return float(loss), order, weights
