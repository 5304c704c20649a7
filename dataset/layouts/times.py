"""When scans were taken, and so in which order, as far as their names tell."""

import re
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from rangeseg.common.files import natural
from rangeseg.dataset.formats.file_scan import FileScan
from rangeseg.dataset.scan import ScanRef

SECOND = 10**9
# In nanoseconds. Frames that are only numbered are taken to be so far apart, and no sensor is as
# quick as the second figure.
FRAME_PERIOD, SHORTEST_PERIOD = SECOND // 10, SECOND // 200
# Each pattern gives the seconds and their fraction. They are tried in this order.
CLOCKS = (
    re.compile(r"(?<!\d)(1\d{9})[._-]?(\d{0,9})(?!\d)"),  # since 1970
    re.compile(r"(?<!\d)(20\d\d(?:\D{0,2}\d\d){5})[\W_]?(\d{0,9})(?!\d)"),  # a date and a time
    re.compile(r"(?<!\d)(\d{1,10})(?:\.|[_-](?=\d{9}))(\d{1,9})(?!\d)"),  # since the sensor's start
)
# Frames that are fewer seconds apart see much the same place.
MIN_GAP = 5
# A short recording cannot spare so much, so the gap is at most this share of its length. Frames
# that are only numbered may have been thinned out already.
GAP_SHARE, GAP_SHARE_OF_NUMBERS = 0.2, 0.05


class Moment(NamedTuple):
    """When a frame was taken."""

    nanoseconds: int
    # None for a time on a clock. A frame's number compares only with those of the files whose
    # paths begin alike.
    timeline: PurePath | None

    @property
    def seconds(self) -> float:
        return self.nanoseconds / SECOND


def name_of(ref: ScanRef) -> PurePath:
    """Return the path whose name tells the scan's time or number."""
    return ref.scan.absolute() if isinstance(ref, FileScan) else PurePath(ref.id)


def moments_of(files: Sequence[PurePath]) -> list[Moment]:
    """Read each file's name as a time, else as a frame's number, and else go by the names' order.

    The names of one folder that differ only in their digits are all read in the same way.
    """
    alike: dict[tuple[PurePath, str], dict[PurePath, str]] = defaultdict(dict)
    for file in files:
        stem = re.sub(r"(\.[A-Za-z]+)+$", "", file.name)
        shape, numbers = re.subn(r"\d+", "#", stem)
        alike[file.parent, shape if numbers else ""][file] = stem
    moments: dict[PurePath, Moment] = {}
    for (folder, shape), stem_of in alike.items():
        stems = sorted(set(stem_of.values()), key=natural)
        in_order = [Moment(i * FRAME_PERIOD, folder / f"{shape}@") for i in range(len(stems))]
        read = _on_a_clock(stems) or _by_number(stems, folder) or in_order
        by_stem = dict(zip(stems, read, strict=True))
        moments |= {file: by_stem[stem] for file, stem in stem_of.items()}
    return [moments[file] for file in files]


def _on_a_clock(stems: list[str]) -> list[Moment] | None:
    """Return the times in the names, or None unless all have one, at a sensor's likely rate."""
    for clock in CLOCKS:
        parts = [match.groups() for stem in stems if (match := clock.search(stem))]
        if len(parts) < len(stems):
            continue
        # Some converters leave out the leading zeros of their nanoseconds.
        pad = str.rjust if any(len(fraction) == 9 for _, fraction in parts) else str.ljust
        try:
            times = [_seconds(whole) * SECOND + int(pad(part, 9, "0")) for whole, part in parts]
        except ValueError:  # there is no such date
            continue
        if max(times) - min(times) >= SHORTEST_PERIOD * (len(times) - 1):
            return [Moment(time, None) for time in times]
    return None


def _seconds(text: str) -> int:
    if len(text) <= 10:
        return int(text)
    date = datetime.strptime(re.sub(r"\D", "", text), "%Y%m%d%H%M%S")
    return int(date.replace(tzinfo=timezone.utc).timestamp())


def _by_number(stems: list[str], folder: PurePath) -> list[Moment] | None:
    """Return the frames' moments by the one number that counts them, or None if none does."""
    pieces = [re.split(r"(\d+)", stem) for stem in stems]  # the numbers are at the odd places
    places = range(1, len(pieces[0]), 2)
    varying = [i for i in places if len({piece[i] for piece in pieces}) > 1] or places
    digits = {i: max(len(piece[i]) for piece in pieces) for i in varying}
    # Of several that vary, the others number the recordings, and are shorter.
    longest = [i for i in varying if digits[i] == max(digits.values())]
    if not longest or digits[longest[-1]] > 9 or (len(stems) > 1 and len(longest) > 1):
        return None
    at = longest[-1]
    return [Moment(int(p[at]) * FRAME_PERIOD, folder / f"{''.join(p[:at])}#") for p in pieces]


def in_time_order(files: Sequence[PurePath]) -> list[int]:
    """Return the indices that sort the files by time. Without a clock, their order stays."""
    moments = moments_of(files)
    has_clock = all(moment.timeline is None for moment in moments)
    return sorted(range(len(files)), key=lambda i: moments[i].nanoseconds * has_clock)


def gap_in(moments: Sequence[Moment]) -> float:
    """Return the least time in seconds between a training and a validation frame of a recording."""
    share = GAP_SHARE if moments[0].timeline is None else GAP_SHARE_OF_NUMBERS
    length = float(np.ptp([moment.seconds for moment in moments]))
    # A frame that is just the gap away is a neighbour, however the times are rounded.
    return min(MIN_GAP, share * (length + FRAME_PERIOD / SECOND) + 1e-4) if length else 0


def near_in_time(
    files: Sequence[PurePath], valid: Sequence[PurePath], train: Sequence[PurePath]
) -> np.ndarray:
    """Return which of `files` (n,) were taken just before or after one of the `valid` frames."""
    everything = moments_of([*files, *valid, *train])
    moments, in_splits = everything[: len(files)], everything[len(files) :]
    held_out, seconds = in_splits[: len(valid)], np.array([moment.seconds for moment in moments])
    near = np.zeros(len(files), bool)
    for timeline in {m.timeline for m in held_out} & {m.timeline for m in moments}:
        gap = gap_in([moment for moment in in_splits if moment.timeline == timeline])
        times = np.sort([moment.seconds for moment in held_out if moment.timeline == timeline])
        within = times.searchsorted(seconds + gap) > times.searchsorted(seconds - gap, "right")
        near |= within & [moment.timeline == timeline for moment in moments]
    return near
