"""Checks the rows that a scan's rings or order give against its points' elevations, and mends them.

examples/robot has a copy of this file, so it needs only numpy and runs on Python 3.8.
All angles are in degrees, and row 0 is at the top.
"""

from __future__ import annotations

import numpy as np

SAMPLE_POINTS = 2048
# Two points at one azimuth whose elevations differ by more than this are of different beams.
PLAINLY_APART = 2.0
# The rows stand if at most this share of such pairs is in the wrong order.
MAX_WRONG_PAIRS = 0.05
# A beam that was silent in training may speak up, but more new rings mean other numbers.
MAX_UNKNOWN_RINGS = 0.2
# In metres. No laser sits at the origin, so a near point strays from its beam's elevation.
LASER_OFFSET = 0.25
SENSOR_HEIGHTS = (0, 0.5, 1, 1.5, 2, 2.5, 3, -0.5, -1)
# A beam turns left. Undoing the vehicle's motion can move a near point back, but not so far.
MAX_STEP_BACK = 20
# Of a scan that is in more pieces than this for each beam, the smallest are placed point by point.
MAX_PARTS = 4


def elevations(xyz: np.ndarray) -> np.ndarray:
    """Return each point's angle (N,) above the horizon in degrees, for points (3, N)."""
    return np.degrees(np.arctan2(xyz[2], np.hypot(xyz[0], xyz[1])))


def _stray(xyz: np.ndarray) -> np.ndarray:
    """Return by how many degrees (N,) each point's elevation may differ from that of its beam."""
    return PLAINLY_APART / 2 + np.degrees(np.arctan2(LASER_OFFSET, np.hypot(xyz[0], xyz[1])))


