"""Merges files, presets and `--set` into one checked configuration."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import ValidationError
from typing_extensions import Self

from rangeseg.common.errors import UserError, did_you_mean, refuse
from rangeseg.common.files import expand
from rangeseg.config import cenet, migrate, yaml_io
from rangeseg.config.arch import DEFAULT_TERMS, Arch, Network
from rangeseg.config.data import CLASS_EFFECTS, LIST_SUFFIXES, ROOTS, SPLITS, ClassEntry, Data
from rangeseg.config.presets import PRESETS, preset_names
from rangeseg.config.schema import (
    Affects,
    Section,
    Tree,
    choose,
    is_section,
    match,
    normalise,
    problems_in,
    type_at,
)
from rangeseg.config.sensor import BASIC_FEATURES, Sensor

Overrides = Sequence[str] | Mapping[str, Any]
# For a key whose values are the entries of a table in the code, those entries.
Choices = Mapping[str, Collection[str]]
S = TypeVar("S", bound=Section)
# The key by which a file names the preset that its keys are laid over.
PRESET = "preset"
# The default sensor fires 2,048 times in a turn, and the U-Nets want a column for each.
FULL_WIDTH = {"dataset": {"sensor": {"img_prop": {"width": 2048}}}}


@dataclass(frozen=True)
class Config:
    """Both files, checked, with every default filled in."""

    arch: Arch
    data: Data
    # The architecture keys that the user has set, each with its source and its value there.
    chosen: Mapping[str, tuple[str, Any]] = field(default_factory=dict, compare=False)

    @property
    def sensor(self) -> Sensor:
        return self.arch.dataset.sensor

    @property
    def whole_sensor(self) -> Sensor:
        """The sensor of the wide image that holds the columns of all interleaved images."""
        return self.sensor.at_width(self.sensor.img_prop.width * self.arch.post.interleave)

    def plain(self) -> Tree:
        """Return every key with its value, so that a later default cannot change a stored run."""
        return {"arch": _plain(self.arch.model_dump()), "data": _plain(self.data.model_dump())}

    def flat(self, least: Affects = Affects.NOTHING) -> Tree:
        """Return the values by their dotted keys, of those keys that affect at `least` so much."""
        keys = {key: attrgetter(key)(self.arch) for key in all_keys(Arch)}
        keys |= {key: attrgetter(key)(self.data) for key in all_keys(Data) if key != "classes"}
        keys = _plain(keys) | self.data.class_settings()
        return {key: value for key, value in keys.items() if effect_of(key) >= least}

    def with_data(self, **values: Any) -> Self:
        """Return a copy with other values for some keys of the data file. They are not checked."""
        return replace(self, data=self.data.model_copy(update=values))

    def with_statistics(self, means: Sequence[float], stds: Sequence[float]) -> "Config":
        return self.changed(
            {"dataset.sensor.img_means": list(means), "dataset.sensor.img_stds": list(stds)}
        )

    def changed(self, overrides: Overrides, root: Path | None = None) -> "Config":
        """Return a checked copy, changed as `--set` and `--root` would change it."""
        config = restore_config(self.plain(), "the stored configuration", overrides, root)
        return replace(config, chosen=self.chosen)

    def differences(
        self, other: "Config", least: Affects = Affects.NOTHING
    ) -> Iterator[tuple[str, Any, Any]]:
        """Yield (key, value here, value in `other`) for each such key in which the two differ."""
        other_values = other.flat()
        for key, value in self.flat(least).items():
            if value != other_values[key]:
                yield key, value, other_values[key]


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(child) for key, child in value.items()}
    return [_plain(child) for child in value] if isinstance(value, list | tuple) else value


def locate(name: str | Path, kind: str) -> Path:
    """Return the file `name`, or else the preset of that name. `kind` is "arch" or "data"."""
    path = expand(name)
    if path.is_file():
        return path
    presets = preset_names(kind)
    if found := match(name, presets):
        return PRESETS / kind / f"{found}.yaml"
    raise UserError(f"{name} is neither a file nor a preset. {did_you_mean(str(name), presets)}")


def merge(base: Tree, top: Tree, kind: type[Section]) -> Tree:
    """Return the keys of `base` with those of `top` laid over them.

    Sections merge key by key. So do tables such as train.widths, which `{}` also clears. The loss's
    terms are replaced whole, since otherwise no term could be left out.
    """
    result = dict(base)
    if kind is Sensor and isinstance(top.get("features"), list):
        result |= _statistics_that_stay(base, top["features"])
    if kind is Network:
        top = migrate.with_unet_named(base, top)
    for key, value in top.items():
        inner, below = type_at(kind, [key]), result.get(key)
        if isinstance(value, dict) and is_section(inner):
            result[key] = merge(below if isinstance(below, dict) else {}, value, inner)
        elif isinstance(value, dict) and isinstance(below, dict) and value and key != "terms":
            result[key] = below | value
        else:
            result[key] = value
    return result


def _statistics_that_stay(sensor: Tree, features: list[Any]) -> Tree:
    """Return the means and stds that still hold when `features` replaces the sensor's list.

    They go by position, so only those before the first change stay. Training measures the others.
    """

    def names(given: Any) -> list[str]:
        return [str(name).strip().lower() for name in given] if given else []

    before, after = names(sensor.get("features", BASIC_FEATURES)), names(features)
    if before == after:
        return {}
    kept = 0
    for old, new, basic in zip(before, after, BASIC_FEATURES, strict=False):
        if not old == new == basic:
            break
        kept += 1
    if tuple(after) == BASIC_FEATURES and kept < len(after):
        kept = 0  # the basic list takes five values or none
    lists = {key: sensor.get(key, getattr(Sensor(), key)) for key in ("img_means", "img_stds")}
    return {key: values[:kept] for key, values in lists.items() if isinstance(values, list | tuple)}


class _Layer(NamedTuple):
    """The keys that one file, preset or `--set` gives."""

    source: str
    keys: Tree
    moved: dict[str, str]  # for each key that the source had in CENet's spelling, that spelling

    def place_of(self, key: str) -> str:
        """Return the start of a message on `key`: the source, and the key as it stands there."""
        for name, spelt in reversed(self.moved.items()):
            if f"{key}.".startswith(f"{name}."):
                key = spelt + key[len(name) :]
        key = re.sub(r"^classes\.(\d+)\.?", lambda m: f"classes, entry {int(m[1]) + 1}: ", key)
        return f"{self.source}: {key}".rstrip(": ")


class _Assembly:
    """Collects the layers of both files, and every problem with its source."""

    def __init__(self) -> None:
        self.problems: list[str] = []
        kinds = (Arch, Data, cenet.ClassTables)
        self.trees: dict[type[Section], Tree] = {kind: {} for kind in kinds}
        self.layers: dict[type[Section], list[_Layer]] = {kind: [] for kind in kinds}
        self.knn_switch = cenet.KnnSwitch()
        self.folders: list[Path] = []  # to which the paths of the layers are relative

    def add(self, kind: type[Section], raw: Any, source: str, blank_clears: bool = False) -> None:
        """Lay the keys `raw` of an architecture file or a data file over those added so far."""
        if not isinstance(raw, dict):
            self.problems.append(f"{source}: should hold 'key: value' lines.")
            return
        moved: dict[str, str] = {}
        if kind is Arch:
            raw, moved = self.translate_arch(raw, source)
        elif kind is Data:
            raw = self.split_off_tables(raw, source, blank_clears)
        keys = normalise(raw, kind, f"{source}: ", self.problems, blank_clears)
        self.trees[kind] = merge(self.trees[kind], keys, kind)
        self.layers[kind].append(_Layer(source, keys, moved))

    def translate_arch(self, raw: Tree, source: str) -> tuple[Tree, dict[str, str]]:
        """Return architecture keys in our spelling, and CENet's name for those that had it."""
        raw, moved = cenet.translate_keys(raw, f"{source}: ", self.problems)
        post = self.trees[Arch].get("post")
        try:
            method = post.get("method") if isinstance(post, dict) else None
            self.knn_switch = self.knn_switch.updated(raw, method)
        except ValidationError as error:
            self.problems.append(f"{source}: post.KNN.use: {problems_in(error)[0][1]}")
        return raw, moved

    def split_off_tables(self, raw: Tree, source: str, blank_clears: bool) -> Tree:
        """Collect CENet's class tables from a data file's keys, and return its other keys."""
        tables = {key: raw[key] for key in raw if match(key, cenet.ClassTables.model_fields)}
        if match("classes", raw):
            if tables:
                names = ", ".join(tables)
                self.problems.append(
                    f"{source}: classes takes the place of {names}. Keep one form."
                )
            # New classes make all that the layers below have said of the classes void.
            self.trees[cenet.ClassTables] = {}
            self.trees[Data].pop("content", None)
        elif tables:
            if source != "--set" and cenet.describe_all_classes(tables):
                self.trees[Data].pop("classes", None)  # those of the file's preset
                self.trees[Data].pop("content", None)
            self.add(cenet.ClassTables, tables, source, blank_clears)
        return {key: value for key, value in raw.items() if key not in tables}

    def anchor(self, folder: Path) -> None:
        """Make the roots that have been given so far absolute, as seen from `folder`."""
        self.folders.append(folder)
        for key in ROOTS:
            if isinstance(place := self.trees[Data].get(key), str):
                self.trees[Data][key] = str((folder / expand(place)).resolve())

    def anchor_lists(self, data: Data) -> Data:
        """Return `data` with the whole path of each list file that does not lie below its root."""

        def anchored(entry: str) -> str:
            if not entry.lower().endswith(LIST_SUFFIXES) or Path(data.root or "", entry).exists():
                return entry
            places = (folder / expand(entry) for folder in reversed(self.folders))
            return next((str(place.resolve()) for place in places if place.is_file()), entry)

        splits = {name: list(map(anchored, getattr(data.split, name))) for name in SPLITS}
        return data.model_copy(update={"split": data.split.model_copy(update=splits)})

    def override(self, overrides: Overrides, root: Path | None) -> None:
        """Lay the keys of `--set` and `--root` over those of the files."""
        for key, value in _pairs(overrides):
            first, *rest = key.split(".")
            if key.lower().rpartition(".")[0] == "loss.terms":
                value = self.terms_with(rest.pop(), value)
            if match(first, ["classes"]) and len(rest) == 2:
                self.change_class(rest[0], rest[1], value)
                continue
            for part in reversed(rest):
                value = {part: value}
            if match(first, Arch.model_fields):
                self.add(Arch, {first: value}, "--set", blank_clears=True)
            elif match(first, Data.model_fields | cenet.ClassTables.model_fields):
                self.add(Data, {first: value}, "--set", blank_clears=True)
            else:
                known = [*all_keys(Arch), *all_keys(Data)]
                whole = [name for name in (*known, *cenet.KEYS) if name.endswith(f".{key}")]
                hint = f"Did you mean '{whole[0]}'?" if whole else did_you_mean(key, known)
                self.problems.append(f"--set: {key}: unknown key. {hint}")
        if root:
            self.add(Data, {"root": str(root)}, "--root")
        self.anchor(Path.cwd())

    def terms_with(self, term: str, weight: Any) -> Tree:
        """Return the loss's terms with one weight changed, for `--set loss.terms.TERM=WEIGHT`."""
        loss = self.trees[Arch].get("loss")
        given = loss.get("terms") if isinstance(loss, dict) else None
        terms = given if isinstance(given, dict) else DEFAULT_TERMS
        return {**terms, match(term, terms) or term: weight}

    def change_class(self, which: str, key: str, value: Any) -> None:
        """Change a key of one class, for `--set classes.NAME.KEY=VALUE`. NAME may be its index."""
        if self.trees[cenet.ClassTables]:
            self.translate_tables()
            self.trees[cenet.ClassTables] = {}
        classes = self.trees[Data].get("classes", [])
        names = [str(entry.get("name")) for entry in classes if isinstance(entry, dict)]
        if not match(which, names) and which.isdecimal() and int(which) < len(names):
            which = names[int(which)]
        entry = classes[names.index(choose(which, names, f"--set: classes.{which}"))]
        entry[choose(key, ClassEntry.model_fields, f"--set: classes.{which}.{key}")] = value
        self.trees[Data]["classes"] = normalise(classes, list[ClassEntry], "", self.problems, True)
        self.layers[Data].append(_Layer("--set", {"classes": classes}, {}))

    def chosen(self, files: Collection[str]) -> dict[str, tuple[str, Any]]:
        """Return the architecture keys that the user has set, in `--set` or in one of `files`."""
        keys = list(all_keys(Arch))
        chosen: dict[str, tuple[str, Any]] = {}
        for layer in self.layers[Arch]:
            given = {key: value for key in keys for value in _values_at(layer.keys, key)}
            # A run's own file holds nearly every key, and nobody has picked those.
            if layer.source in ("--set", *files) and len(given) < len(keys) / 2:
                chosen |= {key: (layer.source, yaml_io.typed(v)) for key, v in given.items()}
        return chosen

    def check_choices(self, choices: Choices) -> None:
        """Check that each key of `choices` has one of the values that are listed for it."""
        for key, known in choices.items():
            *sections, name = path = key.split(".")
            kind = Arch if path[0] in Arch.model_fields else Data
            tree: Any = self.trees[kind]
            for section in sections:
                tree = tree.get(section) if isinstance(tree, dict) else None
            if isinstance(tree, dict) and isinstance(tree.get(name), str):
                try:
                    tree[name] = choose(tree[name], known, self.layer_of(kind, path).place_of(key))
                except UserError as error:
                    self.problems.append(str(error))

    def validate(self, kind: type[S]) -> S | None:
        try:
            return kind.model_validate(self.trees[kind])
        except ValidationError as error:
            for key, problem in problems_in(error):
                place = self.layer_of(kind, key.split(".")).place_of(key)
                self.problems.append(f"{place}: {problem}")
            return None

    def layer_of(self, kind: type[Section], path: list[str]) -> _Layer:
        """Return the file, preset or `--set` that a message on the key at `path` should name.

        That is the last of the sources which set the longest start of the path.
        """

        def depth(tree: Any) -> int:
            for reached, part in enumerate(path):
                if not isinstance(tree, dict) or part not in map(str, tree):
                    return reached
                tree = next(value for key, value in tree.items() if str(key) == part)
            return len(path)

        layers = self.layers[kind]
        deepest = max(reversed(layers), key=lambda layer: depth(layer.keys))
        return deepest if depth(deepest.keys) else layers[0]

    def translate_tables(self) -> None:
        """Lay CENet's tables over the classes below them, and make the result the classes."""
        tables, data = self.trees[cenet.ClassTables], self.trees[Data]
        below: list[ClassEntry] = []
        if "classes" in data:
            with suppress(ValidationError):  # the check of the whole file reports it
                below = Data.model_validate({"split": {}, "classes": data["classes"]}).classes
                tables = merge(cenet.tables_of(below), tables, cenet.ClassTables)
        self.trees[cenet.ClassTables] = tables
        if checked := self.validate(cenet.ClassTables):
            extras = {e.name: {"weight": e.weight, "aliases": e.aliases} for e in below}
            data["classes"] = [e | extras.get(e["name"], {}) for e in checked.as_classes()]
        elif "classes" not in data:  # a stand-in, so that the other keys can still be checked
            data |= {"classes": [{"name": "class", "ids": [0]}], "content": {}}

    def finish(self) -> Config:
        """Check both files, and refuse all their problems together."""
        if self.trees[cenet.ClassTables]:
            self.translate_tables()
        arch, data = self.validate(Arch), self.validate(Data)
        refuse(self.problems)
        assert arch and data
        return Config(arch, self.anchor_lists(data))


