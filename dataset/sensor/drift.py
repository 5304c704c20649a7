"""Noticing that scans are unlike a model's training data, and naming the key that would mend it."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple
from warnings import catch_warnings, simplefilter

import numpy as np
from scipy.spatial.transform import Rotation

from rangeseg.config.sensor import Sensor
from rangeseg.dataset.image.beam_rows import elevations
from rangeseg.dataset.image.cloud import Cloud, norm, without_wild
from rangeseg.dataset.image.features import file_fields
from rangeseg.dataset.image.projection import with_places
from rangeseg.dataset.sensor.beams import azimuth_step
from rangeseg.dataset.sensor.ground import MIN_DEPTH, angle_between, fit_ground, written
from rangeseg.dataset.sensor.rays import directions

# A few figures that follow the sensor more than the scene. Stored ones may lack some.
Profile = dict[str, float]
MIN_RETURNS = 200
MAX_RISE = 0.6  # metres
MAX_TILT = 5  # degrees
MAX_SPACING_RATIO = 1.7
MAX_RAYS_RATIO = 1.5
MAX_SCALE_RATIO = 4
MAX_OUTSIDE = 0.1  # the share of the points
# A difference counts only if it is this many times the largest among a model's own scans.
MARGIN = 1.5
# An own scan beyond this many times a limit is faulty, and must not silence the warning.
MAX_OWN = 3
# Up to this many times its limit, an odd place could explain a difference of these kinds.
PLAIN = 1.3
OF_PLACES = ("tilt", "height", "view", "beams", "rays")
# A cause shows in these figures too, and its cure ends them all.
EXPLAINS = {
    "range": ("height",),
    "tilt": ("height", "view", "beams", "rays"),
    "height": ("view", "beams", "rays"),
    "beams": ("rays",),
}
SLICE_POINTS = 1024
UP = ("up_x", "up_y", "up_z")
# The figures of a profile that a feature's mean can stand in for.
FROM_MEANS = {"range": "range", "height": "z", "intensity": "intensity"}


class Finding(NamedTuple):
    """One way in which a scan is unlike the expected ones."""

    kind: str
    text: str
    size: float  # as a multiple of the limit up to which it is no fault

    @property
    def certain(self) -> bool:
        """Whether the difference must be a fault, as an unusual scene could not explain it."""
        return self.size > PLAIN or self.kind not in OF_PLACES


def outside_view(xyz: np.ndarray, sensor: Sensor) -> np.ndarray:
    """Return a mask of the points (3, N) that lie over a degree above or below the image."""
    if sensor.rows_are_given:
        return np.zeros(xyz.shape[1], bool)
    pitch = elevations(xyz)
    return (pitch > sensor.fov_up + 1) | (pitch < sensor.fov_down - 1)


def profile_of(cloud: Cloud, sensor: Sensor, earlier: Profile | None = None) -> Profile:
    """Measure the figures that characterise a scan's sensor; none if it has too few returns.

    The ground plane and the beams take milliseconds to find. They are taken over from an `earlier`
    profile if all else is much the same.
    """
    step = max(1, len(cloud.valid) // 4096) | 1  # odd, to meet all beams of an interleaved order
    sample = cloud.points.numpy()[:, ::step][:, cloud.valid.numpy()[::step]]
    if sample.shape[1] < MIN_RETURNS:
        return {}
    xyz, intensity, fields = sample[:3], sample[3], sample[4:]
    distance = np.linalg.norm(xyz, axis=0)
    profile = {
        "ground": _low_level(xyz[2], distance),
        "height": float(xyz[2].mean()),
        "range": float(distance.mean()),
        "intensity": float(without_wild(intensity).mean()),
        "returns": float(np.count_nonzero(cloud.valid.numpy())),
        "outside": float(outside_view(xyz, sensor).mean()),
    }
    for name, values in zip(file_fields(sensor), fields, strict=True):
        profile[f"field {name}"] = float(without_wild(values).mean())
    if earlier and _much_the_same(profile, earlier):
        return earlier | profile | {key: earlier[key] for key in ("ground", "height", "returns")}
    if (plane := fit_ground(xyz)) and plane.depth > MIN_DEPTH:
        profile |= dict(zip(UP, plane.up.tolist(), strict=True)) | {"depth": plane.depth}
    if spacing := _beam_spacing(cloud):
        profile["spacing"] = spacing
    if between_rays := _ray_step(cloud, sensor):
        profile["step"] = between_rays
        profile["columns a ray"] = between_rays * sensor.img_prop.width / sensor.span
    return profile


def _much_the_same(one: Profile, other: Profile) -> bool:
    as_high = all(abs(one[key] - other[key]) < 0.15 for key in ("ground", "height"))
    return as_high and abs(one["returns"] / other["returns"] - 1) < 0.1


def _low_level(z: np.ndarray, distance: np.ndarray) -> float:
    """Estimate the z of the ground from the lower near points, without fitting a plane."""
    near = z[distance <= np.sort(distance)[len(distance) * 3 // 4]]
    return float(np.sort(near)[len(near) // 5])


def _beam_spacing(cloud: Cloud) -> float | None:
    """Estimate the usual angle between two beams in degrees, from four thin slices of azimuth."""
    x, y = np.abs(cloud.points[:2].numpy())
    off_axis = np.where(cloud.valid.numpy(), np.minimum(x, y) / (np.maximum(x, y) + 1e-9), 2)
    count = min(SLICE_POINTS, int(np.count_nonzero(off_axis < 2)))
    in_slices = np.argpartition(off_axis, count - 1)[:count]
    azimuth, elevation, _ = directions(cloud.points[:3].numpy()[:, in_slices].astype(float))
    gaps = np.diff(np.sort(elevation + 1000 * (np.round(azimuth / 90) % 4)))
    gaps = gaps[(gaps > 0.08) & (gaps < 8)]
    if len(gaps) < 12:
        return None
    # By the angle that they cover, since one beam's own points leave many small gaps.
    gaps = np.sort(gaps)
    return float(gaps[np.searchsorted(gaps.cumsum(), 0.4 * gaps.sum())])


def _ray_step(cloud: Cloud, sensor: Sensor) -> float | None:
    """Return the angle between a beam's rays in degrees, from the image's four fullest rows."""
    placed = with_places(cloud, norm(cloud.points), sensor)
    valid = placed.valid.numpy()
    rows = np.asarray(placed.rows).astype(int)
    fullest = np.argsort(np.bincount(rows[valid], minlength=1))[-4:]
    chosen = valid & np.isin(rows, fullest)
    x, y = cloud.points[:2].numpy()[:, chosen].astype(float)
    if len(x) < MIN_RETURNS:
        return None
    return azimuth_step(np.degrees(np.arctan2(y, x)), rows[chosen])


def typical(profiles: Iterable[Profile]) -> Profile:
    """Return the profile of a typical scan: the median of each figure that most scans have."""
    known = [profile for profile in profiles if profile]
    keys = dict.fromkeys(key for profile in known for key in profile)
    values = {key: [profile[key] for profile in known if key in profile] for key in keys}
    return {key: float(np.median(own)) for key, own in values.items() if 2 * len(own) > len(known)}


def with_own_differences(usual: Profile, own: Iterable[Profile], sensor: Sensor) -> Profile:
    """Return the profile `usual`, with how far the model's `own` scans differ from it at most."""
    largest: Profile = {}
    for profile in filter(None, own):
        for finding in _differences(profile, usual, sensor):
            key = f"own {finding.kind}"
            if finding.size <= MAX_OWN:
                largest[key] = max(finding.size, largest.get(key, 0))
    return usual | largest


