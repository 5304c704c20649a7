"""From files, presets and `--set` to one checked configuration."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from typing_extensions import Self

from rangeseg.common.errors import UserError, refuse, suggest
from rangeseg.common.files import expand
from rangeseg.config import class_table, migrate, yaml_io
from rangeseg.config.arch import CENET_LOSSES, Arch
from rangeseg.config.data import Data
from rangeseg.config.presets import PRESETS, preset_names
from rangeseg.config.schema import Section, choose, describe, is_section, match, normalise, type_at
from rangeseg.config.sensor import BASIC_FEATURES, Sensor

Overrides = Sequence[str] | Mapping[str, Any]
Tree = dict[str, Any]
# For a key whose values are the entries of a table in the code, those entries.
Choices = Mapping[str, Collection[str]]
S = TypeVar("S", bound=Section)
# The key by which an architecture file names the preset that its keys are laid over.
PRESET = "preset"


@dataclass(frozen=True)
class Config:
    """Both files, checked, with every default filled in."""

    arch: Arch
    data: Data

    @property
    def sensor(self) -> Sensor:
        return self.arch.dataset.sensor

    @property
    def whole_sensor(self) -> Sensor:
        """The sensor with all interleaved images side by side."""
        return self.sensor.at_width(self.sensor.img_prop.width * self.arch.post.interleave)

    def plain(self) -> Tree:
        """Every key with its value, so that a later default cannot change a stored run."""
        return {"arch": _plain(self.arch.model_dump()), "data": _plain(self.data.model_dump())}

    def flat(self) -> Tree:
        """The same, by the dotted names that `--set` takes."""
        return dict(chain(_flat(self.arch, ""), _flat(self.data, "")))

    def with_data(self, **values: Any) -> Self:
        return replace(self, data=self.data.model_copy(update=values))

    def with_statistics(self, means: Sequence[float], stds: Sequence[float]) -> "Config":
        return self.changed(
            {"dataset.sensor.img_means": list(means), "dataset.sensor.img_stds": list(stds)}
        )

    def changed(self, overrides: Overrides, root: Path | None = None) -> "Config":
        return restore_config(self.plain(), "the stored configuration", overrides, root)

    def differences(self, other: "Config") -> Iterator[tuple[str, Any, Any]]:
        """(key, own value, other value)."""
        own, theirs = self.flat(), other.flat()
        for key, value in own.items():
            if value != theirs[key]:
                yield key, value, theirs[key]


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(child) for key, child in value.items()}
    return [_plain(child) for child in value] if isinstance(value, list | tuple) else value


def _flat(section: Section, where: str) -> Iterator[tuple[str, Any]]:
    for name, value in section:
        if isinstance(value, Section):
            yield from _flat(value, f"{where}{name}.")
        else:
            yield where + name, _plain(value)


def locate(name: str | Path, kind: str) -> Path:
    """The file `name`, or else the preset of that name; `kind` is "arch" or "data"."""
    path = expand(name)
    if path.is_file():
        return path
    presets = preset_names(kind)
    if found := match(name, presets):
        return PRESETS / kind / f"{found}.yaml"
    raise UserError(f"{name} is neither a file nor a preset. {suggest(str(name), presets)}")


def merge(base: Tree, top: Tree, kind: type[Section]) -> Tree:
    """Sections merge key by key. So do tables such as train.widths, which `{}` also clears.

    The table of losses is replaced whole, or no term could be left out.
    """
    result = dict(base)
    if kind is Sensor and isinstance(top.get("features"), list):
        result |= _statistics_that_stay(base, top["features"])
    for key, value in top.items():
        inner, below = type_at(kind, [key]), result.get(key)
        if isinstance(value, dict) and is_section(inner):
            result[key] = merge(below if isinstance(below, dict) else {}, value, inner)
        elif isinstance(value, dict) and isinstance(below, dict) and value and key != "losses":
            result[key] = below | value
        else:
            result[key] = value
    return result


def _statistics_that_stay(sensor: Tree, features: list[Any]) -> Tree:
    """Means and stds go by position, so a new list of features keeps those before its first change.

    Training measures the others.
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


