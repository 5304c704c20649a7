"""How `init --update` changes the splits, and what it remembers for that."""

import json
from collections.abc import Sequence
from itertools import chain, compress
from pathlib import Path

from rangeseg.common import files
from rangeseg.common.errors import UserError, reading, refuse
from rangeseg.common.text import listed, warn
from rangeseg.config.data import SPLITS
from rangeseg.config.load import Config
from rangeseg.dataset.assisted import for_training
from rangeseg.dataset.formats.file_scan import FileScan
from rangeseg.dataset.identity import copies_among, point_keys, scan_key
from rangeseg.dataset.layouts import find_scans, layout_of, pairing_problems
from rangeseg.dataset.layouts.folder import EVERYTHING, Folder, files_by_entry
from rangeseg.dataset.layouts.splitting import as_entries, split_folder
from rangeseg.dataset.layouts.times import near_in_time
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.record import CLICKS, Record
from rangeseg.dataset.scan import ScanRef
from rangeseg.dataset.truth import Truth
from rangeseg.modules.setup.init.by_place import places_of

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


def with_assisted(config: Config, outputs: Sequence[Path]) -> tuple[Config, list[str]]:
    """Add folders or bags to `split.assisted`, and say how many of their scans will train."""
    if not outputs:
        return config, []
    root = Path(config.data.root or ".")
    added = [files.relative_path(files.expand(output).resolve(), root) for output in outputs]
    for output in outputs:
        _refuse_other_classes(config, files.expand(output))
    entries = list(dict.fromkeys([*config.data.split.assisted, *added]))
    config = config.changed({"split.assisted": entries})
    return config, [for_training(Reader(config), scans_of(config, ["train"]))[2]]


def _refuse_other_classes(config: Config, output: Path) -> None:
    """Refuse a folder of `label` in which an id is another class. Its page chooses new ids."""
    if not ((output / CLICKS).is_file() and (record := Record.read(output))):
        return
    names = {c.ids[0]: [c.name, *c.aliases] for c in config.data.classes if len(c.ids) == 1}
    for entry in record.config["data"]["classes"]:
        here = names.get(entry["ids"][0]) if entry["ids"] else None
        if here and entry["name"].lower() not in map(str.lower, here):
            raise UserError(
                f"the id {entry['ids'][0]} is {entry['name']} in {output}, and {here[0]} in the "
                "data file. If they are one class, give that the alias."
            )


def changed_splits(
    config: Config, known: set[str], poses: Path | None
) -> tuple[dict[str, list[str]], list[str], list[str]]:
    """Return the entries of each split, the data file's `poses`, and lines on what is left out.

    New scans are for training, so that the scores before and after compare.
    """
    splits = config.data.split.model_dump(include=set(SPLITS))
    layout, root = layout_of(config.data), Path(config.data.root or ".")
    if isinstance(layout, Folder):
        return splits, *_add_files(config, splits, known, poses)
    known = known | {ref.id for ref in scans_of(config)}
    detected, notes = (layout.detect(root) or {}).get("split", {}), []
    listed_entries = list(chain.from_iterable(splits.values()))
    entries = [*detected.get("train", []), *detected.get("valid", [])]
    new = {entry: scans_named(config, entry) for entry in entries if entry not in listed_entries}
    new = {entry: scans for entry, scans in new.items() if known.isdisjoint(r.id for r in scans)}
    valid = scans_of(config, ["valid"])
    near, sources = _near_in_place(config, [*valid, *chain(*new.values())], valid, poses)
    for entry, scans in new.items():
        if near.isdisjoint(scans):
            splits["train"].append(entry)
        else:
            notes.append(f"left out, as it passes a place of validation: {entry}")
    return splits, sources, notes


def _near_in_place(
    config: Config, refs: Sequence[ScanRef], valid: Sequence[ScanRef], poses: Path | None
) -> tuple[set[ScanRef], list[str]]:
    """Return those `refs` that lie near the `valid` ones among them, and the key `poses`."""
    places, sources = places_of(refs, config, poses) if refs else (None, config.data.poses)
    is_near = places.near(places.indices(valid)) if places and valid else ()
    return set(compress(places.refs if places else (), is_near)), sources


def _add_files(
    config: Config, splits: dict[str, list[str]], known: set[str], poses: Path | None
) -> tuple[list[str], list[str]]:
    """Add the new labelled scans of plain folders to `splits`.

    Return the data file's `poses`, and lines on the scans that are left out.
    """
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
    in_place, sources = _near_in_place(config, refs, held_out if free else [], poses)
    in_time = near_in_time(free, valid, [*files_in("train"), *free])
    near = [
        f for f, is_near in zip(free, in_time, strict=True) if is_near or by_file[f] in in_place
    ]

    new = [file for file in new if file not in (*copies, *near)]
    if new and not valid and len(known) < 2:  # the first scan was alone
        splits["valid"] = [new.pop().as_posix()]
    for split in SPLITS:
        splits[split] += as_entries([file for file in new if split_of(file) == split], every)
    left_out = {
        "as you have removed them": removed,
        "as copies of validation scans": copies,
        "as neighbours of validation scans": near,
    }
    return sources, [
        f"left out, {why}: {listed([file.as_posix() for file in paths])}"
        for why, paths in left_out.items()
        if paths
    ]


def split_of(file: Path) -> str:
    """Return the split that a folder in the file's path is named after, or else `train`."""
    return (split_folder(file) or ["train"])[0]
