"""Measures what a configuration's image, view and range limits cost, in rays and in mIoU."""

import math
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from rangeseg.common.errors import UserError
from rangeseg.common.streams import spread
from rangeseg.config.load import Config
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.image.cloud import Cloud, norm
from rangeseg.dataset.image.projection import RangeImage, pixels_of, project
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import ScanRef
from rangeseg.dataset.sensor.ground import written
from rangeseg.dataset.sensor.rays import first_returns
from rangeseg.dataset.sensor.survey import sample_scans, survey
from rangeseg.modules.inference.back_projection import to_points
from rangeseg.modules.scores.confusion_matrix import ConfusionMatrix

MAX_LOST_RAYS, MAX_LOST_MIOU = 0.10, 0.05
MAX_TIMES_THE_PIXELS = 4
COMPARED_SCANS = 12


@dataclass(frozen=True)
class RayCounts:
    """How many distinct rays there are, and how many are lost for each reason."""

    rays: int
    beyond_limits: int
    beside_view: int
    hidden: int  # behind a nearer ray of the same pixel

    def __add__(self, other: "RayCounts") -> "RayCounts":
        return RayCounts(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def share(self, count: int) -> float:
        return count / max(self.rays, 1)


def count_rays(cloud: Cloud, config: Config) -> RayCounts:
    sensor = config.whole_sensor
    xyz, valid = cloud.points[:3].numpy(), cloud.valid.numpy()
    returns = np.flatnonzero(np.asarray(cloud.returned))
    kept = returns[first_returns(xyz[:, returns])]
    rays = len(kept)
    if not valid[returns].all():
        # A ray counts as kept if any of its returns is within the limits.
        kept = returns[valid[returns]]
        kept = kept[first_returns(xyz[:, kept])]
    pixels = pixels_of(cloud, norm(cloud.points), sensor).numpy()[kept]
    pixels = pixels[pixels < sensor.img_prop.height * sensor.img_prop.width]
    return RayCounts(
        rays=max(rays, len(kept)),
        beyond_limits=max(0, rays - len(kept)),
        beside_view=len(kept) - len(pixels),
        hidden=len(pixels) - int(np.count_nonzero(np.bincount(pixels))),
    )


def perfect_labels(cloud: Cloud, image: RangeImage, config: Config, classes: ClassMap) -> Tensor:
    """Return the classes (N,) that the points would get if the network had every pixel right."""
    pixels = F.one_hot(image.paint(cloud.truth, 0).long(), classes.count + 1)
    arch = config.arch
    return to_points(pixels[..., :-1].float(), image, arch.post, classes, arch.whole_stride)


def cut_off(cloud: Cloud, kept: Tensor, classes: ClassMap) -> ConfusionMatrix:
    """Return the scores if all `kept` points (N,) were right, and the other returns missed."""
    truth = cloud.truth[cloud.returned]
    return ConfusionMatrix.of(truth.where(kept[cloud.returned], classes.void), truth, classes)


@dataclass(frozen=True)
class FullSize:
    """The sensor keys that `init` would choose, and the mIoU that the given image loses to them."""

    keys: dict[str, Any]  # those that differ
    lost_miou: float
    hidden_by_design: float = 0  # as in `Survey`
    times_the_pixels: float = 1  # the given image's over those of `init`'s

    @classmethod
    def measure(cls, config: Config, refs: list[ScanRef], labelled: list[ScanRef]) -> "FullSize":
        sensor = config.sensor
        try:
            found = survey(sample_scans(refs, sensor), sensor)
        except UserError:
            return cls({}, 0)  # the scans' own faults are reported elsewhere
        keys = found.keys
        keys.pop("min_range", None)
        size = keys["img_prop"]
        size["width"] = max(16, math.ceil(size["width"] / config.arch.post.interleave))
        keys = {"rings": [], "beams": [], **keys}
        full = config.changed({"dataset.sensor": keys})
        sample = spread(labelled, COMPARED_SCANS)
        lost = _best_miou(full, sample) - _best_miou(config, sample) if sample else 0
        current = config.plain()["arch"]["dataset"]["sensor"]
        differing = {key: value for key, value in keys.items() if value != current[key]}
        times = sensor.img_prop.height * sensor.img_prop.width / (size["height"] * size["width"])
        return cls(differing, lost, found.hidden_by_design, times)

    @property
    def is_too_fine(self) -> bool:
        """Whether the sensor has no beams, and the given image is much larger than it needs."""
        return self.hidden_by_design > 0 and self.times_the_pixels > MAX_TIMES_THE_PIXELS

    def advice(self) -> str:
        if not {"img_prop", "mount", "rows", "fillers", "filler_range"} & self.keys.keys():
            return "Raise dataset.sensor.img_prop or post.interleave."
        settings = " ".join(f"dataset.sensor.{key}" for key in _settings(self.keys))
        return f"`rangeseg init` would set {settings}"


def _settings(keys: dict[str, Any]) -> Iterator[str]:
    for key, value in keys.items():
        if isinstance(value, dict):
            yield from (f"{key}.{inner}" for inner in _settings(value))
        elif key in ("beams", "rings", "fillers"):
            yield f"{key}=[...]" if value else f"{key}=[]"
        else:
            yield f"{key}={written(value) if isinstance(value, list) else value}"


def _best_miou(config: Config, refs: list[ScanRef]) -> float:
    """Return the mIoU of perfect pixel labels, over the points that are in the image."""
    reader = Reader(config)
    total = ConfusionMatrix.empty(reader.classes)
    for ref in refs:
        try:
            cloud = reader.cloud(ref)
        except UserError:
            continue
        image = project(cloud, config.whole_sensor)
        labels = perfect_labels(cloud, image, config, reader.classes)
        total += ConfusionMatrix.of(labels[image.placed], cloud.truth[image.placed], reader.classes)
    return total.miou_present
