"""From a wide image to a narrow one and back, in a way that keeps poles and the edges of things.

Both ways go by the image's first feature, which must grow with the range and be 0 where empty.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

# As a value of that feature, further than any point.
EMPTY = 1e6


class ColumnGroups:
    """Each `count` columns of an image (B, channels, H, W) as one of a narrow image's w."""

    def __init__(self, image: Tensor, count: int) -> None:
        self.width = image.shape[3]
        if self.width % count:
            image = F.pad(image, (0, -self.width % count))
        self.pixels = image.permute(0, 2, 3, 1).unflatten(2, (-1, count))  # (B, H, w, count, ch)
        first = self.pixels[..., 0].contiguous()
        self.occupied = first.sign().abs()
        self.ranges = first + (1 - self.occupied) * EMPTY  # (B, H, w, count)
        self.least_range, self.nearest_place = self.ranges.min(3)

    def nearest(self) -> Tensor:
        """(B, channels, H, w): each group's nearest pixel. A pole stays whole, however thin."""
        batch, height, groups, count, channels = self.pixels.shape
        starts = count * torch.arange(batch * height * groups, device=self.pixels.device)
        chosen = self.pixels.reshape(-1, channels).index_select(
            0, starts + self.nearest_place.flatten()
        )
        return chosen.view(batch, height, groups, channels).permute(0, 3, 1, 2)

    def mean(self) -> Tensor:
        """(B, channels, H, w): over each group's points. It averages the sensor's noise away."""
        total = sum(self.pixels.unbind(3)[1:], self.pixels[:, :, :, 0])
        points = self.occupied.sum(3, keepdim=True).clamp(min=1)
        return (total / points).permute(0, 3, 1, 2)

    def widened(self, maps: Tensor) -> Tensor:
        """(B, C, H, w) -> (B, C, H, W).

        A pixel takes the values of its own group or of one beside it, whichever is closest to it in
        range. So the wall behind a pole does not get the pole's class.
        """
        batch, channels, height, groups = maps.shape
        padded = F.pad(self.least_range, (1, 1), value=-EMPTY)[..., None]
        left, own, right = ((padded[:, :, i : i + groups] - self.ranges).abs() for i in range(3))
        to_right = (right < own.minimum(left)).long()
        to_left = (left < own).long() * (1 - to_right)
        group = torch.arange(batch * height * groups, device=maps.device).view(batch, height, -1, 1)
        source = (group + to_right - to_left).flatten(2)[..., : self.width]

        by_group = maps.permute(0, 2, 3, 1).reshape(-1, channels)
        wide = by_group.index_select(0, source.flatten())
        return wide.view(batch, height, self.width, channels).permute(0, 3, 1, 2)
