"""`init --update`: new scans and ids go into a data file, and all else in it stays."""

from collections.abc import Collection, Sequence
from pathlib import Path

from rangeseg.common import files
from rangeseg.common.errors import UserError, refuse
from rangeseg.common.text import counted, listed, say
from rangeseg.config import cenet
from rangeseg.config.data import MAX_CLASSES
from rangeseg.config.load import Config
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.formats.edited import field_names
from rangeseg.dataset.layouts.list_files import is_list_file
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.truth import Truth
from rangeseg.modules.configure import configure
from rangeseg.modules.setup.init.data_file import DataFile
from rangeseg.modules.setup.init.discover import discover_layout, ids_to_ignore, new_class
from rangeseg.modules.setup.init.new_scans import (
    changed_splits,
    known_scans,
    remember_scans,
    scans_of,
)
from rangeseg.modules.setup.init.propose import NO_CLASSES, Draft, find_labels, share_out


def update(root: Path, folder: Path, ignore: Sequence[int], poses: Path | None) -> None:
    """Add the new scans and ids below `root` to the data file in `folder`."""
    arch, data = folder / "arch.yaml", folder / "data.yaml"
    for path in (arch, data):
        if not path.is_file():
            raise UserError(f"{path} does not exist. Leave out --update to have it written.")
    files.check_folder(folder)
    config, file = configure(arch, data), DataFile(data)
    root, split = files.expand(root).resolve(), config.data.split
    if split.train_share < 1 or any(
        is_list_file(root / e) for e in split.train + split.valid if config.data.layout != "rellis"
    ):
        raise UserError(
            f"{data} chooses its scans by a list or a share. Add new ones to it by hand."
        )

    notes: list[str] = []
    if config.plain()["data"]["classes"] == NO_CLASSES:
        config, changes = _first_labels(config, root, file, ignore, poses)
    else:
        config, changes, notes = _add_scans(config, root, file, known_scans(folder), poses)
    truth = Truth.of(Reader(config), scans_of(config, ("train", "valid")))
    refuse(list(truth.faults.values()))
    config, of_classes = _add_ids(config, file, truth, ignore)
    changes += of_classes
    labelled = truth.true(ClassMap(config.data).ignored_ids)
    if len(labelled) < len(truth.refs) and not config.data.skip_unlabelled:
        file.set("skip_unlabelled", True)
        changes.append("some scans have no labels; skip_unlabelled: true passes over them")
    if changes:
        file.save()
    remember_scans(folder, config, labelled)
    say(
        "\n".join([*changes, *notes, f"Updated {data}." if changes else f"{data} needs no change."])
    )


def _set_root(file: DataFile, root: Path) -> None:
    file.set("root", files.relative_path(root, file.path.parent.resolve()))


def _first_labels(
    config: Config, root: Path, file: DataFile, ignore: Sequence[int], poses: Path | None
) -> tuple[Config, list[str]]:
    """Write the split and the classes into a data file that was made before any labels existed."""
    before = config.plain()
    data = before["data"] | {"skip_unlabelled": False, "topic": None, "split": {}}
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
    splits, notes = changed_splits(config, known, poses)
    for split, entries in splits.items():
        if entries != (before := getattr(config.data.split, split)):
            file.set_split(split, before, entries)
            added = listed([entry for entry in entries if entry not in before])
            is_extended = entries[: len(before)] == before
            changes.append(f"new in {split}: {added}" if is_extended else f"{split} keeps {added}")
    return config.changed({"split": splits}), changes, notes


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
    reader = truth.reader
    ids, ignored = truth.ids(), ids_to_ignore(truth, ignore)
    _refuse_positions(truth, config.data.class_of_id)
    known = config.data.class_of_id
    if learnt := [i for i in ignore if i in known and not reader.classes.ignored[known[i]]]:
        raise UserError(f"--ignore {learnt[0]}: {file.path} has that id. Ignore its class there.")
    new = sorted((ids | set(ignore)) - known.keys())
    if reader.classes.count + len(new) > MAX_CLASSES:
        raise UserError(f"the labels hold {len(new):,} new ids, and the limit is 1,024 classes.")

    classes, changes = list(config.data.classes), []
    for raw_id in new:
        entry = new_class(raw_id, len(classes), raw_id in ignored)
        if any(other.name == entry.name for other in classes):
            entry = entry.model_copy(update={"name": f"{entry.name}_{raw_id}"})
        file.add_class(entry, len(classes))
        classes.append(entry)
        changes.append(f"new id {raw_id}, named {entry.name}")
    if new and config.data.content:
        file.set("content", {})
        changes.append("content lacked those ids, and is now left for training to measure")
    return config.with_data(classes=classes), changes
