"""Batch norm over the scans of all ranks.

Unlike torch's own, it can leave a rank's padding scan out of the statistics, never makes the host
wait for the device, and also runs on CPUs.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


def _over_pixels(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _by_channel(values: Tensor, x: Tensor) -> Tensor:
    """Reshape `values` (C,) so that they broadcast over `x` (B, C, ...)."""
    return values.view(-1, *[1] * (x.dim() - 2))


@torch.no_grad()
def _moments(x: Tensor, counted: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Return the count, the mean and the variance of each channel over all ranks, (C,) each."""
    variance, mean = torch.var_mean(x.float(), _over_pixels(x), correction=0)
    mean = mean.double()  # in 32 bits, the difference of squares below would cancel
    sums = torch.stack([torch.ones_like(mean), mean, variance + mean * mean])
    sums *= x[:, 0].numel() if counted else 0
    dist.all_reduce(sums)
    count, (mean, square) = sums[0], sums[1:] / sums[0]
    return count.float(), mean.float(), (square - mean * mean).clamp(min=0).float()


class _Normalise(torch.autograd.Function):
    """Computes (x - mean) * inverse_std * weight + bias, with the statistics of all ranks."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        mean: Tensor,
        inverse_std: Tensor,
        influence: Tensor,
    ) -> Tensor:
        """Normalise `x`. `influence` (C,) is the weight of one own pixel in the statistics."""
        ctx.save_for_backward(x, weight, mean, inverse_std, influence)
        scale = _by_channel(weight * inverse_std, x)
        return torch.addcmul(_by_channel(bias, x), x - _by_channel(mean, x), scale).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, inverse_std, influence = ctx.saved_tensors
        normalised = (x - _by_channel(mean, x)) * _by_channel(inverse_std, x)
        grad_bias = grad.sum(_over_pixels(x), dtype=torch.float32)
        grad_weight = (grad * normalised).sum(_over_pixels(x))
        # DDP sums the parameters' gradients later; the input's needs the sums now.
        sums = torch.stack([grad_bias, grad_weight])
        dist.all_reduce(sums)
        through_mean, through_std = (_by_channel(part, x) for part in sums * influence)
        grad_x = grad - torch.addcmul(through_mean, normalised, through_std)
        grad_x *= _by_channel(weight * inverse_std, x)
        return grad_x.to(x.dtype), grad_weight, grad_bias, None, None, None


class SyncBatchNorm(nn.BatchNorm2d):
    """A batch norm over all ranks. While `counted` is false, this rank's input is left out."""

    counted = True

    def _check_input_dim(self, input: Tensor) -> None:
        """Accept any number of axes, so that this can stand in for 1-D and 3-D norms too."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        count, mean, variance = _moments(x, self.counted)
        if self.num_batches_tracked is not None:
            assert self.running_mean is not None and self.running_var is not None
            self.num_batches_tracked.add_(1)
            rate: Any = 1 / self.num_batches_tracked if self.momentum is None else self.momentum
            self.running_mean.lerp_(mean, rate)
            self.running_var.lerp_(variance * count / (count - 1).clamp(min=1), rate)
        weight = self.weight if self.affine else torch.ones_like(mean)
        bias = self.bias if self.affine else torch.zeros_like(mean)
        inverse_std = (variance + self.eps).rsqrt()
        return _Normalise.apply(x, weight, bias, mean, inverse_std, float(self.counted) / count)


def synchronise_norms(network: nn.Module) -> list[SyncBatchNorm]:
    """Turn the network's plain batch norms into synchronised ones, which are returned."""
    norms: list[Any] = [
        module
        for module in network.modules()
        if type(module) in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
    ]
    for norm in norms:
        norm.__class__ = SyncBatchNorm  # keeps its tensors, its mode and every reference to it
    return norms
