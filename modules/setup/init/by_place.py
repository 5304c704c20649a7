"""Splits that share no place, and the keys by which a data file remembers the places."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import scipy

from rangeseg.common.files import natural, relative_path
from rangeseg.common.text import counted, warn
from rangeseg.config.load import Config
from rangeseg.dataset.layouts.splitting import as_entries, hold_out
from rangeseg.dataset.poses.places import Places, remembered_sources, with_poses
from rangeseg.dataset.poses.sources import ESTIMATE, beside, is_estimate
from rangeseg.dataset.poses.trajectory import POSE_FILE
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import ScanRef

Split = dict[str, list[str]]


def places_of(
    refs: Sequence[ScanRef], config: Config, poses: Path | None
) -> tuple[Places | None, list[str]]:
    """Return the scans' places if anything tells some, and the new value of the key `poses`."""
    data, known = config.data, remembered_sources(config.data)
    folders = {ref.id.rpartition("/")[0]: ref for ref in refs}
    if not (poses or known or any(beside(ref, POSE_FILE) for ref in folders.values())):
        return None, []
    estimate = is_estimate(poses) or ESTIMATE in data.poses
    locator, recordings = with_poses(refs, Reader(config), poses, known, estimate=estimate)
    used = [relative_path(Path(r.source), Path(data.root or ".")) for r in recordings if r.source]
    if poses and poses.name == str(poses) and not poses.exists():  # it also serves later folders
        used.append(ESTIMATE if is_estimate(poses) else poses.name)
    return Places(locator, recordings, data.split.gap), list(dict.fromkeys([*data.poses, *used]))


def split_files(
    places: Places, file_of: dict[ScanRef, Path], unlabelled: Sequence[Path]
) -> tuple[Split, str] | None:
    """Split the labelled scans' files, and describe that. Return None if they show one place."""
    train, valid = (
        [file_of[places.refs[index]] for index in part]
        for part in places.split(places.indices(list(file_of)))
    )
    if not (train and places.gap):
        warn("the poses show only one place, so the scans are split by their times")
        return None
    # A frame that gets its labels later must join neither split unchecked.
    everything = sorted([*file_of.values(), *unlabelled], key=natural)
    split = {"train": as_entries(train, everything), "valid": as_entries(valid, everything)}
    left_out = counted(len(file_of) - len(train) - len(valid), "scan")
    return (
        split,
        f"split by place, {places.gap:g} m apart, with {left_out} left out between the two",
    )


def split_entries(
    places: Places, scans_of: dict[str, list[ScanRef]], valid: Sequence[str]
) -> tuple[Split, str] | None:
    """Regroup the sequences if one for training meets a `valid` one, and else return None."""
    entries, members = list(scans_of), list(map(places.indices, scans_of.values()))
    is_valid = np.isin(entries, valid)
    held_out = np.concatenate([members[i] for i in np.flatnonzero(is_valid)])
    if np.isin(np.flatnonzero(places.near(held_out)), held_out).all():
        return None
    meets = [[near[scans].any() for scans in members] for near in map(places.near, members)]
    count, group = scipy.sparse.csgraph.connected_components(np.array(meets), directed=False)
    if count == 1:
        warn("by their poses all these sequences meet, so validation will see places of training")
        return None
    groups = hold_out([str(number) for number in range(count)])
    regrouped = {
        name: [e for e, g in zip(entries, group, strict=True) if str(g) in numbers]
        for name, numbers in groups.items()
    }
    return regrouped, "split by place: sequences that meet are on one side"
