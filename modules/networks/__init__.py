"""The table of networks, and a frozen copy of one for prediction.

A network is a plain module, built by `factory(in_channels, classes, **keywords)`. traits.py has
what it may declare, and outputs.py what it returns. A user's network comes in by the same way.
"""

import inspect
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import nn

from rangeseg.common.errors import UserError, describe
from rangeseg.config.load import Config
from rangeseg.config.schema import choose
from rangeseg.modules.networks import fidnet, hardnet, resnet, unet, voxel_unet
from rangeseg.modules.networks.layers import Conv, InputConv, Pool
from rangeseg.modules.networks.traits import Traits, traits_of
from rangeseg.modules.networks.voxel_layers import VoxelLayer
from rangeseg.modules.user_code import UserCode

Factory = Callable[..., nn.Module]
# By the value of `network.name`.
NETWORKS: dict[str, Factory] = {
    "voxel_unet": voxel_unet.VoxelUNet,
    "unet": unet.UNet,
    "res": resnet.ResNet,
    "hardnet": hardnet.HarDNet,
    "fid": fidnet.FIDNet,
}
CUSTOM = "custom"


def configured_traits(config: Config, code: UserCode | None = None) -> Traits:
    """Return the traits of the configured network. `code` is the user's `--network`."""
    return traits_of(code.target if code else NETWORKS.get(config.arch.network.name))


def suited_to_network(config: Config, code: UserCode | None = None) -> Config:
    """Return `config` with the input that its network declares, and refuse unsuitable features."""
    traits, name = configured_traits(config, code), config.arch.network.name
    if traits.first_features and config.sensor.features[0] not in traits.first_features:
        wanted = " or ".join(traits.first_features)
        raise UserError(f"dataset.sensor.features: {name} needs {wanted} as its first feature.")
    if traits.coordinates == config.sensor.coordinates or not (code or name in NETWORKS):
        return config
    return config.changed({"dataset.sensor.coordinates": traits.coordinates})


def build_network(config: Config, code: UserCode | None = None) -> nn.Module:
    """Return the configured network with random weights. `code` is the user's `--network`."""
    name = choose(config.arch.network.name, [*NETWORKS, CUSTOM], "network.name")
    if code and name != CUSTOM:
        raise UserError(f"this model is the built-in '{name}'. Leave out --network.")
    if name == CUSTOM and not code:
        raise UserError(
            "network.name is custom, and rangeseg imports no code that a file names. "
            "Pass --network FILE.py:NAME (in Python, network=...)."
        )
    factory, where = (code.target, str(code)) if code else (NETWORKS[name], f"the network {name}")
    sizes, traits = (config.sensor.channels, len(config.data.classes)), traits_of(factory)
    args, keywords = config.arch.network.args, _keywords(config, traits, where)
    try:
        inspect.signature(factory).bind(*sizes, **keywords, **args)
    except TypeError as error:
        raise UserError(f"network.args do not suit {where}: {error}.") from error
    try:
        network = factory(*sizes, **keywords, **args)
    except Exception as error:
        raise UserError(f"{where}: {describe(error)}") from error
    if not isinstance(network, nn.Module):
        raise UserError(f"{where} must give a torch module, and gave a {type(network).__name__}.")
    if not hasattr(network, "traits"):  # a function has declared them
        vars(network)["traits"] = traits
    if traits_of(network).coordinates and not config.sensor.coordinates:
        raise UserError(f"{where} needs coordinates. Declare them in the traits of what it names.")
    return channels_last(network)


def _keywords(config: Config, traits: Traits, where: str) -> dict[str, Any]:
    """Return the values of the keys that a network has declared."""
    arch = config.arch
    offered = dict(arch.network) | {"sensor": config.sensor}
    offered |= {"column_stride": arch.column_stride, "aux_heads": arch.trains_aux_heads}
    return {key: offered[choose(key, offered, f"{where}: traits.keys")] for key in traits.keys}


def channels_last(network: nn.Module) -> nn.Module:
    """Lay the kernels out channels-last, if the network may be optimised."""
    for parameter in network.parameters() if traits_of(network).optimise else ():
        if parameter.dim() == 4:
            parameter.data = parameter.data.to(memory_format=torch.channels_last)
    return network


def set_wrapping(network: nn.Module, wraps: bool) -> None:
    """Tell the network's layers whether the first and the last column are neighbours."""
    for module in network.modules():
        if isinstance(module, Conv | Pool):
            module.wraps = wraps


def deployed(network: nn.Module, wraps: bool, dtype: torch.dtype = torch.float32) -> nn.Module:
    """Return a frozen copy for prediction. If it may be, it is folded and cast to `dtype`."""
    copy = deepcopy(network).eval().requires_grad_(False)
    set_wrapping(copy, wraps)
    if not traits_of(copy).optimise:
        return copy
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
