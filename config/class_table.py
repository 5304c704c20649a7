"""`classes:`, the data file's one table that stands for the tables of ids and classes."""

import re
from collections import Counter
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationError

from rangeseg.config.data import MAX_CLASSES, Byte, Data, RawId
from rangeseg.config.schema import Section, describe, match, normalise

KEY = "classes"
# What it takes the place of. The shares in `content` are measured, and may stand beside it.
TABLES = (
    *("labels", "color_map", "class_names"),
    *("learning_map", "learning_map_inv", "learning_ignore"),
)
SPELLINGS = {"id": "ids", "colour": "color", "ignored": "ignore"}


def _rgb(value: Any) -> Any:
    if value is None:
        raise ValueError('has no value. A colour such as "#ff8000" needs its quotes.')
    if not isinstance(value, str):
        return value
    if found := re.fullmatch(r"#?([0-9a-f]{6})", value.strip(), re.I):
        return tuple(bytes.fromhex(found[1]))
    if value.count(",") != 2:
        raise ValueError(f'should be [red, green, blue] or as in "#ff8000"; got {value[:60]!r}.')
    return value.split(",")


class Entry(Section):
    """One class. Its first id is the one that predictions give."""

    name: Annotated[str, Field(min_length=1)]
    ids: Annotated[list[RawId], Field(min_length=1)]
    color: Annotated[tuple[Byte, Byte, Byte] | None, BeforeValidator(_rgb)] = None
    ignore: bool = False


def with_tables(raw: dict[str, Any], source: str, problems: list[str]) -> dict[str, Any] | None:
    """A data file's keys with the tables in the place of `classes`. None if it has no such key."""
    keys = [key for key in raw if match(key, [KEY])]
    if not keys:
        return None
    others = {key: value for key, value in raw.items() if key not in keys}
    if both := [key for key in (*others, *keys[1:]) if match(key, [*TABLES, KEY])]:
        problems.append(f"{source}: {KEY} takes the place of {', '.join(both)}. Keep one form.")
    entries = _entries(raw[keys[0]], f"{source}: {KEY}", problems)
    # A stand-in keeps the tables' own checks from adding to the problems.
    return others | _tables(entries or [Entry(name="class", ids=[0])])


def _entries(raw: Any, where: str, problems: list[str]) -> list[Entry] | None:
    if isinstance(raw, dict):  # by name, each with its keys or with just its ids
        raw = [
            {"name": name, **(value if isinstance(value, dict) else {"ids": value})}
            for name, value in raw.items()
        ]
    if not (isinstance(raw, list) and raw and all(isinstance(entry, dict) for entry in raw)):
        problems.append(f"{where}: should list classes, as in '- {{name: car, ids: [10]}}'.")
        return None
    if len(raw) > MAX_CLASSES:
        problems.append(f"{where}: these are {len(raw):,}, and the limit is {MAX_CLASSES:,}.")
        return None

    found: list[str] = []
    entries = []
    for number, given in enumerate(raw, 1):
        place = f"{where}, entry {number}: "
        spelt = {SPELLINGS.get(str(key).strip().lower(), key): v for key, v in given.items()}
        if len(spelt) < len(given):
            found.append(f"{place}a key is there in two spellings. Keep one of them.")
        try:
            entries.append(Entry.model_validate(normalise(spelt, Entry, place, found, False)))
        except ValidationError as error:
            found += [f"{place}{key}: {problem}" for key, problem in describe(error)]
    problems += found or (found := _conflicts(entries, where))
    return None if found else entries


def _conflicts(entries: list[Entry], where: str) -> list[str]:
    uses = {
        "id": Counter[object](i for entry in entries for i in set(entry.ids)),
        "name": Counter[object](entry.name.lower() for entry in entries if not entry.ignore),
    }
    problems = [
        f"{where}: {count} classes have the {kind} {value}. Make them one, or change it."
        for kind, counter in uses.items()
        for value, count in counter.items()
        if count > 1
    ]
    if all(entry.ignore for entry in entries):
        problems.append(f"{where}: all are ignored, which leaves no class to learn.")
    return problems


def _tables(entries: list[Entry]) -> dict[str, Any]:
    return {
        "labels": {i: entry.name for entry in entries for i in entry.ids},
        "color_map": {i: list(e.color[::-1]) for e in entries if e.color for i in e.ids},
        "learning_map": {i: c for c, entry in enumerate(entries) for i in entry.ids},
        "learning_map_inv": {c: entry.ids[0] for c, entry in enumerate(entries)},
        "learning_ignore": {c: entry.ignore for c, entry in enumerate(entries)},
    }


def as_entries(data: Data) -> list[dict[str, Any]]:
    """The inverse: the classes of a data file's tables, as they are written under `classes`."""
    entries = []
    for index, first in sorted(data.learning_map_inv.items()):
        merged = [i for i, own in data.learning_map.items() if own == index and i != first]
        entry = {"name": data.class_names.get(index, data.labels[first]), "ids": [first, *merged]}
        if first in data.color_map:
            entry["color"] = list(data.color_map[first][::-1])
        entries.append(entry | {"ignore": data.learning_ignore.get(index, False)})
    return entries
