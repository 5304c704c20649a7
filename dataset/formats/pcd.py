"""PCL's PCD, in text, binary and compressed."""

import struct
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from rangeseg.common.errors import require
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.formats import records
from rangeseg.dataset.formats.writing import named_columns
from rangeseg.dataset.scan import Fields

PADDING = "_"


class Column(NamedTuple):
    """One entry of FIELDS. It may hold several values for each point, or none."""

    name: str
    kind: np.dtype
    values: int


class Header(NamedTuple):
    """A PCD file's header. As in PCL, a missing COUNT means 1, and VERSION does not matter."""

    columns: list[Column]
    points: int
    height: int
    encoding: str

    @classmethod
    def read(cls, file: BinaryIO) -> "Header":
        entries = {words[0]: words[1:] for words in records.read_header(file, "data")}
        names = entries.get("fields") or entries["columns"]
        sizes = entries.get("size", ["4"] * len(names))
        kinds = entries.get("type", ["F"] * len(names))
        counts = entries.get("count", ["1"] * len(names))
        columns = [
            Column(name.lower(), np.dtype(f"<{kind.lower()}{int(size)}"), int(count))
            for name, kind, size, count in zip(names, kinds, sizes, counts, strict=True)
        ]
        if any(column.kind.kind not in "fiu" or column.values < 0 for column in columns):
            raise ValueError("a field's TYPE must be F, I or U")
        height = int(entries.get("height", ["1"])[0])
        points = (
            int(entries["points"][0]) if "points" in entries else int(entries["width"][0]) * height
        )
        return cls(columns, points, height, entries["data"][0].lower())


def peek(path: Path) -> tuple[int, list[str]]:
    """Return a PCD file's number of points and its fields' names, from its header."""
    with path.open("rb") as file:
        header = Header.read(file)
    return header.points, [column.name for column in header.columns]


def viewpoint_of(path: Path) -> list[str] | None:
    """Return the sensor's pose as a PCD file states it, or None for any other file."""
    if path.suffix.lower() != ".pcd":
        return None
    with path.open("rb") as file:
        lines = records.read_header(file, "data")
    return next((words[1:] for words in lines if words[0] == "viewpoint"), None)


def read_pcd(path: Path, _sensor: Sensor) -> Fields:
    with path.open("rb") as file:
        header = Header.read(file)
        content = file.read()
    decoders = {"ascii": _from_text, "binary": _from_binary, "binary_compressed": _from_compressed}
    if header.encoding not in decoders:
        raise ValueError(f"its DATA is '{header.encoding}', and not one of {', '.join(decoders)}")
    decode = decoders[header.encoding] if header.points else _from_binary
    fields: Fields = {}
    for column, values in zip(header.columns, decode(content, header, path), strict=True):
        if column.name != PADDING:
            fields |= named_columns(column.name, values)
    if header.height and header.points % header.height == 0:
        return records.with_grid(fields, header.height, header.points // header.height)
    return fields


def _from_text(content: bytes, header: Header, path: Path) -> list[np.ndarray]:
    """Decode `DATA ascii` into each column's values (N, count)."""
    table = records.text_table(content)
    records.check_whole(len(table), header.points, path)
    widths = [column.values for column in header.columns]
    if table.shape[1] != sum(widths):  # PCL leaves the padding out of a text file's lines
        widths = [0 if column.name == PADDING else column.values for column in header.columns]
    if table.shape[1] != sum(widths):
        raise ValueError(f"its lines have {table.shape[1]} values, and its header {sum(widths)}")
    parts = np.split(table, np.cumsum(widths)[:-1], axis=1)
    return [records.from_text(p, c.kind) for p, c in zip(parts, header.columns, strict=True)]


def _from_binary(content: bytes, header: Header, path: Path) -> list[np.ndarray]:
    record = np.dtype([(f"f{i}", c.kind, (c.values,)) for i, c in enumerate(header.columns)])
    table = records.binary_records(content, record, header.points, path)
    return [table[name] for name in record.names or ()]


def _from_compressed(content: bytes, header: Header, path: Path) -> list[np.ndarray]:
    """Decode `DATA binary_compressed`, which stores the fields one after the other."""
    packed_size, size = struct.unpack_from("<II", content)
    lengths = [header.points * c.values * c.kind.itemsize for c in header.columns]
    if size != sum(lengths) or len(content) < 8 + packed_size:
        raise ValueError("its data do not have the size that its header declares")
    packed = content[8 : 8 + packed_size]
    try:
        plain = require("lzf", "formats").decompress(packed, size)
    except ValueError:
        plain = None
    if plain is None or len(plain) != size:
        if packed_size != size:
            raise ValueError("its data cannot be decompressed")
        plain = packed  # some writers store what they cannot shrink
    starts = np.cumsum([0, *lengths]).tolist()
    return [
        np.frombuffer(plain, c.kind, header.points * c.values, start).reshape(
            header.points, c.values
        )
        for c, start in zip(header.columns, starts, strict=False)
    ]
