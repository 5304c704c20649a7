"""Writing the files that users ask for, without losing a file that may hold their work."""

import hashlib
import os
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from rangeseg.common import files
from rangeseg.common.errors import UserError, reading
from rangeseg.common.text import printable, warn

# Files with these suffixes may be checkpoints, scans, labels or bags, which no output replaces.
DATA_SUFFIXES = (
    *(".pt", ".pth", ".bin", ".label", ".npy", ".npz", ".pcd", ".ply", ".las", ".laz"),
    *(".csv", ".txt", ".xyz", ".asc", ".pts", ".tsv", ".bag", ".db3", ".mcap"),
)
# The metadata of a labelled bag says this of its labels.
PREDICTED = "predicted, and no ground truth"
# Among those, the tables of `compare` and `suggest`, and a labelled bag, have this at their start.
OUTPUT_SIGNATURES = (b"name,runs,seeds,", b"rank,scan,status,", PREDICTED.encode())
# The locks on the outputs of the running command. The command line releases them.
RESERVED = ExitStack()


def digest(content: bytes | Path) -> str:
    """Return the SHA-256 of some bytes, or of a file's."""
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    total = hashlib.sha256()
    with reading(content), content.open("rb") as file:
        while block := file.read(1 << 20):
            total.update(block)
    return total.hexdigest()


def reserve(*outputs: Path | None, overwrite: bool) -> None:
    """Check a command's output files, and keep other jobs from writing them until it ends."""
    check_outputs(*outputs, overwrite=overwrite)
    for path in filter(None, outputs):
        RESERVED.enter_context(files.locked(path, is_file=True))
    check_outputs(*outputs, overwrite=overwrite)  # another job may just have ended


def check_outputs(*outputs: Path | None, overwrite: bool) -> None:
    """Refuse, before the work, output files that could not or must not be written after it."""
    paths = [path for path in outputs if path]
    for folder in dict.fromkeys(path.parent for path in paths):
        files.check_folder(folder)
    for name, uses in Counter(map(os.path.abspath, paths)).items():
        if uses > 1:
            raise UserError(f"two outputs would both be {name}. Give each its own name.")
    for path in paths:
        if path.is_dir():
            raise UserError(f"{path} is a folder. Give the name of a file.")
        if path.is_file() and _may_be_data(path):
            raise UserError(
                f"{path} may be a checkpoint, a scan or labels, so it is never replaced. Choose "
                "another name, or move it away."
            )
        if path.exists() and not overwrite:
            raise UserError(f"{path} exists already. Choose another name, or pass --overwrite.")


def _may_be_data(path: Path) -> bool:
    """Tell whether a file may be a checkpoint, a scan or labels, and not an earlier output."""
    if path.name.endswith((".sample.npz", ".zip")):  # of `export` and of `predict --zip`
        return False
    with reading(path), path.open("rb") as file:
        start = file.read(256)
    if path.suffix.lower() in DATA_SUFFIXES:
        return not any(signature in start for signature in OUTPUT_SIGNATURES)
    return start.startswith((b"PK", b"\x80"))  # torch's two formats, which may have any name


def set_aside(path: Path) -> None:
    """Rename a file that is in the way, and that may hold somebody's work."""
    backup = files.unused(path.with_name(f"{path.name}.bak"))
    path.rename(backup)
    warn(f"{path} may hold your work, so it is kept as {backup.name}")


def deliver(path: Path, content: bytes | str, *, keep_earlier: bool = False) -> None:
    """Write a file that `check_outputs` has allowed.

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
