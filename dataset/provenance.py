"""Recognising rangeseg's predictions when they come back as labels.

A prediction leaves a mark, which depends neither on the file's format nor on the order of its
points. Marks are kept in the user's ledger, and in the record of the prediction's folder.
"""

import json
from collections.abc import Collection
from functools import lru_cache
from pathlib import Path

import numpy as np

from rangeseg.common import ledger
from rangeseg.common.errors import reading
from rangeseg.common.outputs import digest
from rangeseg.config.data import NO_LABEL
from rangeseg.config.migrate import lift_prediction_record
from rangeseg.dataset.formats import read_fields
from rangeseg.dataset.formats.edited import is_cloud
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import (
    SAME_POINT,
    ScanRef,
    class_field,
    is_as_proposed,
    is_blank,
    returns_of,
)

RECORD = "rangeseg.json"
ACCEPTED = "accepted.sha256"
# A prediction lies at most this many folders below its record, as sequences/NN/predictions does.
RECORD_DEPTH = 4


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


def mark(xyz: np.ndarray, ids: np.ndarray, true_keys: Collection[str] = ()) -> dict[str, str]:
    """Log fingerprints of a prediction in the user's ledger, so that it never passes for truth.

    Return them as {hash of the ids' histogram: checksum of the labelled points}. Hashes in
    `true_keys` are left out: they are those of real labels, which a prediction can equal.
    """
    places = " ".join(f"{value:.8g}" for value in _places(xyz, ids))
    # An editor may drop the slots without a return.
    marks = {key_of(id_counts(kept)): places for kept in (ids, ids[returns_of(xyz)])}
    marks = {key: marks[key] for key in marks if key not in true_keys}
    for key in marks:
        ledger.remember(key, places)
    return marks


def is_prediction(ref: ScanRef, reader: Reader, counts: dict[int, int]) -> bool:
    """Tell whether a scan's labels are an unedited prediction that the user has not accepted.

    `counts` is their histogram of ids.
    """
    paths = ref.label_paths()
    return _was_predicted(ref, reader, counts, paths) and not any(map(is_accepted, paths))


def _was_predicted(ref: ScanRef, reader: Reader, counts: dict[int, int], paths: list[Path]) -> bool:
    """Tell whether label files equal a prediction that rangeseg has noted anywhere.

    It may be noted in the cloud's field `proposed`, in a prediction folder, or in the user's
    ledger.
    """
    key = key_of(counts)
    marked = ledger.recall(key)
    for path in paths:
        if is_cloud(path) and ref.is_edited():
            fields = read_fields(path, reader.sensor)
            field = class_field(fields, reader.label_field, path)
            if field == "label" and is_as_proposed(fields) and not is_blank(fields[field]):
                return True
        for folder in list(path.absolute().parents)[:RECORD_DEPTH]:
            if (folder / RECORD).is_file():
                marks, unknown = _recorded(folder / RECORD, (folder / RECORD).stat().st_mtime_ns)
                if path.absolute() in unknown:
                    return True
                marked += marks.get(key, [])
    if not marked:
        return False
    scan = reader.scan(ref, labelled=True)
    places = _places(scan.xyz, np.asarray(scan.labels))
    tolerance = 2 * SAME_POINT / reader.sensor.xyz_scale * len(scan) ** 0.5
    checksums = (np.array(text.split(), float) for text in marked)
    return any(np.allclose(checksum, places, 1e-6, tolerance) for checksum in checksums)


@lru_cache(16)
def _recorded(path: Path, _time: int) -> tuple[dict[str, list[str]], set[Path]]:
    """Read a prediction folder's fingerprints of its labels, and the files that have none."""
    with reading(path):
        record = lift_prediction_record(json.loads(path.read_bytes()), path)
        marks: dict[str, list[str]] = {}
        for of_scan in record["marks"].values():
            for key, places in of_scan.items():
                marks.setdefault(key, []).append(places)
        unknown = {path.parent / name for name, digest in record["digests"].items() if not digest}
    return marks, unknown


def is_accepted(path: Path) -> bool:
    """Tell whether `rangeseg accept` has been run on this label file, as it is now."""
    listing = path.with_name(ACCEPTED)
    with reading(listing):
        return listing.is_file() and digest(path).encode() in listing.read_bytes()
