"""Noticing that scans are unlike a model's training data, and naming the key that would mend it.

examples/robot has a copy of this file, so it needs only numpy and scipy.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple
from warnings import catch_warnings, simplefilter

import numpy as np
from scipy.spatial.transform import Rotation

from rangeseg.dataset.image.beam_rows import elevations
from rangeseg.dataset.sensor.ground import MIN_DEPTH, angle_between, fit_ground, written

if TYPE_CHECKING:
    from rangeseg.config.sensor import Sensor

# A few figures that follow the sensor more than the scene. Stored ones may lack some.
Profile = dict[str, float]
UP = ("up_x", "up_y", "up_z")
MIN_RETURNS = 200
# Each limit is beyond what a slope, a kerb or an open field would cause.
MAX_TILT = 8  # degrees
MAX_RISE = 0.8  # metres
MAX_OUTSIDE = 0.13  # the share of the points above or below the image
MAX_RETURNS_RATIO = 1.8
MAX_SCALE_RATIO = 4
# An intensity above this many times the 99th percentile is a glitch. Retroreflectors stay below.
WILD = 100
FIELD = "field "  # begins the name of a further field's mean


class Finding(NamedTuple):
    """One way in which a scan is unlike the expected ones."""

    kind: str
    text: str


def without_wild(intensity: np.ndarray) -> np.ndarray:
    """Return `intensity` (N,) with its median in the place of a few extreme outliers."""
    magnitude = np.abs(intensity)
    sample = magnitude[:: max(1, len(intensity) // 4096) | 1]
    limit = WILD * float(np.quantile(sample, 0.99, method="lower")) if len(sample) else 0
    if limit == 0 or magnitude.max() <= limit:
        return intensity
    return np.where(magnitude > limit, np.median(intensity), intensity)


def outside_view(xyz: np.ndarray, sensor: Sensor) -> np.ndarray:
    """Return a mask of the points (3, N) that lie over a degree above or below the image."""
    if sensor.rows_are_given:
        return np.zeros(xyz.shape[1], bool)
    pitch = elevations(xyz)
    return (pitch > sensor.fov_up + 1) | (pitch < sensor.fov_down - 1)


def profile_of_points(
    points: np.ndarray,
    valid: np.ndarray,
    fields: Sequence[str],
    sensor: Sensor,
    earlier: Profile | None,
) -> Profile:
    """Measure the mean range, height and intensity of points (4 + fields, N), and their ground.

    The result is empty for too few returns. The plane takes milliseconds to find, so that of an
    `earlier` profile stands while the points' heights stay alike.
    """
    step = max(1, len(valid) // 4096) | 1  # odd, to meet all beams of an interleaved order
    sample = points[:, ::step][:, valid[::step]]
    if sample.shape[1] < MIN_RETURNS:
        return {}
    xyz, names = sample[:3], ["intensity", *(FIELD + name for name in fields)]
    profile = {
        "height": float(xyz[2].mean()),
        "relief": float(xyz[2].std()),
        "range": float(np.linalg.norm(xyz, axis=0).mean()),
        "returns": float(np.count_nonzero(valid)),
        "outside": float(outside_view(xyz, sensor).mean()),
        **{name: float(without_wild(v).mean()) for name, v in zip(names, sample[3:], strict=True)},
    }
    if earlier and all(abs(profile[key] - earlier[key]) < 0.2 for key in ("height", "relief")):
        return earlier | profile | {key: earlier[key] for key in ("height", "relief")}
    if (plane := fit_ground(xyz)) and plane.depth > MIN_DEPTH:
        profile |= dict(zip(UP, plane.up.tolist(), strict=True)) | {"depth": plane.depth}
    return profile


def typical(profiles: Iterable[Profile]) -> Profile:
    """Return the median of each figure over the scans' profiles, if most of them have it."""
    known = [profile for profile in profiles if profile]
    keys = dict.fromkeys(key for profile in known for key in profile)
    values = {key: [profile[key] for profile in known if key in profile] for key in keys}
    return {key: float(np.median(v)) for key, v in values.items() if 2 * len(v) > len(known)}


def drift(scan: Profile, trained: Profile, sensor: Sensor, pixel_ratio: float = 1) -> list[Finding]:
    """Return warnings on how a scan's figures differ from those of the training scans.

    The sensor's means stand in for figures that `trained` lacks. `pixel_ratio` is the size of the
    sensor's image over that of the model's.
    """
    if not scan:
        return []
    names = {"z": "height", **{name: FIELD + name for name in _fields(scan)}}
    expected = {names.get(name, name): mean for name, mean in sensor.means.items()} | trained
    # Each fault of the geometry shows in the later figures too, so only the first is named.
    cause = next(_of_geometry(scan, expected, sensor, pixel_ratio), None)
    return [*filter(None, [cause]), *_of_values(scan, expected, sensor)]


def _fields(profile: Profile) -> list[str]:
    return [key.removeprefix(FIELD) for key in profile if key.startswith(FIELD)]


def _differs(value: float, usual: float, ratio: float) -> bool:
    return usual > 0 and not usual / ratio < value < usual * ratio


