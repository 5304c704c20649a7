"""Which scans of `split.unlabelled` training may use."""

import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import compress
from pathlib import Path

from rangeseg.common.errors import UserError
from rangeseg.common.files import expand
from rangeseg.common.streams import in_threads
from rangeseg.common.text import counted
from rangeseg.config.data import Data
from rangeseg.config.load import Config
from rangeseg.dataset.identity import copies_among, scan_key
from rangeseg.dataset.layouts import find_scans, loose_scans
from rangeseg.dataset.layouts.bag import is_bag
from rangeseg.dataset.layouts.splitting import name_of, near_in_time
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import ScanRef


def unlabelled_scans(
    config: Config, train: Sequence[ScanRef], *, resuming: bool = False
) -> tuple[list[ScanRef], list[str]]:
    """Return the unlabelled scans that a run mixes into its labelled ones, `train`, and notes.

    The split may name a whole drive, of which some frames are labelled. A network that has
    practised on the scans that score it, or on the frames next to them, would score too well.
    """
    if not config.data.split.unlabelled:
        return [], []
    if not config.has_teacher:
        advice = "To use it, set train.augment.laser_mix=0.5"
        return [], [f"warning: split.unlabelled is unused, as this recipe mixes no scans. {advice}"]
    if config.arch.train.augment.polar_paste:
        raise UserError(
            "train.augment.polar_paste needs the labels of the scans that are mixed in, and those "
            "of split.unlabelled have none. Use train.augment.objects in its place."
        )
    reader = Reader(config)
    held_out = _held_out(reader, resuming)
    taken = {ref.origin() for ref in (*train, *held_out)}
    new = [ref for ref in _named(config.data, resuming) if ref.origin() not in taken]
    reader.preflight(new)

    names = list(map(name_of, new))
    near = near_in_time(names, list(map(name_of, held_out)), [*map(name_of, train), *names])
    copies = set(copies_among(new, in_threads(scan_key, held_out, 8), reader))
    usable = [ref for ref in compress(new, ~near) if ref not in copies]
    if not usable:
        raise UserError(
            "split.unlabelled names only scans that are trained on with their labels, or are held "
            "out for scoring. Name further ones, or remove it."
        )
    if left_out := len(new) - len(usable):
        scans = counted(left_out, "scan")
        return usable, [f"split.unlabelled: leaving out {scans} too close to those that are scored"]
    return usable, []


def _named(data: Data, resuming: bool) -> list[ScanRef]:
    """Return the split's scans. Beside the layout's entries, it takes bags and outside folders."""
    root = Path(os.path.abspath(data.root or "."))
    entries, loose = [], []
    for entry in data.split.unlabelled:
        place = Path(os.path.abspath(root / expand(Path(entry))))
        if not place.is_relative_to(root) and not place.exists():
            raise UserError(f"split.unlabelled names {place}, which does not exist.")
        if place.exists() and (is_bag(place) or not place.is_relative_to(root)):
            loose.append(place)
        else:
            entries.append(entry)
    refs = loose_scans(loose, data.topic if any(map(is_bag, loose)) else None) if loose else []
    if entries:
        split = data.split.model_copy(update={"unlabelled": entries})
        in_layout = data.model_copy(update={"split": split})
        refs += find_scans(in_layout, "unlabelled", missing_ok=resuming)
    return refs


def _held_out(reader: Reader, resuming: bool) -> list[ScanRef]:
    """Return the scans of `split.valid`, and those of `split.test` that have labels to score by."""
    data = reader.data
    refs = find_scans(data, "valid", missing_ok=resuming) if data.split.valid else []
    with suppress(UserError):  # training needs no test split, and it is often not downloaded
        refs += filter(reader.has_labels, find_scans(data, "test", missing_ok=True))
    return refs
