"""Spherical projection. Training, prediction and the exported graph all run this code.

The shapes are given for one scan. For a batch of B scans, (N,) is (B, N) and (H, W) is (B, H, W).
Channels come before that axis, so that `points[0]` is always x.
"""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from rangeseg.common.exportable import least, look_up_by_scan
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.image.cloud import Cloud, norm
from rangeseg.dataset.image.features import FAR, Pixels
from rangeseg.dataset.image.rows import rows_by_angle


@dataclass(frozen=True)
class RangeImage(Pixels):
    """A scan's pixels, with the indices that link them to its N points."""

    winner: Tensor  # (H, W): the index of the pixel's point, N where empty
    pixel: Tensor  # (N,): row * W + column; H * W for a point that is in no pixel
    distance: Tensor  # (N,)
    points: Tensor  # (3, N): x, y, z

    @property
    def placed(self) -> Tensor:
        """The mask (N,) of the returns that lie inside the horizontal field of view."""
        return self.pixel < self.occupied.shape[-2:].numel()

    def pixel_in_batch(self) -> Tensor:
        """Return each point's flat index (N,) among a batch's pixels; arbitrary if unplaced."""
        size = self.occupied.shape[-2:].numel()
        pixel = self.pixel.clamp(max=size - 1)
        if pixel.dim() == 1:
            return pixel
        return pixel + torch.arange(0, self.occupied.numel(), size, device=pixel.device)[:, None]

    def paint(self, values: Tensor, empty: int) -> Tensor:
        """Return an image (H, W) of the `values` (N,) of each pixel's nearest point, or `empty`."""
        padded = F.pad(values, (0, 1), value=empty)
        return look_up_by_scan(padded, self.winner.flatten(-2)).view_as(self.winner)

    def read(self, values: Tensor, unplaced: int) -> Tensor:
        """Give each point (N,) the value of its pixel in (H, W), or `unplaced` if it has none."""
        return look_up_by_scan(F.pad(values.flatten(-2), (0, 1), value=unplaced), self.pixel)

    def narrowed(self, count: int) -> tuple["RangeImage", Tensor]:
        """Min-pool the range over each `count` columns. Return that image and its columns."""
        width = self.occupied.shape[-1]
        groups = -(-width // count)
        padded = F.pad(self.range, (0, groups * count - width), value=FAR)
        ranges, place = least(padded.unflatten(-1, (groups, count)), -1)
        columns = place + count * torch.arange(groups, device=place.device)
        # In floats, which a graph divides much faster. The half keeps a rounded quotient from
        # falling short of a whole number, as it can where CUDA multiplies by the reciprocal.
        pixel = self.pixel.float() + 0.5
        if width % count:
            pixel = pixel + (pixel / width).floor() * (groups * count - width)
        narrow = replace(
            self,
            values=ranges[None],
            occupied=ranges < FAR,
            winner=self.winner.gather(-1, columns),
            pixel=(pixel / count).long(),
        )
        return narrow, columns


def azimuth(x: Tensor, y: Tensor) -> Tensor:
    """Compute atan2(y, x) from simpler steps, since ONNX's is wrong on the axes. -0 counts as 0."""
    if x.is_cuda:  # in 3 launches and not 16; adding 0 turns -0 into 0
        return torch.atan2(y + 0.0, x + 0.0)
    angle = torch.atan(y.abs() / x.abs().clamp(min=1e-30))
    # sign(sign(v) + 0.5) is -1 below zero and 1 otherwise, several times faster than a `where`.
    side_x, side_y = ((v.sign() + 0.5).sign() for v in (x, y))
    return (angle * side_x + (1 - side_x) * (math.pi / 2)) * side_y


def with_places(cloud: Cloud, distance: Tensor, sensor: Sensor) -> Cloud:
    """Return the cloud with each point's row and column. One outside the view becomes invalid."""
    left, span = math.radians(sensor.fov_left), math.radians(sensor.span)
    width, valid = sensor.img_prop.width, cloud.valid
    turned = left - azimuth(cloud.points[0], cloud.points[1])
    if (sensor.fov_left, sensor.fov_right) != (180, -180):
        turned = turned - (turned / math.tau).floor() * math.tau
        if not sensor.full_circle:
            valid = valid & (turned <= span)
    columns = (turned * (width / span)).floor().clamp(0, width - 1)
    rows = rows_by_angle(cloud.points[2], distance, sensor) if cloud.rows is None else cloud.rows
    return replace(cloud, valid=valid, rows=rows, columns=columns)


def pixels_of(cloud: Cloud, distance: Tensor, sensor: Sensor) -> Tensor:
    """Return each point's pixel (N,) as row * W + column, or H * W if it is in none."""
    if cloud.columns is None:
        cloud = with_places(cloud, distance, sensor)
    assert cloud.rows is not None and cloud.columns is not None
    height, width = sensor.img_prop.height, sensor.img_prop.width
    pixel = cloud.columns.add(cloud.rows, alpha=width)
    return torch.maximum(pixel, ~cloud.valid * float(height * width)).long()


def nearest_in_pixels(pixel: Tensor, distance: Tensor, pixels: int) -> tuple[Tensor, Tensor]:
    """Return each pixel's least range and the index of that point; `FAR` and N where empty.

    Of equally near points, the first wins.
    """
    batch, count = distance.shape[:-1], distance.shape[-1]
    slots = (*batch, pixels + 1)  # the last collects the points that are in no pixel
    nearest = distance.new_full(slots, FAR).scatter_reduce(-1, pixel, distance, "amin")
    # Indices as floats, which are exact here and much faster to work on than masks.
    hidden = (distance - look_up_by_scan(nearest, pixel)).sign()
    claims = torch.arange(count, dtype=distance.dtype, device=pixel.device).add(hidden, alpha=count)
    winner = distance.new_full(slots, count).scatter_reduce(-1, pixel, claims, "amin")
    nearest, winner = (values.split([pixels, 1], -1)[0] for values in (nearest, winner))
    return nearest, winner.long()


def project(cloud: Cloud, sensor: Sensor) -> RangeImage:
    """Return the image of a cloud, in which the nearest point wins each pixel."""
    size = sensor.img_prop
    shape = (*cloud.valid.shape[:-1], size.height, size.width)
    distance = norm(cloud.points).clamp(max=FAR)
    pixel = pixels_of(cloud, distance, sensor)
    nearest, winner = nearest_in_pixels(pixel, distance, size.height * size.width)
    occupied = winner < distance.shape[-1]

    # The zero point at index N serves the empty pixels.
    rows = (cloud.points[i] for i in range(len(cloud.points)))
    gathered = [look_up_by_scan(F.pad(values, (0, 1)), winner) for values in rows]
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
    """Deal the columns of (..., W * count) out in turn to `count` images (count, ..., W)."""
    return image.unflatten(-1, (-1, count)).movedim(-1, 0)


def merge_columns(images: Tensor) -> Tensor:
    """Interleave the columns of images (count, ..., W) into one image (..., W * count)."""
    return images.movedim(0, -1).flatten(-2)
