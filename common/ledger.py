"""The user's ledgers, in which rangeseg remembers its own files between commands.

Each ledger is a text file in the user's state folder, which is only ever added to.
"""

import os
import threading
from functools import cache
from pathlib import Path

from rangeseg.common import files
from rangeseg.common.errors import RunError, reading
from rangeseg.common.text import warn

# For each ledger, how many of its bytes have been read, and their entries.
_known: dict[Path, tuple[int, dict[str, list[str]]]] = {}
_READING = threading.Lock()


def path_of(name: str) -> Path:
    """Return the place of a ledger, or of a folder of kept files, in the user's state folder."""
    state = os.environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(state):  # XDG's specification says to ignore a relative path
        state = os.path.expanduser("~/.local/state")
    return Path(state, "rangeseg", name)


def remember(name: str, key: str, value: str = "") -> None:
    """Add an entry to the ledger `name`. The key has no space, and the value no line end."""
    path = path_of(name)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # One write, which begins a line, so that a job that was killed spoils no other entry.
        with path.open("ab", buffering=0) as file:
            file.write(f"\n{key} {value};".encode())
    except OSError as error:
        _warn_once(f"{path.parent} cannot be written ({error.strerror}). Set XDG_STATE_HOME")


def keep(path: Path, content: bytes) -> None:
    """Save a result below `path_of` for later commands, which can do without it if that fails."""
    try:
        path_of("").mkdir(mode=0o700, parents=True, exist_ok=True)
        files.write(path, content)
    except (OSError, RunError):
        warn(
            f"{path.parent} cannot be written, so the next command starts anew. Set XDG_STATE_HOME"
        )


def recall(name: str, key: str) -> list[str]:
    """Return the values that the ledger `name` has for `key`, the oldest first."""
    path = path_of(name)
    with _READING:
        done, entries = _known.get(path, (0, {}))
        size = path.stat().st_size if os.path.isfile(path) else 0
        if size < done:  # it has been removed
            done, entries = 0, {}
        if size > done:
            with reading(path), path.open("rb") as file:
                file.seek(done)
                added = file.read()
            added = added[: added.rfind(b";") + 1]
            for line in added.decode("utf-8", "replace").split("\n"):
                if line.endswith(";"):
                    own_key, _, value = line[:-1].partition(" ")
                    entries.setdefault(own_key, []).append(value)
            done += len(added)
        _known[path] = done, entries
        return list(entries.get(key, ()))


@cache
def _warn_once(text: str) -> None:
    warn(f"{text}, or rangeseg will not know its own files once they are moved")
