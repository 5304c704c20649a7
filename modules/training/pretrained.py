"""Starting from the weights of another model."""

import torch
from torch import Tensor, nn

from rangeseg.common.errors import UserError
from rangeseg.dataset.classes import ClassMap
from rangeseg.modules.checkpoint import Model

HEADS = ("semantic_output.", "aux_head")


def _parts(keys: list[str]) -> str:
    return ", ".join(dict.fromkeys(key.split(".")[0] for key in keys))


def load_pretrained(network: nn.Module, model: Model, classes: ClassMap) -> list[str]:
    """Load what fits, and the heads' rows by class name. Returns lines on what was left."""
    own, theirs = network.state_dict(), model.weights
    names = ClassMap(model.config.data).names if model.config else None
    if names and len(theirs.get(f"{HEADS[0]}bias", names)) != len(names):
        names = None  # the data file beside it belongs to another model
    known = {name.lower(): row for row, name in enumerate(names or [])}
    rows = {c: known[n.lower()] for c, n in enumerate(classes.names) if n.lower() in known}
    loaded: dict[str, Tensor] = {}
    for key in own.keys() & theirs.keys():
        mine, given = own[key], theirs[key]
        if key.startswith(HEADS) and names and mine.shape[1:] == given.shape[1:]:
            loaded[key] = mine.clone()
            loaded[key][list(rows)] = given[torch.tensor([*rows.values()]).long()].to(mine.dtype)
        elif mine.shape == given.shape:
            loaded[key] = given
    if 2 * sum(t.numel() for t in loaded.values()) < sum(t.numel() for t in own.values()):
        raise UserError(
            f"{model.path} fits less than half of this network. "
            "Use its train.pipeline, train.channels and train.blocks."
        )
    network.load_state_dict(loaded, strict=False)

    notes = [f"weights: {len(loaded)} of {len(own)} tensors from {model.path}"]
    if missing := [key for key in own if key not in loaded]:
        notes.append(f"not loaded, so starting at random: {_parts(missing)}")
    if unused := [key for key in theirs if key not in own]:
        notes.append(f"not used from that file: {_parts(unused)}")
    if names is None:
        notes.append("warning: that file does not say its classes or activation; they must match")
    elif new := [name for c, name in enumerate(classes.names) if c not in rows]:
        notes.append(f"classes not in that model, so starting at random: {', '.join(new)}")
    return notes
