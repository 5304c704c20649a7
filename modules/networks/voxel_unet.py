"""`voxel_unet`: one U-Net on the range image, and one on voxels beside it.

A car fills a third of the image's width nearby, and a few pixels far away. A network on the image
must learn each of those sizes by itself, and takes a near car for a lorry. In voxels the car has
one shape at any range. The image, for its part, shows kerbs and the texture of the ground.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from rangeseg.common.device import constant
from rangeseg.common.errors import UserError
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.image.surroundings import softened
from rangeseg.modules.networks.columns import ColumnGroups, GroupedNetwork
from rangeseg.modules.networks.layers import (
    ACTIVATIONS,
    Conv,
    ConvNormAct,
    fold_norm,
    without_autocast,
)
from rangeseg.modules.networks.octree import Level, octree
from rangeseg.modules.networks.unet import UNet, doubled, stage
from rangeseg.modules.networks.voxel_layers import VoxelStages

# A voxel's height over its width. Heights tell objects apart best.
FLATNESS = 0.65
# An intensity counts in proportion up to this share of the usual one, and by its logarithm beyond.
FINE_INTENSITY = 0.1
# The features whose mean in each group the stem gets too. Single points measure them with noise.
AVERAGED = ("intensity", "roughness")
# The octree's room in a street, for counting the work of a step without any scan.
USUAL_ROOM = (0.002, 0.015, 0.05, 0.12, 0.26, 0.46)
# How many standard deviations its room lies above the mean need. The planes and lines cost little.
SPARE_DEVIATIONS = (4, 4, 2.5, 2.5, 2.5, 2.5)
# A graph of fixed shapes has this many times the room that its sample or a usual street needs.
STATIC_SPARE = 3


def _as_rows(x: Tensor) -> Tensor:
    """Return activations (B, C, H, w) as (B * H * w, C). That is no copy, in channels-last."""
    return x.permute(0, 2, 3, 1).flatten(0, 2)


def stem_inputs(features: Sequence[str]) -> list[str]:
    """Name the channels that the first layer reads, given the sensor's `features`."""
    means = [f"mean of {features[index]}" for index in _averaged(features)]
    return [*features, *means, "is occupied"]


def _averaged(features: Sequence[str]) -> tuple[int, ...]:
    return (0, *(index for index, name in enumerate(features) if name in AVERAGED))


