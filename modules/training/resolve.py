"""The first stage of `train`: from the request to a checked start. Only rank 0 runs it."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from typing_extensions import Self

from rangeseg.common.errors import UserError
from rangeseg.common.files import locked
from rangeseg.config.load import Config, restore_config, sets
from rangeseg.config.migrate import FORMAT
from rangeseg.modules.checkpoint import Checkpoint, CodeRecord, RunFacts
from rangeseg.modules.checkpoint.saved_model import SavedModel, open_checkpoint
from rangeseg.modules.losses.user_terms import with_user_terms
from rangeseg.modules.networks import refuse_unused_keys
from rangeseg.modules.training.budget import Budget, check_minutes
from rangeseg.modules.training.code_records import continued_records, new_records
from rangeseg.modules.training.limits import check_accumulation
from rangeseg.modules.training.pretrained import check_pretrained
from rangeseg.modules.training.request import Request
from rangeseg.modules.training.resume import compare_scans, resumed_config
from rangeseg.modules.training.run_data import RunData, find_run_data
from rangeseg.modules.training.run_folder import RunFolder
from rangeseg.modules.user_code import UserCode


@dataclass(frozen=True)
class Start:
    """A new run or the continuation of one, as rank 0 sends it to the other ranks."""

    folder: RunFolder
    run_data: RunData
    user_code: list[CodeRecord]
    notes: list[str] = field(default_factory=list)
    pretrained: SavedModel | None = None
    resumed: Checkpoint | None = None
    minutes: float | None = None  # that the run is to take
    needs_timing: bool = False  # its length does not follow from those yet

    def with_config(self, config: Config) -> Self:
        return replace(self, run_data=replace(self.run_data, config=config))


def resolve(request: Request, code: Sequence[UserCode], held: ExitStack) -> Start:
    """A run that continues stays locked for as long as `held` is open."""
    _check_length(request)
    given = _given_config(request, code)
    folder = request.folder()
    if not (request.resume and folder.resumable):
        assert given
        return _beginning(request, folder, given, code)
    if request.pretrained and request.names_a_run:
        raise UserError("-p starts a new run and --resume continues one. Give one.")
    held.enter_context(locked(folder.path))
    return _continuation(request, folder, code)


def _given_config(
    request: Request, code: Sequence[UserCode], preset_format: int = FORMAT
) -> Config | None:
    given = request.given_config(preset_format)
    return given and with_user_terms(given, [own for own in code if own.flag == "--loss"])


def _check_length(request: Request) -> None:
    if request.minutes is None:
        return
    check_minutes(request.minutes)
    for key in ("train.max_epochs", "train.epoch_steps", "train.validation_scans"):
        if sets(request.overrides, key):
            raise UserError(f"--minutes chooses {key} itself. Leave out one of the two.")


def _stored_budget(facts: RunFacts, run: Path, minutes: float) -> Budget:
    """A run is timed once. After that its length stands, so that it stays the same run."""
    if facts.minutes != minutes:
        began = f"with --minutes {facts.minutes:g}" if facts.minutes else "without --minutes"
        raise UserError(
            f"{run} began {began}, and its length is fixed. Repeat that, or start a new run."
        )
    return Budget.of(restore_config(facts.config, str(run)).arch.train)


def _beginning(
    request: Request, folder: RunFolder, config: Config, code: Sequence[UserCode]
) -> Start:
    folder.refuse_if_used()
    check_accumulation(config.arch.train)
    refuse_unused_keys(config)
    pretrained = open_checkpoint(request.pretrained) if request.pretrained else None
    warnings = check_pretrained(pretrained, config) if pretrained else []
    needs_timing = bool(request.minutes)
    if request.minutes and (other := request.as_long_as):
        facts = other.newest_whole()[1].facts
        config = _stored_budget(facts, other.path, request.minutes).applied_to(config)
        needs_timing = False
    run_data = find_run_data(config, pretrained.trained_on if pretrained else ())
    return Start(
        folder=folder,
        run_data=run_data,
        user_code=new_records(code),
        notes=[*run_data.notes, *warnings],
        pretrained=pretrained,
        minutes=request.minutes,
        needs_timing=needs_timing,
    )


def _continuation(request: Request, folder: RunFolder, code: Sequence[UserCode]) -> Start:
    path, checkpoint = folder.newest_whole()
    assert checkpoint.state
    facts, step = checkpoint.facts, checkpoint.state.step
    # The command that began the run must continue it, even if its preset has changed since.
    given = _given_config(request, code, facts.preset_format)
    records, notes = continued_records(facts.user_code, code, folder.path, step)
    if request.minutes:
        budget = _stored_budget(facts, folder.path, request.minutes)
        given = given and budget.applied_to(given)
    config = resumed_config(facts, folder.path, given, request.overrides, request.root)
    run_data = find_run_data(config, facts.also_seen, resuming=True)
    notes += compare_scans(facts, run_data, path)
    if path != folder.last:
        notes.append(folder.set_last_aside())
    train = config.arch.train
    planned_epochs = facts.config["arch"]["train"]["max_epochs"]
    if config.arch.optimizer.schedule == "one_cycle" and train.max_epochs != planned_epochs:
        notes.append("warning: one_cycle now spans the new max_epochs, so the learning rate jumps")
    notes.append(f"resuming from {path} after step {step}")
    return Start(folder, run_data, records, notes, resumed=checkpoint, minutes=facts.minutes)


def planned_config(request: Request) -> Config:
    """Return the run's configuration, without touching its scans or changing its folder."""
    given = request.given_config()
    if given and not (request.resume and request.folder().resumable):
        return given
    folder = request.folder()
    facts = folder.newest_whole()[1].facts
    if given := request.given_config(facts.preset_format):
        return given
    return resumed_config(facts, folder.path, None, request.overrides, request.root)
