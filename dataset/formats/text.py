"""Scans as lines of numbers, the way programs and spreadsheets save them."""

import csv
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from rangeseg.common.errors import UserError
from rangeseg.common.text import decoded
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.formats.arrays import fields_of
from rangeseg.dataset.scan import Fields, check_point_limit

NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|[-+]?(nan|inf|infinity)", re.I)
THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
NO_VALUE = ("", "na", "n/a", "#n/a", "null", "none")
BLANK = " \t,;|\"'"
# A spreadsheet's errors, such as #N/A and #DIV/0!, begin like a comment.
COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?]).*")
HEAD_BYTES = 65536
# Twenty numbers, as numpy's savetxt writes them.
MAX_LINE_BYTES = 500
# Other programs' names for x, y and z: ParaView's and VeloView's.
AXIS = re.compile(r"(?:points(?:_m_xyz)?[:_])([012])")
# From a column's title, in lower case and without its unit, to its name.
Rename = Callable[[str], str]


@dataclass(frozen=True)
class Table:
    """How a file's lines are laid out."""

    first_line: int  # the index of the first one with a point
    separator: str | None  # None for spaces
    width: int
    names: list[str]  # of the columns; empty without a header


def _cells(line: str, separator: str | None) -> list[str]:
    if separator is None:
        cells = line.split()
    elif '"' in line:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    else:
        cells = line.split(separator)
    return [cell.strip().strip("\"'") for cell in cells]


def _separator_of(line: str) -> str | None:
    """Guess a line's separator, or None for spaces. Beside another, a comma is a decimal mark."""
    for separator in ";\t|":
        if separator in line and not re.search(r"[\d\"],\s", line):
            several_in_a_cell = any(" " in cell for cell in _cells(line, separator))
            return None if several_in_a_cell else separator
    spaced = _cells(line, None)
    if "," not in line or (len(spaced) >= 3 and all(map(NUMBER.fullmatch, spaced))):
        return None
    return ","


def _column_name(cell: str) -> str:
    name = re.sub(r"\s*[(\[].*", "", cell.lstrip("/#% ")).strip().lower()
    axis = AXIS.fullmatch(name)
    return "xyz"[int(axis[1])] if axis else name.replace(" ", "_")


def _header_in(line: str, rename: Rename) -> list[str]:
    """Return the column names if the line is a header with x, y and z, and else an empty list."""
    line = re.sub(r"\s*[(\[][^)\]]*[)\]]", "", line.lstrip("/#% "))
    for separator in (";", "\t", "|", ",", None):
        names = [rename(_column_name(cell)) for cell in _cells(line, separator)]
        if {"x", "y", "z"} <= set(names):
            return names
    return []


def _table_of(lines: list[str], rename: Rename = str) -> Table | None:
    """Guess the separator, header and width of a text table; None if it holds no points."""
    names: list[str] = []
    for index, line in enumerate(lines[:1000]):
        if header := _header_in(line, rename):
            names = header
            continue
        separator = _separator_of(line)
        cells = _cells(COMMENT.sub("", line), separator)
        numbers = sum(bool(NUMBER.fullmatch(cell)) for cell in cells)
        words = sum(cell.lower() not in NO_VALUE for cell in cells) - numbers
        # A first point with a wrong cell must be refused, and not passed over as a title.
        fits_header = bool(names) and len(cells) >= len(names) and numbers > 0
        if fits_header or (numbers >= 3 and (names or words <= 1)):
            return Table(index, separator, len(cells), names)
    return Table(len(lines), None, len(names), names) if names else None


def peek(path: Path) -> Table | None:
    """Guess a text file's separator, header and width; None if it is no table of points."""
    with path.open("rb") as file:
        return _table_of(decoded(file.read(HEAD_BYTES)).splitlines())


