"""The estimated steps of drives, kept in the user's cache folder so that they are made only once.

The cache may be lost or damaged at any time. Such steps are simply estimated again.
"""

from collections.abc import Sequence

import numpy as np

from rangeseg.common import files, outputs
from rangeseg.common.array_cache import load_arrays, save_arrays
from rangeseg.common.errors import UserError
from rangeseg.common.streams import spread
from rangeseg.common.text import warn
from rangeseg.dataset.identity import scan_key
from rangeseg.dataset.layouts.bag import BagScan
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import ScanRef

# Raise this whenever the odometry or its checks change, so that cached steps are estimated again.
METHOD = 2
SAMPLE_CLOUDS = 16
# The sensor's keys that change where a cloud's points lie, or which of them are valid.
CLOUD_KEYS = {
    *("columns", "value_type", "xyz_scale", "mount"),
    *("fillers", "filler_range", "min_range", "max_range"),
}


def digest_of(refs: Sequence[ScanRef], reader: Reader) -> str:
    """Return a digest of the scans' contents, order and unit, which their names do not change."""
    # A bag's cloud can only be read whole, and its name tells it apart as well.
    clouds = [ref for ref in refs if isinstance(ref, BagScan)]
    sample = [*spread(clouds, SAMPLE_CLOUDS), *(r for r in refs if not isinstance(r, BagScan))]
    contents = [scan_key(ref).split(":")[-2:] for ref in sample]
    contents += [[ref.frame.name, str(ref.size())] for ref in clouds]
    return outputs.digest(repr((contents, reader.sensor.xyz_scale)).encode())[:24]


class StepCache:
    """The file that keeps the odometry of one recording's scans, named by a digest of them."""

    def __init__(self, refs: Sequence[ScanRef], reader: Reader) -> None:
        settings = reader.sensor.model_dump_json(include=CLOUD_KEYS)
        self._key = outputs.digest(f"{digest_of(refs, reader)}{settings}{METHOD}".encode())
        folder = files.user_folder("XDG_CACHE_HOME", "~/.cache")
        self._path = folder and folder / "poses" / f"{self._key[:24]}.npz"

    def load(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the n relative poses (n, 4, 4) and their validity (n,), if they are cached."""
        arrays = load_arrays(self._path, self._key) if self._path else None
        return (arrays["motions"], arrays["holds"]) if arrays else None

    def save(self, motions: np.ndarray, holds: np.ndarray) -> None:
        """Cache the relative poses (n, 4, 4) of consecutive scans, and their validity (n,)."""
        try:
            if not self._path:
                raise UserError("there is no home folder.")
            save_arrays(self._path, self._key, motions=motions, holds=holds)
        except UserError as error:
            warn(f"{error} To keep the estimated poses, set XDG_CACHE_HOME")
