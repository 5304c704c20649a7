"""How `init --update` changes the splits, and what it remembers for that."""

import json
from collections.abc import Hashable, Sequence
from dataclasses import asdict, dataclass, field
from itertools import compress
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

MEMORY = "rangeseg-splits.json"


@dataclass
class Memory:
    """The splits as `init` last left them, from which it tells a removed scan from a new one."""

    scans: list[str] = field(default_factory=list)  # the ids of all that have been in a split
    valid: dict[str, list[str]] = field(default_factory=dict)  # by entry, its labelled scans

    @classmethod
    def read(cls, folder: Path) -> "Memory":
        if not (folder / MEMORY).is_file():
            return cls()
        with reading(folder / MEMORY):
            return cls(**json.loads((folder / MEMORY).read_bytes()))

    def write(self, folder: Path, config: Config, labelled: Sequence[ScanRef]) -> None:
        """Save the memory into `folder`, with the `labelled` scans of `config`'s splits added."""
        ids = {ref.id for ref in labelled}
        scans = sorted({*self.scans} | ids & {ref.id for ref in scans_of(config)})
        by_path = {ref.scan: ref.id for ref in labelled if isinstance(ref, FileScan)}
        valid = {
            entry: [by_path[path] for path in paths if path in by_path]
            for entry, paths in _validation_files(config).items()
        }
        files.write(folder / MEMORY, json.dumps(asdict(Memory(scans, valid)), indent=1) + "\n")


def scans_of(config: Config, splits: Sequence[str] = SPLITS) -> list[ScanRef]:
    filled = [split for split in splits if getattr(config.data.split, split)]
    return [ref for split in filled for ref in find_scans(config.data, split)]


def scans_named(config: Config, entry: str) -> list[ScanRef]:
    split = config.data.split.model_copy(update={"valid": [entry]})
    return find_scans(config.with_data(split=split).data, "valid")


def _validation_files(config: Config) -> dict[str, list[Path]]:
    """Return the scans of each entry of split.valid, for a data set in plain folders."""
    entries, root = config.data.split.valid, Path(config.data.root or ".")
    if not isinstance(layout_of(config.data), Folder):
        return {}
    return dict(zip(entries, files_by_entry(entries, root, "valid"), strict=True))


def changed_splits(
    config: Config, memory: Memory, poses: Path | None
) -> tuple[dict[str, list[str]], list[str]]:
    """Return the entries of each split, and lines on what has been left out.

    New scans are for training, so that the scores before and after compare.
    """
    layout, root = layout_of(config.data), Path(config.data.root or ".")
    if isinstance(layout, Folder):
        return _Folders(config, memory, poses).splits()
    splits = config.data.split.model_dump(include=set(SPLITS))
    known = {*memory.scans, *(ref.id for ref in scans_of(config))}
    found = (layout.detect(root) or {}).get("split", {})
    notes = []
    for entry in [*found.get("train", []), *found.get("valid", [])]:
        listed_already = any(entry in own for own in splits.values())
        if not listed_already and known.isdisjoint(r.id for r in scans_named(config, entry)):
            if poses and _meets_validation(config, entry, poses):
                notes.append(f"left out, as it passes a place of validation: {entry}")
            else:
                splits["train"].append(entry)
    return splits, notes


def _meets_validation(config: Config, entry: str, poses: Path) -> bool:
    own, valid = scans_named(config, entry), scans_of(config, ["valid"])
    places = Places.of_scans([*own, *valid], Reader(config), poses).of([*own, *valid])
    return bool(places.near(len(own) + np.arange(len(valid)))[: len(own)].any())


