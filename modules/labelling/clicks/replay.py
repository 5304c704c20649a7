"""Clicks from a CSV file, for `label --replay`."""

import csv
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from rangeseg.common.errors import UserError, reading, refuse
from rangeseg.common.text import decoded
from rangeseg.modules.labelling.clicks.journal import Action
from rangeseg.modules.labelling.clicks.session import Session

COLUMNS = ("scan", "point", "id")
MAX_BYTES = 5_000_000
NUMBER = re.compile(r"\d{1,9}([.,]\d*)?([eE]\+?0?\d)?")
# 20.000 is twenty in one country, and twenty thousand in the next.
AMBIGUOUS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
Row = tuple[int, str, int, int]  # its line's number, the scan's name, the point and the id


def read_rows(path: Path) -> list[Row]:
    """Read the clicks below the line that names the `COLUMNS`, whichever separator that has."""
    with reading(path):
        if path.stat().st_size > MAX_BYTES:
            raise UserError(f"{path} has over 5 MB, which is too much for clicks.")
        lines = decoded(path.read_bytes()).splitlines()
        for number, line in enumerate(lines, 1):
            for separator in ",;\t| ":
                titles = [title.lower() for title in _cells(line.lstrip("# "), separator)]
                if set(COLUMNS) <= set(titles):
                    if any(titles.count(name) > 1 for name in COLUMNS):
                        raise UserError(f"{path}, line {number}: a column is named twice.")
                    return list(_rows(path, lines, number, separator, titles))
    raise UserError(f"{path} needs a line that names the columns scan, point and id.")


def _cells(line: str, separator: str) -> list[str]:
    row = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip() for cell in row]


def _rows(
    path: Path, lines: list[str], head: int, separator: str, titles: list[str]
) -> Iterator[Row]:
    for number, line in enumerate(lines[head:], head + 1):
        if any(cells := _cells(line, separator)) and not line.lstrip().startswith("#"):
            row = dict(zip(titles, cells, strict=False))
            point, raw_id = (_whole_number(row.get(name, "")) for name in COLUMNS[1:])
            if point is None or raw_id is None or any(cells[len(titles) :]):
                raise UserError(
                    f"{path}, line {number}: it needs a scan, and a whole number each for point "
                    "and id, without a separator of thousands."
                )
            yield number, row.get("scan", ""), point, raw_id


def _whole_number(text: str) -> int | None:
    if not NUMBER.fullmatch(text) or AMBIGUOUS.fullmatch(text):
        return None
    number = float(text.replace(",", "."))
    return int(number) if number.is_integer() else None


def new_clicks(rows: list[Row], path: Path, session: Session) -> list[Action]:
    """Return the rows' clicks that the journal lacks, so that a longer file can follow a shorter.

    Of two for one point, the later one counts.
    """
    drive, clicks, problems = session.tiled.drive, dict[tuple[int, int], int](), []
    size_of = cache(lambda frame: len(drive.reader.scan(drive.refs[frame])))
    # A spreadsheet turns the name 000012 into 12.
    frame_of = {name.lstrip("0"): frame for name, frame in session.frame_of.items()}
    frame_of = frame_of if len(frame_of) == len(session.frame_of) else {}
    for number, name, point, raw_id in rows:
        frame = session.frame_of.get(name, frame_of.get(name.lstrip("0")) if name else None)
        if frame is None:
            problem = f"no scan is named '{name[:60]}'. The first is {session.tiled.names[0]}."
        elif point >= size_of(frame):
            problem = f"{name} has only {size_of(frame):,} points, which count from 0."
        elif raw_id not in session.class_of_id:
            problem = f"no class has the id {raw_id}. Name the classes with --classes."
        else:
            clicks.pop((frame, point), None)
            clicks[frame, point] = raw_id
            continue
        problems.append(f"{path}, line {number}: {problem}")
    refuse(problems, most=3)
    done = {(a.at[0].scan, a.at[0].points): a.id for a in session.journal.done if a.do == "click"}
    return [
        Action(do="click", id=raw_id, at=[session.point(frame, point)])
        for (frame, point), raw_id in clicks.items()
        if done.get((session.tiled.names[frame], point)) != raw_id
    ]
