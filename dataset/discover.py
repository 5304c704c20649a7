"""Working out a data file from a folder of labelled scans."""

from collections.abc import Sequence
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np

from rangeseg.common.errors import UserError
from rangeseg.common.files import natural
from rangeseg.common.streams import in_threads, progress
from rangeseg.config.data import NO_LABEL
from rangeseg.config.load import load_config
from rangeseg.dataset.classes import default_colour
from rangeseg.dataset.formats import READERS
from rangeseg.dataset.layouts import folder, kitti
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import ScanRef

SPLIT_NAMES = {
    "train": ("train", "training"),
    "valid": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}
LABEL_FIELDS = (
    "label",
    "labels",
    "semantic",
    "semantic_label",
    "class",
    "scalar_label",
    "classification",
)
CLASS_KEYS = {"labels", "color_map", "learning_map", "learning_map_inv", "learning_ignore"}
HELD_OUT = 0.2


def _preset(name: str, keys: set[str]) -> dict[str, Any]:
    return {k: v for k, v in load_config(None, name).plain()["data"].items() if k in keys}


def _hold_out(groups: list[str]) -> dict[str, list[str]]:
    cut = len(groups) - max(1, round(len(groups) * HELD_OUT))
    return {"train": groups[:cut], "valid": groups[cut:]}


def _split_of_files(files: list[Path]) -> dict[str, list[str]]:
    """By folder names, else by whole folders, else the last frames with a gap before them."""
    named: dict[str, dict[str, None]] = {split: {} for split in SPLIT_NAMES}
    training = []
    for file in files:
        for depth, part in enumerate(file.parts[:-1], 1):
            if split := next(
                (s for s, names in SPLIT_NAMES.items() if part.lower() in names), None
            ):
                named[split]["/".join(file.parts[:depth])] = None
                training += [file] * (split == "train")
                break
    found = {split: list(folders) for split, folders in named.items() if folders}
    if "train" in found and "valid" in found:
        return found
    files, found = (training, found) if training else (files, {})
    groups = [parent.as_posix() for parent in dict.fromkeys(file.parent for file in files)]
    if len(groups) > 1 and not any(Path(a) in Path(b).parents for a, b in permutations(groups, 2)):
        return found | _hold_out(groups)
    if len(files) < 2:
        raise UserError("one scan is too few: training and validation need one each.")
    parts = _hold_out([file.as_posix() for file in files])
    parts["train"] = parts["train"][: len(parts["train"]) - len(files) // 20]
    return found | {
        split: [folder.RANGE.join((names[0], names[-1]))] for split, names in parts.items()
    }


def discover_layout(root: Path) -> dict[str, Any]:
    """`layout` and `split`; for a public data set with a layout of its own, its classes too."""
    if not root.is_dir():
        raise UserError(f"{root} is not a folder.")
    public = CLASS_KEYS | {"layout", "split", "scoring"}
    if (root / "pt_train.lst").is_file():
        return _preset("rellis-3d", public)
    if (root / "v1.0-trainval").is_dir():
        return _preset("nuscenes", public)
    if (root / "v1.0-mini").is_dir():
        return _preset("nuscenes", public) | {
            "split": {"train": ["v1.0-mini"], "valid": ["103", "916"]}
        }
    if sequences := kitti.sequences_in(root):
        names = sorted(
            {p.parent.parent.name for p in sequences.glob("*/velodyne/*.bin")}, key=natural
        )
        labelled = [name for name in names if (sequences / name / "labels").is_dir()]
        if len(labelled) > 1:
            split = _hold_out(labelled)
            if "08" in labelled:  # SemanticKITTI's own choice
                split = {"train": [name for name in labelled if name != "08"], "valid": ["08"]}
            split["test"] = [name for name in names if name not in labelled]
            return {"layout": "semantic-kitti", "split": split}
    files = [file.relative_to(root) for file in folder.scan_files(root)]
    if not files:
        raise UserError(f"{root} holds no {', '.join(READERS)} file.")
    return {"layout": "folder", "split": _split_of_files(files)}


def discover_classes(
    reader: Reader, refs: Sequence[ScanRef], ignore: Sequence[int]
) -> dict[str, Any]:
    """One class for each id that occurs, unless the ids are plainly SemanticKITTI's."""
    ids: set[int] = set()
    found = in_threads(lambda ref: np.unique(reader.raw_labels(ref)).tolist(), refs, 8)
    for ref, own in zip(refs, progress(found, len(refs), "reading labels"), strict=True):
        if own and not 0 <= own[0] <= own[-1] < NO_LABEL:
            raise UserError(
                f"{reader.label_source(ref)}: label ids must be from 0 to {NO_LABEL - 1}."
            )
        ids.update(own)
    known = _preset("semantic-kitti", CLASS_KEYS)
    if ids <= set(known["labels"]) and {40, 48, 50, 70} <= ids:
        known["learning_ignore"] |= {known["learning_map"].get(i, 0): True for i in ignore}
        return known
    order = sorted(ids | set(ignore))
    if len(order) > 1024:
        raise UserError(f"the labels hold {len(order):,} ids, and the limit is 1,024 classes.")
    return {
        "labels": {i: "ignored" if i in ignore else f"class_{i}" for i in order},
        "color_map": {
            i: (70, 70, 70) if i in ignore else default_colour(c)[::-1] for c, i in enumerate(order)
        },
        "learning_map": {i: c for c, i in enumerate(order)},
        "learning_map_inv": dict(enumerate(order)),
        "learning_ignore": {c: i in ignore for c, i in enumerate(order)},
    }
