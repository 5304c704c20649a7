"""The pass that makes a plain network faster and leaner on a CPU (`train.cpu_speedups`).

It changes no parameter, no key of the state dict, and no result beyond rounding. Nothing outside
this folder needs to know how it works. docs/benchmarks.md has the gain of each part.
"""

import torch
from torch import nn

from rangeseg.config.arch import Train
from rangeseg.modules.networks.cpu.recompute import with_recomputing
from rangeseg.modules.networks.cpu.winograd import use_winograd
from rangeseg.modules.networks.traits import traits_of


def speed_up(network: nn.Module, config: Train, device: torch.device) -> nn.Module:
    """Return a module that computes what `network` does with its parameters, faster on a CPU."""
    if not config.cpu_speedups or device.type != "cpu" or not traits_of(network).optimise:
        return network
    use_winograd(network)
    return with_recomputing(network)
