"""A model on another sensor than its own: measuring that sensor, and taking an image that fits."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rangeseg.common.errors import UserError
from rangeseg.common.streams import spread
from rangeseg.config.load import Config, Overrides, sets
from rangeseg.config.sensor import MAX_STRIDE, Sensor
from rangeseg.dataset.image.cloud import to_cloud
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import Scan, ScanRef
from rangeseg.dataset.sensor.drift import MAX_OUTSIDE, Profile, profile_of, typical
from rangeseg.dataset.sensor.file_keys import scan_keys
from rangeseg.dataset.sensor.image_size import MIN_WIDTH
from rangeseg.dataset.sensor.survey import sample_scans, survey
from rangeseg.modules.checkpoint.saved_model import SavedModel

# A user who sets one of these keys has chosen the image.
ROW_KEYS = ("img_prop.height", "rows", "beams", "rings", "fov_up", "fov_down")
FILE_KEYS = {"columns", "value_type", "ring_field", "intensity_field"}
# The keys that belong to the weights. All others describe a sensor.
NETWORK_KEYS = {"features", "coordinates", "img_means", "img_stds", "wrap"}
FIRST_LOOK_SCANS = 3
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
    try:
        if not model.is_for_any_sensor and _looks_familiar(refs, config, model.profile):
            return model
        blank = _without_sensor(model, refs, overrides, stated or Sensor())
        given = blank.changed(overrides).sensor
        scans = sample_scans(list(refs), given)
        found = survey(scans, given)
    except UserError:
        return model  # whoever labels these scans names their fault
    measured = blank.changed({"dataset.sensor": found.keys})
    as_trained = _profile(scans, _by_angle(config.sensor))
    if not (
        model.is_for_any_sensor or _is_other(measured.sensor, as_trained, config, model.profile)
    ):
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


def _is_beside_view(scans: Profile, trained: Profile) -> bool:
    return scans.get("outside", 0) > trained.get("outside", 0) + MAX_OUTSIDE


def _looks_familiar(refs: Sequence[ScanRef], config: Config, trained: Profile) -> bool:
    """Tell from a few scans, without measuring their sensor, that it is the model's."""
    reader = Reader(config)
    try:
        scans = {ref.source: reader.scan(ref) for ref in spread(list(refs), FIRST_LOOK_SCANS)}
    except UserError:
        return False
    profile = _profile(scans, _by_angle(config.sensor))
    ratio = profile["returns"] / trained["returns"] if profile and "returns" in trained else 1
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


def _degrees_between(sensor: Sensor) -> Iterator[float]:
    """Yield the angle between an image's rows, and that between its columns."""
    top, bottom = sensor.fov_up, sensor.fov_down
    if sensor.beams:
        top, bottom = max(sensor.beams), min(sensor.beams)
    yield (top - bottom) / sensor.img_prop.height
    yield sensor.span / sensor.img_prop.width


def _is_other(measured: Sensor, scans: Profile, config: Config, trained: Profile) -> bool:
    """Tell whether a measured sensor cannot be the model's.

    That one may give fewer returns than in training, or a part of its view, but not fewer rays in
    the same angle. Its model's image may well be coarser or finer than its rays.
    """
    if _is_beside_view(scans, trained):
        return True
    own, size = config.whole_sensor, config.whole_sensor.img_prop
    rows, columns = map(float.__truediv__, _degrees_between(measured), _degrees_between(own))
    rays, returns = size.height * size.width / (rows * columns), trained.get("returns", 0)
    is_coarser = max(rows, columns) > ALIKE and rays < returns
    is_finer = scans.get("returns", 0) > ALIKE * max(returns, size.height * size.width) > 0
    return is_coarser or (is_finer and returns > 0)


def _image_like(trained: Config, measured: Sensor) -> dict[str, Any]:
    """Return the keys for the measured sensor's image, with no finer columns than in training."""
    keys: dict[str, Any] = {}
    span, (_, trained_step), (_, step) = (
        measured.span,
        _degrees_between(trained.whole_sensor),
        _degrees_between(measured),
    )
    if span > 360 - MAX_EMPTY_SECTOR:
        span, keys = 360, {"dataset.sensor.fov_left": 180, "dataset.sensor.fov_right": -180}
    step = max(step, trained_step)
    width = round(span / step / trained.arch.post.interleave)
    stride = trained.arch.network.column_stride
    return keys | {
        "dataset.sensor.img_prop.width": max(MIN_WIDTH, width),
        "network.column_stride": stride
        and min(max(1, round(stride * trained_step / step)), MAX_STRIDE),
    }