def all_keys(kind: type[Section], where: str = "") -> Iterator[str]:
    """Yield the dotted name of every key in the section `kind` and in the sections inside it."""
    for name, declared in kind.model_fields.items():
        inner: Any = declared.annotation
        if is_section(inner):
            yield from all_keys(inner, f"{where}{name}.")
        else:
            yield where + name


def effect_of(key: str) -> Affects:
    """Return how far the effect of a key of `Config.flat` reaches."""
    if key.startswith("classes."):
        return CLASS_EFFECTS.get(key, Affects.LABELS)
    path = key.split(".")
    kind: Any = Arch if path[0] in Arch.model_fields else Data
    marks = [Affects.LABELS]
    for name in path:
        marks += [mark for mark in kind.model_fields[name].metadata if isinstance(mark, Affects)]
        kind = kind.model_fields[name].annotation
    return marks[-1]


def _pairs(overrides: Overrides) -> Iterator[tuple[str, Any]]:
    if isinstance(overrides, Mapping):
        yield from ((k, str(v) if isinstance(v, Path) else v) for k, v in overrides.items())
        return
    for text in overrides:
        key, equals, value = text.partition("=")
        if not equals:
            raise UserError(f"--set {text}: write KEY=VALUE, as in train.max_epochs=2.")
        yield key.strip(), _value_of(key.strip(), value.strip())


