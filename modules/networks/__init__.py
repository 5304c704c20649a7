"""The table of networks, and a frozen copy of one for prediction.

A network is a plain module. It takes (B, in_channels, H, W), and returns a list of logits: the main
head's (B, classes, H, W), then those of any auxiliary heads, which may be smaller.
"""

from collections.abc import Callable
from copy import deepcopy

import torch
from torch import nn

from rangeseg.common.errors import UserError
from rangeseg.config.arch import Network
from rangeseg.config.load import Config
from rangeseg.config.schema import choose
from rangeseg.modules.networks import fidnet, hardnet, resnet, unet
from rangeseg.modules.networks.layers import Conv, InputConv, Pool
from rangeseg.modules.networks.traits import Traits
from rangeseg.modules.networks.user_network import Custom
from rangeseg.modules.networks.voxel_layers import VoxelLayer
from rangeseg.modules.networks.voxel_unet import VoxelUNet
from rangeseg.modules.user_code import UserCode

# By the value of `network.name`: (config, in_channels, classes) -> the network.
NETWORKS: dict[str, Callable[[Network, int, int], nn.Module]] = {
    "unet": unet.UNet,
    "res": resnet.ResNet,
    "hardnet": hardnet.HarDNet,
    "fid": fidnet.FIDNet,
}
CUSTOM = "custom"


def traits_of(config: Config) -> Traits:
    """Return what the configured network declares about itself."""
    return getattr(NETWORKS.get(config.arch.network.name, Custom), "traits", Traits())


def check_features(config: Config) -> None:
    """Refuse input features that the network cannot work with."""
    wanted = traits_of(config).first_features
    if wanted and config.sensor.features[0] not in wanted:
        raise UserError(
            f"dataset.sensor.features: {config.arch.network.name} needs {' or '.join(wanted)} as "
            "its first feature."
        )


def refuse_unused_keys(config: Config) -> None:
    """Refuse a key that has been set although it has no effect on the network."""
    network = config.arch.network
    for key in traits_of(config).unused_keys:
        if getattr(network, key) != getattr(Network(), key):
            raise UserError(f"network.{key} has no effect on {network.name}. Leave it out.")


def build_network(config: Config, own: UserCode | None = None) -> nn.Module:
    """Return the configured network with random weights. `own` is the user's `--network`."""
    arch = config.arch
    in_channels, classes = config.sensor.channels, len(config.data.classes)
    aux_heads = arch.network.aux_heads and arch.loss.aux_weight > 0
    name = choose(arch.network.name, [*NETWORKS, CUSTOM], "network.name")
    if name != CUSTOM:
        if own is not None:
            raise UserError(f"this model is the built-in '{name}'. Leave out --network.")
        effective = {"column_stride": arch.column_stride, "aux_heads": aux_heads}
        keys = arch.network.model_copy(update=effective)
        if keys.has_voxels:
            return channels_last(VoxelUNet(keys, config.sensor, classes))
        return channels_last(NETWORKS[name](keys, in_channels, classes))
    if own is None:
        raise UserError(
            "network.name is custom, and rangeseg imports no code that a file names. "
            "Pass --network FILE.py:NAME (in Python, network=...)."
        )
    return channels_last(Custom(own.target, in_channels, classes, aux_heads))


def channels_last(network: nn.Module) -> nn.Module:
    for parameter in network.parameters():
        if parameter.dim() == 4:
            parameter.data = parameter.data.to(memory_format=torch.channels_last)
    return network


def set_wrapping(network: nn.Module, wraps: bool) -> None:
    """Tell the network's layers whether the first and the last column are neighbours."""
    for module in network.modules():
        if isinstance(module, Conv | Pool):
            module.wraps = wraps


def deployed(network: nn.Module, wraps: bool, dtype: torch.dtype = torch.float32) -> nn.Module:
    """Return a frozen copy for prediction. A built-in one is folded and cast to `dtype`."""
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
        if isinstance(module, VoxelLayer):
            module.freeze(dtype)
    return channels_last(copy)
