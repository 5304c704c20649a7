"""Spherical projection. Training, prediction and the exported graph all run this code."""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from rangeseg.common.exporting import least
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.cloud import Cloud, norm
from rangeseg.dataset.features import Pixels
from rangeseg.dataset.rows import rows_by_angle

# The range of an empty pixel: beyond any return, yet its square is finite.
FAR = 1e15


@dataclass(frozen=True)
class RangeImage(Pixels):
    """A scan's pixels, with the way back to its N points."""

    winner: Tensor  # (H, W): the index of the pixel's point, N where empty
    pixel: Tensor  # (N,): row * W + column; H * W for a point that is in no pixel
    distance: Tensor  # (N,)
    points: Tensor  # (3, N): x, y, z

    @property
    def placed(self) -> Tensor:
        """(N,): the returns inside the horizontal field of view."""
        return self.pixel < self.occupied.numel()

    def paint(self, values: Tensor, empty: int) -> Tensor:
        """Per point (N,) -> per pixel (H, W)."""
        return (
            F.pad(values, (0, 1), value=empty)
            .index_select(0, self.winner.flatten())
            .view_as(self.winner)
        )

    def read(self, values: Tensor, unplaced: int) -> Tensor:
        """Per pixel (H, W) -> per point (N,)."""
        return F.pad(values.flatten(), (0, 1), value=unplaced).index_select(0, self.pixel)

    def narrowed(self, count: int) -> tuple["RangeImage", Tensor]:
        """The image with the nearest of each `count` columns, and that pixel's column (H, w).

        Of the values, it has only the range.
        """
        width = self.occupied.shape[1]
        groups = -(-width // count)
        padded = F.pad(self.range, (0, groups * count - width), value=FAR)
        ranges, place = least(padded.unflatten(1, (groups, count)), 2)
        columns = place + count * torch.arange(groups, device=place.device)
        # In floats, which are exact here, and which a graph divides much faster.
        pixel = self.pixel.float()
        if width % count:
            pixel = pixel + (pixel / width).floor() * (groups * count - width)
        narrow = replace(
            self,
            values=ranges[None],
            occupied=ranges < FAR,
            winner=self.winner.gather(1, columns),
            pixel=(pixel / count).long(),
        )
        return narrow, columns


def azimuth(x: Tensor, y: Tensor) -> Tensor:
    """atan2(y, x), spelt out because ONNX's is wrong on the axes. Both zeros count as positive."""
    angle = torch.atan(y.abs() / x.abs().clamp(min=1e-30))
    # sign(sign(v) + 0.5) is -1 below zero and 1 otherwise, several times faster than a `where`.
    side_x, side_y = ((v.sign() + 0.5).sign() for v in (x, y))
    return (angle * side_x + (1 - side_x) * (math.pi / 2)) * side_y


def pixels_of(cloud: Cloud, distance: Tensor, sensor: Sensor) -> Tensor:
    """(N,), as in `RangeImage.pixel`."""
    height, width = sensor.img_prop.height, sensor.img_prop.width
    left, span = math.radians(sensor.fov_left), math.radians(sensor.span)
    valid = cloud.valid
    turned = left - azimuth(cloud.points[0], cloud.points[1])
    if (sensor.fov_left, sensor.fov_right) != (180, -180):
        turned = turned - (turned / math.tau).floor() * math.tau
        if not sensor.full_circle:
            valid = valid & (turned <= span)
    column = (turned * (width / span)).floor().clamp(0, width - 1)
    row = cloud.rows
    if row is None:
        row = rows_by_angle(cloud.points[2], distance, sensor)
    pixel = row * width + column
    return torch.maximum(pixel, (~valid).float() * (height * width)).long()


def nearest_in_pixels(pixel: Tensor, distance: Tensor, pixels: int) -> tuple[Tensor, Tensor]:
    """Of points (N,), each pixel's least range and its point (pixels,); `FAR` and N where empty.

    Of equally near points, the first wins.
    """
    count = distance.shape[0]
    slots = pixels + 1  # the last collects the points that are in no pixel
    nearest = distance.new_full((slots,), FAR).scatter_reduce(0, pixel, distance, "amin")
    # Indices as floats, which are exact here and much faster to work on than masks.
    hidden = (distance - nearest.index_select(0, pixel)).sign()
    claims = torch.arange(count, dtype=distance.dtype, device=pixel.device) + hidden * count
    winner = distance.new_full((slots,), count).scatter_reduce(0, pixel, claims, "amin")
    nearest, winner = (values.split([pixels, 1])[0] for values in (nearest, winner))
    return nearest, winner.long()


def project(cloud: Cloud, sensor: Sensor) -> RangeImage:
    """The nearest point wins a pixel."""
    shape = (sensor.img_prop.height, sensor.img_prop.width)
    distance = norm(cloud.points).clamp(max=FAR)
    pixel = pixels_of(cloud, distance, sensor)
    nearest, winner = nearest_in_pixels(pixel, distance, shape[0] * shape[1])
    occupied = winner < distance.shape[0]

    # The zero point at index N serves the empty pixels.
    rows = (cloud.points[i] for i in range(len(cloud.points)))
    gathered = [F.pad(values, (0, 1)).index_select(0, winner) for values in rows]
    values = torch.stack([nearest, *gathered])
    return RangeImage(
        values=values.view(-1, *shape),
        occupied=occupied.view(shape),
        sensor=sensor,
        winner=winner.view(shape),
        pixel=pixel,
        distance=distance,
        points=cloud.points[:3],
    )


def split_columns(image: Tensor, count: int) -> Tensor:
    """Deal the columns out to `count` images. (..., W * count) -> (count, ..., W)."""
    return image.unflatten(-1, (-1, count)).movedim(-1, 0)


def merge_columns(images: Tensor) -> Tensor:
    """The inverse of `split_columns`."""
    return images.movedim(0, -1).flatten(-2)
