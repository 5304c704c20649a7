"""The translation between a data set's ids and the network's classes."""

import colorsys
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from rangeseg.common.errors import UserError
from rangeseg.config.data import LAYOUTS_WITHOUT_IGNORED_CLASS, NO_LABEL, Data

IGNORED_COLOUR = (70, 70, 70)
ON_NEW_IDS = "Add them to the data file, as `rangeseg init --update` does."


def on_unknown_ids(source: object, ids: Iterable[int], advice: str = ON_NEW_IDS) -> str:
    return f"{source} holds the label ids {sorted(ids)[:10]}, which learning_map lacks. {advice}"


def default_colour(index: int) -> tuple[int, int, int]:
    """RGB. Hues a golden angle apart stay distinct for any number of classes."""
    shade = ((0.85, 0.95), (0.55, 1.0), (0.9, 0.65))[index % 3]
    red, green, blue = (round(255 * v) for v in colorsys.hsv_to_rgb(index * 0.618034 % 1, *shade))
    return red, green, blue


def matched_names(own: Sequence[str], theirs: Sequence[str]) -> dict[int, int]:
    """The position in `theirs` for each position in `own` whose name they have."""
    places = {name.lower(): place for place, name in enumerate(theirs)}
    return {i: places[name.lower()] for i, name in enumerate(own) if name.lower() in places}


class ClassMap:
    """Classes are 0..count-1. The extra value `count` means no class: tables have a row for it."""

    def __init__(self, data: Data) -> None:
        self.count = len(data.learning_map_inv)
        self.scoring = data.scoring
        ids = [data.learning_map_inv[c] for c in range(self.count)]
        names = [data.class_names.get(c, data.labels[i]) for c, i in enumerate(ids)]
        uses = Counter(names)
        self.names = [n if uses[n] == 1 else f"{n} ({i})" for n, i in zip(names, ids, strict=True)]
        self.ignored = np.array([data.learning_ignore.get(c, False) for c in range(self.count)])
        self.scored = np.flatnonzero(~self.ignored)
        self.ignored_ids = {i for i, c in data.learning_map.items() if self.ignored[c]}
        self.ids = np.array([*ids, NO_LABEL], np.uint32)

        colours = [
            data.color_map[i][::-1] if i in data.color_map else self._colour(c)
            for c, i in enumerate(ids)
        ]
        self.colours = np.array([*colours, (0, 0, 0)], np.uint8)

        self._classes = np.full(NO_LABEL + 1, -1, np.int16)
        self._classes[list(data.learning_map)] = list(data.learning_map.values())
        self.shares = np.zeros(self.count)
        for raw, share in data.content.items():
            self.shares[data.learning_map.get(raw, 0)] += share
        # RELLIS-3D's file holds counts; true shares keep their exact values.
        if self.shares.any() and abs(self.shares.sum() - 1) > 0.01:
            self.shares /= self.shares.sum()

        # The training target of an empty pixel, and the answer for a no-return point.
        self.void = min((data.learning_map[i] for i in self.ignored_ids), default=self.count)
        # For each class, what a benchmark's server is told. Where it takes no ignored class,
        # the commonest one stands in. Scores count the same, to equal the server's.
        self.submitted = np.arange(self.count + 1)
        if data.layout in LAYOUTS_WITHOUT_IGNORED_CLASS:
            self.submitted[self.void] = self.scored[self.shares[self.scored].argmax()]

    def _colour(self, index: int) -> tuple[int, int, int]:
        return IGNORED_COLOUR if self.ignored[index] else default_colour(index)

    def to_classes(self, ids: np.ndarray, source: object, *, predicted: bool = False) -> np.ndarray:
        """Raw ids (N,) -> classes (N,), int16. A point without a label is like an empty pixel."""
        classes = self._classes.take(ids, mode="clip")
        classes[ids == NO_LABEL] = self.count if predicted else self.void
        if len(ids) and (classes.min() < 0 or ids.min() < 0):
            unknown = np.unique(ids[(classes < 0) | (ids < 0)]).tolist()
            advice = ON_NEW_IDS
            if predicted and ids.min() >= 0 and ids.max() < self.count:
                advice = (
                    f"Its values look like the classes 0 to {self.count - 1}, and a prediction "
                    "holds ids: map them through learning_map_inv."
                )
            raise UserError(on_unknown_ids(source, unknown, advice))
        return classes

    def counts(self, classes: np.ndarray) -> np.ndarray:
        """How many of the classes (N,) each class (C,) has."""
        return np.bincount(classes, minlength=self.count)[: self.count]

    def weights(self, epsilon: float) -> np.ndarray:
        return np.where(self.ignored, 0, 1 / (self.shares + epsilon))