class _Folders:
    """All scans below the root of a data set in plain folders."""

    def __init__(self, config: Config, memory: Memory, poses: Path | None) -> None:
        self.config, self.memory, self.reader = config, memory, Reader(config)
        self.poses = poses
        whole = config.changed({"split.train": [EVERYTHING]}).data
        refs = find_scans(whole, "train")
        refuse(pairing_problems(whole, "train", refs))
        root = Path(config.data.root or ".")
        self.refs = {r.scan.relative_to(root): r for r in refs if isinstance(r, FileScan)}
        self._files: dict[Hashable, Path] = {ref.origin(): file for file, ref in self.refs.items()}
        truth = Truth.of(self.reader, refs)
        refuse(list(truth.faults.values()))
        if on_predictions := truth.on_predictions():
            warn(on_predictions)
        self.labelled = self._files_of(truth.true())

    def _files_of(self, refs: Sequence[ScanRef]) -> list[Path]:
        return [self._files[ref.origin()] for ref in refs if ref.origin() in self._files]

    def splits(self) -> tuple[dict[str, list[str]], list[str]]:
        splits = self.config.data.split.model_dump(include=set(SPLITS))
        valid = _validation_files(self.config).items()
        splits["valid"] = [own for entry, paths in valid for own in self._pinned(entry, paths)]
        config = self.config.changed({"split": splits})
        taken = {split: self._files_of(scans_of(config, [split])) for split in SPLITS}
        in_splits = {file for own in taken.values() for file in own}
        new = [file for file in self.labelled if file not in in_splits]
        left_out = self._to_leave_out(new, taken["train"], taken["valid"])
        if not taken["valid"] and new:  # the first scan was alone
            splits["valid"], new = [new[-1].as_posix()], new[:-1]
            in_splits.add(Path(splits["valid"][0]))
        unwanted = {file for own in left_out.values() for file in own}
        new = [file for file in new if file not in unwanted]

        # A folder that is new as a whole is named as such, so that it may go on growing.
        in_use = {folder for file in in_splits | unwanted for folder in file.parents} | {Path()}
        for split in SPLITS:
            own = [file for file in new if (split_folder(file) or ["train"])[0] == split]
            folders = dict.fromkeys(file.parent for file in own if file.parent not in in_use)
            entries = [f.as_posix() for f in folders if folders.keys().isdisjoint(f.parents)]
            entries += as_entries([f for f in own if f.parent in in_use], list(self.refs))
            splits[split] += sorted(entries, key=files.natural)
        notes = [
            f"left out, {why}: {listed([file.as_posix() for file in own])}"
            for why, own in left_out.items()
            if own
        ]
        return splits, notes

    def _pinned(self, entry: str, paths: list[Path]) -> list[str]:
        """Return entries that keep a validation entry to its former scans, if it has gained some.

        A folder that is named like the split is the user's to fill.
        """
        now = [self._files[path] for path in map(Path.resolve, paths) if path in self._files]
        before = set(self.memory.valid.get(entry, ()))
        kept = [file for file in now if self.refs[file].id in before]
        gained = (set(now) - set(kept)).intersection(self.labelled)
        if not (kept and gained) or (split_folder(now[0]) or [""])[0] == "valid":
            return [entry]
        return as_entries(kept, list(self.refs))

    def _to_leave_out(
        self, new: list[Path], train: list[Path], valid: list[Path]
    ) -> dict[str, list[Path]]:
        """Return, by the reason, those of the `new` scans that must not be trained on."""
        known = set(self.memory.scans)
        removed = [file for file in new if self.refs[file].id in known]
        new = [file for file in new if self.refs[file].id not in known]
        held_out = [self.refs[file] for file in valid]
        keys = [*map(scan_key, held_out), *point_keys(self.reader, held_out)] if new else []
        copies = self._files_of(copies_among([self.refs[file] for file in new], keys, self.reader))
        # The user has chosen the split of a scan in a folder that is named like one.
        free = [file for file in new if file not in copies and not split_folder(file)]
        near = near_in_time(free, valid, [*train, *free])
        if self.poses:
            places = Places.of_scans(list(self.refs.values()), self.reader, self.poses)
            places = places.of([self.refs[file] for file in (*free, *valid, *train)])
            near |= places.near(len(free) + np.arange(len(valid)))[: len(free)]
        return {
            "as you have removed them": removed,
            "as copies of validation scans": copies,
            "as neighbours of validation scans": list(compress(free, near)),
        }
