"""The user's ledger, which keeps the marks of predictions for files that lose their other traces.

It is a text file in the user's state folder, which is only ever added to.
"""

import os
from collections import defaultdict
from functools import cache, lru_cache
from pathlib import Path

from rangeseg.common.errors import reading
from rangeseg.common.text import warn

NAME = "predictions"


def folder() -> Path:
    """Return rangeseg's folder in the user's state folder."""
    state = os.environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(state):  # XDG's specification says to ignore a relative path
        state = os.path.expanduser("~/.local/state")
    return Path(state, "rangeseg")


def remember(key: str, value: str) -> None:
    """Add an entry to the ledger. The key has no space, and the value no line end."""
    try:
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        # One write, which begins a line, so that a job that was killed spoils no other entry.
        with (folder() / NAME).open("ab", buffering=0) as file:
            file.write(f"\n{key} {value};".encode())
    except OSError as error:
        _warn_once(f"{folder()} cannot be written ({error.strerror}). Set XDG_STATE_HOME")


def recall(key: str, name: str = NAME) -> list[str]:
    """Return the values for `key` in the state folder's file `name`, the oldest first."""
    path = folder() / name
    return list(_entries(path, path.stat().st_size).get(key, ())) if os.path.isfile(path) else []


@lru_cache(1)
def _entries(path: Path, _size: int) -> dict[str, list[str]]:
    """Return a ledger's values by their keys. It is read again only when its size has changed."""
    with reading(path):
        lines = path.read_text("utf-8", "replace").split("\n")
    entries = defaultdict(list)
    for key, _, value in (line[:-1].partition(" ") for line in lines if line.endswith(";")):
        entries[key].append(value)
    return entries


@cache
def _warn_once(text: str) -> None:
    warn(f"{text}, or rangeseg will not know its predictions once they are moved")
