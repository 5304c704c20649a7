"""Translates CENet's files into rangeseg's schema. No other module knows CENet's spelling.

CENet keeps the network, the loss, the optimiser and logging under one heading `train`, and
describes its classes in six tables.
"""

from collections import Counter
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

from pydantic import Field, model_validator
from typing_extensions import Self

from rangeseg.config.data import MAX_CLASSES, Byte, ClassEntry, ClassIndex, RawId
from rangeseg.config.schema import Section, Tree, match

# Each of CENet's keys, and ours. The moves are made in this order.
KEYS = {
    "train.pipeline": "network.name",
    "train.act": "network.activation",
    "train.aux_loss": "network.aux_heads",
    "train.lamda": "loss.aux_weight",
    "train.lambda": "loss.aux_weight",
    "train.epsilon_w": "loss.weight_epsilon",
    "train.momentum": "optimizer.momentum",
    "train.w_decay": "optimizer.weight_decay",
    "train.scheduler": "optimizer.schedule",
    "train.consine": "optimizer.cosine",
    "train.cosine": "optimizer.cosine",
    "train.decay": "optimizer.decay",
    "optimizer.cosine.wup_epochs": "optimizer.cosine.warmup_epochs",
    "optimizer.decay.wup_epochs": "optimizer.decay.warmup_epochs",
    "train.report_epoch": "train.validate_epochs",
    "train.report_batch": "logging.report_steps",
    "train.save_summary": "logging.histograms",
    "train.save_scans": "logging.draw_validation",
    "train.show_scans": "logging.draw_training",
    "train.save_batch": "logging.draw_steps",
    "post.knn.params": "post.knn",
    "post.knn.knn": "post.knn.neighbours",
    "post.knn.search": "post.knn.window",
}
# For one of our keys: a value in CENet's spelling, and in ours.
VALUES = {"network.name": ("hard", "hardnet"), "optimizer.schedule": ("consine", "cosine")}
# CENet's keys that have no effect here. Where a value is given, no other one is accepted.
WITHOUT_EFFECT = {
    "train.loss": "xentropy",
    "dataset.sensor.type": "spherical",
    "dataset.labels": None,
    "dataset.scans": None,
    "dataset.max_points": None,
}


def our_key(key: str) -> str:
    """Return our name for a dotted key, which may be CENet's."""
    for cenets, ours in KEYS.items():
        if f"{key}.".lower().startswith(f"{cenets}."):
            key = ours + key[len(cenets) :]
    return key


def translate_keys(keys: Tree, where: str, problems: list[str]) -> tuple[Tree, dict[str, str]]:
    """Return architecture keys in our spelling, and CENet's name for each key that was moved."""
    keys = deepcopy(keys)
    for key, only in WITHOUT_EFFECT.items():
        for value in take(keys, key):
            if only and not match(value, [only]):
                problems.append(f"{where}{key}: should be '{only}'; got {value!r:.60}.")
    moved = move_keys(keys, KEYS, where, problems)
    for key, (cenets, ours) in VALUES.items():
        for value in take(keys, key):
            put(keys, key, ours if match(value, [cenets]) else value)
    return keys, moved


def move_keys(keys: Tree, table: dict[str, str], where: str, problems: list[str]) -> dict[str, str]:
    """Rename some dotted `keys` in place by `table`. Return the former name of each new one."""
    moved = {}
    for former, ours in table.items():
        for value in take(keys, former):
            moved[ours] = former
            if not put(keys, ours, value):
                problems.append(f"{where}{former}: the same key as {ours}. Keep one of them.")
    return moved


def describe_all_classes(tables: Tree) -> bool:
    """Tell whether some class tables begin with class 0, and so do not just amend other classes."""
    inverses = take(deepcopy(tables), "learning_map_inv")
    return any(isinstance(table, dict) and "0" in map(str, table) for table in inverses)


def was_trained_on_poss(keys: Tree) -> bool:
    """Tell whether an architecture file is that of CENet's own SemanticPOSS weights."""
    return any(match(value, ["poss"]) for value in take(deepcopy(keys), "dataset.scans"))


def take(tree: Any, key: str) -> list[Any]:
    """Remove a dotted key from `tree`, and return its value for each spelling that it has there."""
    first, _, rest = key.partition(".")
    spellings = [name for name in tree if match(name, [first])] if isinstance(tree, dict) else []
    if rest:
        return [value for name in spellings for value in take(tree[name], rest)]
    return [tree.pop(name) for name in spellings]


def put(tree: Tree, key: str, value: Any) -> bool:
    """Set a dotted key in `tree`. Return False if that would replace a value."""
    first, _, rest = key.partition(".")
    name = match(first, tree) or first
    if rest:
        tree[name] = tree.get(name) or {}
        return isinstance(tree[name], dict) and put(tree[name], rest, value)
    if tree.get(name) is None:
        tree[name] = value
        return True
    if isinstance(tree[name], dict) and isinstance(value, dict | None):
        return all([put(tree[name], inner, child) for inner, child in (value or {}).items()])
    return False


