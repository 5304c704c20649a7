"""Clouds that come back from an editor, and the labels that they give to their scans."""

from pathlib import Path

import cv2
import numpy as np

from rangeseg.common.errors import UserError, reading
from rangeseg.config.data import NO_LABEL
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.class_fields import class_field
from rangeseg.dataset.formats import las, pcd, ply, read_fields
from rangeseg.dataset.formats.writing import SCALAR
from rangeseg.dataset.scan import ids_in, returns_of

NAME_READERS = {
    ".pcd": pcd.field_names,
    ".ply": ply.field_names,
    ".las": las.field_names,
    ".laz": las.field_names,
}
# In metres along each axis. It allows for text with two decimals, and is well below a LiDAR's
# noise, so the next frame of a robot that stands still does not pass.
SAME_PLACE = 0.006
EXACT_TREE = {"algorithm": 4, "leaf_max_size": 10}  # FLANN's single k-d tree


def field_names(path: Path) -> set[str]:
    """From the header, in the formats of editors. None for another file, or a damaged one."""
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
    """Ids (N,) for the points `xyz` (N, 3) of `scan`.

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
    """For each of `wanted` (n, 3), the index of the nearest of `points`."""
    middle = np.median(points, 0)  # map coordinates would lose their millimetres in 32 bits
    points, wanted = (np.ascontiguousarray(p - middle, np.float32) for p in (points, wanted))
    # A search visits every copy of a point, and a driver's fillers are thousands of copies.
    _, distinct = np.unique(points.view("V12"), return_index=True)
    tree = cv2.flann.Index(points[distinct], EXACT_TREE)  # type: ignore[arg-type]
    return distinct[tree.knnSearch(wanted, 1, params={"checks": -1})[0][:, 0].astype(int)]
