import torch.nn.functional as F
from torch import Tensor


def edge_loss(scores: Tensor, targets: Tensor) -> Tensor:
    """Return how badly `scores` (B, H, W) tell whether a pixel's class differs from the next's."""
    left, right = targets[..., :-1], targets[..., 1:]
    counted = (left >= 0) & (right >= 0)  # a pixel without a class has -100
    losses = F.binary_cross_entropy_with_logits(
        scores[..., :-1].float(), (left != right).float(), reduction="none"
    )
    return (losses * counted).sum() / counted.sum().clamp(min=1)
