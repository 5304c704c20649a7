"""Starting from the weights of another model."""

from pathlib import Path

import torch
from torch import Tensor, nn

from rangeseg.common.errors import UserError
from rangeseg.config.load import Config, Overrides, sets
from rangeseg.config.migrate import UNETS
from rangeseg.dataset.classes import ClassMap, matched_classes, matched_names
from rangeseg.modules.checkpoint.saved_model import STARTER_PATH, SavedModel, open_checkpoint
from rangeseg.modules.networks import CUSTOM, suited_to_network
from rangeseg.modules.networks.layers import InputConv
from rangeseg.modules.networks.traits import traits_of

HEADS = ("semantic_output.", "aux_head")


def _parts(keys: list[str]) -> str:
    return ", ".join(dict.fromkeys(key.split(".")[0] for key in keys))


def first_weights(named: str | Path | None, config: Config) -> tuple[SavedModel | None, list[str]]:
    """Return the model that -p has `named`, or else that of `train.pretrained`, and any note."""
    if named:
        return None if str(named).lower() == "none" else open_checkpoint(named), []
    if config.arch.train.pretrained == "none":
        return None, []
    starter = open_checkpoint(STARTER_PATH)
    wanted, stored = config.arch.network, starter.configured().arch.network
    for key in ("name", "channels", "blocks", "activation"):
        if getattr(wanted, key) != getattr(stored, key):
            return None, [f"weights: random, since starter has another network.{key}"]
    return starter, []


def in_form_of(trained: Config, config: Config, overrides: Overrides) -> Config:
    """Return `config` with the voxels, or the lack of them, that a U-Net was `trained` with.

    The blocks go with them, since they count other layers in each form. What the user sets stays.
    """
    wanted, stored = config.arch.network, trained.arch.network
    if {wanted.name, stored.name} != set(UNETS) or sets(overrides, "network.voxel_size"):
        return config
    form = {"network.voxel_size": stored.voxel_size, "network.blocks": list(stored.blocks)}
    form = {key: value for key, value in form.items() if not sets(overrides, key)}
    return suited_to_network(config.changed(form))


def check_pretrained(model: SavedModel, config: Config) -> list[str]:
    """Return warnings on settings that do not suit the weights, although their shapes fit."""
    network = config.arch.network
    if model.from_cenet and network.name == "hardnet" and network.activation != "LeakyReLU":
        raise UserError(
            f"CENet's hardnet ignores network.activation, so {model.path} needs LeakyReLU. "
            "Add --set network.activation=LeakyReLU"
        )
    warnings = []
    if model.config and (act := model.config.arch.network.activation) != network.activation:
        warnings.append(f"warning: {model.path} was trained with {act}, not {network.activation}")
    if network.name == CUSTOM and model.features != config.sensor.features:
        features = ", ".join(model.features)
        warnings.append(f"warning: {model.path} was trained on the features {features}")
    return warnings


def _class_names_of(model: SavedModel) -> list[str] | None:
    if model.config is None:
        return None
    names = ClassMap(model.config.data).names
    outputs = len(model.weights.get(f"{HEADS[0]}bias", names))
    return names if outputs == len(names) else None  # else the data file beside it is another's


def _filled(start: Tensor, given: Tensor, matches: dict[int, int], dim: int) -> Tensor:
    """Return `start` with the slices along `dim` that `matches` lists taken from `given`."""
    targets = torch.tensor(list(matches.keys()), dtype=torch.long)
    sources = torch.tensor(list(matches.values()), dtype=torch.long)
    return start.index_copy(dim, targets, given.index_select(dim, sources).to(start.dtype))


def load_pretrained(network: nn.Module, model: SavedModel, config: Config) -> list[str]:
    """Load those of the model's weights that fit into `network`. Return lines on the others.

    The heads' rows are matched by class name, and the first layer's columns by feature name.
    """
    initial, stored = network.state_dict(), model.weights
    classes, stored_classes = ClassMap(config.data).names, _class_names_of(model)
    features, stored_features = config.sensor.features, model.features
    rows = (
        matched_classes(config.data, model.config.data) if model.config and stored_classes else {}
    )
    input_names = traits_of(network).input_names
    stored_inputs = input_names(stored_features)
    columns = matched_names(input_names(features), stored_inputs)
    first_layers = [f"{n}.weight" for n, m in network.named_modules() if isinstance(m, InputConv)]

    loaded: dict[str, Tensor] = {}
    for key in initial.keys() & stored.keys():
        target, source = initial[key], stored[key]
        if key.startswith(HEADS) and stored_classes and target.shape[1:] == source.shape[1:]:
            loaded[key] = _filled(target, source, rows, dim=0)
        elif key in first_layers and source.shape == (
            len(target),
            len(stored_inputs),
            *target.shape[2:],
        ):
            # A new feature starts at 0, so the network begins with the answers that it gave before.
            start = torch.zeros_like(target) if columns else target
            loaded[key] = _filled(start, source, columns, dim=1)
        elif target.shape == source.shape:
            loaded[key] = source
    if 2 * sum(t.numel() for t in loaded.values()) < sum(t.numel() for t in initial.values()):
        raise UserError(
            f"{model.path} fits less than half of this network. "
            "Use its network.name, network.channels and network.blocks."
        )
    network.load_state_dict(loaded, strict=False)

    if model.path == STARTER_PATH:
        return ["weights: from starter, which knows simulated scans; -p none starts at random"]
    notes = [f"weights: {len(loaded)} of {len(initial)} tensors from {model.path}"]
    if missing := [key for key in initial if key not in loaded]:
        notes.append(f"not loaded, so starting at random: {_parts(missing)}")
    if unused := [key for key in stored if key not in initial]:
        notes.append(f"not used from that file: {_parts(unused)}")
    if stored_classes is None:
        notes.append("warning: that file does not say its classes or activation; they must match")
    elif new := [name for index, name in enumerate(classes) if index not in rows]:
        notes.append(f"classes not in that model, so starting at random: {', '.join(new)}")
    if first_layers and (new := [name for name in features if name not in stored_features]):
        notes.append(f"features that are new to that model: {', '.join(new)}")
    if first_layers and (lost := [name for name in stored_features if name not in features]):
        notes.append(f"warning: that model also had the features {', '.join(lost)}")
    return notes