def _point_lines(
    path: Path,
    expected: str = "a line of numbers for each point: x, y, z, intensity",
    rename: Rename = str,
) -> tuple[Table, list[tuple[int, str]]]:
    """Return a text file's table format, and each line of a point with its line number."""
    check_point_limit(path.stat().st_size // MAX_LINE_BYTES, f"{path}, by size,")
    lines = decoded(path.read_bytes()).splitlines()
    table = _table_of(lines, rename)
    if table is None:
        raise UserError(f"{path} should have {expected}.")
    numbered = enumerate(lines[table.first_line :], table.first_line + 1)
    plain = ((n, COMMENT.sub("", line) if "#" in line else line) for n, line in numbered)
    return table, [(number, line) for number, line in plain if line.strip(BLANK)]


def count_text(path: Path, _sensor: Sensor) -> int:
    return len(_point_lines(path)[1])


def _values(table: Table, numbered: list[tuple[int, str]], path: Path) -> np.ndarray:
    """Parse the lines into numbers (N, columns). Without a header, empty outer columns go."""
    lines = [line for _, line in numbered]
    if table.separator != ",":
        lines = [line.replace(",", ".") for line in lines]
    try:
        values = np.zeros((0, table.width))
        if lines:
            values = np.loadtxt(
                lines, comments=None, delimiter=table.separator, ndmin=2, quotechar='"'
            )
    except ValueError:
        values = _cell_by_cell(table, numbered, path)
    if not table.names:
        if np.isnan(values[:, -1]).all() and values.shape[1] > 3:
            values = values[:, :-1]  # each line ends with a separator
        if np.isnan(values[:, 0]).all():
            values = values[:, 1:]  # a spreadsheet's empty first column
    return values


def read_numbers(path: Path, rename: Rename) -> tuple[list[str], list[int], np.ndarray]:
    """Read any table of numbers, such as poses: its columns' names, line numbers and values."""
    table, numbered = _point_lines(path, "a line of numbers for each entry", rename)
    names = table.names
    if len(names) != table.width:  # one of the two has empty outer columns
        names, table = [name for name in names if name], replace(table, names=[])
    values = _values(table, numbered, path) if numbered else np.zeros((0, 0))
    return names, [number for number, _ in numbered], values


def read_text(path: Path, sensor: Sensor) -> Fields:
    table, numbered = _point_lines(path)
    check_point_limit(len(numbered), path)
    if table.separator != ",":
        _refuse_thousands([line for _, line in numbered], table, path)
    values = _values(table, numbered, path)
    if not table.names:
        return fields_of(values, sensor.columns, path)
    named = max(i for i, name in enumerate(table.names) if name) + 1
    if named > values.shape[1] or not np.isnan(values[:, named:]).all():
        raise UserError(
            f"{path}: its header names {named} columns, and its lines have {values.shape[1]}. If "
            "the commas are decimal marks too, save it with semicolons."
        )
    return {name: values[:, i] for i, name in enumerate(table.names[:named]) if name}


def _refuse_thousands(lines: list[str], table: Table, path: Path) -> None:
    """Refuse a text scan whose commas could be separators of thousands or decimal marks."""
    sample = lines[:: max(1, len(lines) // 1000)]
    axes = [table.names.index(axis) for axis in "xyz"] if table.names else range(3)
    rows = (_cells(line, table.separator) for line in sample)
    cells = [row[axis] for row in rows for axis in axes if axis < len(row)]
    with_comma = [cell for cell in cells if "," in cell]
    small = any(re.fullmatch(r"[-+]?[1-9]\d{0,2}(\.\d*)?", cell) for cell in cells)
    if with_comma and small and all(map(THOUSANDS.fullmatch, with_comma)):
        raise UserError(
            f"{path}: in {with_comma[0]}, the comma could part thousands or be a decimal mark. "
            "Save it without separators for thousands, and with decimal points."
        )


def _cell_by_cell(table: Table, numbered: list[tuple[int, str]], path: Path) -> np.ndarray:
    """Parse the lines slowly, allowing empty cells and columns of words, and name a bad line."""
    first = _cells(numbered[0][1], table.separator)
    words = {
        i
        for i, cell in enumerate(first)
        if cell.lower() not in NO_VALUE and not NUMBER.fullmatch(cell)
    }
    words -= {
        i for i, name in enumerate(table.names) if name in ("x", "y", "z", "intensity", "label")
    }
    if not table.names:
        words -= {0, 1, 2, 3}
    needed = table.width if first[-1] else table.width - 1  # a last separator may be left out
    values = np.full((len(numbered), table.width), np.nan)
    for row, (number, line) in enumerate(numbered):
        cells = _cells(line, table.separator)
        if len(cells) < needed or any(cells[table.width :]):
            raise UserError(
                f"{path}, line {number}: it has {len(cells)} values, and the first one "
                f"{table.width}. The file is truncated or damaged."
            )
        for column, cell in enumerate(cells):
            if NUMBER.fullmatch(cell):
                values[row, column] = float(cell.replace(",", "."))
            elif cell.lower() not in NO_VALUE and column not in words:
                raise UserError(f"{path}, line {number}: '{cell[:30]}' is not a number.")
    return values
