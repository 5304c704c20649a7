"""A scan with its predicted labels, as a file for an editor or a viewer."""

import numpy as np

from rangeseg.config.sensor import Sensor
from rangeseg.dataset.formats.file_scan import FileScan
from rangeseg.dataset.formats.pcd import viewpoint_of
from rangeseg.dataset.formats.records import GRID_FIELDS
from rangeseg.dataset.formats.writing import SCALAR, as_file, for_labelling, named_columns
from rangeseg.dataset.image.features import input_columns
from rangeseg.dataset.scan import Fields, Scan, ScanRef

# In metres. Within this, 32 bits keep a hundredth of a millimetre.
NEAR_ORIGIN = 256


def for_editing(
    ref: ScanRef,
    scan: Scan,
    sensor: Sensor,
    file_format: str,
    ids: np.ndarray | None = None,
    **extras: np.ndarray | None,
) -> bytes:
    """Return the bytes of a cloud with every field of `scan`, its labels `ids`, and `extras`."""
    points = for_labelling(
        fields_to_keep(scan, sensor), height_of(scan), file_format, ids, **extras
    )
    return as_file(
        points, file_format, viewpoint_of(ref.scan) if isinstance(ref, FileScan) else None
    )


def fields_to_keep(scan: Scan, sensor: Sensor) -> Fields:
    """Return the fields of the scan's file, and those added in reading that the model needs."""
    needed = input_columns(sensor)
    fields: Fields = {}
    for name, values in scan.fields.items():
        plain = name.removeprefix(SCALAR)
        alias = plain != name and scan.fields.get(plain) is values
        added = (alias or name in GRID_FIELDS) and name not in needed
        if not added and values.dtype.kind in "fiub":
            fields |= named_columns(name, values if values.ndim == 2 else values[:, None])
    # Text and LAS are read in 64 bits, and PCL's tools take coordinates only in 32.
    far = np.abs(scan.xyz[np.isfinite(scan.xyz)]).max(initial=0) > NEAR_ORIGIN
    kind = np.float64 if far and scan.xyz.dtype == np.float64 else np.float32
    return {axis: fields.pop(axis).astype(kind) for axis in "xyz"} | fields


def height_of(scan: Scan) -> int:
    """Return the number of rows of an organised cloud, or 1 for any other."""
    if not (len(scan) and set(GRID_FIELDS) <= scan.fields.keys()):
        return 1
    height = int(scan.fields["grid_row"][-1]) + 1
    return height if height * (int(scan.fields["grid_column"][-1]) + 1) == len(scan) else 1