def _of_geometry(
    scan: Profile, expected: Profile, sensor: Sensor, pixel_ratio: float
) -> Iterator[Finding]:
    if _differs(scan["range"], expected.get("range", 0), MAX_SCALE_RATIO):
        yield Finding(
            "range",
            f"the mean range is {scan['range']:.3g} m, not about {expected['range']:.3g}: if the "
            f"files' unit is not {sensor.xyz_scale:g} m, set dataset.sensor.xyz_scale",
        )
    if "depth" in scan and "depth" in expected:
        yield from _of_mount(scan, expected, sensor)
    elif abs(scan["height"] - expected.get("height", scan["height"])) > 2 * MAX_RISE:
        yield Finding("mount", "the scene lies at another height: check dataset.sensor.mount")
    # Too few returns leave holes in the image. More of them only share its pixels.
    if scan["returns"] * MAX_RETURNS_RATIO < expected.get("returns", 0) * min(pixel_ratio, 1):
        yield Finding(
            "returns",
            f"it has {scan['returns']:,.0f} returns, not about {expected['returns']:,.0f}: check "
            "the range limits. For another sensor, use a checkpoint without setting its image, or "
            "fine-tune with train -p",
        )
    if scan["outside"] > expected.get("outside", 0) + MAX_OUTSIDE:
        yield Finding(
            "view",
            f"{scan['outside']:.0%} of the points lie above or below the field of view: check "
            "dataset.sensor.fov_up, fov_down and mount, or fine-tune with train -p",
        )


def _tilt_and_rise(scan: Profile, expected: Profile) -> tuple[float, float]:
    """Return by how many degrees a scan's ground is tilted, and by how many metres it is higher."""
    up, wanted = (np.array([profile[key] for key in UP]) for profile in (scan, expected))
    return angle_between(up, wanted), expected["depth"] - scan["depth"]


def fitting_mount(scan: Profile, expected: Profile, sensor: Sensor) -> dict[str, np.ndarray]:
    """Return the mount that would put a scan's ground where the expected one is, if it is not."""
    if "depth" not in scan or "depth" not in expected:
        return {}
    up, wanted = (np.array([profile[key] for key in UP]) for profile in (scan, expected))
    tilt, rise = _tilt_and_rise(scan, expected)
    is_tilted, has_risen = tilt > MAX_TILT, abs(rise) > MAX_RISE
    if not (is_tilted or has_risen):
        return {}
    # Upside down, the turn begins with a roll, which keeps what is ahead.
    turn = Rotation.from_euler("x", 180 if tilt > 120 else 0, degrees=True)
    if is_tilted:
        turn = Rotation.align_vectors([wanted], [turn.apply(up)])[0] * turn
    mounted = turn * Rotation.from_euler("xyz", sensor.mount.rotation, degrees=True)
    with catch_warnings():  # at a pitch of 90 degrees any of the equal answers will do
        simplefilter("ignore")
        angles = mounted.as_euler("xyz", degrees=True)
    # A street slopes by a degree or two, and a sensor that hangs is most likely mounted square.
    square = 90 * np.round(angles / 90)
    is_square = tilt > 45 and np.abs(angles - square).max() < MAX_TILT
    shift = turn.apply(sensor.mount.translation) - rise * has_risen * wanted
    return {"rotation": square if is_square else angles.round(1), "translation": shift.round(2)}


def _of_mount(scan: Profile, expected: Profile, sensor: Sensor) -> Iterator[Finding]:
    if mount := fitting_mount(scan, expected, sensor):
        tilt, rise = _tilt_and_rise(scan, expected)
        keys = " ".join(f"dataset.sensor.mount.{key}={written(mount[key])}" for key in mount)
        yield Finding(
            "mount",
            f"the ground is tilted by {tilt:.0f} degrees and lies {abs(rise):.1f} m "
            f"{'higher' if rise > 0 else 'lower'} than expected: try {keys}",
        )


def _of_values(scan: Profile, expected: Profile, sensor: Sensor) -> Iterator[Finding]:
    """Yield a finding on the intensity and on each further field whose scale is another."""
    mean, usual = scan["intensity"], expected.get("intensity", 0)
    if "intensity" in sensor.features and _differs(mean, usual, MAX_SCALE_RATIO):
        advice = "name its field in dataset.sensor.intensity_field, or fine-tune without it"
        if mean > 0:
            advice = (
                f"try dataset.sensor.intensity_scale={sensor.intensity_scale * usual / mean:.3g}"
            )
        yield Finding(
            "intensity", f"the mean intensity is {mean:.3g}, not about {usual:.3g}: {advice}"
        )
    for name in _fields(scan):
        mean, usual, std = scan[FIELD + name], expected[FIELD + name], sensor.stds[name]
        # A ratio says nothing about a field whose mean is near 0.
        if abs(mean - usual) > 3 * std or (
            usual > std / 2 and _differs(mean, usual, MAX_SCALE_RATIO)
        ):
            yield Finding(
                name, f"the mean {name} is {mean:.3g}, not about {usual:.3g}: check its unit"
            )
