"""Writing the files that users ask for. Only rangeseg's own, unchanged files are ever replaced."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rangeseg.common import files, ledger
from rangeseg.common.errors import UserError, reading
from rangeseg.common.text import printable, warn

WRITTEN = "written"


def digest(content: bytes | Path) -> str:
    """Return the SHA-256 of some bytes, or of a file's."""
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    total = hashlib.sha256()
    with reading(content), content.open("rb") as file:
        while block := file.read(1 << 20):
            total.update(block)
    return total.hexdigest()


def _key(path: Path, content: bytes | Path) -> str:
    """Return a file's key in the ledger: a digest of both its path and its content."""
    return digest(os.fsencode(path.parent.resolve() / path.name) + digest(content).encode())[:24]


def is_own(path: Path) -> bool:
    """Return whether the file is one that `deliver` or `put_scan` has written, and unchanged."""
    return path.is_file() and bool(ledger.recall(WRITTEN, _key(path, path)))


def set_aside(path: Path) -> None:
    """Rename a file that is in the way, and that may hold somebody's work."""
    backup = files.unused(path.with_name(f"{path.name}.bak"))
    path.rename(backup)
    warn(f"{path} may not be as rangeseg wrote it, so it is kept as {backup.name}")


@contextmanager
def delivering(path: Path) -> Iterator[Path]:
    """Yield a temporary path that then becomes `path`. A user's file there is set aside."""
    with files.atomic(path) as temporary:
        yield temporary
        if path.is_file() and not is_own(path) and digest(path) != digest(temporary):
            set_aside(path)
        ledger.remember(WRITTEN, _key(path, temporary))


def deliver(path: Path, content: bytes | str) -> None:
    """Write a report or a model to `path`, and set aside a user's file that is in the way."""
    with delivering(path) as temporary:
        temporary.write_bytes(printable(content).encode() if isinstance(content, str) else content)


def never_replaced(path: Path) -> UserError:
    """Return the error for a file that stands in an output's way, and may be somebody's work."""
    return UserError(
        f"{path} exists already, and may be your work, so it is never replaced. Choose another -o, "
        "or move it away."
    )


def needs_writing(path: Path, content: bytes) -> bool:
    """Tell whether a scan's file is yet to be written. Refuse one that has other content."""
    if path.exists() and not (path.is_file() and digest(path) == digest(content)):
        raise never_replaced(path)
    return not path.exists()


def put_scan(path: Path, content: bytes) -> None:
    """Write a copy of a scan. An equal file counts as done, so a stopped job can be repeated."""
    if needs_writing(path, content):
        files.write(path, content)
