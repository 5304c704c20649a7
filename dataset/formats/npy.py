"""numpy's own files, opened without pickles and safely from several threads."""

import os
import sys
import threading
import zipfile
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import numpy as np

# The shape and type of each array in an .npz file, by its name.
Shapes = dict[str, tuple[tuple[int, ...], np.dtype]]


def _parsing_lock() -> AbstractContextManager[object]:
    """Return a lock for parsing .npy headers, on the versions of Python that need one.

    numpy parses each header with `ast`, which threads cannot share in Python 3.11.0 to 3.11.7. A
    sound file would now and then fail with a SystemError (CPython's issue 106905).
    """
    if not (3, 11) <= sys.version_info < (3, 11, 8):
        return nullcontext()
    lock = threading.Lock()
    if hasattr(os, "register_at_fork"):
        # A loader worker must not inherit the lock from a thread that it does not have.
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
    return lock


PARSING = _parsing_lock()


def load(path: Path, *, mapped: bool = False) -> np.ndarray:
    """Read an .npy file. If `mapped`, only its header is read at first."""
    with PARSING:
        return np.load(path, mmap_mode="r" if mapped else None, allow_pickle=False)


def load_members(path: Path, names: list[str]) -> dict[str, np.ndarray]:
    """Read the named arrays of an .npz file."""
    with PARSING, np.load(path, allow_pickle=False) as archive:
        return {name: archive[name] for name in dict.fromkeys(names)}


def member_shapes(path: Path) -> Shapes:
    """Return the shape and type of each array in an .npz file, from their headers alone."""
    shapes = {}
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            with archive.open(name) as file, PARSING:
                first_version = np.lib.format.read_magic(file) == (1, 0)
                read = (
                    np.lib.format.read_array_header_1_0
                    if first_version
                    else np.lib.format.read_array_header_2_0
                )
                shape, _, kind = read(file)
            shapes[name.removesuffix(".npy")] = shape, kind
    return shapes
