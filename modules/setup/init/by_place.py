"""`init --poses`: splits that share no place."""

from collections.abc import Sequence
from itertools import compress
from pathlib import Path

import numpy as np
import scipy

from rangeseg.common.files import natural
from rangeseg.common.text import counted, warn
from rangeseg.config.load import Config
from rangeseg.dataset.layouts.splitting import as_entries, hold_out, near_in_time
from rangeseg.dataset.poses.locating import CUT_LEAP
from rangeseg.dataset.poses.places import Places
from rangeseg.dataset.scan import ScanRef
from rangeseg.modules.setup.init.new_scans import scans_named

Split = dict[str, list[str]]


def split_files(
    places: Places, files: list[Path], unlabelled: Sequence[Path]
) -> tuple[Split, str] | None:
    """Split the `files` of the `places`, and describe that. Return None if they show only one."""
    is_train, is_valid = places.split()
    train, valid = list(compress(files, is_train)), list(compress(files, is_valid))
    # Across a cut in the drive, only their times tell that two frames are neighbours.
    beyond_a_cut = places.distances(is_valid)[is_train] > CUT_LEAP / 4
    train = list(compress(train, ~(near_in_time(train, valid, train) & beyond_a_cut)))
    if not (train and places.gap):
        warn("the poses show only one place, so the scans are split by their times")
        return None
    # A frame that gets its labels later must join neither split unchecked.
    everything = sorted([*files, *unlabelled], key=natural)
    split = {"train": as_entries(train, everything), "valid": as_entries(valid, everything)}
    left_out = counted(len(files) - len(train) - len(valid), "scan")
    return split, f"split by place, with {left_out} left out between the two"


def split_entries(places: Places, config: Config) -> tuple[Split, str] | None:
    """Regroup the split's sequences if two of them meet, and else return None."""
    split = config.data.split
    entries = [*split.train, *split.valid]
    index_of: dict[ScanRef, int] = {ref: index for index, ref in enumerate(places.refs)}
    members = [[index_of[ref] for ref in scans_named(config, entry)] for entry in entries]
    nearby = [places.near(np.array(scans)) for scans in members]
    meets = np.array([[near[scans].any() for scans in members] for near in nearby])
    if not meets[: len(split.train), len(split.train) :].any():
        return None
    count, group = scipy.sparse.csgraph.connected_components(meets, directed=False)
    if count == 1:
        warn("by their poses all these sequences meet, so validation will see places of training")
        return None
    groups = hold_out([str(number) for number in range(count)])
    regrouped = {
        name: [e for e, g in zip(entries, group, strict=True) if str(g) in numbers]
        for name, numbers in groups.items()
    }
    return regrouped, "split by place: sequences that meet are on one side"