def sample_of(used: np.ndarray, count: int = SAMPLE_POINTS) -> np.ndarray:
    """Return the indices of about `count` of the `used` points (N,), in order."""
    # A prime step meets all beams, even where the files hold one point of each in turn.
    step = max(prime for prime in (1, 3, 7, 13, 29, 59, 127) if prime <= len(used) // count + 1)
    return np.flatnonzero(used[::step]) * step


def rows_agree(xyz: np.ndarray, rows: np.ndarray) -> bool:
    """Tell whether the rows (n,) of points (3, n) fit their elevations: higher points lie above.

    Only neighbours in azimuth are compared, so the rows of a tilted scan agree too. So do those
    of a scan in a vehicle's frame, since the beams may start at any of `SENSOR_HEIGHTS`.
    """
    order = np.argsort(np.arctan2(xyz[1], xyz[0]))
    xyz, rows = xyz[:, order], rows[order]
    stray = _stray(xyz)
    for height in SENSOR_HEIGHTS:
        rise = np.diff(elevations(xyz - np.array([[0], [0], [height]], np.float32)))
        apart = np.abs(rise) > stray[:-1] + stray[1:]
        if np.sum(apart & (rise * np.diff(rows) >= 0)) <= MAX_WRONG_PAIRS * apart.sum():
            return True
    return False


def beam_starts(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the index at which each beam after the first begins, in KITTI's order."""
    # A beam ends where the turn passes straight ahead. It may jitter across that line, so a
    # crossing counts only if the beam has been well to the side since the last one.
    crossings = np.flatnonzero((y[:-1] < 0) & (y[1:] >= 0) & (x[:-1] + x[1:] > 0)) + 1
    aside = np.flatnonzero(x < 3 * np.abs(y))
    return crossings[np.diff(np.searchsorted(aside, crossings, "right"), prepend=0) > 0]


def _steps_back(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the indices of the points at which the azimuth jumps back, against the beam's turn."""
    turn = np.degrees(np.arctan2(-y, -x))  # from -180 straight ahead, leftwards to 180
    step = np.diff(turn)
    return np.flatnonzero((step < -MAX_STEP_BACK) & (step > MAX_STEP_BACK - 360)) + 1


def runs_of(xyz: np.ndarray, used: np.ndarray, *, cut: bool) -> np.ndarray:
    """Return each point's beam number (N,), for a scan that stores one beam after the other.

    A beam ends where the azimuth of the `used` points (N,) completes a turn. With `cut`, it also
    ends where the azimuth jumps back, as in a cloud that was merged from parts.
    """
    x, y = xyz[:2] if used.all() else (xyz[0][used], xyz[1][used])
    starts = np.union1d(beam_starts(x, y), _steps_back(x, y)) if cut else beam_starts(x, y)
    if len(x) < len(used):
        starts = np.flatnonzero(used)[starts]
    lengths = np.diff(starts, prepend=0, append=len(used))
    return np.arange(len(lengths), dtype=np.float32).repeat(lengths)


def is_unbroken(xyz: np.ndarray, used: np.ndarray, runs: np.ndarray) -> bool:
    """Tell, by a sample, whether the azimuth only increases within each beam of `runs` (N,)."""
    sample = sample_of(used, 4 * SAMPLE_POINTS)
    back = _steps_back(xyz[0][sample], xyz[1][sample])
    return bool((runs[sample[back]] != runs[sample[back - 1]]).all())


def rows_by_elevation(
    xyz: np.ndarray, groups: np.ndarray, beams: np.ndarray, *, measured: bool
) -> tuple[np.ndarray, float]:
    """Assign points (3, n) to the falling elevations `beams`, and return their rows (n,).

    Points of one ring or turn in `groups` (n,) get one row together if they keep to one elevation,
    and any other gets the nearest beam's. The share that was placed together is returned too.
    `measured` is false if `beams` are only evenly spaced guesses.
    """
    elevation, stray = elevations(xyz), _stray(xyz)
    borders = -(beams[:-1] + beams[1:]) / 2
    rows = np.searchsorted(borders, -elevation)
    order = np.argsort(groups, kind="stable")
    starts = np.flatnonzero(np.diff(groups[order], prepend=-np.inf))
    sizes = np.diff(starts, append=len(order))
    whole_beams = []  # the largest first
    for group in np.argsort(-sizes, kind="stable")[: MAX_PARTS * len(beams)]:
        members = order[starts[group] : starts[group] + sizes[group]]
        middle = np.median(elevation[members])
        close = np.abs(elevation[members] - middle) < stray[members]
        if close.mean() > 0.8:
            whole_beams.append((middle, members if close.mean() > 0.97 else members[close]))

    middles = np.array([middle for middle, _ in whole_beams])
    group_rows = np.searchsorted(borders, -middles)
    # If each beam is there once, their order places them better than their elevations alone.
    counts = [len(members) for _, members in whole_beams]
    if sum(counts[: len(beams)]) > 0.7 * sum(counts):
        falling = np.argsort(-middles[: len(beams)])
        group_rows[falling] = _rows_in_order(middles[falling], beams)
    in_beams = 0
    for index, (middle, members) in enumerate(whole_beams):
        if not measured or abs(middle - beams[group_rows[index]]) < PLAINLY_APART:
            rows[members] = group_rows[index]
            in_beams += len(members)
    return rows, in_beams / max(len(rows), 1)


def _rows_in_order(middles: np.ndarray, beams: np.ndarray) -> list[int]:
    """Assign the falling elevations `middles` to ever lower `beams`, with the least total error."""
    errors, above = [], np.zeros(len(beams))
    for middle in middles:
        errors.append(above + np.abs(middle - beams))  # of all so far, by the last one's row
        above = np.append(np.inf, np.minimum.accumulate(errors[-1])[:-1])
    rows = [len(beams)]
    for error in reversed(errors):
        rows.append(int(error[: rows[-1]].argmin()))
    return rows[:0:-1]


def checked_rows(
    frames: list[np.ndarray],
    valid: np.ndarray,
    returned: np.ndarray,
    ring_rows: np.ndarray | None,
    beams: np.ndarray,
    *,
    measured: bool,
) -> tuple[np.ndarray, float | None]:
    """Return a scan's image rows (N,): by its rings or order if valid, and else by elevation.

    The second result is None in the first case, and else the share of the points that were placed
    as whole beams. `frames` has the points (3, N) in the sensor's frame, and perhaps in the files'
    too, since the beams may turn round either. `ring_rows` (N,) is -1 for an unknown ring, and None
    for a scan in KITTI's order.
    """
    sample = sample_of(valid)
    if ring_rows is not None:
        known = sample[ring_rows[sample] >= 0]
        mostly_known = len(known) >= (1 - MAX_UNKNOWN_RINGS) * len(sample)
        if mostly_known and any(rows_agree(xyz[:, known], ring_rows[known]) for xyz in frames):
            return ring_rows, None
        groupings = [ring_rows]
    else:
        # The range limits may be what keeps placeholders out, so the valid points come first. But a
        # beam that lies beyond the limits must keep its row.
        for xyz, used in [(xyz, used) for xyz in frames for used in (valid, returned)]:
            runs = runs_of(xyz, used, cut=False)
            whole = runs.max(initial=0) == len(beams) - 1 and is_unbroken(xyz, used, runs)
            if not valid.any() or (whole and rows_agree(xyz[:, sample], runs[sample])):
                return runs, None
        # Mirrored, a scan whose beams turn right is in that order too.
        mirrored = [xyz * np.array([[1], [-1], [1]], np.float32) for xyz in frames]
        groupings = [runs_of(xyz, valid, cut=True) for xyz in (*frames, *mirrored)]
    rows, best = np.zeros(len(valid), np.float32), -1.0
    for groups in groupings:
        by_elevation, share = rows_by_elevation(
            frames[0][:, valid], groups[valid], beams, measured=measured
        )
        if share > best:
            rows[valid], best = by_elevation, share
        if share > 0.8:
            break
    return rows, best
