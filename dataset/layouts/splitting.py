"""Sharing scans out to the splits, so that neighbouring frames stay in one of them."""

import re
from collections.abc import Collection, Sequence
from itertools import groupby, pairwise
from pathlib import Path, PurePath
from typing import NamedTuple

import numpy as np

from rangeseg.common.files import natural
from rangeseg.dataset.formats.file_scan import FileScan
from rangeseg.dataset.scan import ScanRef

HELD_OUT = 0.2
RANGE = " .. "
SPLIT_NAMES = {
    "train": ("train", "training"),
    "valid": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}
# Frames that are fewer seconds apart see much the same place.
MIN_GAP = 5
# A short recording cannot spare so much, so the gap is at most this share of its length. Frames
# that are only numbered may have been thinned out already.
GAP_SHARE, GAP_SHARE_OF_NUMBERS = 0.2, 0.05
FRAME_SECONDS = 0.1
CLOCK = re.compile(r"(?<!\d)(?:(\d{1,10})_(\d{9})|(1\d{9})[._-]?(\d{0,9}))(?!\d)")


class Moment(NamedTuple):
    """When a frame was taken, as far as its name tells."""

    seconds: float
    # None for a time on the clock. A frame's number compares only with those of the files whose
    # paths begin alike.
    timeline: PurePath | None


def name_of(ref: ScanRef) -> PurePath:
    """Return the path whose name tells the scan's time or number."""
    return ref.scan.absolute() if isinstance(ref, FileScan) else PurePath(ref.id)


def moment_of(file: PurePath) -> Moment:
    if time := CLOCK.search(file.name):
        return Moment(float(f"{time[1] or time[3]}.{time[2] or time[4]}0"), None)
    if numbers := re.findall(r"\d{1,18}", file.stem):
        number = max(reversed(numbers), key=len)
        return Moment(
            int(number) * FRAME_SECONDS, file.parent / f"{file.stem.rpartition(number)[0]}#"
        )
    return Moment(0, file)


def nanoseconds_of(ref: ScanRef) -> int | None:
    """Return the exact time in a scan's name, or None if it has none."""
    time = CLOCK.search(name_of(ref).name)
    return int(f"{time[1] or time[3]}{time[2] or time[4]:0<9}") if time else None


def _gap(moments: Sequence[Moment]) -> float:
    """Return the least time in seconds between a training and a validation frame of a recording."""
    share = GAP_SHARE if moments[0].timeline is None else GAP_SHARE_OF_NUMBERS
    length = float(np.ptp([moment.seconds for moment in moments]))
    # A frame that is just the gap away is a neighbour, however the times are rounded.
    return min(MIN_GAP, share * (length + FRAME_SECONDS) + 1e-4) if length else 0


def near_in_time(
    files: Sequence[PurePath], valid: Sequence[PurePath], train: Sequence[PurePath]
) -> np.ndarray:
    """Return which of `files` (n,) were taken just before or after one of the `valid` frames."""
    moments, held_out, trained = (list(map(moment_of, paths)) for paths in (files, valid, train))
    seconds = np.array([moment.seconds for moment in moments])
    near = np.zeros(len(files), bool)
    for timeline in {m.timeline for m in held_out} & {m.timeline for m in moments}:
        gap = _gap([moment for moment in (*held_out, *trained) if moment.timeline == timeline])
        times = np.sort([moment.seconds for moment in held_out if moment.timeline == timeline])
        within = np.searchsorted(times, seconds + gap) > np.searchsorted(
            times, seconds - gap, "right"
        )
        near |= within & [moment.timeline == timeline for moment in moments]
    return near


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
    if all(moment_of(file).timeline is None for file in files):
        files = sorted(files, key=lambda file: moment_of(file).seconds)
    moments = list(map(moment_of, files))
    steps = [
        abs(after.seconds - before.seconds) if before.timeline == after.timeline else MIN_GAP
        for before, after in pairwise(moments)
    ]
    times = np.cumsum([0, *steps])
    gap = _gap([moment for moment in moments if moment.timeline == moments[-1].timeline])
    cuts = np.arange(max(1, len(files) // 2), len(files))
    dropped = (cuts - np.searchsorted(times, times[cuts] - gap, "right")).clip(0)
    usual = len(files) - max(1, round(len(files) * HELD_OUT))
    cost = np.where(dropped < cuts, dropped + np.abs(cuts - usual) / 2, np.inf)
    train, valid = files[: cuts[cost.argmin()]], files[cuts[cost.argmin()] :]
    near = near_in_time(train, valid, train)
    return [file for file, is_near in zip(train, near, strict=True) if not is_near], valid
