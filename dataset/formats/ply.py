"""PLY, in text and in both byte orders. Only the vertices are read."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from rangeseg.config.sensor import Sensor
from rangeseg.dataset.formats import records
from rangeseg.dataset.scan import Fields

OLD_TYPES = {"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4"}
TYPES = {
    **OLD_TYPES,
    **{f"int{8 * size}": f"i{size}" for size in (1, 2, 4, 8)},
    **{f"uint{8 * size}": f"u{size}" for size in (1, 2, 4, 8)},
    **{"float": "f4", "float32": "f4", "double": "f8", "float64": "f8"},
}
BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}


class Property(NamedTuple):
    """One value of each record or, with a `length_kind`, a list that begins with its length."""

    name: str
    kind: np.dtype
    length_kind: np.dtype | None


@dataclass
class Element:
    """A kind of record, such as the vertices or the faces."""

    name: str
    count: int
    properties: list[Property] = field(default_factory=list)


def _read_header(file: BinaryIO) -> tuple[str, list[Element]]:
    """Read a PLY header, and return its encoding and its elements up to the vertices."""
    lines = records.read_header(file, "end_header")
    encoding = next((words[1].lower() for words in lines if words[0] == "format"), "")
    if encoding not in BYTE_ORDERS:
        raise ValueError(f"its format is not one of {', '.join(BYTE_ORDERS)}")
    elements: list[Element] = []
    for keyword, *words in lines:
        if keyword == "element":
            if elements and elements[-1].name == "vertex":
                break
            elements.append(Element(words[0].lower(), int(words[1])))
        elif keyword == "property":
            is_list = words[0].lower() == "list"
            named = words[1:3] if is_list else words[:1]
            kinds = [np.dtype(BYTE_ORDERS[encoding] + TYPES[word.lower()]) for word in named]
            name = "_".join(words[3 if is_list else 1 :]).lower()
            elements[-1].properties.append(Property(name, kinds[-1], kinds[0] if is_list else None))
    if not elements or elements[-1].name != "vertex":
        raise ValueError("its header gives no vertices")
    return encoding, elements


def peek(path: Path) -> tuple[int, list[str]]:
    """Return a PLY file's number of vertices and their properties' names, from its header."""
    with path.open("rb") as file:
        vertex = _read_header(file)[1][-1]
    return vertex.count, [prop.name for prop in vertex.properties]


def read_ply(path: Path, _sensor: Sensor) -> Fields:
    with path.open("rb") as file:
        encoding, elements = _read_header(file)
        content = file.read()
    vertex = elements[-1]
    if not vertex.count:
        return {prop.name: np.zeros(0, prop.kind) for prop in vertex.properties}
    if encoding == "ascii":
        return _from_text(content, elements, path)
    for element in elements[:-1]:
        if element.count:
            content = content[element.count * _record(element, content).itemsize :]
    table = records.binary_records(content, _record(vertex, content), vertex.count, path)
    fields = {}
    for index, prop in enumerate(vertex.properties):
        if prop.length_kind:
            _check_lengths(table[f"length{index}"])
        else:
            fields[prop.name] = table[f"f{index}"].astype(prop.kind.newbyteorder("="), copy=False)
    return fields


def _record(element: Element, content: bytes) -> np.dtype:
    """Return the dtype of an element's records, taking each list's length from the first one."""
    parts: list[tuple] = []
    for index, prop in enumerate(element.properties):
        if prop.length_kind:
            length = int(np.frombuffer(content, prop.length_kind, 1, np.dtype(parts).itemsize)[0])
            parts += [(f"length{index}", prop.length_kind), (f"f{index}", prop.kind, (length,))]
        else:
            parts.append((f"f{index}", prop.kind))
    return np.dtype(parts)


def _check_lengths(lengths: np.ndarray) -> None:
    if (lengths != lengths[0]).any():
        raise ValueError("its vertices have lists of several lengths")


def _from_text(content: bytes, elements: list[Element], path: Path) -> Fields:
    vertex = elements[-1]
    before = sum(element.count for element in elements[:-1])
    table = records.text_table(content, before, before + vertex.count)
    records.check_whole(len(table), vertex.count, path)
    fields, column = {}, 0
    for prop in vertex.properties:
        if prop.length_kind:
            _check_lengths(table[:, column])
            column += int(table[0, column])
        else:
            fields[prop.name] = records.from_text(table[:, column], prop.kind)
        column += 1
    if column != table.shape[1]:
        raise ValueError(f"its lines have {table.shape[1]} values, and its header {column}")
    return fields
