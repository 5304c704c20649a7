"""A scan as its source holds it, the reference by which it is read, and its label fields."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import scipy

from rangeseg.common.errors import UserError, did_you_mean
from rangeseg.config.data import NO_LABEL
from rangeseg.config.sensor import Sensor

# A value (N,) for each point, by the field's name in lower case.
Fields = dict[str, np.ndarray]
# The projection counts points in float32.
MAX_POINTS = 8_000_000
# Two points are the same within so many metres along each axis. That allows for text with two
# decimals, and is well below a LiDAR's noise, so the next frame of a standing robot does not pass.
SAME_POINT = 0.006
INTENSITY_FIELDS = (
    "intensity",
    "remission",
    "reflectance",
    "scalar_intensity",
    "i",
    "signal",
    "strength",
)
ON_DROPPED_FIELDS = (
    "If an editor has dropped it, put the original scan here, and this file into a folder "
    "'labels' beside it."
)


@dataclass(frozen=True)
class Scan:
    """A scan's points in file order, no-returns included. `xyz` is (N, 3), and the others (N,)."""

    xyz: np.ndarray
    intensity: np.ndarray | None = None
    ring: np.ndarray | None = None
    labels: np.ndarray | None = None
    fields: Fields = field(default_factory=dict)  # all that the source has

    def __len__(self) -> int:
        return len(self.xyz)


@dataclass(frozen=True)
class ScanRef(ABC):
    """Where one scan comes from. It reads itself, so nothing else knows whether it is a file."""

    id: str  # names the scan in outputs and scores
    prediction: str  # the path of its predicted labels, relative to a prediction folder

    @abstractmethod
    def read_fields(self, sensor: Sensor) -> Fields:
        """Return every field that the source holds for its points, with x, y and z among them."""

    @abstractmethod
    def read_labels(self) -> np.ndarray:
        """Return the ids (N,) of the scan's label file."""

    @abstractmethod
    def size(self) -> int:
        """Return the scan's size in bytes, which helps to tell scans apart without reading."""

    @abstractmethod
    def excerpt(self, length: int) -> bytes:
        """Return at most `length` bytes from the scan's middle; its start is often all alike."""

    @property
    def source(self) -> str:
        """The name that messages give the scan."""
        return self.id

    @property
    def label_source(self) -> str:
        """The name that messages give the scan's labels."""
        return self.source

    def origin(self) -> Hashable:
        """Return a value that is equal for two references to one and the same scan."""
        return self.source

    def exists(self) -> bool:
        return True

    def has_labels(self) -> bool:
        """Tell whether the scan has labels that can be found without a `label_field`."""
        return True

    def is_edited(self) -> bool:
        """Tell whether the labels come from a point cloud editor's file, or from several files.

        Such labels can only be read together with the scan's points.
        """
        return False

    def label_paths(self) -> list[Path]:
        """Return the files from which the scan's labels come."""
        return []

    def modified(self, *, labels: bool = False) -> float:
        """Return when the scan, or with `labels` its labels too, last changed; 0 if unknown."""
        return 0

    def stamp(self) -> str:
        """Return the sizes and times of the scan's and labels' files as text, to notice changes."""
        return f"{self.size()}:{self.modified(labels=True)}"

    def as_files(self) -> dict[str, bytes]:
        """Return the content of the scan's files by their names, for making a copy of it."""
        raise UserError(f"{self.source} is no file, and cannot be copied.")

    def check(self, sensor: Sensor, *, labelled: bool) -> None:  # noqa: B027
        """Refuse a scan whose size or header is wrong, without reading its points."""

    def confirm_format(self, sensor: Sensor) -> None:  # noqa: B027
        """Refuse a scan whose content suggests other columns or types than `sensor` states."""

    def read(
        self, sensor: Sensor, *, labelled: bool = False, label_field: str | None = None
    ) -> Scan:
        scan = scan_from(self.read_fields(sensor), sensor, self.source)
        if not labelled:
            return scan
        return replace(scan, labels=self.labels_of(scan, sensor, label_field))

    def labels_of(self, scan: Scan, sensor: Sensor, label_field: str | None) -> np.ndarray:
        """Return the label ids (N,) of `scan`, from its label file or its field `label_field`."""
        if not label_field:
            labels = self.read_labels()
            check_counts(self.label_source, len(labels), len(scan))
            return labels
        if label_field.lower() not in scan.fields:
            advice = did_you_mean(label_field, scan.fields)
            raise UserError(f"{self.source} has no field '{label_field}' (label_field). {advice}")
        return ids_in(scan.fields, label_field.lower(), self.source)


def returns_of(xyz: np.ndarray) -> np.ndarray:
    """Return the indices of the points (N, 3) that are neither NaN, infinite nor the origin."""
    x, y, z = xyz.T
    return np.flatnonzero(np.isfinite(x + y + z) & ((x != 0) | (y != 0) | (z != 0)))


