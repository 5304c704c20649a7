"""Telling scans apart without reading them whole, also after their folder has moved."""

import hashlib
from collections import defaultdict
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
    """The scans behind stored keys. A stored digest stands for every digest that begins with it."""

    def __init__(self, keys: Iterable[str]) -> None:
        self.ids: set[str] = set()
        self._digests: dict[tuple[str, str], list[str]] = defaultdict(list)  # by id and size
        self._contents: dict[str, set[str]] = defaultdict(set)  # the digests, by size
        for name, size, digest in map(_parts, keys):
            self.ids.add(name)
            self._digests[name, size].append(digest)
            self._contents[size].add(digest)

    def holds(self, key: str) -> bool:
        name, size, digest = _parts(key)
        return digest.startswith(tuple(self._digests.get((name, size), ())))

    def __contains__(self, ref: ScanRef) -> bool:
        return (ref.id, str(ref.size())) in self._digests and self.holds(scan_key(ref))

    def has_copy_of(self, ref: ScanRef) -> bool:
        """Like `in`, but under any name."""
        digests = self._contents.get(str(ref.size()))
        if not digests:
            return False
        key = scan_key(ref)
        return self.holds(key) or _parts(key)[2] in digests


def _parts(key: str) -> list[str]:
    """Return the id, the size and the digest. Only the id may hold a colon."""
    return key.rsplit(":", 2)