def drift(found: Profile, trained: Profile | None, sensor: Sensor) -> list[Finding]:
    """Return how a scan's profile differs from the training data's, or else from `img_means`."""
    findings = {}
    for finding in _differences(found, trained, sensor) if found else ():
        own = (trained or {}).get(f"own {finding.kind}", 0)
        size = finding.size / max(1, MARGIN * own)
        if size > 1:
            findings[finding.kind] = finding._replace(size=size)
    causes = [kind for kind, finding in findings.items() if finding.certain]
    hidden = [kind for cause in causes for kind in EXPLAINS.get(cause, ())]
    return [finding for kind, finding in findings.items() if kind not in hidden]


def _differences(found: Profile, trained: Profile | None, sensor: Sensor) -> Iterator[Finding]:
    """Yield each kind of difference that can be measured, however small it is."""
    means = sensor.means
    expected = {"outside": 0.0}
    expected |= {f"field {name}": means[name] for name in file_fields(sensor) if name in means}
    expected |= {key: means[name] for key, name in FROM_MEANS.items() if name in means}
    expected |= trained or {}
    for_a_model = trained is not None
    if for_a_model:
        yield from _tilt(found, expected, sensor)
    yield from _height(found, expected, sensor)
    yield from _view(found, expected, for_a_model)
    yield from _beams(found, expected)
    if for_a_model:
        yield from _rays(found, expected, sensor)
    yield from _intensity(found, expected, sensor, for_a_model)
    yield from _range(found, expected, sensor)
    yield from _fields(found, expected, sensor)


