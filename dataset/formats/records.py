"""The parts that PCD and PLY share: a header of text lines, and then one record for each point."""

import io
from pathlib import Path
from typing import BinaryIO

import numpy as np

from rangeseg.common.errors import UserError
from rangeseg.common.text import decoded
from rangeseg.dataset.scan import Fields

MAX_HEADER_LINES, MAX_LINE_BYTES = 4096, 65536
GRID_FIELDS = ("grid_row", "grid_column")  # those that `with_grid` adds


def read_header(file: BinaryIO, last: str) -> list[list[str]]:
    """Read header lines up to the one that begins with `last`, and return each one's words."""
    lines = []
    for _ in range(MAX_HEADER_LINES):
        line = file.readline(MAX_LINE_BYTES)
        if not line.endswith(b"\n"):
            break
        if words := decoded(line).split():
            lines.append([words[0].lower(), *words[1:]])
            if lines[-1][0] == last:
                return lines
    raise ValueError(f"its header has no line '{last}'")


def check_whole(present: int, declared: int, path: Path) -> None:
    if present != declared:
        cause = "is truncated" if present < declared else "has a wrong header"
        raise UserError(f"{path} {cause}: it declares {declared:,} points and has {present:,}.")


def binary_records(content: bytes, record: np.dtype, count: int, path: Path) -> np.ndarray:
    check_whole(min(count, len(content) // record.itemsize), count, path)
    return np.frombuffer(content, record, count)


def text_table(content: bytes, start: int = 0, stop: int | None = None) -> np.ndarray:
    """Parse the non-empty lines from `start` up to `stop` into an array (n, columns)."""
    lines = [line for line in content.splitlines() if line.strip()][start:stop]
    if not lines:
        return np.zeros((0, 0))
    return np.loadtxt(io.BytesIO(b"\n".join(lines)), ndmin=2, comments=None)


def from_text(values: np.ndarray, kind: np.dtype) -> np.ndarray:
    """Cast a column that was parsed from text to `kind`. Integers with a NaN stay floats."""
    return values.astype(kind) if kind.kind == "f" or np.isfinite(values).all() else values


def with_grid(fields: Fields, height: int, width: int) -> Fields:
    """Add each point's row and column to the fields of an organised cloud."""
    if height < 2 or width < 2:
        return fields
    rows, columns = np.indices((height, width), np.int32).reshape(2, -1)
    return {**fields, "grid_row": rows, "grid_column": columns}
