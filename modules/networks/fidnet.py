"""`fid`: FIDNet (Zhao, Bai and Huang 2021, arXiv:2109.03787), as CENet trains it.

It has the stages of `resnet.py`, but its stem and its head look at one pixel at a time.
"""

from torch import Tensor, nn

from rangeseg.config.arch import Network
from rangeseg.modules.networks.layers import (
    ACTIVATIONS,
    ConvNormAct,
)
from rangeseg.modules.networks.resize import upsample_and_join
from rangeseg.modules.networks.resnet import residual_stage


class FIDNet(nn.Module):
    """A stem and a head of 1 x 1 convolutions, with four residual stages between them."""

    def __init__(self, config: Network, in_channels: int, classes: int) -> None:
        super().__init__()
        width = config.channels
        act = ACTIVATIONS[config.activation]

        self.conv1 = ConvNormAct(in_channels, width // 2, 1, act, first=True)
        self.conv2 = ConvNormAct(width // 2, width, 1, act)
        self.conv3 = ConvNormAct(width, 2 * width, 1, act)
        self.conv4 = ConvNormAct(2 * width, 4 * width, 1, act)

        self.layer1 = residual_stage(4 * width, width, config.blocks[0], act, stride=1)
        self.layer2 = residual_stage(width, width, config.blocks[1], act, stride=2)
        self.layer3 = residual_stage(width, width, config.blocks[2], act, stride=2)
        self.layer4 = residual_stage(width, width, config.blocks[3], act, stride=2)

        head_width = config.head_channels or 4 * width
        self.conv_1 = ConvNormAct(8 * width, head_width, 1, act)
        self.conv_2 = ConvNormAct(head_width, width, 1, act)
        self.semantic_output = nn.Conv2d(width, classes, 1)
        self.has_aux_heads = config.aux_heads
        if self.has_aux_heads:
            self.aux_head1 = nn.Conv2d(width, classes, 1)
            self.aux_head2 = nn.Conv2d(width, classes, 1)
            self.aux_head3 = nn.Conv2d(width, classes, 1)

    def forward(self, image: Tensor) -> list[Tensor]:
        """(B, in_channels, H, W) -> the main logits (B, classes, H, W), then the auxiliary ones."""
        stem = self.conv4(self.conv3(self.conv2(self.conv1(image))))
        stage1 = self.layer1(stem)  # H x W
        stage2 = self.layer2(stage1)  # H/2 x W/2
        stage3 = self.layer3(stage2)  # H/4 x W/4
        stage4 = self.layer4(stage3)  # H/8 x W/8

        mixed = self.conv_1(upsample_and_join([stem, stage1, stage2, stage3, stage4]))
        logits = self.semantic_output(self.conv_2(mixed))
        if not self.has_aux_heads:
            return [logits]
        return [logits, self.aux_head1(stage2), self.aux_head2(stage3), self.aux_head3(stage4)]
