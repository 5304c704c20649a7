"""Telling scans apart without reading them whole, also after their folder has moved."""

import hashlib
from collections.abc import Iterable

from rangeseg.dataset.scan import ScanRef

SAMPLE_BYTES = 16384


def short_key(ref: ScanRef) -> str:
    """ID:SIZE, which needs no reading."""
    return f"{ref.id}:{ref.size()}"


def scan_key(ref: ScanRef) -> str:
    """ID:SIZE:DIGEST. Organised clouds all have one size, and every drive numbers them alike."""
    digest = hashlib.sha256(ref.excerpt(SAMPLE_BYTES)).hexdigest()
    return f"{short_key(ref)}:#{digest[:12]}"


class KnownScans:
    """The scans behind stored keys. A checkpoint may hold short keys, which match by size alone."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._keys = set(keys)
        self._short = {self._shorten(key) for key in self._keys}
        self.ids = {key.rpartition(":")[0] for key in self._short}
        self._sizes = {key.rpartition(":")[2] for key in self._short}
        self._contents = {tuple(key.rsplit(":", 2)[1:]) for key in self._keys}

    @staticmethod
    def _shorten(key: str) -> str:
        rest, _, last = key.rpartition(":")
        return rest if last.startswith("#") else key

    def holds(self, key: str) -> bool:
        return key in self._keys or self._shorten(key) in self._keys

    def __contains__(self, ref: ScanRef) -> bool:
        return short_key(ref) in self._short and self.holds(scan_key(ref))

    def has_copy_of(self, ref: ScanRef) -> bool:
        """Like `in`, but under any name."""
        if str(ref.size()) not in self._sizes:
            return False
        return ref in self or tuple(scan_key(ref).rsplit(":", 2)[1:]) in self._contents
