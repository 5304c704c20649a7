"""Narrows an image by grouping its columns, and widens the result again, keeping poles and edges.

Both steps go by the image's first feature, which must grow with the range and be 0 where empty.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rangeseg.common.device import constant
from rangeseg.common.exportable import least, mean_in_groups, pick_in_groups
from rangeseg.dataset.image.features import Pixels

# As a value of that feature, further than any point.
EMPTY = 1e6


class ColumnGroups:
    """An image (B, channels, H, W) as w groups of `count` neighbouring columns."""

    def __init__(
        self, image: Tensor, count: int, averaged: Sequence[int] | None = None, tolerance: float = 0
    ) -> None:
        """`averaged` are the channels of `mean`, if that is not to have all of them.

        Ranges within `tolerance` count as equal. A sensor measures in steps, so neighbours often
        have the same range, and the last bit of a runtime's logarithm must not choose among them.
        """
        self.width, self.averaged, self.tolerance = image.shape[3], averaged, tolerance
        if self.width % count:
            image = F.pad(image, (0, -self.width % count))
        self.image, self.count = image, count
        first = image[:, 0].unflatten(2, (-1, count)).contiguous()  # (B, H, w, count)
        self.occupied = first.sign().abs()
        self.ranges = first.add(1 - self.occupied, alpha=EMPTY)
        self.least_range, self.nearest_place = least(self.ranges, 3, tolerance or None)

    def nearest(self) -> Tensor:
        """Return each group's nearest pixel (B, channels, H, w), so that a thin pole survives."""
        return pick_in_groups(self.image, self.nearest_place, self.count)

    def any_occupied(self) -> Tensor:
        """Return 1 for each group (B, H, w) that holds a point, and else 0."""
        return (self.least_range < EMPTY / 2).float()

    def mean(self) -> Tensor:
        """Return the mean (B, channels, H, w) of each group's points, which has less noise."""
        image = self.image
        if self.averaged is not None:
            image = image.index_select(1, constant(self.averaged, self.nearest_place))
        return mean_in_groups(image, self.occupied)

    def of_nearest(self, values: Tensor) -> Tensor:
        """Return the value (B, H, w) that each group's nearest pixel has in (B, H, W)."""
        padded = F.pad(values, (0, -self.width % self.count)) if self.width % self.count else values
        by_group = padded.unflatten(2, (-1, self.count))
        return by_group.gather(3, self.nearest_place[..., None])[..., 0]

    def sources(self) -> Tensor:
        """Return for each pixel (B, H, W) the group whose class it takes, counted over the batch.

        That is its own group or one beside it, whichever is closest to it in range. So the wall
        behind a pole does not get the pole's class.
        """
        batch, height, groups = self.least_range.shape
        padded = F.pad(self.least_range, (1, 1), value=-EMPTY)
        # A runtime is slow along a short last axis. It would undo a `movedim`, but not a transpose
        # between two reshapes.
        ranges = self.ranges.flatten(0, 2).T.unflatten(1, (batch, height, groups))
        left, centre, right = ((padded[..., i : i + groups] - ranges).abs() for i in range(3))
        to_right = (right + self.tolerance < centre.minimum(left)).int()
        steps = to_right - (left + self.tolerance < centre).int() * (1 - to_right)
        group = torch.arange(batch * height * groups, dtype=torch.int32, device=centre.device)
        sources = (steps + group.view(batch, height, groups)).flatten(1).T
        return sources.reshape(batch, height, -1)[..., : self.width].long()

    def widened(self, logits: Tensor) -> Tensor:
        """Spread the groups' logits (B, C, H, w) over the pixels (B, C, H, W)."""
        batch, channels, height, _ = logits.shape
        by_group = logits.permute(0, 2, 3, 1).reshape(-1, channels)
        wide = by_group.index_select(0, self.sources().flatten())
        return wide.view(batch, height, self.width, channels).permute(0, 3, 1, 2)


class GroupsOfPixels(ColumnGroups):
    """The groups of projected pixels, for a network that takes the mean of few channels.

    The others are computed for each group's nearest pixel alone, which saves prediction much time.
    """

    def __init__(
        self, pixels: Pixels, count: int, averaged: Sequence[int], tolerance: float = 0
    ) -> None:
        """`averaged` must begin with the channel 0."""
        names = [pixels.sensor.features[index] for index in averaged]
        image = torch.cat(list(pixels.normalised(names)), -3)
        super().__init__(image.view(-1, *image.shape[-3:]), count, tolerance=tolerance)
        firsts = torch.arange(0, self.width, count, device=image.device)
        columns = (self.nearest_place + firsts).clamp(max=self.width - 1)
        nearest = pixels.at(columns.view(*pixels.occupied.shape[:-1], -1))
        self._nearest = nearest.features.view(len(self.image), -1, *self.nearest_place.shape[1:])

    def nearest(self) -> Tensor:
        return self._nearest


class GroupedNetwork(nn.Module):
    """A network that works on groups of `stride` columns, whose logits prediction can use."""

    stride: int
    # If so, training gets the groups' own logits, and scores each by its nearest pixel's class.
    trains_on_groups = False
    # The channels whose mean it takes in each group, if that is not all of them.
    averaged: tuple[int, ...] | None = None
    tolerance = 0.0  # of its `ColumnGroups`. Training needs none

    def of_groups(self, groups: ColumnGroups) -> list[Tensor]:
        """Return the logits (B, classes, H, W / stride) of the groups, and any auxiliary ones."""
        raise NotImplementedError

    def forward(self, image: Tensor) -> list[Tensor]:
        """Return the logits (B, classes, H, W) of (B, channels, H, W), and any auxiliary ones."""
        groups = ColumnGroups(image, self.stride, self.averaged, self.tolerance)
        logits, *auxiliary = self.of_groups(groups)
        if self.training and self.trains_on_groups:
            return [logits, *auxiliary]
        return [groups.widened(logits), *auxiliary]
