"""Working out a data file from a folder of scans."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rangeseg.common.errors import UserError
from rangeseg.common.streams import spread
from rangeseg.config.data import NO_LABEL
from rangeseg.dataset.classes import IGNORED_COLOUR, default_colour
from rangeseg.dataset.formats import READERS
from rangeseg.dataset.image.cloud import to_cloud
from rangeseg.dataset.layouts import LAYOUTS
from rangeseg.dataset.layouts.base import CLASS_KEYS, preset_keys
from rangeseg.dataset.provenance import id_counts
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import ScanRef
from rangeseg.dataset.truth import Truth
from rangeseg.modules.sensor.statistics import SAMPLE_SCANS


def discover_layout(root: Path) -> dict[str, Any]:
    """`layout` and `split`; for a public data set with a layout of its own, its classes too."""
    if not root.is_dir():
        raise UserError(f"{root} is not a folder.")
    for name, layout in LAYOUTS.items():
        if found := layout.detect(root):
            return {"layout": name, **found}
    raise UserError(f"{root} holds no {', '.join(READERS)} file.")


def _ids_of_no_returns(reader: Reader, refs: Sequence[ScanRef]) -> set[int]:
    """The id that marks the slots without a return, if it is that of no point in a sample."""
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


def ids_to_ignore(truth: Truth, ignore: Sequence[int]) -> list[int]:
    """Return the user's, and the id that marks empty slots."""
    ignore = [i for i in ignore if i != -1]  # that is no class to begin with
    if not all(0 <= i < NO_LABEL for i in ignore):
        raise UserError(f"--ignore takes ids from 0 to {NO_LABEL - 1}.")
    return [*ignore, *_ids_of_no_returns(truth.reader, truth.true(ignore))]


def new_class(raw_id: int, index: int, ignored: bool) -> tuple[str, tuple[int, int, int]]:
    """A name and an RGB colour, until the user gives better ones."""
    return ("ignored", IGNORED_COLOUR) if ignored else (f"class_{raw_id}", default_colour(index))


def discover_classes(truth: Truth, ignore: Sequence[int]) -> dict[str, Any]:
    """One class for each id that occurs, unless the ids are plainly SemanticKITTI's."""
    ids, ignore = truth.ids(), ids_to_ignore(truth, ignore)
    known = preset_keys("semantic-kitti", CLASS_KEYS)
    if ids <= set(known["labels"]) and {40, 48, 50, 70} <= ids:
        known["learning_ignore"] |= {known["learning_map"].get(i, 0): True for i in ignore}
        return known
    order = sorted(ids | set(ignore))
    if len(order) > 1024:
        raise UserError(f"the labels hold {len(order):,} ids, and the limit is 1,024 classes.")
    classes = {i: new_class(i, c, i in ignore) for c, i in enumerate(order)}
    return {
        "scoring": "present",
        "labels": {i: name for i, (name, _) in classes.items()},
        "color_map": {i: colour[::-1] for i, (_, colour) in classes.items()},
        "learning_map": {i: c for c, i in enumerate(order)},
        "learning_map_inv": dict(enumerate(order)),
        "learning_ignore": {c: i in ignore for c, i in enumerate(order)},
    }
