"""From a wide image to a narrow one and back, in a way that keeps poles and the edges of things.

Both ways go by the image's first feature, which must grow with the range and be 0 where empty.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from rangeseg.common.exportable import exporting, least, look_up, sums_of_columns

# As a value of that feature, further than any point.
EMPTY = 1e6


class ColumnGroups:
    """Each `count` columns of an image (B, channels, H, W) as one of a narrow image's w."""

    def __init__(self, image: Tensor, count: int) -> None:
        self.width = image.shape[3]
        if self.width % count:
            image = F.pad(image, (0, -self.width % count))
        self.image, self.count = image, count
        first = image[:, 0].unflatten(2, (-1, count)).contiguous()  # (B, H, w, count)
        self.occupied = first.sign().abs()
        self.ranges = first + (1 - self.occupied) * EMPTY
        self.least_range, self.nearest_place = least(self.ranges, 3)

    def nearest(self) -> Tensor:
        """(B, channels, H, w): each group's nearest pixel. A pole stays whole, however thin."""
        batch, channels, height, width = self.image.shape
        if exporting():  # where the channels come first in memory
            starts = torch.arange(0, self.image.numel(), self.count).view(
                batch, channels, height, -1
            )
            return look_up(self.image, starts + self.nearest_place[:, None])
        starts = torch.arange(0, batch * height * width, self.count, device=self.image.device)
        pixels = self.image.permute(0, 2, 3, 1).reshape(-1, channels)
        chosen = pixels.index_select(0, starts + self.nearest_place.flatten())
        return chosen.view(batch, height, -1, channels).permute(0, 3, 1, 2)

    def mean(self) -> Tensor:
        """(B, channels, H, w): over each group's points. It averages the sensor's noise away."""
        if exporting():
            points = sums_of_columns(self.occupied.flatten(2), self.count)[:, None]
            return sums_of_columns(self.image, self.count) / points.clamp(min=1)
        first, *others = self.image.permute(0, 2, 3, 1).unflatten(2, (-1, self.count)).unbind(3)
        points = self.occupied.sum(3, keepdim=True).clamp(min=1)
        return (sum(others, first) / points).permute(0, 3, 1, 2)

    def sources(self) -> Tensor:
        """(B, H, W): for each pixel, the group that answers for it, counted through the batch.

        That is its own or one beside it, whichever is closest to it in range. So the wall behind a
        pole does not get the pole's class.
        """
        batch, height, groups = self.least_range.shape
        padded = F.pad(self.least_range, (1, 1), value=-EMPTY)[..., None]
        left, own, right = ((padded[:, :, i : i + groups] - self.ranges).abs() for i in range(3))
        to_right = (right < own.minimum(left)).long()
        to_left = (left < own).long() * (1 - to_right)
        group = torch.arange(batch * height * groups, device=own.device).view(batch, height, -1, 1)
        return (group + to_right - to_left).flatten(2)[..., : self.width]

    def widened(self, maps: Tensor) -> Tensor:
        """(B, C, H, w) -> (B, C, H, W)."""
        batch, channels, height, _ = maps.shape
        by_group = maps.permute(0, 2, 3, 1).reshape(-1, channels)
        wide = by_group.index_select(0, self.sources().flatten())
        return wide.view(batch, height, self.width, channels).permute(0, 3, 1, 2)
