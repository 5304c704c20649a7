"""A scan with its predicted labels, as a file for an editor or a viewer."""

from pathlib import Path

import numpy as np

from rangeseg.common import files
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.features import input_columns
from rangeseg.dataset.scan import Fields, Scan
from rangeseg.dataset.writing import SCALAR, WRITERS, as_points, write_ply

GRID_FIELDS = ("grid_row", "grid_column")
# In metres. Within this, 32 bits keep a hundredth of a millimetre.
NEAR_ORIGIN = 256


def write_for_editing(
    path: Path, scan: Scan, ids: np.ndarray, confidence: np.ndarray, sensor: Sensor
) -> None:
    """In the format of the suffix, with every field of `scan` and in its order."""
    fields = _own_fields(scan, sensor)
    for name, values in (("label", ids), ("confidence", confidence)):
        if name in fields:
            fields[f"input_{name}"] = fields.pop(name)
        fields[name] = values
    points = as_points(fields, _height(scan))
    with files.atomic(path) as temporary, temporary.open("wb") as file:
        WRITERS[path.suffix.removeprefix(".")](points, file)


def _own_fields(scan: Scan, sensor: Sensor) -> Fields:
    """Those of the scan's file. Of those that reading has added, only what the model needs."""
    needed = input_columns(sensor)
    fields = {}
    for name, values in scan.fields.items():
        plain = name.removeprefix(SCALAR)
        alias = plain != name and scan.fields.get(plain) is values
        added = (alias or name in GRID_FIELDS) and name not in needed
        if not added and values.shape == (len(scan),) and values.dtype.kind in "fiub":
            fields[name] = values
    # Text and LAS are read in 64 bits, and PCL's tools take coordinates only in 32.
    far = np.abs(scan.xyz[np.isfinite(scan.xyz)]).max(initial=0) > NEAR_ORIGIN
    kind = np.float64 if far and scan.xyz.dtype == np.float64 else np.float32
    return {axis: fields.pop(axis).astype(kind) for axis in "xyz"} | fields


def _height(scan: Scan) -> int:
    """Of an organised cloud, or else 1."""
    if not (len(scan) and set(GRID_FIELDS) <= scan.fields.keys()):
        return 1
    height = int(scan.fields["grid_row"][-1]) + 1
    return height if height * (int(scan.fields["grid_column"][-1]) + 1) == len(scan) else 1


def write_coloured(path: Path, scan: Scan, colours: np.ndarray, ids: np.ndarray) -> None:
    """A PLY file with RGB (N, 3) and ids (N,)."""
    names = ("x", "y", "z", "red", "green", "blue", "label")
    columns = (*scan.xyz.T.astype(np.float32), *colours.T, ids)
    with files.atomic(path) as temporary, temporary.open("wb") as file:
        write_ply(as_points(dict(zip(names, columns, strict=True))), file, prefix="")
