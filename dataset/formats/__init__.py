"""From a file's bytes to its fields. The suffix names the format."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from rangeseg.common.errors import UserError, reading
from rangeseg.common.outputs import digest
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.formats import arrays, las, pcd, ply, text
from rangeseg.dataset.formats.writing import SCALAR
from rangeseg.dataset.scan import CHECKED, Fields, check_point_limit

ACCEPTED = "accepted.sha256"
TEXT_SUFFIXES = (".csv", ".txt", ".xyz", ".asc", ".pts", ".tsv")
READERS: dict[str, Callable[[Path, Sensor], Fields]] = {
    ".bin": arrays.read_bin,
    ".npy": arrays.read_npy,
    ".npz": arrays.read_npz,
    ".pcd": pcd.read_pcd,
    ".ply": ply.read_ply,
    ".las": las.read_las,
    ".laz": las.read_las,
    **dict.fromkeys(TEXT_SUFFIXES, text.read_text),
}
# The formats of editors. Their headers give the number of points and the fields' names.
HEADERS = {".pcd": pcd.peek, ".ply": ply.peek, ".las": las.peek, ".laz": las.peek}
COUNTERS = {".bin": arrays.count_bin, ".npy": arrays.count_npy, ".npz": arrays.count_npz}


def count_points(path: Path, sensor: Sensor) -> int:
    """Return a file's number of points, and refuse too large a scan before it is read."""
    suffix = path.suffix.lower()
    if suffix not in READERS:
        raise UserError(f"{path} is no scan: the formats are {', '.join(READERS)}.")
    with reading(path):
        if suffix in HEADERS:
            return check_point_limit(HEADERS[suffix](path)[0], path)
        return check_point_limit(COUNTERS.get(suffix, text.count_text)(path, sensor), path)


def read_fields(path: Path, sensor: Sensor) -> Fields:
    """Read every per-point field of a file, and return them by their names in lower case."""
    if path.suffix.lower() not in TEXT_SUFFIXES:  # for text, counting would be a second reading
        count_points(path, sensor)
    with reading(path):
        fields = READERS[path.suffix.lower()](path, sensor)
    # CloudCompare puts this before the name of every field that it has read.
    plain = {name.removeprefix(SCALAR): values for name, values in fields.items()}
    fields |= {name: values for name, values in plain.items() if name not in fields}
    if CHECKED in fields and is_accepted(path):
        fields[CHECKED] = np.ones_like(fields[CHECKED])
    return fields


def is_accepted(path: Path) -> bool:
    """Tell whether `rangeseg accept` has been run on this label file, as it is now."""
    listing = path.with_name(ACCEPTED)
    with reading(listing):
        return listing.is_file() and digest(path).encode() in listing.read_bytes()
