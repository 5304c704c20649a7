"""Finding labelled scans among a drive's frames, and laying their labels onto those."""

from collections.abc import Sequence

import numpy as np
import scipy

from rangeseg.common.errors import UserError
from rangeseg.common.streams import in_threads, progress
from rangeseg.dataset.identity import KnownScans, point_key
from rangeseg.dataset.layouts.pairing import stem_of
from rangeseg.dataset.layouts.splitting import name_of
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import Scan, ScanRef, returns_of

# In the files' unit. Saving with two decimals moves a point by less.
SAME_POINT = 0.01
# An editor may have cropped a scan, but nearly all points that it has left are the frame's own.
MIN_SHARED_POINTS = 0.95
PROBES = 500


def _nearest(among: Scan, xyz: np.ndarray) -> np.ndarray:
    """Return for each point (n, 3) the slot of `among` that holds it, or -1."""
    returns = returns_of(among.xyz)
    tree = scipy.spatial.KDTree(among.xyz[returns], balanced_tree=False, compact_nodes=False)
    return np.append(returns, -1)[tree.query(xyz, distance_upper_bound=SAME_POINT)[1]]


def _is_part_of(scan: Scan, frame: Scan) -> bool:
    probes = scan.xyz[returns_of(scan.xyz)]
    probes = probes[:: max(1, len(probes) // PROBES)]
    return bool(len(probes)) and (_nearest(frame, probes) >= 0).mean() >= MIN_SHARED_POINTS


def ids_for(frame: Scan, labelled: Scan, no_label: int) -> np.ndarray:
    """Return the ids (N,) for the slots of `frame`, from a labelled copy in any order."""
    assert labelled.labels is not None
    if np.array_equal(frame.xyz, labelled.xyz, equal_nan=True):
        return labelled.labels
    ids, returns = np.full(len(frame), no_label), returns_of(frame.xyz)
    ids[returns] = np.append(labelled.labels, no_label)[_nearest(labelled, frame.xyz[returns])]
    return ids


def find_frames(
    scans: Sequence[ScanRef], their_reader: Reader, frames: Sequence[ScanRef], reader: Reader
) -> dict[ScanRef, int]:
    """Return the index among `frames` of each of the `scans` that is one of them.

    A name only says where to look first. The points decide, so a scan may have been renamed.
    """

    def stem(ref: ScanRef) -> str:
        return stem_of(name_of(ref).name)

    def read(index: int) -> Scan:
        try:
            return reader.scan(frames[index])
        except UserError:  # whoever labels that frame reports it
            return Scan(np.zeros((0, 3)))

    namesakes: dict[str, list[int]] = {}
    for index, frame in enumerate(frames):
        namesakes.setdefault(stem(frame), []).append(index)
    found, missing = {}, {}
    for ref in scans:
        scan = their_reader.scan(ref)
        same = (i for i in namesakes.get(stem(ref), ()) if _is_part_of(scan, read(i)))
        if (index_found := next(same, None)) is None:
            missing[ref] = point_key(scan.xyz)
        else:
            found[ref] = index_found

    if missing:
        wanted = KnownScans(missing.values())
        keys = in_threads(lambda index: point_key(read(index).xyz), range(len(frames)))
        for index, key in enumerate(progress(keys, len(frames), "finding the labelled frames")):
            if wanted.holds(key):
                for ref in filter(lambda own: KnownScans([key]).holds(missing[own]), missing):
                    found.setdefault(ref, index)
    return found
