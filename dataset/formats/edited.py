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

    An editor may have put the points in another order. Those that it has dropped get no label.
    """
    fields = read_fields(cloud, sensor)
    name = class_field(fields, label_field, cloud)
    if name is None or not {"x", "y", "z"} <= fields.keys():
        raise UserError(f"{cloud} should have the fields x, y, z and label, to label {scan}.")
    edited = np.stack([fields[axis] for axis in "xyz"], 1)
    points, indices = len(returns_of(xyz)), same_points(xyz, edited, sensor)
    edited_points, problem = len(returns_of(edited)), f"{cloud} cannot be the labels of {scan}"
    if edited_points > points:
        raise UserError(
            f"{problem}: it has {edited_points:,} points, and the scan {points:,}. Save each once."
        )
    if (strays := edited_points - np.count_nonzero(indices >= 0)) > 0:
        raise UserError(
            f"{problem}: {strays:,} of its {edited_points:,} points are not the scan's. It is of "
            "another scan, or the editor has moved it."
        )
    return np.append(ids_in(fields, name, cloud), NO_LABEL)[indices]
