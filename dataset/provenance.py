"""Recognising rangeseg's predictions when they come back as labels.

A prediction leaves a mark, which depends neither on the file's format nor on the order of its
points. Marks are kept in the user's ledger, and in the record of the prediction's folder.
"""

import json
import time
from collections.abc import Collection
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from rangeseg.common import ledger
from rangeseg.common.errors import UserError, reading
from rangeseg.common.outputs import digest
from rangeseg.config.data import NO_LABEL
from rangeseg.config.migrate import lift_prediction_record
from rangeseg.dataset.formats import is_accepted, read_fields
from rangeseg.dataset.formats.edited import is_cloud
from rangeseg.dataset.formats.file_scan import FileScan
from rangeseg.dataset.formats.labels import read_labels
from rangeseg.dataset.layouts.pairing import Pairing
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import (
    CHECKED,
    PROPOSED,
    SAME_POINT,
    Scan,
    ScanRef,
    class_field,
    is_blank,
    returns_of,
    whole_numbers,
)

RECORD = "rangeseg.json"
# A prediction lies at most this many folders below its record, as sequences/NN/predictions does.
RECORD_DEPTH = 4
# In seconds. Archives and some file systems round a file's time down by so much.
TIME_ROUNDING = 2


def id_counts(ids: np.ndarray) -> dict[int, int]:
    """Return how often each of the ids (N,) occurs, without the one for no label."""
    if ids.dtype == np.uint16 and len(ids):
        # Neighbouring points mostly share their id, so counting runs of one id is much quicker.
        ends = np.append(np.flatnonzero(ids[1:] != ids[:-1]), len(ids) - 1)
        counts = np.bincount(ids[ends], np.diff(ends, prepend=-1)).astype(int)
        distinct = np.flatnonzero(counts)
        counts = counts[distinct]
    else:
        distinct, counts = np.unique(ids, return_counts=True)
    return {i: n for i, n in zip(distinct.tolist(), counts.tolist(), strict=True) if i != NO_LABEL}


def key_of(counts: dict[int, int]) -> str:
    """Return a short hash of a scan's histogram of label ids, for looking its labels up."""
    return digest(repr(counts).encode())[:16]


def _places(xyz: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Return a checksum (3,) of a labelling: the points' sum, weighted by their label ids.

    It tells apart two labellings that have equal counts.
    """
    returns = returns_of(xyz)
    return np.einsum("n,ni->i", np.cos(ids[returns] * 2.4 + 1), xyz[returns].astype(float))


class Marker:
    """Logs fingerprints of a job's predictions in the ledger, so that none passes for the truth.

    A prediction may be right at every point, as in a frame with nothing but background. So it
    gets no mark if its scan has those very labels, or if their hash is among the `true_keys`.
    """

    def __init__(self, reader: Reader, true_keys: Collection[str]) -> None:
        self._reader, self._true_keys = reader, true_keys
        self._pairing_below = cache(lambda top: Pairing(top, top))

    def mark(self, ref: ScanRef, scan: Scan, ids: np.ndarray) -> dict[str, str]:
        """Mark the ids (N,), and return {hash of their histogram: checksum of their points}."""
        places = " ".join(f"{value:.8g}" for value in _places(scan.xyz, ids))
        # An editor may drop the slots without a return.
        keys = [key_of(id_counts(kept)) for kept in (ids, ids[returns_of(scan.xyz)])]
        if self._has_already(ref, scan, ids):
            return {}
        marks = {key: places for key in keys if key not in self._true_keys}
        for key in marks:
            if not any(f"{entry} ".startswith(f"{places} ") for entry in ledger.recall(key)):
                ledger.remember(key, f"{places} {time.time():.0f}")
        return marks

    def _has_already(self, ref: ScanRef, scan: Scan, ids: np.ndarray) -> bool:
        field, labels = (self._reader.label_field or "").lower(), []
        with suppress(UserError, OSError):
            if field in scan.fields and PROPOSED not in scan.fields:
                labels.append(whole_numbers(scan.fields[field], ref.source))
            if isinstance(ref, FileScan):
                path = ref.origin()
                paired = self._pairing_below(path.parents[:3][-1]).labels_of(path)
                for file in filter(Path.is_file, [*ref.label_files(), *paired]):
                    labels += (
                        [] if is_cloud(file) else [read_labels(file, self._reader.data.label_type)]
                    )
        return any(np.array_equal(ids, present) for present in labels)


def corrections_in(ref: ScanRef, reader: Reader, counts: dict[int, int]) -> int | None:
    """Return how many labels of a prediction have been changed, or None if they never were one.

    So 0 means that they are model-made. `counts` is their histogram of ids. A prediction is known
    by its cloud's field `proposed`, by its folder's record, or by the ledger.
    """
    paths = ref.label_paths()
    if any(map(is_accepted, paths)):
        return None
    clouds = [read_fields(p, reader.sensor) for p in paths if is_cloud(p) and ref.is_edited()]
    for fields in clouds if paths else [ref.read_fields(reader.sensor)]:
        is_proposal = PROPOSED in fields and not is_blank(fields[PROPOSED])
        if is_proposal and class_field(fields, reader.label_field, ref.source) == "label":
            changed = int(np.count_nonzero(fields["label"] != fields[PROPOSED]))
            # Reading leaves out all but the points that are checked one by one.
            return None if not changed and np.any(fields.get(CHECKED, 0)) else changed
    key, recorded, changed_in_place = key_of(counts), [], None
    for path in map(Path.absolute, paths):
        for file in filter(Path.is_file, (f / RECORD for f in path.parents[:RECORD_DEPTH])):
            record = _recorded(file, file.stat().st_mtime_ns)
            name = path.relative_to(file.parent).as_posix()
            if name in record["digests"] and record["digests"][name] in ("", digest(path)):
                return 0
            recorded += record["marks"].get(key, [])
            if before := record["counts"].get(name):  # a swap of two labels stays unseen
                changed_in_place = max(1, sum(max(0, n - counts.get(i, 0)) for i, n in before))
    return 0 if _is_marked(ref, reader, ledger.recall(key), recorded) else changed_in_place


def _is_marked(ref: ScanRef, reader: Reader, in_ledger: list[str], recorded: list[str]) -> bool:
    """Tell whether a scan's labels have one of these checksums, and were not there before it."""
    if not (in_ledger or recorded):
        return False
    scan = reader.scan(ref, labelled=True)
    places = _places(scan.xyz, np.asarray(scan.labels))
    tolerance = 2 * SAME_POINT / reader.sensor.xyz_scale * len(scan) ** 0.5
    written = max((path.stat().st_mtime for path in ref.label_paths()), default=ref.modified())
    for entries in (in_ledger, recorded):  # only the ledger's end with their time
        marks = (np.array([*entry.split(), 0], float) for entry in entries)
        if times := [m[3] for m in marks if np.allclose(m[:3], places, 1e-6, tolerance)]:
            return bool(min(times) <= written + TIME_ROUNDING)
    return False


@lru_cache(16)
def _recorded(path: Path, _time: int) -> dict[str, Any]:
    """Read a prediction folder's record, with its `marks` as lists by their keys."""
    with reading(path):
        record = lift_prediction_record(json.loads(path.read_bytes()), path)
        marks: dict[str, list[str]] = {}
        for of_scan in record["marks"].values():
            for key, places in of_scan.items():
                marks.setdefault(key, []).append(places)
    return record | {"marks": marks}