class _Assembly:
    """Collects the layers of both files, and every problem with its source."""

    def __init__(self) -> None:
        self.problems: list[str] = []
        self.trees: dict[type[Section], Tree] = {Arch: {}, Data: {}}
        self.layers: dict[type[Section], list[tuple[str, Tree]]] = {Arch: [], Data: []}

    def add(self, kind: type[Section], raw: Any, source: str, blank_clears: bool = False) -> None:
        if not isinstance(raw, dict):
            self.problems.append(f"{source}: should hold 'key: value' lines.")
            return
        if kind is Data and (expanded := class_table.with_tables(raw, source, self.problems)):
            # The one table says all there is to say of the classes, so nothing below it stays.
            below = self.trees[Data].items()
            replaced = (*class_table.TABLES, "content")
            self.trees[Data] = {key: value for key, value in below if key not in replaced}
            raw = expanded
        layer = normalise(raw, kind, f"{source}: ", self.problems, blank_clears)
        self.trees[kind] = merge(self.trees[kind], layer, kind)
        self.layers[kind].append((source, layer))

    def anchor(self, folder: Path) -> None:
        """Make the roots given so far absolute."""
        for key in ("root", "label_root"):
            if isinstance(place := self.trees[Data].get(key), str):
                self.trees[Data][key] = str((folder / expand(place)).resolve())

    def override(self, overrides: Overrides, root: Path | None) -> None:
        for key, value in _pairs(overrides):
            first, *rest = key.split(".")
            if len(rest) == 2 and [first.lower(), rest[0].lower()] == ["train", "losses"]:
                value = self.losses_with(rest.pop(), value)
            for part in reversed(rest):
                value = {part: value}
            kind = next((k for k in (Arch, Data) if match(first, k.model_fields)), None)
            kind = Data if match(first, [class_table.KEY]) else kind
            if kind:
                keys = migrate.lift_arch_keys({first: value})
                self.add(kind, keys, "--set", blank_clears=True)
            else:
                known = [*all_keys(Arch), *all_keys(Data)]
                whole = [name for name in known if name.endswith(f".{key}")]
                hint = f"Did you mean '{whole[0]}'?" if whole else suggest(key, known)
                self.problems.append(f"--set: {key}: unknown key. {hint}")
        if root:
            self.add(Data, {"root": str(root)}, "--root")
        self.anchor(Path.cwd())

    def losses_with(self, term: str, weight: Any) -> Tree:
        """`--set train.losses.TERM=WEIGHT` changes one term, and keeps the others."""
        train = self.trees[Arch].get("train")
        given = train.get("losses") if isinstance(train, dict) else None
        losses = given if isinstance(given, dict) else CENET_LOSSES
        return {**losses, match(term, losses) or term: weight}

    def check_choices(self, choices: Choices) -> None:
        for key, known in choices.items():
            *sections, name = path = key.split(".")
            kind = Arch if path[0] in Arch.model_fields else Data
            tree: Any = self.trees[kind]
            for section in sections:
                tree = tree.get(section) if isinstance(tree, dict) else None
            if isinstance(tree, dict) and isinstance(tree.get(name), str):
                try:
                    tree[name] = choose(tree[name], known, f"{self.source_of(kind, path)}: {key}")
                except UserError as error:
                    self.problems.append(str(error))

    def validate(self, kind: type[S]) -> S | None:
        try:
            return kind.model_validate(self.trees[kind])
        except ValidationError as error:
            for key, problem in describe(error):
                place = [self.source_of(kind, key.split(".")), key, problem]
                self.problems.append(": ".join(filter(None, place)))
            return None

    def source_of(self, kind: type[Section], path: list[str]) -> str:
        """The last layer that sets most of the key's path."""

        def depth(tree: Any) -> int:
            for reached, part in enumerate(path):
                if not isinstance(tree, dict) or part not in map(str, tree):
                    return reached
                tree = next(value for key, value in tree.items() if str(key) == part)
            return len(path)

        layers = self.layers[kind]
        source, layer = max(reversed(layers), key=lambda pair: depth(pair[1]))
        return source if depth(layer) else layers[0][0]

    def finish(self) -> Config:
        arch, data = self.validate(Arch), self.validate(Data)
        refuse(self.problems)
        assert arch and data
        return Config(arch, data)


def all_keys(kind: type[Section], where: str = "") -> Iterator[str]:
    for name, field in kind.model_fields.items():
        inner: Any = field.annotation
        if is_section(inner):
            yield from all_keys(inner, f"{where}{name}.")
        else:
            yield where + name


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
    """A name or a path counts as typed, where YAML would cut `run #2` short. The rest is YAML."""
    path = key.split(".")
    kind = type_at(Arch, path) or type_at(Data, path)
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    nothing = text.lower() in ("", "~", "null")
    if kind is str:
        as_typed = bool(text)
    elif kind == list[str]:
        as_typed = not (nothing or text.startswith("["))
    else:
        as_typed = kind == str | None and not nothing
    return text if as_typed and not quoted else yaml_io.parse(text, f"--set {key}")


