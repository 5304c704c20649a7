"""The user's ledger, which keeps the marks of predictions for files that lose their other traces.

It is a text file in the user's state folder, which is only ever added to.
"""

import os
import threading
from array import array
from functools import cache
from pathlib import Path
from zlib import crc32

import numpy as np

from rangeseg.common.errors import reading
from rangeseg.common.files import user_folder
from rangeseg.common.text import warn

NAME = "predictions"


def folder() -> Path | None:
    return user_folder("XDG_STATE_HOME", "~/.local/state")


def remember(key: str, value: str) -> None:
    """Add an entry to the ledger. The key has no space, and the value no line end."""
    if not (place := folder()):
        _warn_once("there is no home folder")
    else:
        try:
            place.mkdir(mode=0o700, parents=True, exist_ok=True)
            # One write, which begins a line, so that a job that was killed spoils no other entry.
            with (place / NAME).open("ab", buffering=0) as file:
                file.write(f"\n{key} {value};".encode())
        except OSError as error:
            _warn_once(f"{place} cannot be written ({error.strerror})")


def recall(key: str, name: str = NAME) -> list[str]:
    """Return the values for `key` in the state folder's file `name`, the oldest first."""
    if not ((place := folder()) and os.path.isfile(place / name)):
        return []
    with reading(place / name):
        lines = _index(place / name).lines_of(key.encode())
    entries = (line[:-1].partition(" ") for line in lines if line.endswith(";"))
    return [value for its_key, _, value in entries if its_key == key]


class _Index:
    """Where each line of a ledger begins, by a hash of its key. Millions of lines take a few MB."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self._hashes, self._starts = array("I"), array("q")

    def lines_of(self, key: bytes) -> list[str]:
        """Return the lines whose key has the hash of `key`, after indexing those that are new."""
        with self._lock, self._path.open("rb") as file:
            if self._starts and self._starts[-1] > file.seek(0, os.SEEK_END):  # a new ledger
                del self._hashes[:], self._starts[:]
            # The last line is read again, since it may have been unfinished.
            start = file.seek(self._starts[-1] if self._starts else 0)
            del self._hashes[-1:], self._starts[-1:]
            for line in file:
                self._hashes.append(crc32(line.partition(b" ")[0]))
                self._starts.append(start)
                start += len(line)
            lines = []
            for number in np.flatnonzero(np.asarray(self._hashes) == crc32(key)):
                file.seek(self._starts[number])
                lines.append(file.readline().decode(errors="replace").rstrip("\n"))
            return lines


_index = cache(_Index)


@cache
def _warn_once(cause: str) -> None:
    warn(f"{cause}. Set XDG_STATE_HOME, or rangeseg will not know its predictions once they move")
