"""Calls any network as its traits ask, and checks all that it returns.

A network returns logits (B, classes, H, W), or a list in which those of auxiliary heads follow at
any size, or a mapping with `logits` and optionally `aux` and named `losses`.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rangeseg.common.errors import UserError
from rangeseg.dataset.classes import NO_CLASS
from rangeseg.modules.networks.layers import upsample
from rangeseg.modules.networks.traits import Traits

ON_OTHER_OUTPUTS = "Compute the loss of any other output in the network, and return it in `losses`."


class Outputs(NamedTuple):
    """What a network has returned."""

    heads: list[Tensor]  # logits: the main head's (B, C, H, W), then any auxiliary ones
    losses: dict[str, Tensor]  # scalars, by name


class CheckedNetwork(nn.Module):
    """A network that gives `Outputs` for so many `classes`. Without `aux`, it has one head."""

    def __init__(
        self, network: Callable[..., Any], traits: Traits, classes: int, aux: bool
    ) -> None:
        super().__init__()
        self.call, self.traits, self.classes, self.aux = network, traits, classes, aux

    def forward(self, images: Tensor, targets: Tensor | None = None) -> Outputs:
        """Run the network on (B, channels, H, W). `targets` (B, H, W) are given in training."""
        if self.traits.input_size and tuple(self.traits.input_size) != images.shape[2:]:
            return self._in_windows(images, targets, *self.traits.input_size)
        return self._at_once(images, targets)

    def _at_once(self, images: Tensor, targets: Tensor | None) -> Outputs:
        layout = torch.channels_last if self.traits.optimise else torch.contiguous_format
        extras = {"targets": targets} if self.traits.targets and targets is not None else {}
        result = self.call(images.contiguous(memory_format=layout), **extras)
        if isinstance(result, Mapping):
            if "logits" not in result or result.keys() - {"logits", "aux", "losses"}:
                raise UserError(
                    f"the network gave the keys {list(result)}, and they must be `logits` and "
                    f"optionally `aux` and `losses`. {ON_OTHER_OUTPUTS}"
                )
            heads, losses = [result["logits"], *_listed(result.get("aux"))], result.get("losses")
        else:
            heads, losses = _listed(result) or [result], None
        heads = heads if self.aux else heads[:1]
        self._check_heads(heads, len(images), (images if targets is None else targets).shape[-2:])
        return Outputs(heads, {} if losses is None or targets is None else _scalars(losses))

    def _check_heads(self, heads: list[Any], batch: int, size: Sequence[int]) -> None:
        wanted = (batch, self.classes, *size)
        if _shape_of(heads[0]) != wanted:
            raise UserError(
                f"the network gave logits of shape {_shape_of(heads[0])}, not {wanted}."
            )
        for head in heads[1:]:
            if not (isinstance(head, Tensor) and head.dim() == 4 and head.shape[:2] == wanted[:2]):
                raise UserError(
                    f"the network gave a further output of shape {_shape_of(head)}. An auxiliary "
                    f"head has the logits ({batch}, {self.classes}, h, w). {ON_OTHER_OUTPUTS}"
                )

    def _in_windows(
        self, images: Tensor, targets: Tensor | None, height: int, width: int
    ) -> Outputs:
        """Run the network on windows of that size, and average their logits where they overlap."""
        size = images.shape[2:]
        padding = (0, max(0, width - size[1]), 0, max(0, height - size[0]))
        # Prediction gives each pixel two views, since a window sees least round its edges.
        overlap = 2 if targets is None else 1
        corners = list(product(_starts(size[0], height, overlap), _starts(size[1], width, overlap)))

        def cut(values: Tensor, empty: int) -> Tensor:
            padded = F.pad(values, padding, value=empty)
            return torch.cat([padded[..., y : y + height, x : x + width] for y, x in corners])

        def summed(windows: Tensor) -> Tensor:
            parts = zip(windows.chunk(len(corners)), corners, strict=True)
            placed = [
                F.pad(p, (x, size[1] - width - x, y, size[0] - height - y)) for p, (y, x) in parts
            ]
            return sum(placed[1:], placed[0])

        heads, losses = self._at_once(
            cut(images, 0), None if targets is None else cut(targets, NO_CLASS)
        )
        views = summed(images.new_ones(len(corners), 1, height, width))
        return Outputs([summed(upsample(head, (height, width))) / views for head in heads], losses)


def _starts(length: int, window: int, overlap: int) -> list[int]:
    """Return where the windows begin that cover `length`, each place about `overlap` times."""
    return [*range(0, length - window, max(1, window // overlap)), max(0, length - window)]


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _shape_of(value: Any) -> object:
    return tuple(value.shape) if isinstance(value, Tensor) else f"none (a {type(value).__name__})"


def _scalars(losses: Any) -> dict[str, Tensor]:
    """Return a network's `losses` as scalars in fp32, and refuse what could not be trained."""
    if not isinstance(losses, Mapping):
        raise UserError("the network's `losses` must map names to scalars, as in {'offset': loss}.")
    for name, loss in losses.items():
        if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
            raise UserError(
                f"the network's loss '{name}' must be a tensor of one value that has a gradient; "
                f"its shape is {_shape_of(loss)}. For a zero, return 0 * logits.sum()."
            )
    return {str(name): loss.reshape(()).float() for name, loss in losses.items()}