def _value_of(key: str, text: str) -> Any:
    """Read a value of `--set` as YAML. A name or a path stays as typed, as `run #2` needs to."""
    path = cenet.our_key(key).split(".")
    kind = type_at(Arch, path) or type_at(Data, path) or type_at(cenet.ClassTables, path)
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    nothing = text.lower() in ("", "~", "null")
    if kind is str:
        as_typed = bool(text)
    elif kind == list[str]:
        as_typed = not (nothing or text.startswith("["))
    else:
        as_typed = kind == str | None and not nothing
    return text if as_typed and not quoted else yaml_io.parse(text, f"--set {key}")


def sets(overrides: Overrides, key: str) -> bool:
    """Tell whether `overrides` set the architecture key `key`, in any spelling."""
    assembly = _Assembly()
    assembly.override(overrides, None)
    return bool(_values_at(assembly.trees[Arch], key))


def _values_at(tree: Any, key: str) -> list[Any]:
    """Return a list of the value that `tree` has for a dotted key, or an empty one."""
    for part in key.split("."):
        if not isinstance(tree, dict) or part not in tree:
            return []
        tree = tree[part]
    return [tree]


def load_config(
    arch: str | Path | None,
    data: str | Path,
    overrides: Overrides = (),
    root: Path | None = None,
    choices: Choices | None = None,
    preset_format: int = migrate.FORMAT,
) -> Config:
    """Load an architecture file and a data file, either of which may be a preset's name.

    Later layers win: the data file's defaults for the architecture, both files, `overrides` and
    `root`. A preset's name means that preset as it was in the format `preset_format`.
    """
    data_path, data_layers = locate(data, "data"), _read(data, "data", preset_format)
    for_all, by_network = (
        [value for layer in data_layers.values() for value in cenet.take(layer, key)]
        for key in ("arch_defaults", "network_defaults")
    )
    if not (for_all or by_network) and preset_format >= migrate.FIRST_WITH_FULL_WIDTH:
        by_network = [dict.fromkeys(migrate.UNETS, FULL_WIDTH)]
    arch_layers = {} if arch is None else _read(arch, "arch", preset_format)
    users_files = [str(arch)] if arch and locate(arch, "arch").parent != PRESETS / "arch" else []

    def assemble(defaults: list[tuple[str, Any]]) -> Config:
        assembly = _Assembly()
        for key, layer in defaults:
            if layer:
                assembly.add(Arch, layer, f"{data}: {key}")
        for source, layer in arch_layers.items():
            assembly.add(Arch, layer, source)
        for source, layer in data_layers.items():
            assembly.add(Data, layer, source)
        assembly.anchor(data_path.parent)
        assembly.override(overrides, root)
        assembly.check_choices(choices or {})
        return replace(assembly.finish(), chosen=assembly.chosen(users_files))

    defaults = [("arch_defaults", layer) for layer in for_all]
    config = assemble(defaults)
    further = []
    for table in filter(None, by_network):
        if not isinstance(table, dict):
            raise UserError(f"{data}: network_defaults: should list networks, as in 'unet:'.")
        if name := match(config.arch.network.name, map(str, table)):
            further.append((f"network_defaults.{name}", table[name]))
    return assemble(defaults + further) if further else config


def _read(name: str | Path, kind: str, preset_format: int) -> dict[str, Tree]:
    """Return a file's keys by their source, after those of the preset that it names.

    `kind` is "arch" or "data".
    """
    path = locate(name, kind)
    if path.parent == PRESETS / kind:
        return {str(name): migrate.read_preset(path.stem, kind, preset_format)}
    content, version = migrate.lift_file(yaml_io.read_mapping(path), kind, name, preset_format)
    layers: dict[str, Tree] = {}
    for preset in filter(None, cenet.take(content, PRESET)):
        known = choose(str(preset), preset_names(kind), f"{name}: {PRESET}")
        layers[f"the preset {known}"] = migrate.read_preset(known, kind, version)
    return layers | {str(name): content}


def restore_config(
    stored: Tree, source: str, overrides: Overrides = (), root: Path | None = None
) -> Config:
    """Rebuild a configuration from what `Config.plain` gave, and apply `overrides` and `root`."""
    assembly = _Assembly()
    assembly.add(Arch, stored.get("arch"), source)
    assembly.add(Data, stored.get("data"), source)
    refuse(assembly.problems)
    assembly.override(overrides, root)
    return assembly.finish()
