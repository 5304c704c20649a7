"""Reads the results to compare, groups those that differ only in their seed, and averages them."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, TypeVar

from rangeseg.common.errors import UserError
from rangeseg.common.files import expand
from rangeseg.common.text import warn
from rangeseg.modules.evaluation.compare.results import Result, read_evaluation

Key = TypeVar("Key")


def read_results(places: Sequence[Path]) -> list[Result]:
    """Read each result once. A place is a file of `evaluate`, a run folder, or a folder of runs."""
    results: dict[Path, Result | None] = {}
    for place in map(expand, places):
        if place.is_file():
            results.setdefault(place.resolve(), read_evaluation(place))
            continue
        from rangeseg.modules.evaluation.compare.runs import read_run, run_folders

        for folder in run_folders(place):
            results.setdefault(folder.resolve(), read_run(folder))
    if not any(results.values()):
        raise UserError("none of these runs has been validated yet. Wait for one, or resume it.")
    return list(filter(None, results.values()))


@dataclass(frozen=True)
class Spread:
    """One figure over a group's seeds."""

    mean: float
    std: float | None  # the sample's, which divides by n - 1; None for a single run
    values: list[float]

    @classmethod
    def of(cls, values: Iterable[float]) -> "Spread":
        listed = list(values)
        return cls(fmean(listed), stdev(listed) if len(listed) > 1 else None, listed)

    def __str__(self) -> str:
        return f"{self.mean:.4f}" if self.std is None else f"{self.mean:.4f} +- {self.std:.4f}"


def _spreads(by_seed: Sequence[Mapping[Key, float]]) -> dict[Key, Spread]:
    """Return the spread of each figure that all seeds have."""
    keys = [key for key in by_seed[0] if all(key in figures for figures in by_seed)]
    return {key: Spread.of(figures[key] for figures in by_seed) for key in keys}


@dataclass(frozen=True)
class Group:
    """Results that differ only in their seed."""

    name: str
    results: list[Result]
    differences: dict[str, Any]  # its values of the settings in which the groups differ

    @property
    def finished(self) -> bool:
        return self.results[0].finished

    @property
    def seen_data(self) -> bool:
        return any(result.seen_data for result in self.results)

    @property
    def title(self) -> str:
        """The name, with what a reader of its scores must know."""
        unfinished = "" if self.finished else f", UNFINISHED after epoch {self.results[0].epoch}"
        return self.name + unfinished + (", SEEN DATA" if self.seen_data else "")

    @property
    def seeds(self) -> list[int]:
        return [result.seed for result in self.results if result.seed is not None]

    @property
    def parameters(self) -> int | None:
        return self.results[0].parameters

    @property
    def seconds(self) -> Spread | None:
        known = [result.seconds for result in self.results if result.seconds is not None]
        return Spread.of(known) if known else None

    @property
    def scores(self) -> dict[str, Spread]:
        return _spreads([result.scores for result in self.results])

    @property
    def by_class(self) -> dict[str, Spread]:
        return _spreads([result.by_class for result in self.results])

    @property
    def by_epoch(self) -> dict[int, Spread]:
        return _spreads([result.by_epoch for result in self.results])


def grouped(results: Sequence[Result]) -> list[Group]:
    """Group the results that differ only in their seed, in the order in which they were given."""
    members: list[list[Result]] = []
    for result in results:
        group = next((group for group in members if _alike(group[0], result)), None)
        if group is None:
            members.append([result])
        elif twin := next((other for other in group if other.seed == result.seed), None):
            # Counting both would make the spread look smaller than it is.
            warn(f"{result.path} is left out, since it repeats {twin.path} with the same seed")
        else:
            group.append(result)

    differing = _differing([group[0].settings for group in members])
    groups = []
    uses: Counter[str] = Counter()
    for group in members:
        name, differences = group[0].name, {key: group[0].settings.get(key) for key in differing}
        uses[name] += 1
        name += f" ({uses[name]})" if uses[name] > 1 else ""
        groups.append(Group(name, sorted(group, key=lambda r: r.seed or 0), differences))
    return groups


def _differing(settings: Sequence[dict[str, Any]]) -> list[str]:
    """Return the names of the settings that differ. An absent flag counts, an absent key not."""

    def differs(key: str) -> bool:
        values = [each.get(key) for each in settings if key in each or key.startswith("--")]
        return any(value != values[0] for value in values)

    return list(filter(differs, dict.fromkeys(chain(*settings))))


def _alike(one: Result, other: Result) -> bool:
    """Tell whether two results may be averaged: they have equal settings, and have come as far."""
    as_far = one.finished == other.finished and (one.finished or one.epoch == other.epoch)
    return as_far and one.settings == other.settings
