"""The table of layouts, and finding the scans of a data file's split or of the command line."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rangeseg.common.errors import UserError
from rangeseg.common.streams import spread
from rangeseg.config.data import ROOTS, Data, Split
from rangeseg.config.schema import choose
from rangeseg.dataset.formats import READERS
from rangeseg.dataset.formats.file_scan import FileScan
from rangeseg.dataset.layouts import bag, folder, kitti, nuscenes, pointcept, rellis
from rangeseg.dataset.layouts.base import Layout
from rangeseg.dataset.layouts.list_files import is_list_file, listed_scans
from rangeseg.dataset.layouts.pairing import in_label_folder, scan_files
from rangeseg.dataset.scan import ScanRef

# `init` tries them in this order, and `folder` takes any scans.
LAYOUTS: dict[str, Layout] = {
    "rellis": rellis.Rellis(),
    "nuscenes": nuscenes.NuScenes(),
    "semantic-kitti": kitti.SemanticKitti(),
    "pointcept": pointcept.Pointcept(),
    "folder": folder.Folder(),
    "bag": bag.Bags(),
}


def layout_of(data: Data, split: str | None = None) -> Layout:
    entries = getattr(data.split, split) if split else []
    for layout in LAYOUTS.values():
        if entries and layout.claims(entries, Path(data.root or ".")):
            return layout
    return LAYOUTS[choose(data.layout, LAYOUTS, "layout")]


def find_scans(data: Data, split: str, *, missing_ok: bool = False) -> list[ScanRef]:
    """Return the scans of a split, in a fixed order. Refuse an empty split, or a scan twice.

    `train` may be empty beside assisted scans. With `missing_ok`, those that a list names but
    that are not there are left out.
    """
    if data.root is None:
        raise UserError("where are the scans? Pass --root DIR, or set root: in the data file.")
    for key in ROOTS if split == "train" else ("root", "label_root"):
        if (place := getattr(data, key)) and not Path(place).is_dir():
            raise UserError(f"the {key} {place} is not a folder. Correct it with --set {key}=DIR.")
    if not getattr(data.split, split):
        if split == "train" and data.split.assisted:
            return []
        raise UserError(f"split.{split} is empty. List its sequences or folders in the data file.")
    refs = _named_scans(data, split, missing_ok)
    if data.train_label_folder:
        refs = in_label_folder(refs, data.train_label_folder, split == "train")
    if data.label_type != "uint32":
        refs = [
            replace(r, label_type=data.label_type) if isinstance(r, FileScan) else r for r in refs
        ]
    if missing_ok:
        refs = [ref for ref in refs if ref.exists()]
    if not refs:
        raise UserError(f"split.{split} has no scans under {data.root}.")
    name, uses = Counter(ref.id for ref in refs).most_common(1)[0]
    if uses > 1:
        raise UserError(f"split.{split} holds the scan {name} {uses} times. List each part once.")
    if split != "train" or data.split.train_share == 1:
        return refs
    if data.skip_unlabelled:
        refs = [ref for ref in refs if ref.has_labels()] or refs
    return spread(refs, max(1, round(data.split.train_share * len(refs))))


def _roots(data: Data, split: str) -> tuple[Path, Path]:
    """Return the root of a split's scans, and that of its labels."""
    root, of_training = data.root or ".", data.train_label_root if split == "train" else None
    return Path(root), Path(of_training or data.label_root or root)


def _named_scans(data: Data, split: str, missing_ok: bool) -> list[ScanRef]:
    """Return the scans of a split: those that its entries name, then those in its list files."""
    layout, (root, label_root) = layout_of(data, split), _roots(data, split)
    entries = getattr(data.split, split)
    lists = [entry for entry in entries if is_list_file(root / entry)]
    if isinstance(layout, rellis.Rellis):
        lists = [entry for entry in lists if not rellis.pairs_paths(root / entry)]

    def scans_of(splits: Split) -> Sequence[ScanRef]:
        return layout.find(data.model_copy(update={"split": splits}), root, label_root, split)

    others = [entry for entry in entries if entry not in lists]
    if not missing_ok:
        layout.check_entries(others, root, split)
    refs = list(scans_of(data.split.model_copy(update={split: others})))
    if lists:
        every = scans_of(Split.model_validate({split: layout.all_entries(root)}))
        distinct = list({ref.id: ref for ref in reversed(every)}.values())[::-1]
        for entry in lists if distinct else ():
            refs += listed_scans(root / entry, distinct, missing_ok=missing_ok)
    return refs


def loose_scans(inputs: Sequence[Path], topic: str | None = None) -> list[ScanRef]:
    """Return the scans in the files, folders and bags that the command line names."""
    bags = [place for place in dict.fromkeys(inputs) if place.exists() and bag.is_bag(place)]
    if topic and not bags:
        raise UserError(f"--topic is for bags, and {inputs[0]} is none.")
    others = [place for place in inputs if place not in bags]
    refs = _loose_files(others) if others else []
    names = [place.resolve().name for place in bags]
    for number, (place, name) in enumerate(zip(bags, names, strict=True), 1):
        # Two sensors' clocks may show the same time, so among others a bag has its own folder.
        prefix = name if names.count(name) == 1 else f"{name}-{number}"
        refs += bag.bag_scans(place, topic, prefix if others or len(bags) > 1 else "")
    return refs


def _loose_files(inputs: Sequence[Path]) -> list[ScanRef]:
    """Return the scans in these paths, named as in their data set, or else by their paths."""
    files: dict[Path, None] = {}
    for place in inputs:
        if not place.exists():
            raise UserError(f"{place} does not exist.")
        if not (scans := scan_files(Path(os.path.abspath(place)))):
            raise UserError(f"{place} holds no {', '.join(READERS)} file.")
        files |= dict.fromkeys(scans)
    folders = [os.path.abspath(p if p.is_dir() else p.parent) for p in inputs]
    plain = folder.refs_of(list(files), Path(os.path.commonpath(folders)), None)
    # A scan of several files is found once for each of them.
    adopted = list(dict.fromkeys(_adopted(ref.scan) or ref for ref in plain))
    # Two trees may both have a sequence 00.
    if len({ref.prediction for ref in adopted}) == len(adopted):
        return adopted
    names: dict[object, ScanRef] = {ref.origin(): ref for ref in plain}
    return [
        replace(r, id=names[r.origin()].id, prediction=names[r.origin()].prediction)
        for r in adopted
    ]


def _adopted(file: Path) -> ScanRef | None:
    return next(filter(None, (layout.adopt(file) for layout in LAYOUTS.values())), None)


def pairing_problems(data: Data, split: str, refs: Sequence[ScanRef]) -> list[str]:
    """Return a message on each of a split's label files that matches no scan, or several."""
    if split == "train" and data.train_label_folder:
        return []  # the usual label files are not read
    root, label_root = _roots(data, split)
    files, entries = [r for r in refs if isinstance(r, FileScan)], getattr(data.split, split)
    return list(layout_of(data, split).pairing_problems(files, root, label_root, entries))
