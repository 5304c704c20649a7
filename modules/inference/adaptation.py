"""A model on another sensor than its own: measuring that sensor, and taking an image that fits."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rangeseg.common.errors import UserError
from rangeseg.common.streams import spread
from rangeseg.config.load import Config, Overrides, sets
from rangeseg.config.sensor import Mount, Sensor
from rangeseg.dataset.image.cloud import to_cloud
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import Scan, ScanRef
from rangeseg.dataset.sensor.drift import MAX_OUTSIDE, Profile, fitting_mount, typical
from rangeseg.dataset.sensor.file_keys import scan_keys
from rangeseg.dataset.sensor.image_size import MIN_WIDTH
from rangeseg.dataset.sensor.statistics import profile_of
from rangeseg.dataset.sensor.survey import sample_scans, survey
from rangeseg.modules.checkpoint.saved_model import SavedModel

# A user who sets one of these keys has chosen the image.
ROW_KEYS = ("img_prop.height", "rows", "beams", "rings", "fov_up", "fov_down")
FILE_KEYS = {"columns", "value_type", "ring_field", "intensity_field"}
# The keys that belong to the weights. All others describe a sensor.
NETWORK_KEYS = {"features", "coordinates", "img_means", "img_stds", "wrap"}
# If one of so many scans is of the model's sensor, all keep its image.
FIRST_LOOK_SCANS = 8
# Returns, and the angles between rays, may differ by this factor on one sensor.
ALIKE = 1.5
# A spinning sensor may see nothing in a sector of a few scans, but not in one wider than this.
MAX_EMPTY_SECTOR = 150


def adapted(
    model: SavedModel,
    refs: Sequence[ScanRef],
    overrides: Overrides,
    tell: Callable[[str], None],
    stated: Sensor | None = None,
) -> SavedModel:
    """Return the model with an image for these scans if they are of another sensor, or else itself.

    `stated` is what their data file says of their sensor. The `overrides` win over all of it.
    """
    if stated and (keys := stated.model_dump(include=FILE_KEYS, exclude_defaults=True)):
        model = replace(model, config=model.configured({"dataset.sensor": keys}))
    is_chosen = any(sets(overrides, f"dataset.sensor.{key}") for key in ROW_KEYS)
    if is_chosen or not (model.weights and refs):  # an exported file's image is fixed
        return model
    config = model.configured(overrides)
    looked_at = () if model.is_for_any_sensor else spread(list(refs), FIRST_LOOK_SCANS)
    if any(_looks_familiar(ref, config, model.profile) for ref in looked_at):
        return model
    try:
        blank = _without_sensor(model, refs, overrides, stated or Sensor())
        given = blank.changed(overrides).sensor
        scans = sample_scans(list(refs), given)
        found = survey(scans, given)
    except UserError:
        return model  # whoever labels these scans names their fault
    measured = blank.changed({"dataset.sensor": found.keys})
    as_trained = _in_trained_frame(scans, config.sensor, model.profile)
    is_other = _is_other(measured.sensor, as_trained, config.whole_sensor, model.profile)
    if not (is_other or model.is_for_any_sensor):
        return model

    fitted = measured.changed(_image_like(config, measured.sensor))
    profile = _profile(scans, _by_angle(fitted.changed(overrides).sensor))
    if "intensity" in config.sensor.features and profile.get("intensity"):
        usual = model.profile.get("intensity", config.sensor.means["intensity"])
        scale = given.intensity_scale * usual / profile["intensity"]
        fitted = fitted.changed({"dataset.sensor.intensity_scale": float(f"{scale:.3g}")})
        profile["intensity"] = usual
    # Another unit of length, and another height for a network that is given z, still need a key.
    kept = ("range", *("depth",) * ("z" in config.sensor.features))
    profile |= {key: model.profile[key] for key in kept if key in model.profile}
    size = fitted.changed(overrides).sensor.img_prop
    whose = "the sensor" if model.is_for_any_sensor else f"another sensor than {model.path}'s"
    tell(f"{whose}: {'; '.join(found.findings)}. Its image is {size.height} x {size.width}")
    return replace(model, config=fitted, profile=profile)


def _by_angle(sensor: Sensor) -> Sensor:
    """Return the sensor with rows that any scan has, and the view that its beams span."""
    view = {"fov_up": max(sensor.beams), "fov_down": min(sensor.beams)} if sensor.beams else {}
    if sensor.rows_are_given and not view:
        view = {"fov_up": 90, "fov_down": -90}  # its keys on the view may never have been set
    return sensor.model_copy(update={"rows": "angle", **view})


def _profile(scans: dict[str, Scan], sensor: Sensor) -> Profile:
    return typical(profile_of(to_cloud(s, sensor, name), sensor) for name, s in scans.items())


def _in_trained_frame(scans: dict[str, Scan], sensor: Sensor, trained: Profile) -> Profile:
    """Return the scans' profile under the model's keys, and under a mount if that suits better.

    Files in another frame are still of the same sensor, and get the advice of that mount.
    """
    profiles = [_profile(scans, sensor := _by_angle(sensor))]
    if keys := fitting_mount(profiles[0], trained, sensor):
        mount = Mount(**{key: values.tolist() for key, values in keys.items()})
        profiles.append(_profile(scans, sensor.model_copy(update={"mount": mount})))
    return min(profiles, key=lambda profile: profile.get("outside", 0))


def _is_beside_view(scans: Profile, trained: Profile) -> bool:
    return scans.get("outside", 0) > trained.get("outside", 0) + MAX_OUTSIDE


def _looks_familiar(ref: ScanRef, config: Config, trained: Profile) -> bool:
    """Tell from one scan, without measuring its sensor, that this is the model's."""
    try:
        profile = _profile({ref.source: Reader(config).scan(ref)}, _by_angle(config.sensor))
    except UserError:
        return False
    ratio = profile.get("returns", 0) / trained["returns"] if "returns" in trained else 1
    return 1 / ALIKE < ratio < ALIKE and not _is_beside_view(profile, trained)


