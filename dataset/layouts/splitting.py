"""Sharing scans out to the splits, so that neighbouring frames stay in one of them."""

from collections.abc import Collection, Sequence
from itertools import groupby, pairwise
from pathlib import Path

import numpy as np

from rangeseg.common.files import natural
from rangeseg.dataset.layouts.times import MIN_GAP, gap_in, in_time_order, moments_of, near_in_time

HELD_OUT = 0.2
RANGE = " .. "
SPLIT_NAMES = {
    "train": ("train", "training"),
    "valid": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}


def hold_out(groups: list[str]) -> dict[str, list[str]]:
    """Return a split that trains on `groups`, except for the last fifth, which validates."""
    cut = len(groups) - max(1, round(len(groups) * HELD_OUT))
    return {"train": groups[:cut], "valid": groups[cut:]}


def split_folder(file: Path) -> tuple[str, str] | None:
    """Return the split and the path of a folder such as `val` above the file, or else None."""
    for depth, part in enumerate(file.parts[:-1], 1):
        for split, names in SPLIT_NAMES.items():
            if part.lower() in names:
                return split, "/".join(file.parts[:depth])
    return None


def as_entries(chosen: Collection[Path], among: Sequence[Path]) -> list[str]:
    """Return entries for a split, files or ranges of them, that name just the `chosen` files."""
    entries = []
    wanted = set(chosen)
    for (is_wanted, _), run in groupby(among, lambda file: (file in wanted, file.parent)):
        names = [file.as_posix() for file in run]
        if is_wanted:
            entries.append(RANGE.join(dict.fromkeys([names[0], names[-1]])))
    return entries


def split_of_files(files: list[Path], unlabelled: Sequence[Path] = ()) -> dict[str, list[str]]:
    """Split files by their folders' names, else by whole folders, else at a gap in time."""
    named: dict[str, list[str]] = {}
    training = []
    for file in files:
        if split_and_folder := split_folder(file):
            split, folder = split_and_folder
            if folder not in named.setdefault(split, []):
                named[split].append(folder)
            if split == "train":
                training.append(file)
    if "train" in named and "valid" in named:
        return named
    if training:
        files = training
    else:
        named = {}
    folders = list(dict.fromkeys(file.parent for file in files))
    known = set(folders)
    if len(folders) > 1 and not any(known.intersection(folder.parents) for folder in folders):
        by_folder = hold_out([folder.as_posix() for folder in folders])
        valid = [file for file in files if file.parent.as_posix() in by_folder["valid"]]
        train = [file for file in files if file.parent.as_posix() not in by_folder["valid"]]
        # The folders may be rounds of labelling, whose frames come from all over one drive.
        if not near_in_time(train, valid, train).any():
            return named | by_folder
    train, valid = _split_in_time(files)
    # A frame that gets its labels later must not join the validation set.
    everything = sorted([*files, *unlabelled], key=natural)
    return named | {"train": as_entries(train, files), "valid": as_entries(valid, everything)}


def _split_in_time(files: list[Path]) -> tuple[list[Path], list[Path]]:
    """Split off about the last fifth for validation, and drop its neighbours from the rest."""
    if len(files) < 2:
        return files, []
    files = [files[index] for index in in_time_order(files)]
    moments = moments_of(files)
    steps = [
        abs(after.seconds - before.seconds) if before.timeline == after.timeline else MIN_GAP
        for before, after in pairwise(moments)
    ]
    times = np.cumsum([0, *steps])
    gap = gap_in([moment for moment in moments if moment.timeline == moments[-1].timeline])
    cuts = np.arange(max(1, len(files) // 2), len(files))
    dropped = (cuts - np.searchsorted(times, times[cuts] - gap, "right")).clip(0)
    usual = len(files) - max(1, round(len(files) * HELD_OUT))
    cost = np.where(dropped < cuts, dropped + np.abs(cuts - usual) / 2, np.inf)
    train, valid = files[: cuts[cost.argmin()]], files[cuts[cost.argmin()] :]
    near = near_in_time(train, valid, train)
    return [file for file, is_near in zip(train, near, strict=True) if not is_near], valid
