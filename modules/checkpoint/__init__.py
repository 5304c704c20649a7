"""The content of a checkpoint. Only this file knows the keys under which it is stored."""

from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from torch import Tensor

from rangeseg.common.device import map_tensors
from rangeseg.common.errors import UserError
from rangeseg.common.outputs import digest
from rangeseg.config.arch import Train
from rangeseg.config.migrate import FORMAT, lift_checkpoint
from rangeseg.modules.checkpoint import tensor_file


@dataclass
class TrainState:
    """The counters and scores of a run. The names are those that checkpoints store."""

    epoch: int = 0  # finished epochs
    done: int = 0  # steps of the current epoch; times batch_size, the samples consumed
    step: int = 0

    # The current epoch so far, over all ranks.
    loss_sum: float = 0
    samples: int = 0
    term_sums: dict[str, float] = field(default_factory=dict)
    term_samples: int = 0  # the samples that `term_sums` covers
    counts: list[list[int]] | None = None
    skipped: int = 0
    seconds: float = 0

    skipped_in_a_row: int = 0
    best_train: float = -1
    best_valid: float = -1
    stale: int = 0  # validations since the best one
    history: list[dict[str, Any]] = field(default_factory=list)

    def out_of_patience(self, train: Train) -> bool:
        return train.patience > 0 and self.stale >= train.patience

    def finished(self, train: Train) -> bool:
        return self.epoch >= train.max_epochs or self.out_of_patience(train)

    def next_epoch(self) -> None:
        self.epoch += 1
        self.done = self.samples = self.term_samples = self.skipped = 0
        self.loss_sum = self.seconds = 0
        self.term_sums = {}
        self.counts = None


Weights = dict[str, Tensor]


@dataclass(frozen=True)
class CodeRecord:
    """A user's function or class that a run has used. It informs, and is never imported."""

    flag: str  # --network, --loss or --augment
    name: str
    argument: str | None  # as typed; None if Python passed the object
    sha256: str | None  # of its file; None if it has none, as in a notebook
    copy: str | None  # of that file, relative to the run folder
    from_step: int
    # By their names, the SHA-256 of the further modules that were loaded from the user's folder.
    modules: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        """Return its name with a digest of all its code, by which runs are told apart."""
        digests = "".join([self.sha256 or "", *self.modules.values()])
        total = digest(digests.encode()) if self.modules else digests
        return f"{self.name}@{total[:8]}" if total else self.name


@dataclass(frozen=True)
class RunFacts:
    """The facts about a run that each of its checkpoints repeats."""

    config: dict[str, Any]  # as `Config.plain` gives it
    profile: dict[str, float]  # the figures of a typical training scan, for `drift`
    trained_on: list[str]  # the `scan_key` of each training scan
    validated_on: list[str]  # that of each validation scan; empty if they are not known
    also_seen: list[str]  # further keys for `KnownScans`, such as those that came with -p
    fingerprint: str  # a digest of the names and sizes of both splits' scans, in order
    label_digests: dict[str, str]  # by split; empty if they are not known
    relative_root: str  # the path from the run folder to the scans
    user_code: list[CodeRecord] = field(default_factory=list)
    parameters: int = 0  # the network's
    pretrained: str | None = None  # the SHA-256 of the checkpoint that the run began with
    minutes: float | None = None  # the time from which the run's length was chosen
    # Of the data file's keys, and of the sizes and times of the scans' and the labels' files. While
    # it stays the same, a resumed run takes the facts on its scans from here, and reads none.
    files_digest: str = ""
    overlaps_training: bool = False  # some validation scans are trained on, or were before -p
    chances: list[float] = field(default_factory=list)  # of the training scans, unless all equal
    changes: list[str] = field(default_factory=list)  # of the learning rate, on resume
    preset_format: int = FORMAT  # the format whose presets the run's first command means


@dataclass(frozen=True)
class OptimizerState:
    """The state that training needs to continue, beside the published weights."""

    live_weights: Weights | None  # those being trained, if the published ones are their average
    optimizer: dict[str, Any]
    scaler: dict[str, Any]


@dataclass(frozen=True)
class Checkpoint:
    """A run at one step. A user may have stripped it of the last two parts, to publish it."""

    facts: RunFacts
    weights: Weights
    width: int  # of the images that the weights were last trained on
    state: TrainState | None
    optimizer: OptimizerState | None

    def save(self, path: Path, backup: Path | None = None) -> None:
        content = {"rangeseg_format": FORMAT, **asdict(self.facts), "width": self.width}
        content["state_dict"] = self.weights
        if self.state and self.optimizer:
            # `asdict` would copy every tensor of the optimiser.
            content |= {"state": asdict(self.state), **vars(self.optimizer)}
        # Or a plain `torch.load` would fail on a machine without a GPU.
        tensor_file.save(map_tensors(Tensor.cpu, content), path, backup)

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        content = tensor_file.parse(tensor_file.read_bytes(path), path)
        if not is_rangesegs(content):
            raise UserError(f"{path} holds weights only. Start a new run from it with -p.")
        return cls.of(content, path)

    @classmethod
    def of(cls, content: dict[str, Any], path: Path) -> "Checkpoint":
        try:
            content = lift_checkpoint(content, path)
            facts = _entries_for(RunFacts, content)
            facts["user_code"] = [CodeRecord(**entry) for entry in facts["user_code"]]
            state = optimizer = None
            if "state" in content and "optimizer" in content:
                state = TrainState(**content["state"])
                optimizer = OptimizerState(**_entries_for(OptimizerState, content))
            return cls(RunFacts(**facts), content["state_dict"], content["width"], state, optimizer)
        except (AttributeError, KeyError, TypeError) as error:
            raise UserError(
                f"{path} was edited, or written by a later rangeseg ({error})."
            ) from error


def is_rangesegs(content: dict[str, Any]) -> bool:
    """Tell whether a loaded file is rangeseg's checkpoint, and not CENet's or bare weights."""
    return "rangeseg_format" in content


def _entries_for(record: type, content: dict[str, Any]) -> dict[str, Any]:
    return {entry.name: content[entry.name] for entry in fields(record)}
