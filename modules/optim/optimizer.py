"""Choosing the weights that learn, and building their optimiser."""

from collections.abc import Sequence
from fnmatch import fnmatch

import torch
from torch import nn

from rangeseg.common.errors import UserError
from rangeseg.config.arch import Optimizer
from rangeseg.modules.optim.muon import Muon


def freeze(network: nn.Module, patterns: Sequence[str]) -> list[nn.Parameter]:
    """Stop the parts that match `patterns` from learning, and return the remaining parameters."""
    modules = dict(network.named_modules())
    for pattern in patterns:
        matched = [module for name, module in modules.items() if fnmatch(name, pattern)]
        if not matched:
            parts = ", ".join(name for name, _ in network.named_children())
            raise UserError(f"train.freeze: '{pattern}' matches no part. The parts are: {parts}.")
        for module in matched:
            module.requires_grad_(False).eval()
    learning = [parameter for parameter in network.parameters() if parameter.requires_grad]
    if not learning:
        raise UserError("train.freeze leaves nothing to train.")
    return learning


def build_optimizer(parameters: list[nn.Parameter], config: Optimizer) -> torch.optim.Optimizer:
    """Build the configured optimiser. It is fused, so that a step can be skipped on the device."""
    kernels = [parameter for parameter in parameters if parameter.dim() > 1]
    norms_and_biases = [parameter for parameter in parameters if parameter.dim() <= 1]
    groups = [
        {"params": kernels, "weight_decay": config.weight_decay},
        {
            "params": norms_and_biases,
            "weight_decay": config.weight_decay if config.decay_norms else 0.0,
        },
    ]
    if config.name != "sgd":
        kind = Muon if config.name == "muon" else torch.optim.AdamW
        return kind(groups, betas=(config.momentum, 0.99), fused=True)
    optimizer = torch.optim.SGD(groups, momentum=config.momentum, fused=True)
    if config.momentum:
        # Left to itself, a skipped first step would leave these buffers uninitialised.
        for parameter in parameters:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer
