"""The estimated steps of drives, kept in the user's cache folder so that they are made only once.

The cache may be lost or damaged at any time. Such steps are simply estimated again.
"""

import io
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rangeseg.common import files, outputs
from rangeseg.common.errors import UserError, reading
from rangeseg.common.text import warn
from rangeseg.dataset.poses.drive import digest_of
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import ScanRef

# The sensor's keys that change where a cloud's points lie, or which of them are valid.
CLOUD_KEYS = {
    *("columns", "value_type", "xyz_scale", "mount"),
    *("fillers", "filler_range", "min_range", "max_range"),
}


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(home):  # XDG's specification says to ignore a relative path
        home = os.path.expanduser("~/.cache")
    return Path(home, "rangeseg", "poses")


def cache_file(refs: Sequence[ScanRef], reader: Reader) -> Path:
    """Return the file that caches these scans' odometry, named by a digest of them."""
    key = digest_of(refs, reader) + reader.sensor.model_dump_json(include=CLOUD_KEYS)
    return cache_folder() / f"{outputs.digest(key.encode())[:24]}.npz"


def load_steps(path: Path) -> tuple[np.ndarray, np.ndarray] | None:
    """Read the relative poses (n, 4, 4) and their validity (n,), or None without a sound file."""
    try:
        with reading(path), np.load(io.BytesIO(path.read_bytes())) as stored:
            return stored["motions"], stored["holds"]
    except UserError:
        return None


def save_steps(path: Path, motions: np.ndarray, holds: np.ndarray) -> None:
    """Cache n relative poses of consecutive scans (n, 4, 4), and whether each is valid (n,)."""
    content = io.BytesIO()
    np.savez(content, motions=motions, holds=holds)
    try:
        files.write(path, content.getvalue())
    except UserError:
        warn(f"{path.parent} cannot be written, so the poses are not kept. Set XDG_CACHE_HOME")
