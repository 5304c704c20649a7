"""`fid`: FIDNet (Zhao, Bai and Huang 2021, arXiv:2109.03787), as CENet trains it.

It has the stages of `resnet.py`, but its stem and its head look at one pixel at a time.
"""

from collections.abc import Sequence

from torch import Tensor, nn

from rangeseg.modules.networks.layers import ACTIVATIONS, ConvNormAct
from rangeseg.modules.networks.resnet import JoinedStages, residual_stage


class FIDNet(JoinedStages):
    """A stem and a head of 1 x 1 convolutions, with four residual stages between them."""

    def __init__(
        self,
        in_channels: int,
        classes: int,
        channels: int,
        blocks: Sequence[int],
        activation: str,
        head_channels: int,
        aux_heads: bool,
    ) -> None:
        super().__init__()
        width = channels
        act = ACTIVATIONS[activation]

        self.conv1 = ConvNormAct(in_channels, width // 2, 1, act, first=True)
        self.conv2 = ConvNormAct(width // 2, width, 1, act)
        self.conv3 = ConvNormAct(width, 2 * width, 1, act)
        self.conv4 = ConvNormAct(2 * width, 4 * width, 1, act)

        self.layer1 = residual_stage(4 * width, width, blocks[0], act, stride=1)
        self.layer2 = residual_stage(width, width, blocks[1], act, stride=2)
        self.layer3 = residual_stage(width, width, blocks[2], act, stride=2)
        self.layer4 = residual_stage(width, width, blocks[3], act, stride=2)

        head_width = head_channels or 4 * width
        self.conv_1 = ConvNormAct(8 * width, head_width, 1, act)
        self.conv_2 = ConvNormAct(head_width, width, 1, act)
        self.semantic_output = nn.Conv2d(width, classes, 1)
        self.add_aux_heads([width] * 3 if aux_heads else [], classes)

    def forward(self, image: Tensor) -> list[Tensor]:
        """Return the logits (B, classes, H, W) of (B, channels, H, W), and any auxiliary ones."""
        stem = self.conv4(self.conv3(self.conv2(self.conv1(image))))
        stage1 = self.layer1(stem)  # H x W
        stage2 = self.layer2(stage1)  # H/2 x W/2
        stage3 = self.layer3(stage2)  # H/4 x W/4
        stage4 = self.layer4(stage3)  # H/8 x W/8
        return self.classify(stem, stage1, stage2, stage3, stage4)
