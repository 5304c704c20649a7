"""Text for the console. Trouble with the console never ends the work."""

import json
import os
import sys
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from typing import TextIO

from tqdm import tqdm


def printable(text: str, encoding: str = "utf-8") -> str:
    """Return `text` with escapes for the characters that `encoding` cannot hold."""
    return text.encode(encoding, "backslashreplace").decode(encoding)


def decoded(content: bytes) -> str:
    """Return a user's file as text. It may be UTF-8, or the UTF-16 that spreadsheets save."""
    return content.decode(json.detect_encoding(content), "replace")


def _width(text: str) -> int:
    """Return the terminal columns that `text` takes: two for CJK or an emoji, none for accents."""
    spacing = [character for character in text if not unicodedata.combining(character)]
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in spacing)


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Format rows as a text table, with the first column aligned left and the others right."""
    cells = [[" ".join(str(cell).split()) for cell in row] for row in (header, *rows)]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        gaps = [" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
        others = (gap + cell for gap, cell in zip(gaps[1:], row[1:], strict=True))
        lines.append("  ".join([row[0] + gaps[0], *others]))
    return "\n".join(lines)


def as_cell(text: str) -> str:
    """Escape `text` for a CSV cell, so that a spreadsheet does not take it for a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def listed(entries: Sequence[str], most: int = 8) -> str:
    """Join the first `most` entries with commas, and say how many more there are."""
    more = f" and {len(entries) - most:,} more" if len(entries) > most else ""
    return (", ".join(entries[:most]) or "none") + more


def interactive() -> bool:
    """Tell whether progress bars have a terminal to be drawn on."""
    return sys.stderr is not None and not sys.stderr.closed and sys.stderr.isatty()


def _print(text: str, stream: TextIO | None) -> None:
    if stream is None or getattr(stream, "closed", False):
        return
    try:
        tqdm.write(printable(text, getattr(stream, "encoding", None) or "utf-8"), stream)
        stream.flush()
    except OSError as error:
        # All that follows goes nowhere, or Python would fail on the same text again as it exits.
        with suppress(OSError), open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        if stream is not sys.stderr and not isinstance(error, BrokenPipeError):
            warn(f"nothing more can be printed: {error.strerror or error}")


def say(text: object) -> None:
    """Print a line of results."""
    _print(str(text), sys.stdout)


def report(text: str) -> None:
    """Print a line that is no result, such as progress or an error."""
    _print(text, sys.stderr)


def warn(text: str) -> None:
    report(f"warning: {text}")
