"""Clouds that come back from an editor, and the labels that they give to their scans."""

from pathlib import Path

import numpy as np
import scipy

from rangeseg.common.errors import UserError, reading
from rangeseg.config.data import NO_LABEL
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.formats import las, pcd, ply, read_fields
from rangeseg.dataset.formats.writing import SCALAR
from rangeseg.dataset.scan import class_field, ids_in, returns_of

NAME_READERS = {
    ".pcd": pcd.field_names,
    ".ply": ply.field_names,
    ".las": las.field_names,
    ".laz": las.field_names,
}
# In metres along each axis. It allows for text with two decimals, and is well below a LiDAR's
# noise, so the next frame of a robot that stands still does not pass.
SAME_PLACE = 0.006


def field_names(path: Path) -> set[str]:
    """Return the field names in an editor's cloud, or none for another file or a damaged one."""
    if not is_cloud(path):
        return set()
    try:
        with reading(path):
            names = NAME_READERS[path.suffix.lower()](path)
    except UserError:
        return set()  # reading its points names the fault
    return {name.lower().removeprefix(SCALAR) for name in names}


def is_cloud(path: Path) -> bool:
    return path.suffix.lower() in NAME_READERS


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
    mine, theirs = returns_of(xyz), returns_of(edited)
    problem = f"{cloud} cannot be the labels of {scan}"
    if len(mine) != len(theirs):
        raise UserError(
            f"{problem}: it has {len(theirs):,} points, and the scan {len(mine):,}. Save all of "
            "them, and only them."
        )

    tolerance = SAME_PLACE / sensor.xyz_scale
    if (np.abs(xyz[mine] - edited[theirs]) > tolerance).any():
        theirs = theirs[_nearest(edited[theirs], xyz[mine])]
    if moved := (np.abs(xyz[mine] - edited[theirs]) > tolerance).any(1).sum():
        raise UserError(
            f"{problem}: it lacks {moved:,} of the scan's {len(mine):,} points. It is of another "
            "scan, or the editor has moved it."
        )
    ids = np.full(len(xyz), NO_LABEL)
    ids[mine] = ids_in(fields, name, cloud)[theirs]
    return ids


def _nearest(points: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Return the index of the nearest of `points` (m, 3) for each of `wanted` (n, 3)."""
    # A search visits every copy of a point, and a driver's placeholders are thousands of copies.
    distinct, indices = np.unique(points, axis=0, return_index=True)
    return indices[scipy.spatial.KDTree(distinct).query(wanted)[1]]
