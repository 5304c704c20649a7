"""Formats that are bare arrays: .bin, .npy and .npz."""

import math
from pathlib import Path

import numpy as np

from rangeseg.common.errors import UserError
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.formats import npy
from rangeseg.dataset.formats.records import with_grid
from rangeseg.dataset.scan import Fields

USUAL_COLUMNS = ("x", "y", "z", "intensity", "ring")
MAX_COLUMNS = 64
POINT_ARRAYS = ("points", "xyz", "xyzi", "coord", "coords", "scan", "cloud", "lidar", "pc")


def usual_columns(count: int) -> list[str]:
    return [*USUAL_COLUMNS[:count], *(f"column{i}" for i in range(len(USUAL_COLUMNS), count))]


def columns_of(path: Path, sensor: Sensor) -> list[str]:
    return sensor.columns or usual_columns(5 if path.name.lower().endswith(".pcd.bin") else 4)


def count_bin(path: Path, sensor: Sensor) -> int:
    record_bytes = np.dtype(sensor.value_type).itemsize * len(columns_of(path, sensor))
    size = path.stat().st_size
    if size % record_bytes:
        raise UserError(
            f"{path} has {size:,} bytes, which is no whole number of points of {record_bytes} "
            "bytes: it is truncated, or dataset.sensor.columns or value_type is wrong."
        )
    return size // record_bytes


