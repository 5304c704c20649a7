"""Points as PCD, PLY and LAS, in the forms that editors read. Nothing here needs torch.

Each writer takes a structured array (height, width), and an open file.
"""

import io
import re
from collections.abc import Collection, Mapping
from typing import Any, BinaryIO

import numpy as np

from rangeseg.common.errors import require
from rangeseg.config.data import NO_LABEL
from rangeseg.dataset.scan import CHECKED, LABEL_FIELDS, PROPOSED, is_blank

# Open3D skips a field of any other type.
PLY_TYPES = {"u1": "uchar", "i4": "int", "f4": "float", "f8": "double"}
# CloudCompare reads these from a PLY file by their names, and any other only with `SCALAR`.
PLY_STANDARD_NAMES = ("x", "y", "z", "red", "green", "blue", "nx", "ny", "nz")
SCALAR = "scalar_"
# In metres. LAS holds whole multiples of it, which then reach 200 km from the file's offset.
LAS_STEP = 1e-4
LAS_NAME_LETTERS = 32


def as_points(fields: Mapping[str, np.ndarray], height: int = 1) -> np.ndarray:
    """Pack fields (N,) into a structured array (height, N / height)."""
    points = np.empty(len(fields["x"]), [(name, values.dtype) for name, values in fields.items()])
    for name, values in fields.items():
        points[name] = values
    return points.reshape(height, len(points) // height)


def named_columns(name: str, values: np.ndarray) -> dict[str, np.ndarray]:
    """Split a field with several values (N, count) for each point into that many fields."""
    if values.shape[1] == 1:
        return {name: values[:, 0]}
    return {f"{name}__{index:04d}": column for index, column in enumerate(values.T)}


def fields_of_points(points: np.ndarray) -> dict[str, np.ndarray]:
    """Return the fields (N,) of a structured array, by their names in lower case."""
    fields: dict[str, np.ndarray] = {}
    for name in points.dtype.names or ():
        kind = points.dtype[name]
        values = points[name].astype(kind.base.newbyteorder("="))
        count = kind.itemsize // kind.base.itemsize
        fields |= named_columns(name.lower(), values.reshape(points.size, count))
    return fields


def for_labelling(
    fields: Mapping[str, np.ndarray],
    height: int,
    file_format: str,
    ids: np.ndarray | None = None,
    **extras: np.ndarray | None,
) -> np.ndarray:
    """Pack a scan's fields for a point cloud editor, with a field `label`: `ids` or blank."""
    if ids is None:
        # Hitachi's editor, which takes PCD, cannot show -1. Its own empty label is 0.
        ids = np.full(len(fields["x"]), 0 if file_format == "pcd" else -1, np.int32)
    elif file_format != "pcd":  # an editor would stretch its scale of colours up to 65535
        ids = np.where(ids == NO_LABEL, -1, ids.astype(np.int32))
    added = {"label": ids, "confidence": None, PROPOSED: ids} | extras
    kept = {}
    for name, values in fields.items():
        if name in (PROPOSED, CHECKED) and PROPOSED in fields:
            continue
        if name == "label" and PROPOSED in fields and is_blank(values):
            continue
        # Only `label` may hold classes, so that any other such field is the editor's work.
        in_the_way = name in (*added, CHECKED) or (name in LABEL_FIELDS and not is_blank(values))
        kept[f"input_{name}" if in_the_way else name] = values
    return as_points(kept | {name: v for name, v in added.items() if v is not None}, height)


def _words(names: Collection[str], longest: int = 1000) -> dict[str, str]:
    """Map field names to unique ones of at most `longest` characters and without spaces."""
    words: dict[str, str] = {}
    for name in names:
        word = stem = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[:longest]
        number = 1
        # A name of only underscores would be taken for padding.
        while word != name and (word in names or word in words.values() or not word.strip("_")):
            word, number = f"{stem.strip('_')[: longest - 4] or 'field'}_{number}", number + 1
        words[name] = word
    return words


def plain_type(kind: np.dtype) -> np.dtype:
    """Return the little-endian form of a dtype, with bool and half widened to usual types."""
    substitutes = {"b1": "u1", "f2": "f4"}
    code = kind.base.str[1:]
    return np.dtype((f"<{substitutes.get(code, code)}", kind.shape))


def _kinds(points: np.ndarray) -> dict[str, np.dtype]:
    return {name: plain_type(points.dtype[name]) for name in points.dtype.names or ()}


def _in_blocks(points: np.ndarray) -> np.ndarray:
    """View a structured array with its adjacent fields merged, which is much quicker to copy."""
    starts: list[int] = []
    sizes: list[int] = []
    for kind, offset, *_ in (points.dtype.fields or {}).values():
        if starts and offset == starts[-1] + sizes[-1]:
            sizes[-1] += kind.itemsize
        else:
            starts.append(offset)
            sizes.append(kind.itemsize)
    blocks: Any = {
        "names": [f"block {number}" for number in range(len(starts))],
        "formats": [f"V{size}" for size in sizes],
        "offsets": starts,
        "itemsize": points.itemsize,
    }
    return points.view(blocks)


def _write_records(file: BinaryIO, points: np.ndarray, kinds: dict[str, np.dtype]) -> None:
    """Write the points as binary records of these types, with no padding between the fields."""
    if all(points.dtype[name] == kind for name, kind in kinds.items()):
        points = _in_blocks(points)
        kinds = _kinds(points)
    records = points.astype(list(kinds.items()), order="C", copy=False)
    file.write(records.reshape(-1).view(np.uint8).data)


def write_pcd(points: np.ndarray, file: BinaryIO, viewpoint: list[str] | None = None) -> None:
    kinds = _kinds(points)
    height, width = points.shape
    header = {
        "VERSION": ["0.7"],
        "FIELDS": _words(kinds).values(),
        "SIZE": (kind.base.itemsize for kind in kinds.values()),
        "TYPE": (kind.base.kind.upper() for kind in kinds.values()),
        "COUNT": (kind.itemsize // kind.base.itemsize for kind in kinds.values()),
        "WIDTH": [width],
        "HEIGHT": [height],
        "VIEWPOINT": viewpoint or ["0 0 0 1 0 0 0"],
        "POINTS": [points.size],
        "DATA": ["binary"],
    }
    lines = [" ".join([key, *map(str, values)]) for key, values in header.items()]
    file.write("\n".join(["# .PCD v0.7", *lines, ""]).encode())
    _write_records(file, points, kinds)


def write_ply(points: np.ndarray, file: BinaryIO) -> None:
    kinds = _kinds(points)
    words = _words(kinds)
    for name, kind in kinds.items():
        if kind.str[1:] not in PLY_TYPES:
            kinds[name] = np.dtype("<i4" if _fits(points[name], -(2**31), 2**31 - 1) else "<f8")
    lines = ["ply", "format binary_little_endian 1.0", f"element vertex {points.size}"]
    for name, kind in kinds.items():
        shown = name if name in PLY_STANDARD_NAMES else SCALAR + words[name]
        lines.append(f"property {PLY_TYPES[kind.str[1:]]} {shown}")
    file.write("\n".join([*lines, "end_header\n"]).encode())
    _write_records(file, points, kinds)


def write_las(points: np.ndarray, file: BinaryIO) -> None:
    """Write the points as LAS 1.4, each field in LAS's own dimension if it fits, else an extra."""
    laspy = require("laspy", "formats")
    points, kinds = points.reshape(-1), _kinds(points)
    header = laspy.LasHeader(point_format=7 if "red" in kinds else 6, version="1.4")
    header.global_encoding.wkt = True  # these point formats require it
    xyz = np.stack([points[axis] for axis in "xyz"], 1).astype(float)
    # LAS has no NaN. The origin stands for a slot without a return as well.
    returned = np.isfinite(xyz).all(1)
    middle = np.median(xyz[returned], 0) if returned.any() else np.zeros(3)
    header.scales, header.offsets = np.full(3, LAS_STEP), middle.round(-5)
    returned &= (np.abs(xyz - header.offsets) < LAS_STEP * (2**31 - 1)).all(1)
    xyz[~returned] = header.offsets

    standard = {dimension.name: dimension for dimension in header.point_format.dimensions}
    places, words = {}, _words(kinds, LAS_NAME_LETTERS)
    for name in [name for name in kinds if name not in ("x", "y", "z")]:
        places[name] = name if name in standard else words[name]
        if name in standard and _fits(points[name], standard[name].min, standard[name].max):
            continue
        if name in standard:
            places[name] = SCALAR + name
        header.add_extra_dim(laspy.ExtraBytesParams(places[name], kinds[name]))

    cloud = laspy.LasData(header, laspy.ScaleAwarePointRecord.zeros(len(points), header=header))
    cloud.x, cloud.y, cloud.z = xyz.T
    cloud.return_number = cloud.number_of_returns = np.ones(len(points), np.uint8)
    for name, place in places.items():
        cloud[place] = points[name].astype(np.asarray(cloud[place]).dtype)
    cloud.write(file)


def _fits(values: np.ndarray, least: float, most: float) -> bool:
    whole = isinstance(most, float) or (values % 1 == 0).all()
    return bool(whole and (values >= least).all() and (values <= most).all())


def check_format(file_format: str | None) -> None:
    """Refuse, before the work, a format whose library is missing."""
    if file_format == "las":
        require("laspy", "formats")


def as_file(points: np.ndarray, file_format: str, viewpoint: list[str] | None = None) -> bytes:
    """Return the content of a pcd, ply or las file. Only the first can hold a `viewpoint`."""
    file = io.BytesIO()
    if file_format == "pcd":
        write_pcd(points, file, viewpoint)
    else:
        {"ply": write_ply, "las": write_las}[file_format](points, file)
    return file.getvalue()
