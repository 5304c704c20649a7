"""The translation between a data set's ids and the network's classes."""

import colorsys
import re
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from rangeseg.common.errors import UserError
from rangeseg.config.data import LAYOUTS_WITHOUT_IGNORED_CLASS, NO_LABEL, ClassEntry, Data

# torch's own `ignore_index`, so that its losses leave such a pixel out by themselves.
NO_CLASS = -100
IGNORED_COLOUR = (70, 70, 70)
ON_NEW_IDS = "Add them to the data file, as `rangeseg init --update` does."
# A class that does not say what it is goes by the words of its name.
GROUND_WORDS = {
    *("ground", "road", "street", "lane", "parking", "sidewalk", "pavement", "path", "floor"),
    *("terrain", "grass", "drivable", "driveable", "flat", "asphalt", "concrete", "dirt", "gravel"),
}
# The usual length and width of such an object, in metres. The first word that a name has counts.
OBJECT_SIZES = {
    **dict.fromkeys(("bicyclist", "motorcyclist", "cyclist", "rider"), (1.9, 0.7)),
    **dict.fromkeys(("person", "people", "pedestrian", "human"), (0.85, 0.85)),
    **dict.fromkeys(("bicycle", "bike", "motorcycle", "scooter"), (2.0, 0.7)),
    **dict.fromkeys(
        ("truck", "lorry", "bus", "trailer", "construction", "other vehicle"), (10.0, 3.0)
    ),
    **dict.fromkeys(("car", "van", "vehicle"), (4.6, 1.8)),
    "cone": (0.4, 0.4),
    "object": (2.0, 0.6),
}


def _words(name: str) -> str:
    """Return a name's words in the singular, each with a space on either side."""
    words = re.findall("[a-z]+", name.lower())
    return f" {' '.join(w if w in ('bus', 'grass') else w.removesuffix('s') for w in words)} "


def _is_ground(entry: ClassEntry) -> bool:
    words = set(_words(entry.name).split())
    # "road sign" and "not drivable" are no ground.
    by_name = bool(words & GROUND_WORDS) and words <= GROUND_WORDS | {"other", "surface", "marking"}
    return not entry.ignore and (by_name if entry.ground is None else entry.ground)


def _object_size(entry: ClassEntry) -> tuple[float, float] | None:
    names = map(_words, (entry.name, *entry.aliases))
    usual = (OBJECT_SIZES[word] for name in names for word in OBJECT_SIZES if f" {word} " in name)
    size = entry.size or next(usual, None)
    return (max(size), min(size)) if size and all(size) and not entry.ignore else None


def on_unknown_ids(source: object, ids: Iterable[int], advice: str = ON_NEW_IDS) -> str:
    return f"{source} holds the label ids {sorted(ids)[:10]}, which no class has. {advice}"


def default_colour(index: int) -> tuple[int, int, int]:
    """Return an RGB colour for class `index`. Hues a golden angle apart stay distinct."""
    shade = ((0.85, 0.95), (0.55, 1.0), (0.9, 0.65))[index % 3]
    red, green, blue = (round(255 * v) for v in colorsys.hsv_to_rgb(index * 0.618034 % 1, *shade))
    return red, green, blue


def matched_names(names: Sequence[str], others: Sequence[str]) -> dict[int, int]:
    """Map each position in `names` to the position of the same name in `others`, if it has one."""
    places = {name.lower(): place for place, name in enumerate(others)}
    return {i: places[name.lower()] for i, name in enumerate(names) if name.lower() in places}


def matched_classes(these: Data, those: Data) -> dict[int, int]:
    """Map each class of `these` to one of `those`: by its name, and else by either's aliases."""
    places = {
        alias.lower(): place for place, entry in enumerate(those.classes) for alias in entry.aliases
    }
    places |= {name.lower(): place for place, name in enumerate(ClassMap(those).names)}
    matches = {}
    for index, (name, entry) in enumerate(zip(ClassMap(these).names, these.classes, strict=True)):
        if shared := [n.lower() for n in (name, *entry.aliases) if n.lower() in places]:
            matches[index] = places[shared[0]]
    return matches


