"""What rangeseg remembers between commands, wherever its files are moved to.

Each ledger is a text file in the user's state folder, which is only ever added to.
"""

import os
from functools import cache, lru_cache
from pathlib import Path

from rangeseg.common.text import warn


def _path(name: str) -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "rangeseg", name)


def remember(name: str, key: str, value: str = "") -> None:
    """Add an entry to the ledger `name`. The key has no space, and the value no line end."""
    path = _path(name)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # One write, which begins a line, so that a job that was killed spoils no other entry.
        with path.open("ab", buffering=0) as file:
            file.write(f"\n{key} {value};".encode())
    except OSError as error:
        _warn_once(f"{path.parent} cannot be written ({error.strerror}). Set XDG_STATE_HOME")


def recall(name: str, key: str) -> list[str]:
    """Return the values that the ledger `name` has for `key`, the oldest first."""
    try:
        return _entries(_path(name), _path(name).stat().st_size).get(key, [])
    except OSError:
        return []


@lru_cache(3)
def _entries(path: Path, _size: int) -> dict[str, list[str]]:
    entries: dict[str, list[str]] = {}
    for line in path.read_text("utf-8", "replace").split("\n"):
        if line.endswith(";"):
            key, _, value = line[:-1].partition(" ")
            entries.setdefault(key, []).append(value)
    return entries


@cache
def _warn_once(text: str) -> None:
    warn(f"{text}, or rangeseg will not know its own files once they are moved")
