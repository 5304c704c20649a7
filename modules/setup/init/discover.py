"""Guesses a data set's layout, its files' formats and its classes, for `init` to write down."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rangeseg.common.errors import UserError
from rangeseg.common.streams import spread
from rangeseg.config.data import MAX_CLASSES, NO_LABEL, ClassEntry
from rangeseg.config.load import Config, Overrides, load_config, restore_config
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.assisted import ON_UNFINISHED
from rangeseg.dataset.classes import IGNORED_COLOUR, default_colour
from rangeseg.dataset.formats import READERS, count_points, read_fields
from rangeseg.dataset.formats.file_scan import FileScan
from rangeseg.dataset.formats.labels import type_that_fits
from rangeseg.dataset.image.cloud import to_cloud
from rangeseg.dataset.layouts import LAYOUTS
from rangeseg.dataset.provenance import id_counts
from rangeseg.dataset.reader import ONLY_XYZ, Reader
from rangeseg.dataset.record import CHECKED_SCANS, Record
from rangeseg.dataset.scan import PROPOSED, ScanRef, class_field
from rangeseg.dataset.sensor.file_keys import scan_keys
from rangeseg.dataset.sensor.statistics import SAMPLE_SCANS
from rangeseg.dataset.truth import Truth


def discover_layout(root: Path) -> dict[str, Any]:
    """Return the `layout` and `split` of a folder, and for a known public data set its classes."""
    if not root.is_dir():
        raise UserError(f"{root} is not a folder.")
    for name, layout in LAYOUTS.items():
        if found := layout.detect(root):
            return {"layout": name, **found}
    raise UserError(f"{root} holds no {', '.join(READERS)} file.")


def clicked_keys(root: Path) -> dict[str, Any]:
    """Return the data file's keys for a folder of `label`, in which only answers are scored."""
    if not (record := Record.read(root)):
        raise UserError(f"{root} has clicks, but no labels yet. {ON_UNFINISHED}")
    valid = [CHECKED_SCANS] * any(root.glob(f"{CHECKED_SCANS}/**/*.pcd"))
    classes, split = record.config["data"]["classes"], {"valid": valid, "assisted": ["."]}
    return {"layout": "folder", "label_field": "label", "classes": classes, "split": split}


def _ids_of_no_returns(reader: Reader, refs: Sequence[ScanRef]) -> set[int]:
    """Return the id that marks slots without a return, if no real point in a sample has it."""
    of_slots: set[int] = set()
    of_points: set[int] = set()
    sample = spread(list(refs), SAMPLE_SCANS)
    for ref in sample:
        scan = reader.scan(ref, labelled=True)
        returned = np.asarray(to_cloud(scan, reader.sensor, ref.source).returned)
        ids = np.asarray(scan.labels)
        of_slots.update(id_counts(ids[~returned]))
        of_points.update(id_counts(ids[returned]))
        if ref is sample[0] and returned.all() and len(returned):
            break  # such files hold only returns
    return of_slots - of_points if len(of_slots) == 1 else set()


def _has_blank_zero(ref: ScanRef, reader: Reader) -> bool:
    """Tell whether a scan's labels are a PCD file in which 0 is the editor's "no label"."""
    for path in (path for path in ref.label_paths() if path.suffix.lower() == ".pcd"):
        fields = read_fields(path, reader.sensor)
        if "object" in fields or not np.any(fields.get(PROPOSED, 1)):  # Hitachi's, or `suggest`'s
            return True
    return False


def ids_to_ignore(truth: Truth, ignore: Sequence[int]) -> list[int]:
    """Return the ids to ignore: those of --ignore, and those that mark empty or blank slots."""
    ignore = [i for i in ignore if i != -1]  # that is no class to begin with
    if not all(0 <= i < NO_LABEL for i in ignore):
        raise UserError(f"--ignore takes ids from 0 to {NO_LABEL - 1}.")
    true = truth.true(ignore)
    blank = [0] * any(_has_blank_zero(ref, truth.reader) for ref in spread(true, SAMPLE_SCANS))
    return [*ignore, *blank, *_ids_of_no_returns(truth.reader, true)]