def _without_sensor(
    model: SavedModel, refs: Sequence[ScanRef], overrides: Overrides, stated: Sensor
) -> Config:
    """Return the model's configuration with the `stated` sensor, and keys that read these files."""
    trained = model.configured()
    keys = stated.model_dump(exclude=NETWORK_KEYS | {"name"})
    keys |= {"rows": "angle", "beams": [], "rings": [], "up": [0, 0, 1]}
    blank = trained.changed({"dataset.sensor": keys})
    as_before = trained.sensor.model_dump(include={"columns", "value_type", "xyz_scale"})
    with suppress(UserError):
        # Nothing but the model may know the columns' names.
        config = blank.changed({"dataset.sensor": as_before})
        Reader(config.changed(overrides)).scan(refs[0])
        blank = config if stated.xyz_scale == 1 else blank
    found = scan_keys(refs, blank.changed(overrides).sensor)
    if not trained.sensor.has_intensity:
        found["intensity_field"] = "none"
    return blank.changed({"dataset.sensor": found})


def _row_degrees(sensor: Sensor) -> float:
    angles = sensor.beams or (sensor.fov_up, sensor.fov_down)
    return (max(angles) - min(angles)) / sensor.img_prop.height


def _column_degrees(sensor: Sensor) -> float:
    return sensor.span / sensor.img_prop.width


def _is_other(measured: Sensor, scans: Profile, own: Sensor, trained: Profile) -> bool:
    """Tell whether a measured sensor cannot be the model's `own`.

    That one may give fewer returns than in training, or a part of its view, but not fewer rays in
    the same angle. Its model's image may well be coarser or finer than its rays.
    """
    if _is_beside_view(scans, trained):
        return True
    if "returns" not in trained:
        return False
    rows = _row_degrees(measured) / _row_degrees(own)
    columns = _column_degrees(measured) / _column_degrees(own)
    pixels, returns = own.img_prop.height * own.img_prop.width, trained["returns"]
    is_coarser = max(rows, columns) > ALIKE and pixels / (rows * columns) < returns
    is_finer = scans.get("returns", 0) > ALIKE * max(returns, pixels)
    # An image by angles that hid most points in training serves a finer sensor just as well.
    serves_finer = own.rows == "angle" and pixels * ALIKE < returns
    return is_coarser or (is_finer and not serves_finer)


def _image_like(trained: Config, measured: Sensor) -> dict[str, Any]:
    """Return the keys for the measured sensor's image, with no finer columns than in training."""
    keys: dict[str, Any] = {}
    span, trained_step = measured.span, _column_degrees(trained.whole_sensor)
    if span > 360 - MAX_EMPTY_SECTOR:
        span, keys = 360, {"dataset.sensor.fov_left": 180, "dataset.sensor.fov_right": -180}
    step = max(_column_degrees(measured), trained_step)
    width = round(span / step / trained.arch.post.interleave)
    if stride := trained.arch.network.column_stride:  # a group of columns keeps its angle
        keys["network.column_stride"] = max(1, round(stride * trained_step / step))
    return keys | {"dataset.sensor.img_prop.width": max(MIN_WIDTH, width)}