def same_points(xyz: np.ndarray, copy: np.ndarray, sensor: Sensor) -> np.ndarray:
    """Return the index (N,) in `copy` (M, 3) of each point of `xyz` (N, 3), or -1 if it has none.

    The copy may be rounded, reordered or cropped. A slot without a return gets -1.
    """
    returns, candidates = returns_of(xyz), returns_of(copy)
    indices, tolerance = np.full(len(xyz), -1), SAME_POINT / sensor.xyz_scale
    if len(returns) == len(candidates) and np.allclose(
        xyz[returns], copy[candidates], 0, tolerance
    ):
        indices[returns] = candidates
        return indices
    # A search visits every copy of a point, and a driver's placeholders are thousands of copies.
    distinct, first = np.unique(copy[candidates], axis=0, return_index=True)
    tree = scipy.spatial.KDTree(distinct)
    nearest = tree.query(xyz[returns], p=np.inf, distance_upper_bound=tolerance)[1]
    indices[returns] = np.append(candidates[first], -1)[nearest]
    return indices


def scan_from(fields: Fields, sensor: Sensor, source: object) -> Scan:
    """Pick the points, intensity and ring from a file's fields, and refuse missing ones."""

    def named(name: str, hint: str = "") -> np.ndarray:
        if name.lower() not in fields:
            advice = ON_DROPPED_FIELDS if has_editors_labels(fields) else did_you_mean(name, fields)
            raise UserError(f"{source} has no field '{name}'{hint}. {advice}")
        return fields[name.lower()]

    xyz = np.stack([named(axis) for axis in "xyz"]).T
    intensity = ring = None
    if sensor.has_intensity:
        name = sensor.intensity_field
        if name.lower() == "auto":
            name = next((n for n in INTENSITY_FIELDS if n in fields), "intensity")
        intensity = named(name, " (set dataset.sensor.intensity_field to a field, or to none)")
    if sensor.rows == "ring":
        ring = named(sensor.ring_field, " (dataset.sensor.ring_field)")
    return Scan(xyz, intensity, ring, fields=fields)


def whole_numbers(values: np.ndarray, source: object) -> np.ndarray:
    """Turn labels of any shape and type into ids (N,). -1 and NaN become `NO_LABEL`."""
    values = values.reshape(-1)
    if values.dtype.kind == "f":
        values = np.where(np.isnan(values), -1, values)
    if values.dtype.kind not in "fiub" or (
        values.dtype.kind == "f" and not (np.isfinite(values).all() and (values % 1 == 0).all())
    ):
        raise UserError(f"{source}: labels must be one whole number for each point.")
    ids = values.astype(np.int64)
    ids[ids == -1] = NO_LABEL
    if values.dtype == np.uint32:
        ids &= NO_LABEL  # as in SemanticKITTI, the upper half is the instance
    return ids


def ids_in(fields: Fields, name: str, source: object) -> np.ndarray:
    """Return the label ids (N,) in the field `name`.

    While it is as rangeseg wrote it, a blank field gives none, and a partly checked one only those.
    """
    ids = whole_numbers(fields[name], source)
    if name != "label" or not is_as_proposed(fields):
        return ids
    if np.any(fields.get(CHECKED, 0)):
        return np.where(fields[CHECKED], ids, NO_LABEL)
    return np.full_like(ids, NO_LABEL) if is_blank(ids) else ids


def check_counts(source: object, labels: int, points: int) -> None:
    if labels != points:
        raise UserError(f"{source} has {labels:,} labels, but its scan has {points:,} points.")


def check_point_limit(points: int, source: object) -> int:
    if points > MAX_POINTS:
        raise UserError(
            f"{source} has {points:,} points, and a single scan at most {MAX_POINTS:,}."
        )
    return points


LABEL_FIELDS = (
    *("label", "labels", "semantic", "semantic_label"),
    *("class", "segment", "classification"),
)
# In a file for an editor, this field keeps the labels as rangeseg wrote them.
PROPOSED = "proposed"
# This one is 1 for each point whose proposed label a person has given.
CHECKED = "checked"


def has_editors_labels(names: Collection[str]) -> bool:
    """Tell whether these field names are those of a cloud that is labelled in an editor.

    A `label` by itself need not be one: drivers and filters have such a field too.
    """
    return "label" in names and any(name in names for name in ("confidence", PROPOSED, "object"))


def is_blank(values: np.ndarray) -> bool:
    """Tell whether a label field is still unfilled: it holds only 0 or the mark for no label."""
    return not ((values > 0) & (values != NO_LABEL)).any()


def is_as_proposed(fields: Mapping[str, np.ndarray]) -> bool:
    """Tell whether a cloud's field `label` still equals what rangeseg wrote for the editor."""
    return {"label", PROPOSED} <= fields.keys() and np.array_equal(
        fields["label"], fields[PROPOSED]
    )


def class_field(fields: Mapping[str, np.ndarray], stated: str | None, source: object) -> str | None:
    """Return the name of the field with the labels, if any, and refuse two that differ.

    `stated` is the data file's `label_field`. It decides, except in a file for a point cloud
    editor, where any filled label field may hold corrections.
    """
    stated = (stated or "").lower()
    names = [name for name in dict.fromkeys([stated, *LABEL_FIELDS]) if name in fields]
    filled = [name for name in names if fields[name].ndim == 1 and not is_blank(fields[name])]
    if stated in filled and (
        PROPOSED not in fields or (stated != "label" and is_as_proposed(fields))
    ):
        return stated
    for other in filled[1:]:
        if not np.array_equal(fields[other], fields[filled[0]], equal_nan=True):
            advice = "Set label_field to the one that does"
            if PROPOSED in fields:
                advice = "Put all corrections into 'label', and delete the other field"
            raise UserError(
                f"{source} has the fields '{filled[0]}' and '{other}', which differ, and either "
                f"could hold the class. {advice}."
            )
    return next(iter(filled or names), None)
