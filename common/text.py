"""Tables and warnings for the console."""

import sys
from collections.abc import Sequence

from tqdm import tqdm


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """The first column is aligned left, the others right."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells
    )


def warn(text: str) -> None:
    tqdm.write(f"warning: {text}", sys.stderr)
