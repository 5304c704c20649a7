"""The augmentations that change one scan's points and labels, before it is projected.

Each is a function from a cloud and its `Sample` to a cloud. `OnArrays` makes one of a user's
function, which works on numpy arrays. augment.py has the changes that a whole batch gets at once.
"""

import inspect
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from rangeseg.common.errors import UserError, describe
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.classes import NO_CLASS, ClassMap
from rangeseg.dataset.image.cloud import ORIGIN, Cloud, norm
from rangeseg.dataset.image.projection import with_places
from rangeseg.dataset.image.rows import rows_by_angle, rows_of_beams
from rangeseg.dataset.sampling.augment import Draw


class Sample(NamedTuple):
    """What an augmentation knows of one scan's place in the run."""

    seed: Sequence[int]  # with one more number, it seeds the augmentation's generator
    sensor: Sensor
    draw: Draw
    sectors: np.ndarray  # (S, w): the columns that the step takes of this scan
    draw_scan: Callable[[np.random.Generator], Cloud]  # returns a training scan at random


Transform = Callable[[Cloud, Sample], Cloud]


def drop_points(cloud: Cloud, sample: Sample) -> Cloud:
    """Mark the points that `train.augment.drop` drops as not valid."""
    if sample.draw.kept_points is None:
        return cloud
    return replace(cloud, valid=cloud.valid & torch.from_numpy(sample.draw.kept_points))


@dataclass
class OnArrays:
    """A user's `function(points, labels, rng, draw_scan)` as a `Transform`.

    The points are (N, 5 + F): x, y, z, the intensity, the F `file_fields` and the image row, which
    is -1 where the elevation decides. The function may also ask for `class_names` and `sensor`.
    """

    function: Callable[..., Any]
    where: str  # how messages name it
    stream: int  # the last number of its seed
    classes: ClassMap

    def __post_init__(self) -> None:
        self._declared = set(inspect.signature(self.function).parameters)

    def __call__(self, cloud: Cloud, sample: Sample) -> Cloud:
        sensor, rng = sample.sensor, np.random.default_rng([*sample.seed, self.stream])
        # Code that draws from the global generators resumes exactly too.
        for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
            seed(int(rng.integers(2**32)))
        offered = {"class_names": list(self.classes.names), "sensor": sensor}
        extras = {name: value for name, value in offered.items() if name in self._declared}

        def draw_scan() -> tuple[np.ndarray, np.ndarray]:
            return self._as_arrays(sample.draw_scan(rng), sensor)

        try:
            result = self.function(*self._as_arrays(cloud, sensor), rng, draw_scan, **extras)
        except Exception as error:
            raise UserError(f"{self.where}: {describe(error)}") from error
        changed = self._as_cloud(*self._checked(result, len(cloud.points) + 1), sensor)
        if cloud.columns is None:
            return changed
        return with_places(changed, norm(changed.points), sensor)

    def _as_arrays(self, cloud: Cloud, sensor: Sensor) -> tuple[np.ndarray, np.ndarray]:
        """Return copies of the valid points (N, 5 + F) and of their classes (N,)."""
        kept = np.flatnonzero(cloud.valid.numpy())
        points = np.full((len(kept), len(cloud.points) + 1), -1, np.float32)
        points[:, :-1] = cloud.points.numpy().take(kept, 1).T
        if sensor.rows_are_given:
            points[:, -1] = np.asarray(cloud.rows)[kept]
        labels = cloud.truth.numpy()[kept].astype(np.int64)
        return points, np.where(labels == self.classes.count, NO_CLASS, labels)

    def _checked(self, result: Any, columns: int) -> tuple[np.ndarray, np.ndarray]:
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        points, labels = map(np.asarray, result) if is_pair else (np.zeros(()), np.zeros(()))
        if labels.ndim != 1 or points.shape != (len(labels), columns):
            shapes = f"{points.shape} and {labels.shape}" if is_pair else type(result).__name__
            raise UserError(
                f"{self.where} must return points (N, {columns}) and labels (N,); got {shapes}."
            )
        if not np.isin(labels, [NO_CLASS, *range(self.classes.count)]).all():
            raise UserError(
                f"{self.where}: labels are the classes 0 to {self.classes.count - 1} or "
                f"{NO_CLASS}, and not the ids of the label files."
            )
        return points, labels

    def _as_cloud(self, points: np.ndarray, labels: np.ndarray, sensor: Sensor) -> Cloud:
        values = torch.from_numpy(np.array(points.T, np.float32, order="C"))
        distance = norm(values)
        valid = (distance >= max(sensor.min_range, ORIGIN)) & (distance <= sensor.max_range)
        values = values.nan_to_num(0, 0, 0)
        rows = None
        if sensor.rows != "angle":
            by_elevation = rows_of_beams if sensor.knows_beams else rows_by_angle
            rows = values[-1].round().clamp(max=sensor.img_prop.height - 1)
            rows = rows.where(rows >= 0, by_elevation(values[2], norm(values), sensor))
        classes = np.where(labels == NO_CLASS, self.classes.void, labels).astype(np.int16)
        return Cloud(values[:-1], valid, rows, torch.from_numpy(classes))
