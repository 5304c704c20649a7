"""Writing files so that a reader sees all of one or none of it."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path
from uuid import uuid4

from filelock import FileLock, Timeout

from rangeseg.common.errors import RunError, UserError
from rangeseg.common.text import printable

PARTIAL = ".partial"
LOCK = ".lock"
# The loader workers of a killed run keep its lock for up to five seconds.
LOCK_WAIT_SECONDS = 12


@contextmanager
def atomic(
    path: Path, *, durable: bool = False, backup: Path | None = None, shared: bool = False
) -> Iterator[Path]:
    """Yield a temporary path, which becomes `path` if the block succeeds.

    `durable` also survives a power cut. The file that is replaced moves to `backup`. Under a lock,
    the temporary name is fixed, so that the next job takes over what a killed one has left. A
    `shared` file has no lock, and so gets a name that no other job has.
    """
    temporary = path.with_name(f".{path.name}{f'.{uuid4().hex}' * shared}{PARTIAL}")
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
def locked(place: Path, *, is_file: bool = False) -> Iterator[None]:
    """Keep other jobs from writing into a folder, or one file. The lock ends with the process.

    The lock's own file is removed at the end, and so are new folders that have stayed empty.
    """
    lock = place.with_name(f".{place.name}{LOCK}") if is_file else place / LOCK
    new_folders = [folder for folder in lock.parents if not folder.exists()]
    lock.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(lock).acquire(0 if is_file else LOCK_WAIT_SECONDS)
    except Timeout as error:
        raise UserError(
            f"another job is writing into {place}. Wait for it, or stop it first."
        ) from error
    try:
        with held:
            try:
                yield
            finally:
                with suppress(OSError):  # Windows removes no file that is open
                    lock.unlink()
    finally:
        for folder in new_folders:
            with suppress(OSError):
                folder.rmdir()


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


def natural(name: object) -> list[str | int]:
    """Return a sort key for a name that puts frame 9 before frame 10."""
    parts = re.split(r"(\d+)", str(name))
    return [int(part) if i % 2 else part for i, part in enumerate(parts)]


def unused(path: Path) -> Path:
    """Return `path` if it is free, and else the first free one of NAME-2, NAME-3 and so on."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in count(2))
    return next(place for place in chain([path], numbered) if not place.exists())