def _ratio(found: float, expected: float, limit: float) -> float:
    """Return how far `found` and `expected` differ in scale; 1 means by the factor `limit`."""
    if expected <= 0:
        return 0
    return abs(math.log(max(found / expected, 1e-9), limit))


def _tilt(found: Profile, expected: Profile, sensor: Sensor) -> Iterator[Finding]:
    if "depth" not in found:
        return
    up = np.array([found[key] for key in UP])
    wanted = np.array(
        [expected.get(key, level) for key, level in zip(UP, (0.0, 0.0, 1.0), strict=True)]
    )
    wanted /= np.linalg.norm(wanted)
    tilt = angle_between(up, wanted)
    if tilt <= MAX_TILT:  # it is never shown, and the advice would cost every scan a millisecond
        yield Finding("tilt", "", tilt / MAX_TILT)
        return
    # Upside down, the turn begins with a roll, which keeps what is ahead.
    turn = Rotation.from_euler("x", 180 if up @ wanted < -0.5 else 0, degrees=True)
    turn = Rotation.align_vectors([wanted], [turn.apply(up)])[0] * turn
    whole = turn * Rotation.from_euler("xyz", sensor.mount.rotation, degrees=True)
    with catch_warnings():  # at a pitch of 90 degrees any of the equal answers will do
        simplefilter("ignore")
        angles = whole.as_euler("xyz", degrees=True)
    # A street slopes by a degree or two, and a sensor that hangs is most likely mounted square.
    square = 90 * np.round(angles / 90)
    angles = square if np.abs(angles - square).max() < MAX_TILT < tilt / 2 else angles.round(1)
    angles[angles == -180] = 180
    advice = f"dataset.sensor.mount.rotation={written(angles)}"

    shift = turn.apply(sensor.mount.translation)
    depth = expected.get("depth", -expected.get("ground", -found["depth"]))
    if abs(found["depth"] - depth) > MAX_RISE:
        shift = shift + (found["depth"] - depth) * wanted
    if np.abs(shift - sensor.mount.translation).max() > 0.01:
        advice += f" dataset.sensor.mount.translation={written(shift.round(2))}"
    how = f"the ground is tilted by {tilt:.0f} degrees"
    if tilt > 135:
        how = "the ground is upside down"
    elif abs(tilt - 90) < MAX_TILT:
        how = "another axis than z is upright"
    yield Finding("tilt", f"{how}: try {advice}", tilt / MAX_TILT)


def _height(found: Profile, expected: Profile, sensor: Sensor) -> Iterator[Finding]:
    limit = MAX_RISE
    if "depth" in expected and "depth" in found:
        rise = expected["depth"] - found["depth"]
    elif "ground" in expected:
        rise = found["ground"] - expected["ground"]
    elif "height" in expected:
        rise = found["height"] - expected["height"]
        limit = max(MAX_RISE, sensor.stds.get("z", 0))
    else:
        return
    x, y, z = sensor.mount.translation
    text = (
        f"the scene lies {abs(rise):.1f} m {'higher' if rise > 0 else 'lower'} than expected: "
        f"try dataset.sensor.mount.translation=[{x:g},{y:g},{z - rise:.2f}]"
    )
    yield Finding("height", text, abs(rise) / limit)


