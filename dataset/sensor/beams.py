"""A rotating sensor's beams and its azimuth step, from its returns. All angles are in degrees."""

from collections.abc import Sequence

import numpy as np
import scipy

BIN = 0.01
# The blurs under which the elevations' histogram is searched for peaks.
BLURS = (0.01, 0.02, 0.04, 0.08, 0.16, 0.32)
MIN_BEAMS, MAX_BEAMS = 2, 256
USUAL_BEAMS = (16, 32, 40, 64, 128)
# The share of the points that must lie within a quarter of the gap from their beam. Of points
# that are spread evenly, half do.
MIN_ON_BEAM = 0.8
SAME_ELEVATION = 0.02
# Runs of points are beams if there are so many, and this share lies below the run before.
MIN_RUNS, MIN_FALLING = 5, 0.8
# A laser that sits beside the origin, as KITTI's do, strays by up to this much at short range.
MAX_STRAY = 1.0
MIN_POINTS_PER_BEAM = 8  # on average


def _histogram(elevation: np.ndarray, blur: float, size: float = BIN) -> np.ndarray:
    """Return a histogram of elevations from -90 degrees up, blurred with a sigma of `blur`."""
    counts = np.bincount(((elevation + 90) / size).astype(int), minlength=int(180 / size) + 1)
    return scipy.ndimage.gaussian_filter1d(
        counts, blur / size, output=float, mode="constant", radius=int(3 * blur / size)
    )


def sharpness(elevation: np.ndarray, blur: float = 0.05) -> float:
    """Measure how much the elevations gather on lines: 0 if spread evenly, 1 or more for beams.

    The measure is the divergence of their histogram from a much blurred one.
    """
    fine = _histogram(elevation, blur, blur) / len(elevation)
    coarse = _histogram(elevation, 1.5, blur) / len(elevation)
    used = fine > 0
    # A ground that is seen edge-on gathers on one line too, but no beam has so many of the points.
    return float(np.minimum(fine[used], 0.03) @ np.log(fine[used] / coarse[used]))


def _peaks(density: np.ndarray) -> np.ndarray:
    """Return the indices of the maxima that a deep valley parts from every higher one."""
    # The slight slope decides between two maxima of one height, which would else both count.
    padded = np.pad(density * (1 + 1e-12 * np.arange(len(density))), 1)
    return scipy.signal.find_peaks(padded, prominence=0.6 * padded)[0] - 1


def nearest_beam(elevation: np.ndarray, beams: np.ndarray) -> np.ndarray:
    """Return the index (N,) of each elevation's nearest among the rising `beams`."""
    return np.searchsorted((beams[:-1] + beams[1:]) / 2, elevation)