def combined(first: Mapping[str, Any], then: Overrides) -> Overrides:
    """Both as one, in which `then` wins."""
    if isinstance(then, Mapping):
        return {**first, **then}
    return [*(f"{key}={json.dumps(value)}" for key, value in first.items()), *then]


def sets(overrides: Overrides, key: str) -> bool:
    """Whether `overrides` give the arch key `key`, however they spell it."""
    assembly = _Assembly()
    assembly.override(overrides, None)
    tree = assembly.trees[Arch]
    *sections, name = key.split(".")
    for section in sections:
        tree = tree.get(section) or {}
    return name in tree


def load_config(
    arch: str | Path | None,
    data: str | Path,
    overrides: Overrides = (),
    root: Path | None = None,
    choices: Choices | None = None,
    preset_format: int = migrate.FORMAT,
) -> Config:
    """Later layers win: the data file's defaults for the arch, both files, `overrides`, `root`.

    A preset's name means that preset as it was in `preset_format`.
    """
    data_path = locate(data, "data")
    raw = migrate.lift_data_file(yaml_io.read_mapping(data_path), data)
    if data_path.parent == PRESETS / "data":
        raw = migrate.former_data_preset(data_path.stem, raw, preset_format)
    for_all, by_network = (_popped(raw, key) for key in ("arch_defaults", "network_defaults"))
    own = {} if arch is None else _read_arch(arch, preset_format)

    def assemble(defaults: list[tuple[str, Any]]) -> Config:
        assembly = _Assembly()
        for key, layer in defaults:
            if layer:
                assembly.add(Arch, layer, f"{data}: {key}")
        for source, layer in own.items():
            assembly.add(Arch, layer, source)
        assembly.add(Data, raw, str(data))
        assembly.anchor(data_path.parent)
        assembly.override(overrides, root)
        assembly.check_choices(choices or {})
        return assembly.finish()

    defaults = [("arch_defaults", layer) for layer in for_all]
    config = assemble(defaults)
    further = []
    for table in filter(None, by_network):
        if not isinstance(table, dict):
            raise UserError(f"{data}: network_defaults: should list networks, as in 'unet:'.")
        if name := match(config.arch.train.pipeline, map(str, table)):
            further.append((f"network_defaults.{name}", table[name]))
    return assemble(defaults + further) if further else config


def load_arch(name: str | Path) -> Arch:
    """Return an architecture by itself, without the defaults that a data file may give it."""
    assembly = _Assembly()
    for source, layer in _read_arch(name, migrate.FORMAT).items():
        assembly.add(Arch, layer, source)
    arch = assembly.validate(Arch)
    refuse(assembly.problems)
    assert arch
    return arch


def preset_of(name: str | Path) -> str | None:
    """Return the architecture preset that `name` is, or that the file `name` is laid over."""
    path = locate(next(iter(_read_arch(name, migrate.FORMAT))), "arch")
    return path.stem if path.parent == PRESETS / "arch" else None


def _read_arch(name: str | Path, preset_format: int) -> dict[str, Tree]:
    """Return a file's keys by their source, after those of the preset that it names."""
    path = locate(name, "arch")
    content = migrate.lift_arch_file(yaml_io.read_mapping(path), name)
    if path.parent == PRESETS / "arch":
        return {str(name): migrate.former_preset(path.stem, content, preset_format)}
    layers: dict[str, Tree] = {}
    for preset in filter(None, _popped(content, PRESET)):
        known = choose(str(preset), preset_names("arch"), f"{name}: {PRESET}")
        layers |= _read_arch(PRESETS / "arch" / f"{known}.yaml", preset_format)
    return layers | {str(name): content}


def _popped(raw: Tree, name: str) -> list[Any]:
    """The values under that key, however it is spelt."""
    return [raw.pop(key) for key in list(raw) if match(key, [name])]


def restore_config(
    stored: Tree, source: str, overrides: Overrides = (), root: Path | None = None
) -> Config:
    """The inverse of `Config.plain`."""
    assembly = _Assembly()
    assembly.add(Arch, stored.get("arch"), source)
    assembly.add(Data, stored.get("data"), source)
    refuse(assembly.problems)
    assembly.override(overrides, root)
    return assembly.finish()