def _view(found: Profile, expected: Profile, for_a_model: bool) -> Iterator[Finding]:
    advice = "check dataset.sensor.fov_up, fov_down, mount and min_range"
    if for_a_model:
        advice = "unless the mount explains it, no key cures that, so fine-tune with train -p"
    text = f"{found['outside']:.0%} of the points lie above or below the field of view: {advice}"
    yield Finding("view", text, (found["outside"] - expected["outside"]) / MAX_OUTSIDE)


def _beams(found: Profile, expected: Profile) -> Iterator[Finding]:
    if "spacing" not in found or "spacing" not in expected:
        return
    own, usual = found["spacing"], expected["spacing"]
    text = (
        f"it has {'fewer' if own > usual else 'more'} beams, {own:.2g} degrees apart and not "
        f"{usual:.2g}: no key cures another beam count, so fine-tune with train -p"
    )
    yield Finding("beams", text, _ratio(own, usual, MAX_SPACING_RATIO))


def _rays(found: Profile, expected: Profile, sensor: Sensor) -> Iterator[Finding]:
    """Yield a finding on a scan with fewer rays in a turn, which leaves image columns empty."""
    # A model that has not stored this figure is judged only where its rows are single beams.
    if "step" not in found or not ("step" in expected or sensor.rows_are_given):
        return
    usual = max(1, expected.get("columns a ray", 1))
    excess = max(1, found["columns a ray"] / usual)
    width = max(16, 16 * round(sensor.img_prop.width / excess / 16))
    if abs(math.log2(width) - round(math.log2(width))) < 0.1:
        width = 2 ** round(math.log2(width))
    text = (
        f"it has fewer rays in a turn, about {360 / found['step']:.0f}: try "
        f"dataset.sensor.img_prop.width={width}"
    )
    yield Finding("rays", text, _ratio(excess, 1, MAX_RAYS_RATIO))


def _intensity(
    found: Profile, expected: Profile, sensor: Sensor, for_a_model: bool
) -> Iterator[Finding]:
    own, usual = found["intensity"], expected.get("intensity", 0)
    if "intensity" not in sensor.features:
        return
    size = _ratio(own, usual, MAX_SCALE_RATIO)
    text = f"the mean intensity is {own:.3g}, not about {usual:.3g}"
    if own > 0:
        advice = f"try dataset.sensor.intensity_scale={sensor.intensity_scale * usual / own:.3g}"
        yield Finding("intensity", f"{text}: {advice}", size)
    elif for_a_model:
        text = (
            f"the model was trained with intensity (mean {usual:.3g}) and gets none: name its "
            "field in dataset.sensor.intensity_field, or fine-tune without it"
        )
        yield Finding("no intensity", text, size)
    elif sensor.has_intensity:
        yield Finding("no intensity", f"{text}: check dataset.sensor.intensity_field", size)


def _range(found: Profile, expected: Profile, sensor: Sensor) -> Iterator[Finding]:
    own, usual = found["range"], expected.get("range", 0)
    text = (
        f"the mean range is {own:.3g} m, not about {usual:.3g}: if the files' unit is not "
        f"{sensor.xyz_scale:g} m, set dataset.sensor.xyz_scale"
    )
    yield Finding("range", text, _ratio(own, usual, MAX_SCALE_RATIO))


def _fields(found: Profile, expected: Profile, sensor: Sensor) -> Iterator[Finding]:
    for name in file_fields(sensor):
        if f"field {name}" not in expected:
            continue
        own, usual, std = found[f"field {name}"], expected[f"field {name}"], sensor.stds[name]
        # A ratio says nothing about a field whose mean is near 0.
        in_scale = _ratio(own, usual, MAX_SCALE_RATIO) if usual > std / 2 else 0
        text = f"the mean {name} is {own:.3g}, not about {usual:.3g}: check that field's unit"
        yield Finding(f"field {name}", text, max(in_scale, abs(own - usual) / (3 * std)))
