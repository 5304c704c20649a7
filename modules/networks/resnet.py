"""`res`: CENet (Cheng, Han and Xiao 2022, arXiv:2207.12691).

A ResNet-34 of constant width encodes the range image. There is no decoder with weights of its own:
each stage's output is upsampled to the full size, and a small head classifies them all together.
"""

from collections.abc import Sequence

from torch import Tensor, nn

from rangeseg.modules.networks.layers import (
    ACTIVATIONS,
    Activation,
    Conv,
    ConvNormAct,
    fold_norm,
    upsample_and_join,
)
from rangeseg.modules.networks.traits import Traits


class BasicBlock(nn.Module):
    """Two 3 x 3 convolutions with a shortcut round them (He et al. 2016)."""

    def __init__(self, inputs: int, width: int, act: Activation, stride: int = 1) -> None:
        super().__init__()
        self.conv1 = Conv(inputs, width, 3, stride)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = Conv(width, width, 3)
        self.bn2 = nn.BatchNorm2d(width)
        self.act = act()
        self.downsample: nn.Module = nn.Identity()
        if stride > 1 or inputs != width:
            self.downsample = nn.Sequential(Conv(inputs, width, 1, stride), nn.BatchNorm2d(width))

    def forward(self, x: Tensor) -> Tensor:
        y = self.act(self.bn1(self.conv1(x)))
        y = self.bn2(self.conv2(y))
        y += self.downsample(x)
        return self.act(y)

    def fold(self) -> None:
        """For prediction, merge each batch norm into the convolution before it."""
        fold_norm(self, "conv1", "bn1")
        fold_norm(self, "conv2", "bn2")
        if isinstance(self.downsample, nn.Sequential):
            fold_norm(self.downsample, "0", "1")


def residual_stage(inputs: int, width: int, depth: int, act: Activation, stride: int) -> nn.Module:
    """Return `depth` residual blocks, of which the first has the stride."""
    first = BasicBlock(inputs, width, act, stride)
    others = [BasicBlock(width, width, act) for _ in range(depth - 1)]
    return nn.Sequential(first, *others)


class JoinedStages(nn.Module):
    """CENet's head: it joins the activations of the stem and all stages, and classifies them."""

    traits = Traits(
        keys=("channels", "blocks", "activation", "head_channels", "aux_heads"),
        optimise=True,
    )
    conv_1: nn.Module
    conv_2: nn.Module
    semantic_output: nn.Module
    aux_heads: list[str]

    def add_aux_heads(self, widths: Sequence[int], classes: int) -> None:
        """Give the last three stages, which have these widths, an auxiliary head each."""
        self.aux_heads = [f"aux_head{number}" for number in range(1, len(widths) + 1)]
        for name, width in zip(self.aux_heads, widths, strict=True):
            self.add_module(name, nn.Conv2d(width, classes, 1))

    def classify(self, *stages: Tensor) -> list[Tensor]:
        """Return the logits (B, classes, H, W), and then those of the auxiliary heads."""
        logits = self.semantic_output(self.conv_2(self.conv_1(upsample_and_join(stages))))
        # The paper upsamples before it classifies. Interpolation is linear, so leaving that to the
        # loss gives the same logits from up to 64 times fewer pixels.
        pairs = zip(self.aux_heads, stages[2:], strict=False)
        return [logits, *(getattr(self, name)(stage) for name, stage in pairs)]


class ResNet(JoinedStages):
    """A stem, four residual stages and the head. The attributes have CENet's names."""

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

        self.conv1 = ConvNormAct(in_channels, width // 2, 3, act, first=True)
        self.conv2 = ConvNormAct(width // 2, width, 3, act)
        self.conv3 = ConvNormAct(width, width, 3, act)

        self.layer1 = residual_stage(width, width, blocks[0], act, stride=1)
        self.layer2 = residual_stage(width, width, blocks[1], act, stride=2)
        self.layer3 = residual_stage(width, width, blocks[2], act, stride=2)
        self.layer4 = residual_stage(width, width, blocks[3], act, stride=2)

        head_width = head_channels or 2 * width
        self.conv_1 = ConvNormAct(5 * width, head_width, 3, act)
        self.conv_2 = ConvNormAct(head_width, width, 3, act)
        self.semantic_output = nn.Conv2d(width, classes, 1)
        self.add_aux_heads([width] * 3 if aux_heads else [], classes)

    def forward(self, image: Tensor) -> list[Tensor]:
        """Return the logits (B, classes, H, W) of (B, channels, H, W), and any auxiliary ones."""
        stem = self.conv3(self.conv2(self.conv1(image)))
        stage1 = self.layer1(stem)  # H x W
        stage2 = self.layer2(stage1)  # H/2 x W/2
        stage3 = self.layer3(stage2)  # H/4 x W/4
        stage4 = self.layer4(stage3)  # H/8 x W/8
        return self.classify(stem, stage1, stage2, stage3, stage4)
