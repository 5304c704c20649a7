"""Telling whether two scans are the same, also under another name or in another format.

Checkpoints and records store the keys that are made here, so their forms must never change.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import compress

import numpy as np

from rangeseg.common import outputs
from rangeseg.common.errors import UserError
from rangeseg.common.streams import in_threads, progress
from rangeseg.dataset.formats.writing import LAS_STEP
from rangeseg.dataset.layouts.bag import BagScan
from rangeseg.dataset.layouts.pairing import stem_of
from rangeseg.dataset.layouts.times import name_of
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import Scan, ScanRef, returns_of, same_points

SAMPLE_BYTES = 16384
# An editor may have cropped a scan, but this share of the points that are left are the scan's.
MIN_SHARED_POINTS = 0.95
# Of a larger set of scans, only those from an editor are read for their `point_key`.
MAX_READ_BYTES = 2 * 10**9


def short_key(ref: ScanRef) -> str:
    """Return "ID:SIZE", which identifies a scan by its name and its bytes' count alone."""
    return f"{ref.id}:{ref.size()}"


def scan_key(ref: ScanRef) -> str:
    """Return "ID:SIZE:#DIGEST", which identifies a scan by name, size and a hash of a part."""
    digest = outputs.digest(ref.excerpt(SAMPLE_BYTES))
    return f"{short_key(ref)}:#{digest[:12]}"


def content_key(ref: ScanRef, scan: Scan) -> str:
    """Return a hash of all the fields of `scan`, which any change to its data alters."""
    total = hashlib.sha256()
    for values in scan.fields.values():
        total.update(values.tobytes())
    topic = f"{ref.frame.topic.name}:" if isinstance(ref, BagScan) else ""
    return topic + total.hexdigest()[:24]


def point_key(xyz: np.ndarray) -> str:
    """Return a fingerprint of points (N, 3) that survives reordering and a change of format.

    It has the form :RETURNS:@SUMS, with the number of returns and the sums of their coordinates.
    """
    returns = xyz[returns_of(xyz)].astype(float)
    sums = [*returns.sum(0), *np.abs(returns).sum(0)]
    return f":{len(returns)}:@{','.join(f'{value:.3f}' for value in sums)}"


def point_keys(reader: Reader, refs: Sequence[ScanRef]) -> list[str]:
    """Return a fingerprint of each scan's points; in a very large set, only of edited scans."""
    if sum(ref.size() for ref in refs) > MAX_READ_BYTES:
        refs = [ref for ref in refs if ref.is_edited()]
    return list(in_threads(lambda ref: point_key(reader.scan(ref).xyz), refs, 8))


def without_names(keys: Iterable[str]) -> list[str]:
    """Strip the ID from keys "ID:SIZE:#DIGEST", so that they reveal no file name."""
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
        """Tell whether a fingerprint of a scan's bytes or points is that of a known scan."""
        name, size, digest = _parts(key)
        if not digest.startswith("@"):
            return digest.startswith(tuple(self._digests.get((name, size), ())))
        if size == "0" or size not in self._sums:
            return False
        gaps = np.abs(np.array(self._sums[size]) - np.array(digest[1:].split(","), float))
        # This allows for LAS's rounding. With `SAME_POINT`, a standing robot's frames could match.
        return bool((gaps <= 0.001 + 1.5 * LAS_STEP * int(size) ** 0.5).all(1).any())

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
    """Return those of `refs` whose bytes or points match one of the stored fingerprints."""
    known = KnownScans(keys)
    is_copy = in_threads(lambda ref: known.has_copy_of(ref, lambda: reader.scan(ref).xyz), refs, 8)
    return list(compress(refs, is_copy))


def find_frames(
    scans: Sequence[ScanRef], scan_reader: Reader, frames: Sequence[ScanRef], frame_reader: Reader
) -> dict[ScanRef, int]:
    """Return the index among a drive's `frames` of each of the `scans` that is a copy of one.

    A copy may have been renamed, or else cropped.
    """

    def points_of(index: int) -> np.ndarray:
        try:
            return frame_reader.scan(frames[index]).xyz
        except UserError:  # whoever labels that frame reports it
            return np.zeros((0, 3))

    by_name = defaultdict(list)
    for index, frame in enumerate(frames):
        by_name[stem_of(name_of(frame).name)].append(index)
    indices, renamed = {}, {}
    for ref in scans:
        xyz = scan_reader.scan(ref).xyz
        for index in by_name[stem_of(name_of(ref).name)]:
            shared = same_points(xyz, points_of(index), frame_reader.sensor) >= 0
            if shared.sum() > MIN_SHARED_POINTS * len(returns_of(xyz)):
                indices[ref] = index
                break
        else:
            renamed[ref] = KnownScans([point_key(xyz)])
    if renamed:
        keys = in_threads(lambda index: point_key(points_of(index)), range(len(frames)))
        for index, key in enumerate(progress(keys, len(frames), "finding the labelled frames")):
            indices = {ref: index for ref, known in renamed.items() if known.holds(key)} | indices
    return indices


def _parts(key: str) -> list[str]:
    """Split a key "ID:SIZE:DIGEST" into those three parts. Only the ID may hold a colon."""
    return key.rsplit(":", 2)
