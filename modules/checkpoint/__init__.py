"""What a checkpoint holds. Only this file knows the keys under which it is stored."""

from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from torch import Tensor

from rangeseg.common.device import map_tensors
from rangeseg.common.errors import UserError
from rangeseg.config.migrate import FORMAT, lift_checkpoint
from rangeseg.modules.checkpoint import tensor_file
from rangeseg.modules.checkpoint.state import TrainState

Weights = dict[str, Tensor]


@dataclass(frozen=True)
class CodeRecord:
    """A user's network or loss that a run has used. It informs, and is never imported."""

    flag: str  # --network or --loss
    name: str
    argument: str | None  # as typed; None if Python passed the object
    sha256: str | None  # of its file; None if it has none, as in a notebook
    copy: str | None  # of that file, relative to the run folder
    from_step: int


@dataclass(frozen=True)
class RunFacts:
    """What every checkpoint of a run repeats."""

    config: dict[str, Any]  # see `Config.plain`
    profile: dict[str, float]  # of the training scans; see `drift`
    trained_on: list[str]  # see `scan_key`
    relative_root: str  # the way from the run folder to the scans
    fingerprint: str  # of both splits' scans, in order
    validated_on: list[str]  # likewise; empty if they are not known
    user_code: list[CodeRecord]
    parameters: int
    pretrained: str | None  # the SHA-256 of the checkpoint that the run began with
    minutes: float | None  # from which its length was chosen
    preset_format: int  # the format in which the run began, and whose presets its command means
    also_seen: list[str]  # further keys for `KnownScans`, such as those that came with -p
    label_digests: dict[str, str]  # by split; empty if they are not known


@dataclass(frozen=True)
class OptimizerState:
    """What a step needs beside the published weights."""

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
        assert self.state and self.optimizer
        content = {
            "rangeseg_format": FORMAT,
            **asdict(self.facts),
            **vars(self.optimizer),  # `asdict` would copy every tensor
            "state_dict": self.weights,
            "state": asdict(self.state),
            "width": self.width,
        }
        # Or a plain `torch.load` would fail on a machine without a GPU.
        tensor_file.save(map_tensors(Tensor.cpu, content), path, backup)

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        content = tensor_file.parse(tensor_file.read_bytes(path), path)
        if not is_own(content):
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


def is_own(content: dict[str, Any]) -> bool:
    """False for CENet's files and for bare weights."""
    return "rangeseg_format" in content


def _entries_for(record: type, content: dict[str, Any]) -> dict[str, Any]:
    return {entry.name: content[entry.name] for entry in fields(record)}
