"""Terms that judge each pixel alone, and weigh it by its class."""

import torch.nn.functional as F
from torch import Tensor

from rangeseg.modules.losses.targets import pixel_weights, weighted_mean

FOCAL_GAMMA = 2


def cross_entropy(logits: Tensor, targets: Tensor, class_weights: Tensor) -> Tensor:
    losses = F.cross_entropy(logits, targets, reduction="none")
    return weighted_mean(losses, pixel_weights(targets, class_weights))


def focal(logits: Tensor, targets: Tensor, class_weights: Tensor) -> Tensor:
    """Return the focal loss, a cross-entropy that fades where it is right (Lin et al. 2017)."""
    losses = F.cross_entropy(logits, targets, reduction="none")
    true_probability = (-losses).exp()
    faded = (1 - true_probability) ** FOCAL_GAMMA * losses
    return weighted_mean(faded, pixel_weights(targets, class_weights))


def label_smoothing(logits: Tensor, targets: Tensor, class_weights: Tensor) -> Tensor:
    """Return the cross-entropy against equal shares of all scored classes (Szegedy et al. 2016).

    So `{cross_entropy: 0.9, label_smoothing: 0.1}` is label smoothing by 0.1.
    """
    scored = (class_weights > 0).float()
    even_spread = (scored / scored.sum())[:, None, None]
    losses = -(even_spread * logits.log_softmax(1)).sum(1)
    return weighted_mean(losses, pixel_weights(targets, class_weights))
