"""Formulas as their papers give them, against which the tests hold the fast kernels."""

import torch
from torch import Tensor

from rangeseg.modules.losses.lovasz import UNSCORED


def plain_lovasz(probabilities: Tensor, labels: Tensor) -> Tensor:
    """(B, C, H, W), and classes (B, H, W) that are `UNSCORED` where a pixel does not count."""
    scored = labels != UNSCORED
    losses = []
    for index in labels[scored].unique():
        own = (labels[scored] == index).to(probabilities.dtype)
        errors, order = (own - probabilities[:, index][scored]).abs().sort(descending=True)
        intersection = own.sum() - own[order].cumsum(0)
        union = own.sum() + (1 - own[order]).cumsum(0)
        jaccard_loss = 1 - intersection / union
        losses.append(errors @ jaccard_loss.diff(prepend=jaccard_loss.new_zeros(1)))
    return torch.stack(losses).mean()
