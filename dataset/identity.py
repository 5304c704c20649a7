"""Recognising a scan that has been seen before, also under another name or in another format."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import compress

import numpy as np

from rangeseg.common import outputs
from rangeseg.common.streams import in_threads
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import ScanRef, returns_of

SAMPLE_BYTES = 16384
# In the files' unit. LAS rounds a coordinate by less, and two real scans differ by far more.
ROUNDING = 1.5e-4
# Of a larger set of scans, only those from an editor are read for their `point_key`.
MAX_READ_BYTES = 2 * 10**9


def short_key(ref: ScanRef) -> str:
    """Return the scan's key ID:SIZE, which needs no reading."""
    return f"{ref.id}:{ref.size()}"


def scan_key(ref: ScanRef) -> str:
    """Return the scan's key ID:SIZE:#DIGEST, in which the digest is of an excerpt of its bytes."""
    digest = outputs.digest(ref.excerpt(SAMPLE_BYTES))
    return f"{short_key(ref)}:#{digest[:12]}"


def point_key(xyz: np.ndarray) -> str:
    """Return the key :RETURNS:@SUMS of points (N, 3), which survives a change of file format."""
    returns = xyz[returns_of(xyz)].astype(float)
    sums = [*returns.sum(0), *np.abs(returns).sum(0)]
    return f":{len(returns)}:@{','.join(f'{value:.3f}' for value in sums)}"


def point_keys(reader: Reader, refs: Sequence[ScanRef]) -> list[str]:
    """Return the `point_key` of each scan; in a very large set, only of those from an editor."""
    if sum(ref.size() for ref in refs) > MAX_READ_BYTES:
        refs = [ref for ref in refs if ref.is_edited()]
    return list(in_threads(lambda ref: point_key(reader.scan(ref).xyz), refs, 8))


def without_names(keys: Iterable[str]) -> list[str]:
    """Return the keys that tell a scan by its content alone, without their ids."""
    return [f":{size}:{digest}" for _, size, digest in map(_parts, keys) if digest != "#"]


class KnownScans:
    """A set of scans, given by their stored keys, in which other scans can be looked up.

    A stored digest matches every digest that begins with it.
    """

    def __init__(self, keys: Iterable[str]) -> None:
        self.ids: set[str] = set()
        self._digests: dict[tuple[str, str], list[str]] = defaultdict(list)  # by id and size
        self._contents: dict[str, set[str]] = defaultdict(set)  # the digests, by size
        self._sums: dict[str, list[list[float]]] = defaultdict(list)  # by the number of returns
        for name, size, digest in map(_parts, keys):
            if digest.startswith("@"):
                self._sums[size].append([float(value) for value in digest[1:].split(",")])
                continue
            self.ids.add(name)
            self._digests[name, size].append(digest)
            self._contents[size].add(digest)

    def holds(self, key: str) -> bool:
        """Tell whether `key`, a `scan_key` or a `point_key`, is that of one of the known scans."""
        name, size, digest = _parts(key)
        if not digest.startswith("@"):
            return digest.startswith(tuple(self._digests.get((name, size), ())))
        if size == "0" or size not in self._sums:
            return False
        gaps = np.abs(np.array(self._sums[size]) - np.array(digest[1:].split(","), float))
        return bool((gaps <= 0.001 + ROUNDING * int(size) ** 0.5).all(1).any())

    def has_copy_of(self, ref: ScanRef, points: Callable[[], np.ndarray]) -> bool:
        """Tell whether `ref` is one of the known scans, under any name and in any format.

        `points` gives its points (N, 3), and is called only if its bytes do not tell.
        """
        if digests := self._contents.get(str(ref.size())):
            key = scan_key(ref)
            if self.holds(key) or _parts(key)[2] in digests:
                return True
        return bool(self._sums) and self.holds(point_key(points()))


def copies_among(refs: Sequence[ScanRef], keys: Iterable[str], reader: Reader) -> list[ScanRef]:
    """Return those of `refs` that are copies of the scans with these stored `keys`."""
    known = KnownScans(keys)
    found = in_threads(lambda ref: known.has_copy_of(ref, lambda: reader.scan(ref).xyz), refs, 8)
    return list(compress(refs, found))


def _parts(key: str) -> list[str]:
    """Split a key into its id, its size and its digest. Only the id may hold a colon."""
    return key.rsplit(":", 2)