class ClassMap:
    """The classes as arrays. They are numbered 0 to count - 1, and `count` means no class."""

    def __init__(self, data: Data) -> None:
        entries, class_of_id = data.classes, data.class_of_id
        self.count, self.scoring = len(entries), data.scoring
        ids = [entry.ids[0] if entry.ids else NO_LABEL for entry in entries]
        uses = Counter(entry.name for entry in entries)
        self.names = [
            entry.name if uses[entry.name] == 1 else f"{entry.name} ({raw_id})"
            for entry, raw_id in zip(entries, ids, strict=True)
        ]
        self.ignored = np.array([entry.ignore for entry in entries])
        self.scored = np.flatnonzero(~self.ignored)
        wanted = {name.lower() for name in data.scored_classes}
        # The mask (S,) of those among the `scored` classes that the mIoU may count.
        self.in_miou = np.array(
            [not wanted or entries[c].name.lower() in wanted for c in self.scored]
        )
        self.is_ground = np.array(list(map(_is_ground, entries)))
        # For each class that has objects, their usual length and width.
        self.sizes = {c: size for c, size in enumerate(map(_object_size, entries)) if size}
        self._factors = np.array([entry.weight for entry in entries])
        self.ignored_ids = {raw_id for entry in entries if entry.ignore for raw_id in entry.ids}
        self.ids = np.array([*ids, NO_LABEL], np.uint32)
        colours = [
            entry.color or (IGNORED_COLOUR if entry.ignore else default_colour(index))
            for index, entry in enumerate(entries)
        ]
        self.colours = np.array([*colours, (0, 0, 0)], np.uint8)

        self._classes = np.full(NO_LABEL + 1, -1, np.int16)
        self._classes[list(class_of_id)] = list(class_of_id.values())
        self.shares = np.zeros(self.count)
        for raw, share in data.content.items():
            self.shares[class_of_id.get(raw, 0)] += share
        # RELLIS-3D's file holds counts; true shares keep their exact values.
        if self.shares.any() and abs(self.shares.sum() - 1) > 0.01:
            self.shares /= self.shares.sum()

        # The training target of an empty pixel, and the answer for a no-return point.
        self.void = min((class_of_id[i] for i in self.ignored_ids), default=self.count)
        # For each class, what a benchmark's server is told. Where it takes no ignored class,
        # the commonest one stands in. Scores count the same, to equal the server's.
        self.submitted = np.arange(self.count + 1)
        if data.layout in LAYOUTS_WITHOUT_IGNORED_CLASS:
            self.submitted[self.void] = self.scored[self.shares[self.scored].argmax()]

    def to_classes(self, ids: np.ndarray, source: object, *, predicted: bool = False) -> np.ndarray:
        """Map label ids (N,) to class indices, refusing unknown ids. `NO_LABEL` gives `void`."""
        classes = self._classes.take(ids, mode="clip")
        classes[ids == NO_LABEL] = self.count if predicted else self.void
        if len(ids) and (classes.min() < 0 or ids.min() < 0):
            unknown = np.unique(ids[(classes < 0) | (ids < 0)]).tolist()
            advice = ON_NEW_IDS
            if predicted and ids.min() >= 0 and ids.max() < self.count:
                advice = (
                    f"Its values look like the classes 0 to {self.count - 1}, and a prediction "
                    "holds ids: replace each class by the first of its ids."
                )
            raise UserError(on_unknown_ids(source, unknown, advice))
        return classes

    def counts(self, classes: np.ndarray) -> np.ndarray:
        """Return how often (C,) each class occurs among `classes` (N,)."""
        return np.bincount(classes, minlength=self.count)[: self.count]

    def content(self, counts: np.ndarray) -> dict[int, float]:
        """Turn point counts by class (C,) into the data file's `content`: shares by label id."""
        shares = zip(self.ids.tolist(), (counts / max(1, counts.sum())).tolist(), strict=False)
        return {raw_id: share for raw_id, share in shares if raw_id != NO_LABEL}

    def weights(self, epsilon: float) -> np.ndarray:
        return np.where(self.ignored, 0, self._factors / (self.shares + epsilon))
