"""Writing the files that users ask for, without losing a file that may hold their work."""

import hashlib
from pathlib import Path

from rangeseg.common import files
from rangeseg.common.errors import UserError, reading
from rangeseg.common.text import printable, warn


def digest(content: bytes | Path) -> str:
    """Return the SHA-256 of some bytes, or of a file's."""
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    total = hashlib.sha256()
    with reading(content), content.open("rb") as file:
        while block := file.read(1 << 20):
            total.update(block)
    return total.hexdigest()


def set_aside(path: Path) -> None:
    """Rename a file that is in the way, and that may hold somebody's work."""
    backup = files.unused(path.with_name(f"{path.name}.bak"))
    path.rename(backup)
    warn(f"{path} may hold your work, so it is kept as {backup.name}")


def deliver(path: Path, content: bytes | str, *, keep_earlier: bool = False) -> None:
    """Write a file that `files.check_outputs` has allowed.

    With `keep_earlier`, a file there that has other content is kept as NAME.bak.
    """
    data = printable(content).encode() if isinstance(content, str) else content
    with files.atomic(path) as temporary:
        temporary.write_bytes(data)
        if keep_earlier and path.is_file() and digest(path) != digest(data):
            set_aside(path)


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
