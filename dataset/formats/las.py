"""LAS and LAZ."""

from pathlib import Path
from typing import Any

import numpy as np

from rangeseg.common.errors import require
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.formats.records import check_whole
from rangeseg.dataset.formats.writing import SCALAR
from rangeseg.dataset.scan import Fields


def peek(path: Path) -> tuple[int, list[str]]:
    """Return a LAS file's number of points and its dimensions' names, from its header."""
    with _open_las(path) as file:
        return file.header.point_count, list(file.header.point_format.dimension_names)


def _open_las(path: Path) -> Any:
    laspy = require("laspy", "formats")
    # The default decoder has a pool of threads, for which a forked loader worker waits for good.
    return laspy.open(path, laz_backend=(laspy.LazBackend.Lazrs, laspy.LazBackend.Laszip))


def read_las(path: Path, _sensor: Sensor) -> Fields:
    with _open_las(path) as file:
        declared = file.header.point_count
        cloud = file.read()
    # Upper-case X, Y and Z are the stored integers; lower-case ones are metres.
    names = [n.lower() if n in ("X", "Y", "Z") else n for n in cloud.point_format.dimension_names]
    check_whole(len(cloud.points), declared, path)
    fields = {name.lower(): np.asarray(cloud[name]) for name in names}
    # LAS's own dimensions are always there. One that is unused gives way to an extra one.
    for name in list(fields):
        if SCALAR + name in fields and not fields[name].any():
            fields[name] = fields.pop(SCALAR + name)
    return fields
