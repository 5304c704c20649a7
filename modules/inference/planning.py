"""What a planner gets of a labelled scan: its obstacles and its objects."""

from typing import NamedTuple

import numpy as np
import torch

from rangeseg.config.data import NO_LABEL
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.image.cloud import rotation
from rangeseg.dataset.image.surroundings import levelling_matrix
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import Fields
from rangeseg.modules.inference.objects import find_objects, instances
from rangeseg.modules.inference.obstacles import obstacles, upright
from rangeseg.modules.inference.predictor import LabelledScan


class Object(NamedTuple):
    """One object of a scan. Its box is upright, and in the frame and the units of the input."""

    name: str  # of its class, or "unknown" for an obstacle that has none
    id: int  # of that class, or 65535
    confidence: float  # the mean of its points' confidence, or 0
    centre: np.ndarray  # (3,)
    size: np.ndarray  # (3,): the length, the width and the height
    axes: np.ndarray  # (3, 3): the directions of those, in columns
    points: np.ndarray  # (n,): their indices


def obstacles_of(result: LabelledScan, classes: ClassMap, sensor: Sensor) -> np.ndarray:
    """Mask the scan's returns (N,) that are not free ground."""
    return obstacles(result.cloud, torch.from_numpy(result.classes), classes, sensor).numpy()


def instances_of(result: LabelledScan, classes: ClassMap, sensor: Sensor) -> np.ndarray:
    """Number the scan's points (N,) by their object in 16 bits, and 0 where they are of none."""
    numbers = instances(upright(result.cloud, sensor).numpy(), result.classes, classes.sizes)
    return np.where(numbers < NO_LABEL, numbers, 0).astype(np.uint16)


def planning_fields(result: LabelledScan, reader: Reader, with_instances: bool) -> Fields:
    """Return the fields (N,) that a labelled cloud or bag has for a planner."""
    arguments = result, reader.classes, reader.sensor
    fields = {"obstacle": obstacles_of(*arguments).astype(np.uint8)}
    return fields | ({"instance": instances_of(*arguments)} if with_instances else {})


def objects_of(result: LabelledScan, classes: ClassMap, sensor: Sensor) -> list[Object]:
    """Return the objects of a scan that has been labelled with its confidence."""
    back = rotation(*sensor.mount.rotation).T / sensor.xyz_scale
    to_input = np.c_[back @ levelling_matrix(sensor).T, -back @ sensor.mount.translation]
    is_named = np.append(~(classes.is_ground | classes.ignored), False).take(result.classes)
    found = find_objects(
        upright(result.cloud, sensor).numpy(),
        result.classes,
        np.asarray(result.confidence),
        obstacles_of(result, classes, sensor),
        is_named,
        classes.sizes,
        to_input,
    )
    names = [*classes.names, "unknown"]
    return [Object(names[c], int(classes.ids[c]), sure, *box, own) for c, sure, box, own in found]
