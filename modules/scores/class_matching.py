"""Scoring a model on a set with other classes, which are matched by their names and aliases."""

from dataclasses import dataclass, field

import numpy as np

from rangeseg.common.errors import UserError
from rangeseg.config.data import Data
from rangeseg.dataset.classes import ClassMap, matched_classes


@dataclass(frozen=True)
class LeftOut:
    """The names of the classes that found no match."""

    only_in_data: list[str] = field(default_factory=list)
    only_in_model: list[str] = field(default_factory=list)

    def notes(self) -> list[str]:
        sentences = {
            "Left out with their points, since the model has no such class": self.only_in_data,
            "Counted as wrong answers, since the data has no such class": self.only_in_model,
        }
        return [f"{start}: {', '.join(names)}." for start, names in sentences.items() if names]


@dataclass(frozen=True)
class ClassMatch:
    """The mapping from a model's classes to those of another data file."""

    data: Data  # in which the classes that the model lacks are ignored
    table: np.ndarray  # for each of the model's classes and for "no class", that of the data
    left_out: LeftOut


def match_classes(model: Data, data: Data, source: object) -> ClassMatch:
    """Match a model's classes with those of `data` by name, and refuse if none is shared."""
    of_model, of_data = ClassMap(model), ClassMap(data)
    pairs = {
        in_model: in_data
        for in_model, in_data in matched_classes(model, data).items()
        if not (of_model.ignored[in_model] or of_data.ignored[in_data])
    }
    only_in_data = [int(c) for c in of_data.scored if c not in pairs.values()]
    left_out = LeftOut(
        [of_data.names[c] for c in only_in_data],
        [of_model.names[c] for c in of_model.scored if c not in pairs],
    )
    if not pairs:
        raise UserError(
            f"{source} has other classes than the model, and none is named like one of its own "
            f"({', '.join(left_out.only_in_model[:30])}). Give them aliases, or fine-tune "
            "with train -p."
        )
    classes = [
        entry.model_copy(update={"ignore": True}) if index in only_in_data else entry
        for index, entry in enumerate(data.classes)
    ]
    table = np.array([pairs.get(c, of_data.count) for c in range(of_model.count + 1)])
    return ClassMatch(data.model_copy(update={"classes": classes}), table, left_out)
