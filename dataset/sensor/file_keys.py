"""Guessing how a sensor's files are to be read."""

from collections.abc import Sequence
from typing import Any

from rangeseg.common.errors import reading
from rangeseg.common.streams import spread
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.formats.arrays import guess_bin, usual_columns
from rangeseg.dataset.formats.file_scan import FileScan
from rangeseg.dataset.scan import INTENSITY_FIELDS, ScanRef, check_point_limit

MAX_POINT_BYTES = 64


def scan_keys(refs: Sequence[ScanRef], given: Sensor) -> dict[str, Any]:
    """Guess the keys of `dataset.sensor` that are needed to read these scans' files."""
    ref = max(spread(list(refs), 8), key=lambda ref: ref.size())  # since one may be empty
    keys: dict[str, Any] = {}
    if isinstance(ref, FileScan) and ref.scan.suffix.lower() == ".bin":
        check_point_limit(ref.size() // MAX_POINT_BYTES, f"{ref.scan}, by size,")
        with reading(ref.scan):
            kind, count = guess_bin(ref.scan, given)
        keys["value_type"] = kind or given.value_type
        if count and count != 4 and not given.columns:
            keys["columns"] = usual_columns(count)
    fields = ref.read_fields(given.model_copy(update=keys))
    if given.intensity_field == "auto" and not any(name in fields for name in INTENSITY_FIELDS):
        keys["intensity_field"] = "reflectivity" if "reflectivity" in fields else "none"
    return keys
