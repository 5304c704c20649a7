"""Writing files so that a reader sees all of one or none of it."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path

from filelock import FileLock, Timeout

from rangeseg.common.errors import RunError, UserError, reading
from rangeseg.common.text import printable

PARTIAL = ".partial"
LOCK = ".lock"
# The loader workers of a killed run keep its lock for up to five seconds.
LOCK_WAIT_SECONDS = 12
# Files with these suffixes may be checkpoints, scans, labels or bags, which no output replaces.
DATA_SUFFIXES = (
    *(".pt", ".pth", ".bin", ".label", ".npy", ".npz", ".pcd", ".ply", ".las", ".laz"),
    *(".csv", ".txt", ".xyz", ".asc", ".pts", ".tsv", ".bag", ".db3", ".mcap"),
)
# Among those, the tables of `compare` and `suggest`, and a labelled bag, have this at their start.
OUTPUT_SIGNATURES = (b"name,runs,seeds,", b"rank,scan,status,", b"predicted, and no ground truth")


@contextmanager
def atomic(path: Path, *, durable: bool = False, backup: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path, which becomes `path` if the block succeeds.

    `durable` also survives a power cut. The file that is replaced moves to `backup`.
    """
    temporary = path.with_name(f".{path.name}{PARTIAL}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
            if durable:
                with temporary.open("rb+") as file:
                    os.fsync(file.fileno())
            if backup and path.exists():
                path.replace(backup)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write, such as a full disk, into a `RunError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"cannot write {path}: {error.strerror or error}. What was written before is whole."
        ) from error


def write(
    path: Path, content: bytes | str, *, durable: bool = False, backup: Path | None = None
) -> None:
    with atomic(path, durable=durable, backup=backup) as temporary:
        temporary.write_bytes(printable(content).encode() if isinstance(content, str) else content)


@contextmanager
def locked(folder: Path, *, tidy: bool = False) -> Iterator[None]:
    """Create `folder`, and keep other jobs out of it. The lock ends with the process.

    With `tidy`, the lock's file is removed at the end, for a folder that should hold only scans.
    """
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / LOCK).acquire(LOCK_WAIT_SECONDS)
    except Timeout as error:
        raise UserError(
            f"another job is writing into {folder}. Wait for it, or stop it first."
        ) from error
    with held:
        try:
            yield
        finally:
            if tidy:
                with suppress(OSError):  # Windows removes no file that is open
                    (folder / LOCK).unlink()


def expand(path: str | Path) -> Path:
    """Return `path` with ~ replaced by the home folder. An unknown user's ~name stays."""
    return Path(os.path.expanduser(path))


def user_folder(variable: str, default: str) -> Path | None:
    """Return rangeseg's folder below an XDG `variable`, or None for a user without a home."""
    places = os.environ.get(variable, ""), os.path.expanduser(default)
    # XDG's specification says to ignore a relative path.
    return next((Path(place, "rangeseg") for place in places if os.path.isabs(place)), None)


def relative_path(path: Path, start: Path) -> str:
    """Return `path` relative to `start`, or `path` itself if they are on two Windows drives."""
    try:
        return os.path.relpath(path, start)
    except ValueError:
        return str(path)


def check_folder(folder: Path) -> None:
    """Refuse a folder that can be neither written into nor created."""
    nearest = next(place for place in (folder, *folder.parents) if os.path.lexists(place))
    if not nearest.is_dir():
        raise UserError(f"{nearest} is not a folder, so nothing can be written below it.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise UserError(f"{nearest} is not writable. Choose another place for the output.")


def check_outputs(*outputs: Path | None, overwrite: bool) -> None:
    """Refuse, before the work, output files that could not or must not be written after it."""
    paths = [path for path in outputs if path]
    for folder in dict.fromkeys(path.parent for path in paths):
        check_folder(folder)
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


def natural(name: object) -> list[str | int]:
    """Return a sort key for a name that puts frame 9 before frame 10."""
    parts = re.split(r"(\d+)", str(name))
    return [int(part) if i % 2 else part for i, part in enumerate(parts)]


def unused(path: Path) -> Path:
    """Return `path` if it is free, and else the first free one of NAME-2, NAME-3 and so on."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in count(2))
    return next(place for place in chain([path], numbered) if not place.exists())
