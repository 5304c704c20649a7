"""The whole loss, the same in training and validation.

Each term gives its slopes along with its value, and they add into one tensor. Left to autograd,
every branch would fill and add a full-size gradient of its own, which takes most of the time.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rangeseg.config.arch import Train
from rangeseg.dataset.classes import ClassMap
from rangeseg.modules.losses.boundary import Boundary
from rangeseg.modules.losses.lovasz import LovaszAtOnce, LovaszByClass
from rangeseg.modules.networks.layers import upsample

LOVASZ_WEIGHT = 1.5


class HeadLoss:
    """The loss of one batch's classes (B, H, W), for any number of heads."""

    def __init__(self, targets: Tensor, class_weights: Tensor) -> None:
        classes = len(class_weights) - 1
        self.labels = targets.clamp(max=classes - 1).view(1, -1)
        weights = class_weights[targets.view(1, -1)]
        self.weights = weights / weights.sum().clamp(min=1e-30)
        # Only the classes present have slopes. Finding them would make a GPU wait.
        self.present = torch.arange(classes, device=targets.device)
        rows = targets
        if targets.is_cpu:
            self.present = self.labels[0].bincount().nonzero()[:, 0]
            rows = torch.searchsorted(self.present, torch.arange(classes + 1))[targets]
        self.boundary = Boundary(rows, len(self.present), classes)
        lovasz = LovaszByClass if targets.is_cpu else LovaszAtOnce
        self.lovasz = lovasz(rows.flatten(), weights[0] > 0)

    @torch.no_grad()
    def __call__(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """(B, H, W, C) -> NLL, Lovasz and boundary (3,), and the gradient of their weighted sum."""
        # Classes first, so that each class is one contiguous map.
        logs = logits.permute(3, 0, 1, 2).log_softmax(0).flatten(1)
        nll = -(logs.gather(0, self.labels) * self.weights).sum()
        probabilities = logs.exp_()
        present = probabilities.index_select(0, self.present)
        boundary, slopes = self.boundary(present.view(-1, *logits.shape[:3]))
        slopes = slopes.view(present.shape)
        lovasz = self.lovasz(present, slopes, LOVASZ_WEIGHT)
        # Back through exp, where the NLL joins, and then through the log-softmax.
        of_logs = slopes.mul_(present)
        gradient = probabilities.mul_(self.weights - of_logs.sum(0))
        gradient.index_add_(0, self.present, of_logs).scatter_add_(0, self.labels, -self.weights)
        gradient = gradient.view(-1, *logits.shape[:3]).permute(1, 2, 3, 0)
        return torch.stack([nll, lovasz, boundary]), gradient


class _KnownGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _input: Tensor, value: Tensor, gradient: Tensor) -> Tensor:
        ctx.save_for_backward(gradient)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, None, None]:
        (gradient,) = ctx.saved_tensors
        return torch.mul(gradient, outer, out=gradient.new_empty(gradient.shape)), None, None


class Criterion:
    def __init__(self, keys: Train, classes: ClassMap, device: torch.device | None = None) -> None:
        self.aux_weight = keys.lamda
        weights = [*classes.weights(keys.epsilon_w), 0]  # the last is for "no class"
        self.weights = torch.tensor(weights, dtype=torch.float32, device=device)

    def __call__(self, heads: Sequence[Tensor], targets: Tensor) -> Tensor:
        """Logits (B, C, h, w) by head, the main one first, and classes (B, H, W) -> a scalar."""
        head_loss, losses = HeadLoss(targets.long().contiguous(), self.weights), []
        for head in heads:
            logits = upsample(head.float(), targets.shape[1:]).permute(0, 2, 3, 1)
            (nll, lovasz, boundary), gradient = head_loss(logits)
            value = nll + LOVASZ_WEIGHT * lovasz + boundary
            losses.append(_KnownGradient.apply(logits, value, gradient))
        return losses[0] + self.aux_weight * sum(losses[1:])