class KnnSwitch(Section):
    """CENet's key `post.KNN.use`, which chooses between the methods `knn` and `none`."""

    use: bool = True

    def updated(self, keys: Tree, method_below: object) -> Self:
        """Turn the switch and `method: auto` in `keys` into a method. Return the new switch.

        The switch leaves a method such as `smooth` alone, whether `keys` or a layer below has it.
        """
        given = take(keys, "post.knn.use")
        switch = self.model_validate({"use": given[-1]}) if given else self
        methods = take(keys, "post.method")
        if not methods and given and method_below in (None, "knn", "none"):
            methods = ["auto"]
        chosen = "knn" if switch.use else "none"
        for method in methods:
            put(keys, "post.method", chosen if match(method, ["auto"]) else method)
        return switch


class ClassTables(Section):
    """CENet's six tables, which can stand for `classes`."""

    labels: dict[RawId, str]
    """The name of each id."""
    color_map: dict[RawId, tuple[Byte, Byte, Byte]] = Field(default_factory=dict)
    """The colour of each id, as blue, green, red."""
    learning_map: dict[RawId, ClassIndex]
    """The class of each id. Several ids with one class are merged."""
    learning_map_inv: dict[ClassIndex, RawId]
    """The id that predictions give for each class."""
    learning_ignore: dict[ClassIndex, bool] = Field(default_factory=dict)
    """A class marked true is left out of the loss and the score, and is never predicted."""
    class_names: dict[ClassIndex, str] = Field(default_factory=dict)
    """A name for a class, where the name of its id does not fit."""

    @model_validator(mode="before")
    @classmethod
    def _few_enough_classes(cls, raw: Any) -> Any:
        """Refuse too many classes in one line, and not in one line for each surplus class."""
        classes = raw.get("learning_map_inv")
        if isinstance(classes, dict) and len(classes) > MAX_CLASSES:
            raise ValueError(
                f"learning_map_inv has {len(classes):,} classes, and the limit is "
                f"{MAX_CLASSES:,}. Merge classes in learning_map."
            )
        return raw

    @model_validator(mode="after")
    def _tables_agree(self) -> Self:
        classes, inverse = set(self.learning_map_inv), self.learning_map_inv
        # An ignored class that no id maps to is never predicted, so its id is never written.
        unused = {c for c, ignored in self.learning_ignore.items() if ignored}
        unused -= set(self.learning_map.values())
        strays = {
            "learning_map_inv must number the classes from 0, but lacks": (
                set(range(len(classes))) - classes
            ),
            "learning_map_inv lacks these classes of learning_map:": (
                set(self.learning_map.values()) - classes
            ),
            "learning_map_inv lacks these classes of learning_ignore:": (
                set(self.learning_ignore) - classes
            ),
            "labels lacks these ids of learning_map_inv:": set(inverse.values()) - set(self.labels),
            "learning_map does not undo learning_map_inv for the classes": (
                {c for c, i in inverse.items() if self.learning_map.get(i) != c} - unused
            ),
        }
        problems = [f"{rule} {sorted(found)}." for rule, found in strays.items() if found]
        if all(self.learning_ignore.get(c) for c in classes):
            problems.append("learning_ignore leaves no class to learn.")
        if problems:
            raise ValueError(" ".join(problems))
        return self

    def as_classes(self) -> list[Tree]:
        """Return the value of `classes` that means the same as these tables."""
        inverse = dict(sorted(self.learning_map_inv.items()))
        names = {c: self.class_names.get(c, self.labels[i]) or str(i) for c, i in inverse.items()}
        uses = Counter(name.lower() for name in names.values())
        entries = []
        for index, first in inverse.items():
            name = names[index] if uses[names[index].lower()] == 1 else f"{names[index]} ({first})"
            ids = [raw_id for raw_id, mapped in self.learning_map.items() if mapped == index]
            ids.sort(key=lambda raw_id: raw_id != first)
            entry = {"name": name, "ids": ids, "ignore": self.learning_ignore.get(index, False)}
            if first in self.color_map:
                entry["color"] = self.color_map[first][::-1]
            entries.append(entry)
        return entries


def tables_of(classes: Sequence[ClassEntry], first: int = 0) -> dict[str, dict[int, Any]]:
    """Return CENet's tables for `classes`, which are numbered from `first`."""
    numbered = dict(enumerate(classes, first))
    any_id = next(raw_id for entry in classes for raw_id in entry.ids)
    tables: dict[str, dict[int, Any]] = {
        "labels": {i: entry.name for entry in classes for i in entry.ids},
        "color_map": {i: entry.color[::-1] for entry in classes if entry.color for i in entry.ids},
        "learning_map": {i: c for c, entry in numbered.items() for i in entry.ids},
        "learning_map_inv": {c: [*entry.ids, any_id][0] for c, entry in numbered.items()},
        "learning_ignore": {c: entry.ignore for c, entry in numbered.items()},
        "class_names": {c: entry.name for c, entry in numbered.items() if not entry.ids},
    }
    return {key: table for key, table in tables.items() if table}
