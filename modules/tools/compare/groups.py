"""Runs that differ only in their seed, and the mean and spread of their scores."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from rangeseg.common.text import warn
from rangeseg.config.data import SPLITS
from rangeseg.modules.tools.compare.runs import Run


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


@dataclass(frozen=True)
class Group:
    """Runs with equal settings, by seed."""

    name: str
    runs: list[Run]
    differences: dict[str, Any]  # its values of the settings in which the groups differ

    @property
    def finished(self) -> bool:
        return self.runs[0].finished

    @property
    def seen_data(self) -> bool:
        return any(run.validations[-1]["valid_seen_data"] for run in self.runs)

    @property
    def parameters(self) -> int:
        return self.runs[0].parameters

    @property
    def seconds(self) -> Spread:
        return Spread.of(run.seconds for run in self.runs)

    @property
    def scores(self) -> dict[str, Spread]:
        """All but `best_miou` are of the last validation."""
        last = [run.validations[-1] for run in self.runs]
        best = [run.best_miou for run in self.runs]
        return {
            "miou": Spread.of(row["valid_iou"] for row in last),
            "best_miou": Spread.of(best),
            "miou_present": Spread.of(row["valid_iou_present"] for row in last),
            "accuracy": Spread.of(row["valid_acc"] for row in last),
        }

    @property
    def by_class(self) -> dict[str, Spread]:
        last = [run.validations[-1]["valid_class_iou"] for run in self.runs]
        return {name: Spread.of(ious[name] for ious in last) for name in last[0]}

    @property
    def by_epoch(self) -> dict[int, Spread]:
        """The mIoU of the epochs after which all runs were validated."""
        curves = [{row["epoch"]: row["valid_iou"] for row in run.validations} for run in self.runs]
        epochs = [epoch for epoch in curves[0] if all(epoch in curve for curve in curves)]
        return {epoch: Spread.of(curve[epoch] for curve in curves) for epoch in epochs}


def group_runs(runs: Sequence[Run]) -> list[Group]:
    """In the order in which their first runs were given."""
    members: list[list[Run]] = []
    for run in runs:
        group = next((group for group in members if _alike(group[0], run)), None)
        if group is None:
            members.append([run])
        elif twin := next((other for other in group if other.seed == run.seed), None):
            # Counting both would make the spread look smaller than it is.
            warn(f"{run.folder} is left out, since it repeats {twin.folder} with the same seed")
        else:
            group.append(run)

    settings = [_told_apart_by(group[0]) for group in members]
    differing = [key for key in settings[0] if any(s[key] != settings[0][key] for s in settings)]
    return [
        Group(name, sorted(group, key=lambda run: run.seed), {key: own[key] for key in differing})
        for name, group, own in zip(_names(members), members, settings, strict=True)
    ]


def _told_apart_by(run: Run) -> dict[str, Any]:
    labels = {f"{split} labels": run.labels.get(split, "")[:8] or None for split in SPLITS[:2]}
    return {**run.settings, "scans": run.scans[:8], **labels}


def _alike(one: Run, other: Run) -> bool:
    """An unfinished run is not averaged with those that have come further."""
    as_far = one.finished == other.finished and (one.finished or one.epochs == other.epochs)
    return as_far and _told_apart_by(one) == _told_apart_by(other)


def _names(members: Sequence[list[Run]]) -> list[str]:
    """The first run's name without its seed, numbered where two groups would share one."""
    names = []
    uses: Counter[str] = Counter()
    for group in members:
        full_name = group[0].folder.resolve().name
        name = re.sub(r"-seed\d+$", "", full_name) or full_name
        uses[name] += 1
        names.append(name if uses[name] == 1 else f"{name} ({uses[name]})")
    return names
