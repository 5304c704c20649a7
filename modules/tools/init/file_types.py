"""Working out how a data set's files are to be read."""

from typing import Any

import numpy as np

from rangeseg.common.errors import reading
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.class_fields import class_field
from rangeseg.dataset.formats.arrays import columns_of, evident_columns, evident_type, usual_columns
from rangeseg.dataset.formats.file_scan import FileScan
from rangeseg.dataset.formats.labels import type_that_fits
from rangeseg.dataset.scan import INTENSITY_FIELDS, ScanRef, check_point_limit

MAX_POINT_BYTES = 64


def scan_keys(ref: ScanRef, given: Sensor) -> dict[str, Any]:
    """Those of `dataset.sensor` that reading the scan needs."""
    keys: dict[str, Any] = {}
    if isinstance(ref, FileScan) and ref.scan.suffix.lower() == ".bin":
        check_point_limit(ref.size() // MAX_POINT_BYTES, f"{ref.scan}, by size,")
        with reading(ref.scan):
            content = ref.scan.read_bytes()
        kind = evident_type(content, given, len(columns_of(ref.scan, given))) or given.value_type
        keys["value_type"] = kind
        values = np.frombuffer(content, kind, len(content) // np.dtype(kind).itemsize)
        count = None if given.columns else evident_columns(values)
        if count and count != 4:
            keys["columns"] = usual_columns(count)
    fields = ref.read_fields(given.model_copy(update=keys))
    if given.intensity_field == "auto" and not any(name in fields for name in INTENSITY_FIELDS):
        keys["intensity_field"] = "reflectivity" if "reflectivity" in fields else "none"
    return keys


def label_keys(refs: list[ScanRef], sensor: Sensor) -> dict[str, Any]:
    """Those of the data file that say where the labels of these few scans are, and their type."""
    for ref in refs:
        if isinstance(ref, FileScan) and ref.label and ref.label.is_file():
            return {"label_type": type_that_fits(ref.label, ref.count_points(sensor)) or "uint32"}
    for ref in refs:
        fields = ref.read_fields(sensor)
        name = class_field(fields, None, ref.source)
        # A LAS file always has a classification, which is 0 until somebody sets it.
        if name and (name != "classification" or fields[name].any()):
            return {"label_field": name}
    return {}
