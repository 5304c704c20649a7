"""Working out a data file from a folder of scans."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rangeseg.common.errors import UserError
from rangeseg.common.streams import spread
from rangeseg.config.data import MAX_CLASSES, NO_LABEL, ClassEntry
from rangeseg.config.load import load_config
from rangeseg.dataset.classes import IGNORED_COLOUR, default_colour
from rangeseg.dataset.formats import READERS
from rangeseg.dataset.image.cloud import to_cloud
from rangeseg.dataset.layouts import LAYOUTS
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


def new_class(raw_id: int, index: int, ignored: bool) -> ClassEntry:
    """Return a class for one id, with a name and a colour that the user may improve."""
    if ignored:
        return ClassEntry(name="ignored", ids=[raw_id], color=IGNORED_COLOUR, ignore=True)
    return ClassEntry(name=f"class_{raw_id}", ids=[raw_id], color=default_colour(index))


def discover_classes(truth: Truth, ignore: Sequence[int]) -> dict[str, Any]:
    """Return a class for each id that occurs, or SemanticKITTI's classes if the ids are its own."""
    ids, ignore = truth.ids(), ids_to_ignore(truth, ignore)
    kitti = load_config(None, "semantic-kitti").data
    if ids <= kitti.class_of_id.keys() and ids >= {40, 48, 50, 70}:
        classes = [entry.plain() for entry in kitti.classes]
        for raw_id in ignore:
            classes[kitti.class_of_id.get(raw_id, 0)]["ignore"] = True
        return {"classes": classes}
    order = sorted(ids | set(ignore))
    if len(order) > MAX_CLASSES:
        raise UserError(f"the labels hold {len(order):,} ids, and the limit is 1,024 classes.")
    classes = [new_class(i, index, i in ignore).plain() for index, i in enumerate(order)]
    return {"scoring": "present", "classes": classes}