def _evident_columns(values: np.ndarray) -> int | None:
    """Guess how many values each point has among the flat `values` (n,), or return None.

    The size cannot tell. But x, z and intensity have different magnitudes, and these line up in
    columns only at the true record length or a multiple of it.
    """
    block = 120  # a multiple of every candidate
    blocks = values[: len(values) // block * block].reshape(-1, block)
    if len(blocks) < 10:
        return None
    sample = np.abs(blocks[:: max(1, len(blocks) // 20)].astype(float))
    sample = np.log1p(np.where(np.isfinite(sample), sample, 0))
    sample -= sample.mean(1, keepdims=True)
    profile = sample.mean(0)
    explained = {n: profile.reshape(-1, n).mean(0).var() for n in (3, 4, 5, 6, 8)}
    best = max(explained.values())
    if best <= 0.1 * sample.var():
        return None
    return min(n for n, share in explained.items() if share > 0.9 * best)


def _could_be_places(content: bytes, kind: str, columns: int) -> bool:
    """Tell whether `content`, read as values of the dtype `kind`, gives plausible coordinates."""
    size = np.dtype(kind).itemsize
    table = np.frombuffer(
        content, f"<{np.dtype(kind).char}", len(content) // (size * columns) * columns
    )
    xyz = table.reshape(-1, columns)[:: max(1, len(table) // columns // 512) | 1, :3]
    with np.errstate(invalid="ignore"):
        magnitudes = np.abs(xyz[np.isfinite(xyz) & (xyz != 0)].astype(float))
    # A placeholder point may be absurd, but it is one value.
    distinct = np.unique(magnitudes)
    if len(distinct) < 4:
        return True
    largest = {"int16": 16_000, "float16": 2_000, "int32": 2e6}.get(kind, 1e8)
    if kind == "float16" and np.median(magnitudes) < 0.01:
        return False  # small integers
    absurd = np.unique(magnitudes[(magnitudes > largest) | (magnitudes < 1e-18)])
    return len(absurd) < 2 or bool(np.isin(magnitudes, absurd).mean() < 0.1)


def read_bin(path: Path, sensor: Sensor) -> Fields:
    """Read a .bin file strictly as the sensor's `value_type` and `columns` describe it."""
    names = columns_of(path, sensor)
    values = np.frombuffer(path.read_bytes(), f"<{np.dtype(sensor.value_type).char}")
    return fields_of(values.reshape(-1, len(names)), names, path)


def guess_bin(path: Path, sensor: Sensor) -> tuple[str | None, int | None]:
    """Return the type and the number of a point's values that a .bin file's content suggests."""
    content, columns = path.read_bytes(), len(columns_of(path, sensor))
    kinds = dict.fromkeys([sensor.value_type, "float32", "float64", "int32", "float16", "int16"])
    kind = next((kind for kind in kinds if _could_be_places(content, kind, columns)), None)
    dtype = np.dtype(kind or sensor.value_type).newbyteorder("<")
    values = np.frombuffer(content, dtype, len(content) // dtype.itemsize)
    count = _evident_columns(values)
    return kind, count if count and len(values) % count == 0 else None


def confirm_bin(path: Path, sensor: Sensor) -> None:
    """Refuse a .bin file whose content contradicts the sensor's `value_type` or `columns`."""
    kind, evident = guess_bin(path, sensor)
    if kind != sensor.value_type:
        advice = "Check dataset.sensor.value_type and columns."
        if kind:
            advice = f"They fit {kind}: set dataset.sensor.value_type={kind}"
        raise UserError(f"{path}: as {sensor.value_type}, its values cannot be a scan. {advice}")
    if evident and (stated := len(columns_of(path, sensor))) % evident:
        raise UserError(
            f"{path} holds {evident} floats a point, not {stated}. "
            f"Add --set 'dataset.sensor.columns=[{','.join(usual_columns(evident))}]'"
        )


def count_npy(path: Path, _sensor: Sensor) -> int:
    points = npy.load(path, mapped=True)
    if points.dtype.names:
        return points.size
    _check_table(points, path)
    return math.prod(points.shape[:-1])


def read_npy(path: Path, sensor: Sensor) -> Fields:
    return fields_of(npy.load(path), sensor.columns, path)


def _npz_main(shapes: npy.Shapes, path: Path) -> tuple[str, int]:
    """Return the name of an .npz file's array of coordinates, and its number of points."""
    tables = [
        name
        for name, (shape, kind) in shapes.items()
        if kind.names or (len(shape) >= 2 and 3 <= shape[-1] <= MAX_COLUMNS)
    ]
    named = [name for name in shapes if name.lower() == "x"]
    named += [name for name in tables if name.lower() in POINT_ARRAYS]
    if not named and len(tables) != 1:
        raise UserError(
            f"{path} has the arrays {', '.join(shapes)}. Name the one with the points 'points'."
        )
    name = (named or tables)[0]
    shape, kind = shapes[name]
    return name, math.prod(shape if kind.names or name.lower() == "x" else shape[:-1])


def count_npz(path: Path, _sensor: Sensor) -> int:
    return _npz_main(npy.member_shapes(path), path)[1]


def read_npz(path: Path, sensor: Sensor) -> Fields:
    """Read an .npz file's coordinates, and as fields all arrays with a value for each point."""
    shapes = npy.member_shapes(path)
    main, count = _npz_main(shapes, path)
    per_point = [
        name
        for name, (shape, kind) in shapes.items()
        if math.prod(shape) == count and kind.kind in "fiub"
    ]
    arrays = npy.load_members(path, [main, *per_point])
    fields = {name.lower(): arrays[name].reshape(-1) for name in per_point}
    if main.lower() == "x":
        return with_grid(fields, *arrays[main].shape) if arrays[main].ndim == 2 else fields
    return fields_of(arrays[main], sensor.columns, path) | fields


def _check_table(points: np.ndarray, source: object) -> None:
    if (
        points.ndim not in (2, 3)
        or not 3 <= points.shape[-1] <= MAX_COLUMNS
        or points.dtype.kind not in "fiu"
    ):
        raise UserError(
            f"{source} should be numbers with one row for each point (x, y, z, intensity), "
            f"but is {points.dtype} of shape {points.shape}."
        )


def fields_of(points: np.ndarray, names: list[str], source: object) -> Fields:
    """Return the fields of a structured array, or of numbers (N, columns) or (H, W, columns)."""
    if points.dtype.names:
        fields = {name.lower(): points[name].reshape(-1) for name in points.dtype.names}
        return with_grid(fields, *points.shape) if points.ndim == 2 else fields
    _check_table(points, source)
    count = points.shape[-1]
    if len(names) > count:
        raise UserError(
            f"{source} has {count} columns, but dataset.sensor.columns names {len(names)}. Name "
            f"its own, as in --set 'dataset.sensor.columns=[{','.join(usual_columns(count))}]'"
        )
    lowered = [name.lower() for name in names or usual_columns(count)]
    fields = dict(zip(lowered, points.reshape(-1, count).T, strict=False))
    return with_grid(fields, *points.shape[:2]) if points.ndim == 3 else fields
