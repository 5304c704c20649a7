"""From a file's bytes to its fields. The suffix names the format."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rangeseg.common.errors import UserError, reading
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.formats import arrays, las, pcd, ply, text
from rangeseg.dataset.formats.writing import SCALAR
from rangeseg.dataset.scan import Fields, check_point_limit


@dataclass(frozen=True)
class Format:
    """The functions that count the points of one kind of file, cheaply, and read its fields."""

    count: Callable[[Path, Sensor], int]
    read: Callable[[Path, Sensor], Fields]


TEXT_SUFFIXES = (".csv", ".txt", ".xyz", ".asc", ".pts", ".tsv")
READERS = {
    ".bin": Format(arrays.count_bin, arrays.read_bin),
    ".npy": Format(arrays.count_npy, arrays.read_npy),
    ".npz": Format(arrays.count_npz, arrays.read_npz),
    ".pcd": Format(pcd.count_pcd, pcd.read_pcd),
    ".ply": Format(ply.count_ply, ply.read_ply),
    ".las": Format(las.count_las, las.read_las),
    ".laz": Format(las.count_las, las.read_las),
    **dict.fromkeys(TEXT_SUFFIXES, Format(text.count_text, text.read_text)),
}


def _format_of(path: Path) -> Format:
    if path.suffix.lower() not in READERS:
        raise UserError(f"{path} is no scan: the formats are {', '.join(READERS)}.")
    return READERS[path.suffix.lower()]


def count_points(path: Path, sensor: Sensor) -> int:
    """Return a file's number of points, and refuse too large a scan before it is read."""
    with reading(path):
        return check_point_limit(_format_of(path).count(path, sensor), path)


def read_fields(path: Path, sensor: Sensor) -> Fields:
    """Read every per-point field of a file, and return them by their names in lower case."""
    if path.suffix.lower() not in TEXT_SUFFIXES:  # for text, counting would be a second reading
        count_points(path, sensor)
    with reading(path):
        fields = _format_of(path).read(path, sensor)
    # CloudCompare puts this before the name of every field that it has read.
    plain = {name.removeprefix(SCALAR): values for name, values in fields.items()}
    return fields | {name: values for name, values in plain.items() if name not in fields}
