"""Clouds that come back from an editor, and the labels that they give to their scans."""

from pathlib import Path

import numpy as np

from rangeseg.common.errors import UserError, reading
from rangeseg.config.data import NO_LABEL
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.formats import HEADERS, read_fields
from rangeseg.dataset.formats.writing import SCALAR
from rangeseg.dataset.scan import class_field, ids_in, returns_of, same_points


def field_names(path: Path) -> set[str]:
    """Return the field names in a PCD, PLY or LAS file; none for another or a damaged file."""
    if not is_cloud(path):
        return set()
    try:
        with reading(path):
            _, names = HEADERS[path.suffix.lower()](path)
    except UserError:
        return set()  # reading its points names the fault
    return {name.lower().removeprefix(SCALAR) for name in names}


def is_cloud(path: Path) -> bool:
    """Tell by its suffix whether a file is a point cloud that an editor could have saved."""
    return path.suffix.lower() in HEADERS


def labels_from(
    cloud: Path, xyz: np.ndarray, scan: str, sensor: Sensor, label_field: str | None
) -> np.ndarray:
    """Return the ids (N,) that an editor's `cloud` gives to the points `xyz` (N, 3) of `scan`.

    An editor may have dropped the slots without a return, and put the others in another order.
    """
    fields = read_fields(cloud, sensor)
    name = class_field(fields, label_field, cloud)
    if name is None or not {"x", "y", "z"} <= fields.keys():
        raise UserError(f"{cloud} should have the fields x, y, z and label, to label {scan}.")
    edited = np.stack([fields[axis] for axis in "xyz"], 1)
    points, edited_points = len(returns_of(xyz)), len(returns_of(edited))
    problem = f"{cloud} cannot be the labels of {scan}"
    if points != edited_points:
        raise UserError(
            f"{problem}: it has {edited_points:,} points, and the scan {points:,}. Save all of "
            "them, and only them."
        )
    indices = same_points(xyz, edited, sensor)
    if missing := points - np.count_nonzero(indices >= 0):
        raise UserError(
            f"{problem}: it lacks {missing:,} of the scan's {points:,} points. It is of another "
            "scan, or the editor has moved it."
        )
    return np.append(ids_in(fields, name, cloud), NO_LABEL)[indices]
