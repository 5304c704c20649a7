"""What `compare` reads of a run."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from rangeseg.common.errors import UserError
from rangeseg.common.files import expand, natural
from rangeseg.common.text import warn
from rangeseg.config.load import restore_config
from rangeseg.modules.checkpoint import RunFacts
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
    seed: int
    # All that tells it from another run: keys of the config, and the flags that gave it code.
    settings: dict[str, Any]
    scans: str  # the fingerprint of both splits
    labels: dict[str, str]  # their digest by split; empty if it is not known
    validated_on: frozenset[str]
    epochs: int
    finished: bool
    parameters: int
    seconds: float
    validations: list[dict[str, Any]]  # the lines of metrics.jsonl that have one

    @property
    def best_miou(self) -> float:
        """Among the validations on as many scans as the last, since a subset scores otherwise."""
        alike = self.validations
        if self.settings["train.validation_scans"]:
            alike = [row for row in alike if row["valid_scans"] == alike[-1]["valid_scans"]]
        return max(row["valid_iou"] for row in alike)


def read_runs(places: Sequence[Path]) -> list[Run]:
    """Each place is a run folder, or a folder of them. A run counts once, however it is named."""
    folders: dict[Path, Path] = {}
    for place in places:
        for folder in _run_folders(expand(place)):
            folders.setdefault(folder.resolve(), folder)
    runs = []
    for folder in folders.values():
        run = _read(folder)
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


def _read(folder: Path) -> Run:
    _, checkpoint = RunFolder(folder).newest_whole()
    facts, state = checkpoint.facts, checkpoint.state
    assert state
    config = restore_config(facts.config, str(folder))
    train = config.arch.train
    settings = {
        key: value
        for key, value in config.flat().items()
        if not any(fnmatch(key, pattern) for pattern in INCIDENTAL)
    }
    return Run(
        folder=folder,
        seed=train.seed,
        settings=settings | _flags(facts),
        scans=facts.fingerprint,
        labels=facts.label_digests,
        validated_on=frozenset(facts.validated_on),
        epochs=state.epoch,
        finished=state.finished(train),
        parameters=facts.parameters,
        seconds=sum(row["train_seconds"] for row in state.history),
        validations=[row for row in state.history if row["valid_iou"] is not None],
    )


def _flags(facts: RunFacts) -> dict[str, str | None]:
    """A file is known by the start of its digest, since its name may have stayed the same."""
    flags = {"-p": facts.pretrained[:8] if facts.pretrained else None}
    for flag in ("--network", "--loss"):
        used = [record for record in facts.user_code if record.flag == flag]
        names = [f"{r.name}@{r.sha256[:8]}" if r.sha256 else r.name for r in used]
        flags[flag] = ", ".join(sorted(names)) or None
    return flags
