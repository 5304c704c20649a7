"""Reads the runs to compare, groups those that differ only in their seed, and averages them."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from rangeseg.common.errors import UserError
from rangeseg.common.files import expand, natural
from rangeseg.common.text import warn
from rangeseg.config.load import Config, restore_config
from rangeseg.modules.checkpoint import RunFacts, TrainState
from rangeseg.modules.checkpoint.run_folder import RunFolder

# Keys that change where a run's files lie, what it logs or how fast it is, but not what it learns.
INCIDENTAL = (
    "name",
    "root",
    "label_root",
    "split.test",
    "classes.colors",
    "dataset.sensor.name",
    "train.seed",
    "train.workers",
    "train.compile",
    "train.cpu_speedups",
    "train.max_skipped",
    "logging.*",
)


@dataclass(frozen=True)
class Run:
    """One run, as far as its last checkpoint has come."""

    folder: Path
    config: Config
    facts: RunFacts
    state: TrainState

    @property
    def seed(self) -> int:
        return self.config.arch.train.seed

    @property
    def finished(self) -> bool:
        return self.state.finished(self.config.arch.train)

    @property
    def validations(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl that have a validation."""
        return [row for row in self.state.history if row["valid_iou"] is not None]

    @property
    def best_miou(self) -> float:
        """The best mIoU among the validations that scored as many scans as the last one."""
        alike = self.validations
        if self.config.arch.train.validation_scans:
            alike = [row for row in alike if row["valid_scans"] == alike[-1]["valid_scans"]]
        return max(row["valid_iou"] for row in alike)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The run's keys with their values, and digests of its code and its data."""
        facts, keys = self.facts, self.config.flat()
        found = {k: v for k, v in keys.items() if not any(fnmatch(k, p) for p in INCIDENTAL)}
        found["-p"] = facts.pretrained[:8] if facts.pretrained else None
        for flag in ("--network", "--loss", "--augment"):
            used = [record for record in facts.user_code if record.flag == flag]
            names = list(map(str, used))
            found[flag] = ", ".join(sorted(names) if flag == "--loss" else names) or None
        found["scans"] = facts.fingerprint[:8]
        for split in ("train", "valid"):
            found[f"{split} labels"] = facts.label_digests.get(split, "")[:8] or None
        return found


def read_runs(places: Sequence[Path]) -> list[Run]:
    """Read each validated run once. Each place is a run folder, or a folder of them."""
    folders: dict[Path, Path] = {}
    for place in places:
        for folder in _run_folders(expand(place)):
            folders.setdefault(folder.resolve(), folder)
    runs = []
    for folder in folders.values():
        _, last = RunFolder(folder).newest_whole()
        assert last.state
        run = Run(folder, restore_config(last.facts.config, str(folder)), last.facts, last.state)
        if run.validations:
            runs.append(run)
        else:
            warn(f"{folder} is left out, since it has not been validated yet")
    if not runs:
        raise UserError("none of these runs has been validated yet. Wait for one, or resume it.")
    return runs


def _run_folders(place: Path) -> list[Path]:
    if not place.is_dir():
        raise UserError(f"{place} is not a folder. Name run folders, or the folder that has them.")
    if RunFolder(place).resumable:
        return [place]
    inside = [child for child in sorted(place.iterdir(), key=natural) if child.is_dir()]
    if found := [child for child in inside if RunFolder(child).resumable]:
        return found
    raise UserError(f"{place} holds no run: there is no last.pt in it or in its folders.")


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
    """Runs that differ only in their seed."""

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
        return self.runs[0].facts.parameters

    @property
    def seconds(self) -> Spread:
        return Spread.of(sum(row["train_seconds"] for row in r.state.history) for r in self.runs)

    @property
    def scores(self) -> dict[str, Spread]:
        """The scores over the seeds. All but `best_miou` are of the last validation."""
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
    """Group the runs that differ only in their seed, in the order in which they were given."""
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

    settings = [group[0].settings for group in members]
    differing = [key for key in settings[0] if any(s[key] != settings[0][key] for s in settings)]
    return [
        Group(name, sorted(group, key=lambda run: run.seed), {key: own[key] for key in differing})
        for name, group, own in zip(_names(members), members, settings, strict=True)
    ]


def _alike(one: Run, other: Run) -> bool:
    """Tell whether two runs may be averaged: they have equal settings, and have come as far."""
    same_epoch = one.state.epoch == other.state.epoch
    as_far = one.finished == other.finished and (one.finished or same_epoch)
    return as_far and one.settings == other.settings


def _names(members: Sequence[list[Run]]) -> list[str]:
    """Name each group after its first run, without the seed, and number names that repeat."""
    names = []
    uses: Counter[str] = Counter()
    for group in members:
        full_name = group[0].folder.resolve().name
        name = re.sub(r"-seed\d+$", "", full_name) or full_name
        uses[name] += 1
        names.append(name if uses[name] == 1 else f"{name} ({uses[name]})")
    return names
