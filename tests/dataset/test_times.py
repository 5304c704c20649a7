"""A scan's time and order, by the names that drivers and converters give."""

from datetime import datetime, timezone
from pathlib import Path

import numpy as np
import pytest

from rangeseg.common.files import natural
from rangeseg.dataset.layouts.splitting import split_of_files
from rangeseg.dataset.layouts.times import in_time_order, moments_of

STAMPS = [1_700_000_039_550_000_000 + frame * 10**8 for frame in range(40)]


def dated(stamp, form):
    date = datetime.fromtimestamp(stamp // 10**9, timezone.utc)
    return date.strftime(form) + f"{stamp % 10**9 // 10**6:03d}"


CLOCKS = {
    "underscore": lambda t: f"{t // 10**9}_{t % 10**9:09d}",
    "nanoseconds": str,
    "microseconds": lambda t: f"n008-2018-08-01-15-16-36-0400__LIDAR_TOP__{t // 1000}.pcd",
    "no leading zeros": lambda t: f"{t // 10**9}.{t % 10**9}",
    "no trailing zeros": lambda t: f"cloud_{t / 10**9:.2f}".rstrip("0"),
    "since the start": lambda t: f"{(t - STAMPS[0]) / 10**9 + 998.5:.9f}",
    "date": lambda t: dated(t, "%Y%m%d_%H%M%S"),
    "dashes": lambda t: dated(t, "%Y-%m-%d-%H-%M-%S-"),
    "ISO": lambda t: dated(t, "scan_%Y-%m-%dT%H:%M:%S."),
}
NUMBERS = {
    "padded": lambda k: f"{k:06d}",
    "after a date": lambda k: f"2024-05-01_frame{k}",
    "after the start's time": lambda k: f"2024-05-01-12-00-00_{k:04d}",
    "after the start's stamp": lambda k: f"1700000000_{k:05d}",
    "nine digits": lambda k: f"01_{k:09d}",
    "time of day": lambda k: f"12-{k // 15:02d}-{k % 15 * 4:02d}",
    "letters": lambda k: chr(97 + k // 26) + chr(97 + k % 26),
}


def files_of(names):
    return [Path(f"{name}.bin") for name in names]


@pytest.mark.parametrize("form", CLOCKS)
def test_a_clock_gives_the_order_and_the_same_split_in_every_form(form):
    files = files_of(map(CLOCKS[form], STAMPS))
    moments = moments_of(files)
    assert {moment.timeline for moment in moments} == {None}
    assert np.allclose(np.diff([moment.nanoseconds for moment in moments]), 10**8, atol=1000)
    by_name = sorted(files, key=natural)
    assert [by_name[index] for index in in_time_order(by_name)] == files
    split = split_of_files(by_name)
    ends = [[files.index(Path(end)) for end in entry.split(" .. ")] for entry in split["train"]]
    assert max(map(max, ends)) == 23  # a fifth validates, and the fifth before it is left out


@pytest.mark.parametrize("form", NUMBERS)
def test_other_names_count_frames_in_their_order(form):
    files = files_of(map(NUMBERS[form], range(40)))
    moments = moments_of(files)
    assert len({moment.timeline for moment in moments} - {None}) == 1
    assert [moment.nanoseconds for moment in moments] == [k * 10**8 for k in range(40)]
    assert split_of_files(files)["train"] == [f"{files[0]} .. {files[29]}"]


def test_scans_a_minute_apart_need_no_gap():
    files = files_of(f"20240501_12{minute:02d}00000" for minute in range(20))
    assert split_of_files(files)["train"] == [f"{files[0]} .. {files[15]}"]
