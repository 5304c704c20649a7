"""How `init --update` changes the splits, and what it remembers for that."""

import json
from collections.abc import Sequence
from itertools import chain, compress
from pathlib import Path

import numpy as np

from rangeseg.common import files
from rangeseg.common.errors import reading, refuse
from rangeseg.common.text import listed, warn
from rangeseg.config.data import SPLITS
from rangeseg.config.load import Config
from rangeseg.dataset.formats.file_scan import FileScan
from rangeseg.dataset.identity import copies_among, point_keys, scan_key
from rangeseg.dataset.layouts import find_scans, layout_of, pairing_problems
from rangeseg.dataset.layouts.folder import EVERYTHING, Folder, files_by_entry
from rangeseg.dataset.layouts.splitting import as_entries, near_in_time, split_folder
from rangeseg.dataset.poses.places import Places
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import ScanRef
from rangeseg.dataset.truth import Truth

# The ids of all scans that have been in a split. They tell a removed scan from a new one.
MEMORY = "rangeseg-splits.json"


def known_scans(folder: Path) -> set[str]:
    with reading(folder / MEMORY):
        has_memory = (folder / MEMORY).is_file()
        return set(json.loads((folder / MEMORY).read_bytes())["scans"] if has_memory else ())


def remember_scans(folder: Path, config: Config, labelled: Sequence[ScanRef]) -> None:
    """Add the `labelled` scans of `config`'s splits to the memory in `folder`."""
    ids = {ref.id for ref in labelled} & {ref.id for ref in scans_of(config)}
    scans = sorted(known_scans(folder) | ids)
    files.write(folder / MEMORY, json.dumps({"scans": scans}, indent=1) + "\n")


def scans_of(config: Config, splits: Sequence[str] = SPLITS) -> list[ScanRef]:
    filled = [split for split in splits if getattr(config.data.split, split)]
    return [ref for split in filled for ref in find_scans(config.data, split)]


def scans_named(config: Config, entry: str) -> list[ScanRef]:
    split = config.data.split.model_copy(update={"valid": [entry]})
    return find_scans(config.with_data(split=split).data, "valid")


def changed_splits(
    config: Config, known: set[str], poses: Path | None
) -> tuple[dict[str, list[str]], list[str]]:
    """Return the entries of each split, and lines on what has been left out.

    New scans are for training, so that the scores before and after compare.
    """
    splits = config.data.split.model_dump(include=set(SPLITS))
    layout, root = layout_of(config.data), Path(config.data.root or ".")
    if isinstance(layout, Folder):
        return splits, _add_files(config, splits, known, poses)
    known = known | {ref.id for ref in scans_of(config)}
    detected, notes = (layout.detect(root) or {}).get("split", {}), []
    for entry in [*detected.get("train", []), *detected.get("valid", [])]:
        is_listed = any(entry in entries for entries in splits.values())
        if not is_listed and known.isdisjoint(ref.id for ref in scans_named(config, entry)):
            scans, valid = scans_named(config, entry), scans_of(config, ["valid"])
            if _near_in_place(config, scans, valid, [], poses).any():
                notes.append(f"left out, as it passes a place of validation: {entry}")
            else:
                splits["train"].append(entry)
    return splits, notes


def _near_in_place(
    config: Config,
    scans: Sequence[ScanRef],
    valid: Sequence[ScanRef],
    others: Sequence[ScanRef],
    poses: Path | None,
) -> np.ndarray:
    """Tell which `scans` (n,) lie near a `valid` one. `others` are the rest of their drives."""
    if not (poses and scans and valid):
        return np.zeros(len(scans), bool)
    refs = [*scans, *valid, *others]
    places = Places.of_scans(refs, Reader(config), poses).of(refs)
    return places.near(len(scans) + np.arange(len(valid)))[: len(scans)]


def _add_files(
    config: Config, splits: dict[str, list[str]], known: set[str], poses: Path | None
) -> list[str]:
    """Add the new labelled scans of plain folders to `splits`. Return lines on those left out."""
    whole, reader = config.changed({"split.train": [EVERYTHING]}).data, Reader(config)
    refs, root = find_scans(whole, "train"), Path(config.data.root or ".")
    refuse(pairing_problems(whole, "train", refs))
    truth = Truth.of(reader, refs)
    refuse(list(truth.faults.values()))
    if on_predictions := truth.on_predictions():
        warn(on_predictions)
    by_file = {ref.scan.relative_to(root): ref for ref in refs if isinstance(ref, FileScan)}
    every, is_true = list(by_file), set(truth.true())
    labelled = [file for file in every if by_file[file] in is_true]

    def files_in(split: str) -> list[Path]:
        paths = chain.from_iterable(files_by_entry(splits[split], root, split))
        return [file for path in paths if (file := path.relative_to(root)) in by_file]

    # Validation keeps its scans, unless its folder is named for it, and so the user's to fill.
    valid = files_in("valid")
    kept = [f for f in valid if by_file[f].id in known or split_of(f) == "valid"]
    if kept and (set(valid) - set(kept)).intersection(labelled):
        valid, splits["valid"] = kept, as_entries(kept, every)
    taken = {file for split in SPLITS for file in files_in(split)}
    new = [file for file in labelled if file not in taken]
    removed = [file for file in new if by_file[file].id in known]
    new = [file for file in new if file not in removed]

    held_out = [by_file[file] for file in valid]
    keys = [*map(scan_key, held_out), *point_keys(reader, held_out)] if new else []
    copied = copies_among([by_file[file] for file in new], keys, reader)
    copies = [file for file in new if by_file[file] in copied]
    # The user has chosen the split of a scan in a folder that is named like one.
    free = [file for file in new if file not in copies and not split_folder(file)]
    others = [by_file[file] for file in sorted(set(every) - {*free, *valid})]
    is_near = near_in_time(free, valid, [*files_in("train"), *free])
    is_near |= _near_in_place(config, [by_file[f] for f in free], held_out, others, poses)
    near = list(compress(free, is_near))

    new = [file for file in new if file not in (*copies, *near)]
    if new and not valid:  # the first scan was alone
        splits["valid"] = [new.pop().as_posix()]
    for split in SPLITS:
        splits[split] += as_entries([file for file in new if split_of(file) == split], every)
    left_out = {
        "as you have removed them": removed,
        "as copies of validation scans": copies,
        "as neighbours of validation scans": near,
    }
    return [
        f"left out, {why}: {listed([file.as_posix() for file in paths])}"
        for why, paths in left_out.items()
        if paths
    ]


def split_of(file: Path) -> str:
    """Return the split that a folder in the file's path is named after, or else `train`."""
    return (split_folder(file) or ["train"])[0]
