"""The table of networks, and a frozen copy of one for prediction.

A network is a plain module. It takes (B, in_channels, H, W), and returns a list of logits: the main
head's (B, classes, H, W), then those of any auxiliary heads, which may be smaller.
"""

from collections.abc import Callable
from copy import deepcopy

import torch
from torch import nn

from rangeseg.common.errors import UserError
from rangeseg.config.arch import Train
from rangeseg.config.load import Config
from rangeseg.config.schema import choose
from rangeseg.modules.networks import fidnet, hardnet, resnet, unet
from rangeseg.modules.networks.custom import Custom
from rangeseg.modules.networks.layers import Conv, InputConv, Pool
from rangeseg.modules.user_code import UserCode

# By the value of `train.pipeline`: (config, in_channels, classes) -> the network.
NETWORKS: dict[str, Callable[[Train, int, int], nn.Module]] = {
    "unet": unet.UNet,
    "res": resnet.ResNet,
    "hardnet": hardnet.HarDNet,
    "fid": fidnet.FIDNet,
}
CUSTOM = "custom"


def build_network(config: Config, own: UserCode | None = None) -> nn.Module:
    """With random weights. `own` is the user's `--network`."""
    train = config.arch.train
    in_channels = len(config.sensor.features)
    classes = len(config.data.learning_map_inv)
    name = choose(train.pipeline, [*NETWORKS, CUSTOM], "train.pipeline")
    if name != CUSTOM:
        if own is not None:
            raise UserError(f"this model is the built-in '{name}'. Leave out --network.")
        train = train.model_copy(update={"column_stride": config.arch.column_stride})
        return channels_last(NETWORKS[name](train, in_channels, classes))
    if own is None:
        raise UserError(
            "train.pipeline is custom, and rangeseg imports no code that a file names. "
            "Pass --network FILE.py:NAME (in Python, network=...)."
        )
    return channels_last(Custom(own.target, in_channels, classes, train.uses_aux_heads))


def channels_last(network: nn.Module) -> nn.Module:
    for parameter in network.parameters():
        if parameter.dim() == 4:
            parameter.data = parameter.data.to(memory_format=torch.channels_last)
    return network


def set_wrapping(network: nn.Module, wraps: bool) -> None:
    """Say whether the first and the last column of the coming images are neighbours."""
    for module in network.modules():
        if isinstance(module, Conv | Pool):
            module.wraps = wraps


def deployed(network: nn.Module, wraps: bool, dtype: torch.dtype = torch.float32) -> nn.Module:
    """A frozen copy. A built-in one has its norms folded and its weights cast to `dtype`."""
    copy = deepcopy(network).eval().requires_grad_(False)
    set_wrapping(copy, wraps)
    if isinstance(copy, Custom):
        return channels_last(copy)
    for module in list(copy.modules()):
        # An inherited `fold` does not count: a subclass may order its layers otherwise.
        if fold := vars(type(module)).get("fold"):
            fold(module)
            # Such a block activates only what it has just computed, so no copy is needed.
            for child in module.children():
                if isinstance(child, nn.Hardswish | nn.LeakyReLU | nn.ReLU | nn.SiLU):
                    child.inplace = True
    for module in copy.modules():
        narrowed = isinstance(module, nn.Conv2d) and not isinstance(module, InputConv)
        if narrowed and dtype != torch.float32:
            module.to(dtype)  # or autocast would do it again for every scan
    return channels_last(copy)
