"""The loss: a weighted sum of named terms, summed over the network's heads.

A term is a function `(logits, targets) -> scalar`:

- `logits` (B, C, H, W) are in fp32 and have the size of the targets.
- `targets` (B, H, W) are classes. An empty pixel has the first ignored class or, if the data set
  ignores none, `NO_CLASS`.
- With `loss.pixels`, both hold scattered pixels in one row, so that H is 1.

A term may ask for two more arguments by their names:

- `class_weights` (C,) are larger for rarer classes, and 0 for an ignored one.
- `probabilities` (B, C, H, W) are the softmax of the logits, computed once for all terms.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rangeseg.common.device import constant
from rangeseg.config.arch import Loss as LossConfig
from rangeseg.dataset.classes import NO_CLASS, ClassMap
from rangeseg.modules.losses import boundary, dice, lovasz, pixelwise
from rangeseg.modules.losses.targets import scattered_pixels
from rangeseg.modules.networks.layers import upsample

Term = Callable[..., Tensor]
EXTRAS = ("class_weights", "probabilities")

# By their names in `loss.terms`.
TERMS: dict[str, Term] = {
    "cross_entropy": pixelwise.cross_entropy,
    "lovasz": lovasz.lovasz,
    "boundary": boundary.boundary,
    "focal": pixelwise.focal,
    "label_smoothing": pixelwise.label_smoothing,
    "dice": dice.dice,
}

# `torch.vmap` can take these over several heads or scans. Any other term takes one at a time.
VMAPPABLE = {
    *(pixelwise.cross_entropy, pixelwise.focal, pixelwise.label_smoothing),
    *(lovasz.lovasz, boundary.boundary, dice.dice),
}


class Loss(NamedTuple):
    """The loss of one batch."""

    total: Tensor  # the scalar to minimise
    terms: Tensor  # (T,), for the log: each term before its weight, in the order of the names


class Criterion:
    """The loss function: the terms that `loss.terms` names, with their weights."""

    def __init__(
        self,
        config: LossConfig,
        classes: ClassMap,
        device: torch.device | None = None,
        user_terms: Mapping[str, Term] | None = None,
    ) -> None:
        self.aux_weight = config.aux_weight
        self.most_pixels = config.pixels
        self.no_class = classes.count
        self.class_weights = torch.tensor(
            classes.weights(config.weight_epsilon), dtype=torch.float32, device=device
        )
        self.weights = {name: weight for name, weight in config.terms.items() if weight > 0}
        known = {**TERMS, **(user_terms or {})}
        self.terms = {name: known[name] for name in self.weights}
        self.extras = {name: extras_of(term) for name, term in self.terms.items()}

    def __call__(self, heads: Sequence[Tensor], targets: Tensor) -> Loss:
        """Return the loss of each head's logits (B, C, h, w) against the classes (B, H, W)."""
        size = targets.shape[1:]
        targets = self.counted(targets[:, None], size)[:, 0].long().contiguous()
        targets = targets.masked_fill(targets == self.no_class, NO_CLASS)
        # The terms take logits in fp32 and at the size of the targets.
        logits = (upsample(self.counted(head, size).float(), targets.shape[1:]) for head in heads)
        if self._takes_stacks(targets):
            by_head = torch.vmap(self._terms_of, (0, None))(torch.stack(list(logits)), targets)
            main, *auxiliary = by_head.unbind()
        else:
            main, *auxiliary = (self._terms_of(head, targets) for head in logits)
        terms = main + self.aux_weight * sum(auxiliary)
        weights = constant(list(self.weights.values()), terms)
        return Loss((weights * terms).sum(), terms.detach())

    def by_scan(self, heads: Sequence[Tensor], targets: Tensor) -> Loss:
        """Return the losses (B,) and terms (B, T) that B scans have each by itself.

        A scan has K images. The logits are (B * K, C, h, w), and the classes (B, K, H, W).
        """
        by_scan = [head.unflatten(0, targets.shape[:2]) for head in heads]
        if self._takes_stacks(targets):
            return torch.vmap(self)(by_scan, targets)
        losses = [self(logits, target) for *logits, target in zip(*by_scan, targets, strict=True)]
        return Loss(*map(torch.stack, zip(*losses, strict=True)))

    def _takes_stacks(self, targets: Tensor) -> bool:
        """Tell whether to take all heads or scans in one call, which saves a GPU many launches."""
        if targets.is_cpu or torch.compiler.is_compiling():
            return False
        return VMAPPABLE.issuperset(self.terms.values())

    def counted(self, values: Tensor, size: Sequence[int]) -> Tensor:
        """Return `values` (B, C, h, w) at the pixels that the loss uses of an image of `size`."""
        if 0 < self.most_pixels < size[0] * size[1]:
            return scattered_pixels(values, size, self.most_pixels)
        return values

    def _terms_of(self, head: Tensor, targets: Tensor) -> Tensor:
        """Return the value of each term (T,) for one head's logits."""
        # Not channels-last: the terms work on one class's map at a time.
        logits = head.contiguous()
        offered = {"class_weights": self.class_weights, "probabilities": logits.softmax(1)}
        values = []
        for name, term in self.terms.items():
            extras = {extra: offered[extra] for extra in self.extras[name]}
            values.append(term(logits, targets, **extras))
        return torch.stack(values)


def extras_of(term: Term) -> list[str]:
    """Return the names of the `EXTRAS` that a term takes after the logits and the targets."""
    further = list(inspect.signature(term).parameters)[2:]
    return [name for name in EXTRAS if name in further]
