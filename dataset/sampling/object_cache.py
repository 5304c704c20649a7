"""Keeps the objects that a run pastes in a file, so that it resumes without searching again."""

from pathlib import Path

import numpy as np

from rangeseg.common.array_cache import load_arrays, save_arrays
from rangeseg.dataset.sampling.cutouts import Cutout, Cutouts

BY_POINT = ("points", "classes", "beside", "below")


def save_objects(path: Path, key: str, objects: Cutouts) -> None:
    """Write the standing `objects` of each class. `key` names the scans that they come from."""
    every = [(index, cutout) for index, cutouts in objects.items() for cutout in cutouts]
    arrays = {name: np.concatenate([getattr(c, name) for _, c in every], -1) for name in BY_POINT}
    table = [(index, len(c), *c.pixel, c.noise, c.range, c.ground) for index, c in every]
    save_arrays(path, key, table=np.array(table), **arrays)


def load_objects(path: Path, key: str) -> Cutouts | None:
    """Return the objects with their classes, or None if the file is missing, damaged or stale."""
    if not (arrays := load_arrays(path, key)):
        return None
    table = arrays["table"]
    ends = table[:-1, 1].cumsum().astype(int)
    parts = zip(*(np.split(arrays[name], ends, -1) for name in BY_POINT), strict=True)
    objects: Cutouts = {}
    for row, (points, classes, beside, below) in zip(table, parts, strict=True):
        cutout = Cutout(points, classes, beside, below, (row[2], row[3]), *row[4:].tolist())
        objects.setdefault(int(row[0]), []).append(cutout)
    return objects
