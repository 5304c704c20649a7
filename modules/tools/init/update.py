"""`init --update`: new scans and ids go into a data file, and all else in it stays."""

from collections.abc import Sequence
from pathlib import Path

from rangeseg.common import files
from rangeseg.common.errors import UserError
from rangeseg.common.sampling import spread
from rangeseg.common.text import counted, say
from rangeseg.config import class_table
from rangeseg.config.data import MAX_CLASSES, Data
from rangeseg.config.load import Config
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import ScanRef
from rangeseg.modules.configure import configure
from rangeseg.modules.tools.init.data_file import DataFile
from rangeseg.modules.tools.init.discover import (
    discover_classes,
    discover_layout,
    ids_in,
    new_class,
)
from rangeseg.modules.tools.init.new_scans import new_entries, scans_of
from rangeseg.modules.tools.init.propose import NO_CLASSES, Draft, find_labels

# On so many scans, a new class's share of the points is measured.
MAX_COUNTED_SCANS = 2000


def update(root: Path, folder: Path, ignore: Sequence[int], *, one_table: bool) -> None:
    arch, data = folder / "arch.yaml", folder / "data.yaml"
    for path in (arch, data):
        if not path.is_file():
            raise UserError(f"{path} does not exist. Leave out --update to have it written.")
    files.check_folder(folder)
    config, file = configure(arch, data), DataFile(data)
    root = files.expand(root).resolve()

    if config.data.labels == NO_CLASSES["labels"]:
        config, changes = _first_labels(config, root, file, ignore)
    else:
        config, changes = _add_scans(config, root, file)
        config, of_classes = _add_ids(config, file, ignore)
        changes += of_classes
    if one_table and not file.has(class_table.KEY):
        _write_classes(config.data, file, one_table=True)
        changes.append("the classes are now one table")
    if not changes:
        say(f"{data} has all labelled scans and their ids already.")
        return
    file.save()
    say("\n".join([*changes, f"Updated {data}."]))


def _write_classes(data: Data, file: DataFile, *, one_table: bool) -> None:
    if one_table:
        for key in (*class_table.TABLES, "content"):
            file.remove(key)
        file.set(class_table.KEY, class_table.as_entries(data))
        return
    for key in class_table.TABLES:
        if table := getattr(data, key):
            file.set(key, table)


def _set_root(file: DataFile, root: Path) -> None:
    file.set("root", files.relative_path(root, file.path.parent.resolve()))


def _first_labels(
    config: Config, root: Path, file: DataFile, ignore: Sequence[int]
) -> tuple[Config, list[str]]:
    """The files were written before any scan had labels, so the split and the classes are new."""
    before = config.plain()
    data = before["data"] | {"skip_unlabelled": False, "topic": None, "split": {}}
    arch = before["arch"]
    draft = Draft(root, (), arch, arch["dataset"]["sensor"], data | discover_layout(root))
    labelled = find_labels(draft, scans_of(draft.config(), ("train", "valid")))
    if not labelled:
        raise UserError(f"no scan in {root} has labels yet, so there is nothing to add.")
    if draft.data["labels"] == NO_CLASSES["labels"]:
        draft.data |= discover_classes(Reader(draft.config()), labelled, ignore)

    config = draft.config()
    for key, value in config.plain()["data"].items():
        if value != before["data"][key] and key not in class_table.TABLES:
            file.set(key, value)
    _set_root(file, root)
    _write_classes(config.data, file, one_table=file.has(class_table.KEY))
    names = ", ".join(ClassMap(config.data).names)
    return config, [f"{counted(len(labelled), 'scan')} with labels", f"classes: {names}"]


def _add_scans(config: Config, root: Path, file: DataFile) -> tuple[Config, list[str]]:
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
    for split, entries in new_entries(config).items():
        before = getattr(config.data.split, split)
        file.add_to_split(split, before, entries)
        config = config.changed({f"split.{split}": [*before, *entries]})
        changes.append(f"new in {split}: {', '.join(entries)}")
    refs = scans_of(config, ("train", "valid"))
    if not config.data.skip_unlabelled and not all(map(Reader(config).has_labels, refs)):
        file.set("skip_unlabelled", True)
        config = config.with_data(skip_unlabelled=True)
        changes.append("some scans have no labels; skip_unlabelled: true passes over them")
    return config, changes


def _add_ids(config: Config, file: DataFile, ignore: Sequence[int]) -> tuple[Config, list[str]]:
    """New classes come last, so that the others keep their numbers."""
    reader = Reader(config)
    refs = reader.usable(scans_of(config, ("train", "valid")), "train")
    reader.preflight(refs)
    ids, ignored = ids_in(reader, refs, ignore)
    known = config.data.learning_map
    if learnt := [i for i in ignore if i in known and not reader.classes.ignored[known[i]]]:
        raise UserError(f"--ignore {learnt[0]}: {file.path} has that id. Ignore its class there.")
    new = sorted((ids | set(ignore)) - known.keys())
    if reader.classes.count + len(new) > MAX_CLASSES:
        raise UserError(f"the labels hold {len(new):,} new ids, and the limit is 1,024 classes.")

    for index, raw_id in enumerate(new, reader.classes.count):
        config = _with_class(config, file, raw_id, index, raw_id in ignored)
    if new and config.data.content:
        file.add_to_table("content", _shares(config, refs, new))
    return config, [f"new id {i}, named {config.data.labels[i]}" for i in new]


def _with_class(config: Config, file: DataFile, raw_id: int, index: int, ignored: bool) -> Config:
    name, colour = new_class(raw_id, index, ignored)
    if name in config.data.labels.values():
        name = f"{name}_{raw_id}"
    tables: dict[str, dict[int, object]] = {
        "labels": {raw_id: config.data.labels.get(raw_id, name)},
        "color_map": {raw_id: list(config.data.color_map.get(raw_id, colour[::-1]))},
        "learning_map": {raw_id: index},
        "learning_map_inv": {index: raw_id},
        "learning_ignore": {index: ignored},
    }
    if file.has(class_table.KEY):
        file.add_class({"name": name, "ids": [raw_id], "color": colour, "ignore": ignored})
    else:
        for key, entries in tables.items():
            file.add_to_table(key, entries)
    return config.changed(tables)


def _shares(config: Config, refs: list[ScanRef], ids: list[int]) -> dict[int, float]:
    """In the unit of the file's `content`, which may hold counts."""
    counts = Reader(config).class_counts(spread(refs, MAX_COUNTED_SCANS)).sum(0)
    scale = sum(config.data.content.values()) / max(counts.sum(), 1)
    return {i: float(f"{counts[config.data.learning_map[i]] * scale:.6g}") for i in ids}
