"""`hardnet`: HarDNet (Chao et al. 2019, arXiv:1909.00948) as the encoder of CENet."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from rangeseg.modules.networks.layers import ACTIVATIONS, Activation, ConvNormAct, Pool
from rangeseg.modules.networks.resnet import JoinedStages

LAYERS_IN_BLOCK = 8
# A layer with one more input is this many times wider.
GROWTH_FACTOR = 1.6
# The entries of `base` whose output the head reads: the stem, three blocks and the last layer.
TAPS = (2, 3, 6, 9, 13)

# CENet's checkpoints of this network call the batch norms `norm`.
conv_norm_act = partial(ConvNormAct, norm_name="norm")


def links_of(layer: int) -> list[int]:
    """Return the layers that a layer k reads: k - p for each power of two p that divides k."""
    powers = [2**exponent for exponent in range(layer.bit_length())]
    return [layer - power for power in powers if layer % power == 0]


class HarmonicBlock(nn.Module):
    """A dense block with few links. Its output joins the odd layers and the last one."""

    def __init__(self, inputs: int, growth: float, act: Activation) -> None:
        super().__init__()
        self.links = [links_of(layer) for layer in range(1, LAYERS_IN_BLOCK + 1)]
        self.layers = nn.ModuleList()
        widths = [inputs]
        for links in self.links:
            wanted = growth * GROWTH_FACTOR ** (len(links) - 1)
            width = max(2, 2 * (int(wanted + 1) // 2))  # the nearest even number
            self.layers.append(conv_norm_act(sum(widths[i] for i in links), width, 3, act))
            widths.append(width)
        self.width = sum(widths[1::2]) + widths[-1]

    def forward(self, x: Tensor) -> Tensor:
        outputs = [x]
        for layer, links in zip(self.layers, self.links, strict=True):
            linked = [outputs[i] for i in links]
            outputs.append(layer(torch.cat(linked, 1) if len(linked) > 1 else linked[0]))
        return torch.cat([*outputs[1::2], outputs[-1]], 1)


class HarDNet(JoinedStages):
    """A stem, four harmonic blocks with pooling between them, and the head of `resnet.py`."""

    traits = replace(
        JoinedStages.traits, keys=("channels", "activation", "head_channels", "aux_heads")
    )

    def __init__(
        self,
        in_channels: int,
        classes: int,
        channels: int,
        activation: str,
        head_channels: int,
        aux_heads: bool,
    ) -> None:
        super().__init__()
        width = channels
        act = ACTIVATIONS[activation]

        self.base = nn.ModuleList()
        self.base.append(conv_norm_act(in_channels, width // 2, 3, act, first=True))
        self.base.append(conv_norm_act(width // 2, width, 3, act))
        self.base.append(conv_norm_act(width, width, 3, act))
        for stage in range(4):
            if stage > 0:
                self.base.append(Pool())
            block = HarmonicBlock(width, width / 8, act)
            self.base.append(block)
            self.base.append(conv_norm_act(block.width, width, 1, act))

        head_width = head_channels or 2 * width
        self.conv_1 = conv_norm_act(2 * width + 3 * block.width, head_width, 3, act)
        self.conv_2 = conv_norm_act(head_width, width, 3, act)
        self.semantic_output = nn.Conv2d(width, classes, 1)
        self.add_aux_heads([block.width, block.width, width] if aux_heads else [], classes)

    def forward(self, image: Tensor) -> list[Tensor]:
        """Return the logits (B, classes, H, W) of (B, channels, H, W), and any auxiliary ones."""
        x = image
        tapped = []
        for index, layer in enumerate(self.base):
            x = layer(x)
            if index in TAPS:
                tapped.append(x)
        return self.classify(*tapped)
