"""The whole loss, the same in training and validation."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rangeseg.config.arch import Train
from rangeseg.dataset.classes import ClassMap
from rangeseg.modules.losses.boundary import LabelBoundary
from rangeseg.modules.losses.lovasz import lovasz
from rangeseg.modules.networks.layers import upsample

LOVASZ_WEIGHT = 1.5


class Criterion:
    def __init__(self, keys: Train, classes: ClassMap, device: torch.device | None = None) -> None:
        self.classes, self.aux_weight = classes.count, keys.lamda
        self.weights = torch.tensor([*classes.weights(keys.epsilon_w), 0], device=device).float()

    def terms(self, heads: Sequence[Tensor], targets: Tensor) -> Tensor:
        """Logits (B, C, h, w) and classes (B, H, W) -> NLL, Lovasz, boundary by head (heads, 3)."""
        targets = targets.long()
        edges = LabelBoundary(targets, self.classes)
        labels = edges.index.flatten()
        weights = self.weights[targets.flatten()]
        scored = weights > 0
        weights = weights / weights.sum().clamp(min=1e-30)
        terms = []
        for logits in heads:
            logits = upsample(logits.float(), targets.shape[1:])
            logs = logits.permute(0, 2, 3, 1).flatten(0, 2).log_softmax(1)
            probabilities = logs.exp()
            terms += [
                -(logs.gather(1, labels[:, None])[:, 0] * weights).sum(),
                lovasz(probabilities, labels, scored),
                edges.loss(probabilities.view(*targets.shape, -1).permute(0, 3, 1, 2)),
            ]
        return torch.stack(terms).view(-1, 3)

    def __call__(self, heads: Sequence[Tensor], targets: Tensor) -> Tensor:
        nll, lovasz_term, boundary = self.terms(heads, targets).unbind(1)
        by_head = nll + LOVASZ_WEIGHT * lovasz_term + boundary
        return by_head[0] + self.aux_weight * by_head[1:].sum()