def new_classes(
    classes: Sequence[ClassEntry], truth: Truth, ignore: Sequence[int]
) -> list[ClassEntry]:
    """Return a class for each id of the labels or of --ignore that none of `classes` has."""
    known = {raw_id: entry for entry in classes for raw_id in entry.ids}
    if learnt := [i for i in ignore if i in known and not known[i].ignore]:
        raise UserError(
            f"--ignore {learnt[0]}: that is {known[learnt[0]].name}. Ignore its class instead."
        )
    ignored, names = ids_to_ignore(truth, ignore), {entry.name for entry in classes}
    new = sorted((truth.ids() | set(ignored)) - known.keys())
    if len(classes) + len(new) > MAX_CLASSES:
        raise UserError(f"the labels hold {len(new):,} new ids, and the limit is 1,024 classes.")
    entries = []
    for index, raw_id in enumerate(new, len(classes)):
        name, colour = f"class_{raw_id}", default_colour(index)
        if raw_id in ignored:
            name, colour = "ignored", IGNORED_COLOUR
        name += f"_{raw_id}" * (name in names)
        entries.append(ClassEntry(name=name, ids=[raw_id], color=colour, ignore=raw_id in ignored))
    return entries


def are_kittis(ids: set[int]) -> bool:
    """Tell whether labels with these ids are SemanticKITTI's: all are its own, and one its road."""
    return ids <= load_config(None, "semantic-kitti").data.class_of_id.keys() and 40 in ids


def discover_classes(truth: Truth, ignore: Sequence[int]) -> dict[str, Any]:
    """Return a class for each id that occurs, or SemanticKITTI's classes if the ids are its own."""
    ids, kitti = truth.ids(), load_config(None, "semantic-kitti").data
    if are_kittis(ids) and ids >= {48, 50, 70}:
        classes = [entry.plain() for entry in kitti.classes]
        for raw_id in ids_to_ignore(truth, ignore):
            classes[kitti.class_of_id.get(raw_id, 0)]["ignore"] = True
        return {"classes": classes}
    return {"scoring": "present", "classes": [c.plain() for c in new_classes([], truth, ignore)]}


def read_classes(given: Sequence[str]) -> list[dict[str, Any]]:
    """Return the classes of --classes: NAME=ID for each, or a file or a preset that has them."""
    if len(given) == 1 and "=" not in given[0]:
        classes = load_config(None, given[0], {"split": {}}).data.classes
    else:
        pairs = [entry.strip(", ").rpartition("=") for entry in given]
        entries = [{"name": name.strip(), "ids": ids} for name, _, ids in pairs]
        classes = restore_config(
            {"arch": {}, "data": {"classes": entries, "split": {}}}, "--classes"
        ).data.classes
    return [entry.plain() for entry in classes]


def label_keys(refs: list[ScanRef], sensor: Sensor) -> dict[str, Any]:
    """Guess the `label_type` or the `label_field` of these few scans."""
    for ref in refs:
        if isinstance(ref, FileScan) and ref.label and ref.label.is_file():
            fitting = type_that_fits(ref.label, count_points(ref.scan, sensor))
            return {"label_type": fitting or "uint32"}
    for ref in refs:
        fields = ref.read_fields(sensor)
        name = class_field(fields, None, ref.source)
        # A LAS file always has a classification, which is 0 until somebody sets it.
        if name and (name != "classification" or fields[name].any()):
            return {"label_field": name}
    return {}


def plain_config(refs: list[ScanRef], overrides: Overrides) -> Config:
    """Return a configuration that reads only the coordinates of these scans."""
    config = load_config(None, "semantic-kitti", overrides).changed(ONLY_XYZ)
    found = scan_keys(refs, config.sensor)
    return config.changed({"dataset.sensor": found})