class VoxelUNet(GroupedNetwork):
    """A stem, the two U-Nets that both read it, and a head on the sum of their results."""

    traits = replace(
        UNet.traits,
        coordinates=True,
        keys=(*UNet.traits.keys, "voxel_size", "sensor"),
        input_names=stem_inputs,
    )
    trains_on_groups = True
    left_out: Tensor

    def __init__(
        self,
        in_channels: int,
        classes: int,
        channels: int,
        blocks: Sequence[int],
        activation: str,
        column_stride: int,
        aux_heads: bool,
        voxel_size: float,
        sensor: Sensor,
    ) -> None:
        super().__init__()
        if not voxel_size:
            raise UserError("network.voxel_size is missing. Set it, as to 0.45 m.")
        width, act = channels, ACTIVATIONS[activation]
        self.stride, self.sensor = column_stride, sensor
        self.voxel = (voxel_size, voxel_size, voxel_size * FLATNESS)
        # For training on a GPU, which must not wait to learn how many voxels there are.
        self.room: tuple[float, ...] | None = None
        # How many training points have got no voxel, and how many have. The trainer logs that.
        self.register_buffer("left_out", torch.zeros(2, dtype=torch.long), persistent=False)

        self.averaged = _averaged(sensor.features)
        self.stem = nn.Sequential(
            ConvNormAct(len(stem_inputs(sensor.features)), width, 1, act, first=True),
            ConvNormAct(width, width, 3, act),
        )
        self.stage1 = stage(width, 2 * width, blocks[0], act)
        self.stage2 = stage(2 * width, 3 * width, blocks[1], act)
        self.side2 = nn.Conv2d(3 * width, 2 * width, 1)
        self.merge = ConvNormAct(2 * width, 2 * width, 3, act)
        self.narrow = nn.Conv2d(2 * width, width, 1)

        fine, coarse = blocks[2:]
        widths = (2 * width, 2 * width, 3 * width, 4 * width)
        # A level has twice the voxels of the next, so the finer ones get their convolutions last.
        depths, merges = (fine // 2, 1, coarse, coarse), (0, (fine - 1) // 2, 1)
        self.voxels = VoxelStages(width, widths, depths, merges, act)

        self.of_image = Conv(width, 2 * width, 1)
        self.bn, self.act = nn.BatchNorm2d(2 * width), act()
        self.semantic_output = nn.Conv2d(2 * width, classes, 1)
        self.aux_head = nn.Conv2d(2 * width, classes, 1) if aux_heads else None

    def of_groups(self, groups: ColumnGroups) -> list[Tensor]:
        """Return the logits (B, classes, H, W / stride) of the groups, and any auxiliary ones."""
        nearest, occupied = groups.nearest(), groups.any_occupied()
        stem = self.stem(self._inputs(nearest, groups.mean(), occupied))

        half = self.stage1(stem)
        # OpenVINO convolves in 8 bits only what is not negative.
        half = self.merge(self.act(half + doubled(self.side2(self.stage2(half)), half)))
        in_image = stem + doubled(self.narrow(half), stem)

        levels, _ = self._octree(nearest, occupied, USUAL_ROOM if stem.is_meta else self.room)
        if self.training:
            self.left_out.index_add_(0, levels[0].parents.sign(), occupied.flatten().long())
        with without_autocast(stem):
            in_voxels = self.voxels(_as_rows(stem), levels)

        joined = self.act(_as_rows(self.bn(self.of_image(in_image))) + in_voxels)
        logits = self.semantic_output(joined.unflatten(0, occupied.shape).permute(0, 3, 1, 2))
        # The voxels learn faster, and without a head of its own the image's U-Net would lag.
        return [logits] if self.aux_head is None else [logits, self.aux_head(half)]

    def fold(self) -> None:
        fold_norm(self, "of_image", "bn")
        self.room = None  # prediction must lose no voxel

    def _inputs(self, nearest: Tensor, means: Tensor, occupied: Tensor) -> Tensor:
        """Join the groups' nearest pixels, means and `occupied` (B, H, w) into the stem's input.

        It gets no coordinates, since where a thing stood says little of other places. Of the
        nearest pixel it gets the intensity's logarithm, which tells dark paint from asphalt.
        """
        sensor, rest = self.sensor, [means, occupied[:, None]]
        features = nearest[:, : len(sensor.features)]
        if "intensity" not in sensor.features:
            return torch.cat([features, *rest], 1)
        index = sensor.features.index("intensity")
        usual, spread = sensor.means.get("intensity", 0), sensor.stds.get("intensity", 1)
        intensity = features[:, index] * spread + usual
        level = softened(intensity, FINE_INTENSITY * math.hypot(usual, spread))
        centred = (level + math.log(FINE_INTENSITY)) * occupied
        return torch.cat(
            [features[:, :index], centred[:, None], features[:, index + 1 :], *rest], 1
        )

    def _octree(
        self, nearest: Tensor, occupied: Tensor, room: tuple[float, ...] | None
    ) -> tuple[list[Level], list[int]]:
        per_metre = constant([1 / size for size in self.voxel], nearest)[:, None, None]
        metres = nearest[:, len(self.sensor.features) :]
        xyz = metres.flatten(2).transpose(0, 1) * per_metre
        return octree(xyz, occupied.flatten(1), room, across_finest=self.voxels.across_finest)

    def make_room(self, batches: Iterable[Tensor]) -> None:
        """Fix how many voxels a GPU has room for in training, by batches (B, channels, H, W)."""
        shares = []
        for images in batches:
            groups = ColumnGroups(images, self.stride)
            occupied = groups.any_occupied()
            _, sizes = self._octree(groups.nearest(), occupied, None)
            shares.append([size / occupied.numel() for size in sizes])
        # Logarithms give a small batch, whose need has a long tail, more room than a large one.
        logs = torch.tensor(shares).log()
        room = (logs.mean(0) + torch.tensor(SPARE_DEVIATIONS) * logs.std(0)).exp()
        self.room = tuple(room.clamp(max=1).tolist())

    def fix_shapes(self, images: Tensor) -> None:
        """Give a graph room for far more voxels than a street or these `images` have."""
        groups = ColumnGroups(images, self.stride)
        _, sizes = self._octree(groups.nearest(), occupied := groups.any_occupied(), None)
        needs = map(max, (size / occupied.numel() for size in sizes), USUAL_ROOM)
        self.room = tuple(min(STATIC_SPARE * need, 1) for need in needs)
