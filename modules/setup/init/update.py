"""`init --update`: new scans and ids go into a data file, and all else in it stays."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from rangeseg.common import files, outputs
from rangeseg.common.errors import UserError, refuse
from rangeseg.common.text import counted, listed, say, warn
from rangeseg.config import cenet
from rangeseg.config.data import ClassEntry
from rangeseg.config.load import Config
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.formats.edited import field_names
from rangeseg.dataset.layouts.list_files import is_list_file
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.record import CLICKS
from rangeseg.dataset.truth import Truth
from rangeseg.modules.configure import configure
from rangeseg.modules.setup.init.data_file import DataFile
from rangeseg.modules.setup.init.discover import clicked_keys, discover_layout, new_classes
from rangeseg.modules.setup.init.new_scans import (
    MEMORY,
    changed_splits,
    known_scans,
    remember_scans,
    scans_of,
    with_assisted,
)
from rangeseg.modules.setup.init.propose import NO_CLASSES, Draft, find_labels, share_out


def update(
    root: Path, folder: Path, ignore: Sequence[int], poses: Path | None, assisted: Sequence[Path]
) -> None:
    """Add the new scans and ids below `root` to the data file in `folder`."""
    arch, data = folder / "arch.yaml", folder / "data.yaml"
    for path in (arch, data):
        if not path.is_file():
            raise UserError(f"{path} does not exist. Leave out --update to have it written.")
    outputs.reserve(data, overwrite=True)
    config, file = configure(arch, data), DataFile(data)
    root, split = files.expand(root).resolve(), config.data.split
    if split.train_share < 1 or any(
        is_list_file(root / e) for e in split.train + split.valid if config.data.layout != "rellis"
    ):
        raise UserError(
            f"{data} chooses its scans by a list or a share. Add new ones to it by hand."
        )

    notes: list[str] = []
    had_no_labels = (folder / MEMORY).is_file() and not known_scans(folder)
    if (root / CLICKS).is_file():
        config, changes = _add_clicks(config, root, file)
    elif had_no_labels or config.plain()["data"]["classes"] == NO_CLASSES:
        config, changes = _first_labels(config, root, file, ignore, poses)
    else:
        config, changes, notes = _add_scans(config, root, file, known_scans(folder), poses)
    truth = Truth.of(Reader(config), scans_of(config, ("train", "valid")))
    refuse(list(truth.faults.values()))
    config, of_classes = _add_ids(config, file, truth, ignore)
    changes += of_classes
    truth = replace(truth, reader=Reader(config))
    labelled, notes = truth.true(), [*notes, *truth.on_corrections()]
    if config.data.split.train and not had_no_labels and (on_background := truth.on_background()):
        warn(on_background)
    before = config.data.split.assisted
    config, on_assisted = with_assisted(config, assisted)
    if (entries := config.data.split.assisted) != before:
        file.set_split("assisted", before, entries)
        changes.append(f"new in assisted: {listed(entries[len(before) :])}")
    notes += on_assisted
    if len(labelled) < len(truth.refs) and not config.data.skip_unlabelled:
        file.set("skip_unlabelled", True)
        changes.append("some scans have no labels; skip_unlabelled: true passes over them")
    if changes:
        file.save()
    remember_scans(folder, config, labelled)
    say(
        "\n".join([*changes, *notes, f"Updated {data}." if changes else f"{data} needs no change."])
    )


def _add_clicks(config: Config, root: Path, file: DataFile) -> tuple[Config, list[str]]:
    """Take over the classes and the checked scans that a folder of `label` has gained."""
    if config.data.root != str(root):
        raise UserError(f"{file.path} is not for {root}. Add that folder with --assisted.")
    keys, changes, data = clicked_keys(root), [], config.data
    if new := [c for c in keys["classes"] if data.class_of_id.keys().isdisjoint(c["ids"])]:
        for index, entry in enumerate(new, len(data.classes)):
            file.add_class(ClassEntry(**entry), index)
        changes.append(f"new classes: {listed([entry['name'] for entry in new])}")
    if new and data.content:
        file.set("content", {})  # for training to measure
    valid = data.split.valid or keys["split"]["valid"]
    if valid != data.split.valid:
        file.set_split("valid", [], valid)
        changes.append(f"new in valid: {listed(valid)}")
    classes = [*(entry.plain() for entry in data.classes), *new]
    return config.changed({"classes": classes, "split.valid": valid}), changes


def _set_root(file: DataFile, root: Path) -> None:
    file.set("root", files.relative_path(root, file.path.parent.resolve()))


def _first_labels(
    config: Config, root: Path, file: DataFile, ignore: Sequence[int], poses: Path | None
) -> tuple[Config, list[str]]:
    """Write the split and the classes into a data file that was made before any labels existed."""
    before = config.plain()
    data = before["data"] | {"skip_unlabelled": False, "topic": None, "split": {}, "poses": []}
    arch = before["arch"]
    draft = Draft(root, (), arch, arch["dataset"]["sensor"], data | discover_layout(root))
    labelled = share_out(draft, find_labels(draft), ignore, poses)
    if not labelled:
        raise UserError(f"no scan in {root} has labels yet, so there is nothing to add.")

    config = draft.config()
    for key, value in config.plain()["data"].items():
        if value != before["data"][key] and key != "classes":
            file.set(key, value)
    _set_root(file, root)
    for key in (*cenet.ClassTables.model_fields, "content"):
        file.remove(key)
    file.set("classes", [entry.plain() for entry in config.data.classes])
    names = ", ".join(ClassMap(config.data).names)
    return config, [f"{counted(len(labelled), 'scan')} with labels", f"classes: {names}"]


def _add_scans(
    config: Config, root: Path, file: DataFile, known: set[str], poses: Path | None
) -> tuple[Config, list[str], list[str]]:
    """Return the new configuration, and lines on its changes and on the scans left out."""
    changes = []
    if config.data.root != str(root):
        if config.data.root and Path(config.data.root).is_dir():
            raise UserError(
                f"{file.path} is for the scans in {config.data.root}. Put the new ones below that "
                f"folder, and give it in the place of {root}."
            )
        _set_root(file, root)
        config = config.changed({}, root)
        changes.append(f"the root is now {root}")
    splits, sources, notes = changed_splits(config, known, poses)
    if sources != config.data.poses:
        file.set("poses", sources)
        changes.append(f"new in poses: {listed(sources[len(config.data.poses) :])}")
    for split, entries in splits.items():
        if entries != (before := getattr(config.data.split, split)):
            file.set_split(split, before, entries)
            added = listed([entry for entry in entries if entry not in before])
            is_extended = entries[: len(before)] == before
            changes.append(f"new in {split}: {added}" if is_extended else f"{split} keeps {added}")
    return config.changed({"split": splits, "poses": sources}), changes, notes


def _refuse_positions(truth: Truth, known: Collection[int]) -> None:
    """Refuse a file of Hitachi's editor whose labels seem to count through a list with gaps."""
    for ref in truth.true():
        ids = truth.labels[ref].counts.keys()
        new = sorted(ids - set(known))
        positions = new and max(ids) < len(known)
        if positions and any("object" in field_names(path) for path in ref.label_paths()):
            raise UserError(
                f"{ref.label_paths()[0]} has the unlisted id {new[0]}, and its editor saves "
                "positions in its list of classes. That list needs an entry for every number from "
                f"0 to {max(known)}, unused ones too. If it has them, add the id to the data file."
            )


def _add_ids(
    config: Config, file: DataFile, truth: Truth, ignore: Sequence[int]
) -> tuple[Config, list[str]]:
    """Add a class for each new id. They come last, so that the others keep their numbers."""
    _refuse_positions(truth, config.data.class_of_id)
    classes, new = config.data.classes, new_classes(config.data.classes, truth, ignore)
    for index, entry in enumerate(new, len(classes)):
        file.add_class(entry, index)
    changes = [f"new id {entry.ids[0]}, named {entry.name}" for entry in new]
    if new and config.data.content:
        file.set("content", {})
        changes.append("content lacked those ids, and is now left for training to measure")
    return config.with_data(classes=[*classes, *new]), changes
