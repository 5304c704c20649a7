"""A training scan from which sectors are cut: some columns of its image, and nothing else."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rangeseg.config.sensor import Sensor
from rangeseg.dataset.cloud import Cloud, norm
from rangeseg.dataset.projection import nearest_in_pixels, pixels_of


class Sector(NamedTuple):
    """The nearest point of each pixel, in some columns of a scan's image."""

    points: Tensor  # (4 + F, H, W), laid out as `Cloud.points`
    occupied: Tensor  # (H, W)
    classes: Tensor  # (H, W); `ClassMap.void` where empty


class Panorama:
    """Knows each point's pixel, and projects only the points of the sector that is asked for."""

    def __init__(self, cloud: Cloud, sensor: Sensor, void: int) -> None:
        assert cloud.classes is not None
        self.points, self.classes, self.void = cloud.points, cloud.classes, void
        self.height, self.width = sensor.img_prop.height, sensor.img_prop.width
        pixel = pixels_of(cloud, norm(cloud.points), sensor).int().numpy()
        self.rows = pixel // self.width
        # The column after the last holds the points that are in no pixel.
        self.columns = np.where(self.rows < self.height, pixel - self.rows * self.width, self.width)

    def sector(self, columns: np.ndarray) -> Sector:
        """`columns` are distinct, and may come in any order."""
        shape = (self.height, len(columns))
        place_of_column = np.full(self.width + 1, -1)
        place_of_column[columns] = np.arange(len(columns))
        places = place_of_column.take(self.columns)
        inside = np.flatnonzero(places >= 0)

        points = torch.from_numpy(self.points.numpy().take(inside, 1))
        classes = torch.from_numpy(self.classes.numpy().take(inside))
        pixel = torch.from_numpy(self.rows.take(inside) * len(columns) + places.take(inside))
        _, winner = nearest_in_pixels(pixel, norm(points), shape[0] * shape[1])
        # The one further point serves the empty pixels.
        return Sector(
            points=F.pad(points, (0, 1)).gather(1, winner.expand(len(points), -1)).view(-1, *shape),
            occupied=(winner < len(inside)).view(shape),
            classes=F.pad(classes, (0, 1), value=self.void).index_select(0, winner).view(shape),
        )


class KeptPanorama:
    """A `Panorama` that is projected once, as a whole. It gives the same sectors much faster."""

    def __init__(self, panorama: Panorama) -> None:
        self.whole = panorama.sector(np.arange(panorama.width))

    def sector(self, columns: np.ndarray) -> Sector:
        return Sector(*(torch.from_numpy(part.numpy().take(columns, -1)) for part in self.whole))