def median_elevations(
    elevation: np.ndarray, beam: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Group points by the number of their `beam` (N,), which may also be a ring or a row.

    Return the numbers that occur (B,), their median elevations (B,), and each point's absolute
    deviation from its median (N,).
    """
    numbers, index = np.unique(beam, return_inverse=True)
    medians = np.array(scipy.ndimage.median(elevation, index, range(len(numbers))))
    return numbers, medians, np.abs(elevation - medians[index])


def _beams_under(elevation: np.ndarray, blur: float) -> np.ndarray:
    peaks = (_peaks(_histogram(elevation, blur)) + 0.5) * BIN - 90
    counts = np.bincount(nearest_beam(elevation, peaks), minlength=len(peaks))
    # A beam that faces the sky has few returns, but stands apart. Stray points near a beam do not.
    strong = counts >= 0.1 * np.average(counts, weights=counts)
    if strong.sum() < MIN_BEAMS:
        return peaks[strong]
    clearance = 0.6 * np.quantile(np.diff(peaks[strong]), 0.25)
    kept = list(peaks[strong])
    for index in np.argsort(-counts, kind="stable"):
        peak = peaks[index]
        on_it = np.count_nonzero(np.abs(elevation - peak) < 2 * blur) if not strong[index] else 0
        if (
            on_it >= max(3, 0.7 * counts[index])
            and np.abs(np.subtract(kept, peak)).min() > clearance
        ):
            kept.append(peak)
    return median_elevations(elevation, nearest_beam(elevation, np.sort(kept)))[1]


def exact_beams(elevation: np.ndarray) -> np.ndarray:
    """Return the few distinct elevations that the points (N,) have, or none if they have many.

    Many drivers compute a point from its beam's angle. Then even a beam that has met only a pole
    is plain to see, where it would be lost in a histogram.
    """
    ordered = np.sort(elevation)
    starts = np.flatnonzero(np.diff(ordered, prepend=-np.inf) > SAME_ELEVATION)
    ends = np.append(starts[1:], len(ordered)) - 1
    is_exact = (ordered[ends] - ordered[starts] < 2 * SAME_ELEVATION).all()
    if not is_exact or not MIN_BEAMS <= len(starts) <= len(ordered) / MIN_POINTS_PER_BEAM:
        return ordered[:0]
    beams = ordered[(starts + ends) // 2]
    # Stray points would pass for beams, but some of them lie much too close to one.
    gaps = np.diff(beams)
    return beams if gaps.min() > 0.25 * np.quantile(gaps, 0.25) else beams[:0]


def beam_tables(elevation: np.ndarray) -> list[np.ndarray]:
    """Return each table of rising beam angles that fits the elevations (N,). Often there is one."""
    tables: dict[int, np.ndarray] = {}
    for beams in (*(_beams_under(elevation, blur) for blur in BLURS), exact_beams(elevation)):
        if not MIN_BEAMS <= len(beams) <= MAX_BEAMS:
            continue
        beam = nearest_beam(elevation, beams)
        gaps = np.diff(beams)
        room = np.minimum(np.append(gaps, np.inf), np.append(np.inf, gaps))
        if np.mean(np.abs(elevation - beams[beam]) < room[beam] / 4) >= MIN_ON_BEAM:
            tables.setdefault(len(beams), beams)
    return list(tables.values())


def evenly_spaced(beams: np.ndarray) -> bool:
    even = np.linspace(beams[0], beams[-1], len(beams))
    return bool(np.abs(beams - even).max() < 0.25 * (even[1] - even[0]))


def with_silent_beams(beams: np.ndarray) -> np.ndarray:
    """Fill the few gaps among evenly spaced `beams` with the beams that had no return."""
    count = round((beams[-1] - beams[0]) / np.median(np.diff(beams))) + 1
    if not 0 < count - len(beams) <= max(2, 0.15 * len(beams)):
        return beams
    even = np.linspace(beams[0], beams[-1], count)
    errors = np.abs(beams - even[nearest_beam(beams, even)])
    return even if np.mean(errors < 0.2 * (even[1] - even[0])) >= 0.9 else beams


def ring_elevations(ring: np.ndarray, elevation: np.ndarray) -> dict[int, float] | None:
    """Return the elevation of each ring, or None if the rings do not each keep one elevation.

    A solid-state sensor numbers its lasers too, but each of them sweeps the whole view.
    """
    numbers, middles, deviation = median_elevations(elevation, ring)
    if len(numbers) < MIN_BEAMS:
        return None
    low, high = np.quantile(elevation, [0.02, 0.98])
    spacing = np.ptp(middles) / (len(numbers) - 1)
    allowed = min(max(0.75 * spacing, MAX_STRAY), (high - low) / 16)
    if np.ptp(middles) < (high - low) / 2 or np.quantile(deviation, 0.75) > allowed:
        return None
    return dict(zip(numbers.tolist(), middles.tolist(), strict=True))


def falling_runs(run: np.ndarray, elevation: np.ndarray) -> np.ndarray | None:
    """Return each numbered `run`'s elevation if they fall as beams from the top do, or None.

    Within a few metres, KITTI's beams stray by more than their spacing, but keep their order.
    """
    numbers, middles, deviation = median_elevations(elevation, run)
    if len(numbers) < MIN_RUNS or np.mean(np.diff(middles) < 0) < MIN_FALLING:
        return None
    return middles if np.median(deviation) < MAX_STRAY else None


def with_silent_rings(elevations: dict[int, float], named: Sequence[int]) -> list[int]:
    """Return all rings from the top down, placing those without a return by their neighbours.

    `named` are the rings of all slots. A number between two of them is a ring too, unless the
    numbers have so many gaps that they cannot be a count.
    """
    every = list(range(min(named), max(named) + 1))
    if len(every) + 1 in USUAL_BEAMS and every[-1] <= len(every):
        every = list(range(len(every) + 1))  # the first or the last was silent
    if len(every) > 1.5 * len(named):
        every = sorted(named)
    known = sorted(elevations)
    # Some sensors number their beams in turn from two halves, so that next but one is next.
    strides = [stride for stride in (1, 2) if _in_order(elevations, stride)] or [1]
    placed = dict(elevations)
    for number in every:
        if number not in placed:
            alike = [other for other in known if (other - number) % strides[0] == 0] or known
            placed[number] = _on_the_line(number, alike, elevations)
    return sorted(placed, key=lambda number: (-placed[number], number))


def _in_order(elevations: dict[int, float], stride: int) -> bool:
    steps = [elevations[n + stride] - e for n, e in elevations.items() if n + stride in elevations]
    return bool(steps) and (min(steps) > 0 or max(steps) < 0)


def _on_the_line(number: int, known: list[int], elevations: dict[int, float]) -> float:
    """Interpolate a silent ring's elevation from the `known` rings, or extrapolate it at an end."""
    values = [elevations[ring] for ring in known]
    if len(known) == 1:
        return values[0]
    return float(scipy.interpolate.make_interp_spline(known, values, 1)(number))


def azimuth_step(azimuth: np.ndarray, line: np.ndarray) -> float | None:
    """Estimate the angle between a beam's neighbouring rays, or return None if there are too few.

    `line` (N,) is equal for one beam's points of one scan. Lost rays only make multiples of the
    step, so the step is the smallest of the common gaps.
    """
    order = np.lexsort((azimuth, line))
    gaps = np.diff(azimuth[order])[np.diff(line[order]) == 0]
    gaps = gaps[(gaps > 0.015) & (gaps < 15)]
    if len(gaps) < 20:
        return None
    counts, edges = np.histogram(np.log(gaps), np.arange(np.log(0.015), np.log(15), 0.05))
    counts = np.convolve(counts, [1, 1, 1], "same")
    first = int(np.argmax(counts >= 0.4 * counts.max()))
    peak = first + int(counts[first : first + 8].argmax())
    step = float(np.exp(edges[peak] + 0.025))
    for longest in (1, 2, 6):
        multiples = np.round(gaps / step)
        used = (multiples >= 1) & (multiples <= longest)
        step = float(gaps[used].sum() / multiples[used].sum())
    return step
