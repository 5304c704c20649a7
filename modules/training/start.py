"""The first stage of `train`: check the request, and find and measure the scans.

Only rank 0 runs it, and it writes nothing into a new run's folder.
"""

import json
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from rangeseg.common.errors import UserError
from rangeseg.common.files import locked, relative_path
from rangeseg.common.outputs import digest
from rangeseg.common.streams import in_batches, in_threads, spread
from rangeseg.config.load import Config, restore_config
from rangeseg.config.migrate import FORMAT
from rangeseg.config.unused_keys import refuse_unused_keys, without_unread_keys
from rangeseg.dataset.assisted import assisted_scans, for_training
from rangeseg.dataset.identity import (
    KnownScans,
    copies_among,
    point_key,
    point_keys,
    scan_key,
    short_key,
)
from rangeseg.dataset.layouts import find_scans
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.sampling.epoch_plan import check_accumulation, check_last_batch
from rangeseg.dataset.sampling.samples import sampling_chances
from rangeseg.dataset.scan import ScanRef
from rangeseg.dataset.sensor.drift import drift, typical
from rangeseg.dataset.sensor.drivable import with_ground_and_body
from rangeseg.dataset.sensor.statistics import (
    profile_of,
    with_class_shares,
    with_measured_beams,
    with_measured_features,
)
from rangeseg.dataset.truth import Truth, truth_of
from rangeseg.modules.checkpoint import Checkpoint, RunFacts
from rangeseg.modules.checkpoint.run_folder import RunFolder
from rangeseg.modules.checkpoint.saved_model import SavedModel
from rangeseg.modules.losses.user_terms import with_user_terms
from rangeseg.modules.networks.pretrained import check_pretrained, first_weights, in_form_of
from rangeseg.modules.training.budget import Budget
from rangeseg.modules.training.request import Request
from rangeseg.modules.training.resume import (
    changes_of_rate,
    compare_scans,
    refuse_other_code,
    resumed_config,
)
from rangeseg.modules.user_code import given_by

PROFILE_SCANS = 48


@dataclass(frozen=True)
class Start:
    """A new run or the continuation of one, as rank 0 sends it to the other ranks."""

    folder: RunFolder
    config: Config  # with all that has been measured on the scans
    train: list[ScanRef]
    valid: list[ScanRef]
    facts: RunFacts
    notes: list[str]  # for the top of the log
    pretrained: SavedModel | None = None
    resumed: Checkpoint | None = None


def resolve(request: Request, held: ExitStack) -> Start:
    """Return the start of the requested run. A resumed run stays locked while `held` is open."""
    given = _given_config(request)
    folder = request.folder()
    if not (request.resume and folder.resumable):
        assert given
        return _new_run(request, folder, given)
    if request.pretrained and request.names_a_run:
        raise UserError("-p starts a new run and --resume continues one. Give one.")
    held.enter_context(locked(folder.path))
    return _resumed_run(request, folder)


def _given_config(request: Request, preset_format: int = FORMAT) -> Config | None:
    given = request.given_config(preset_format)
    return given and with_user_terms(given, given_by("--loss", request.code))


def _new_run(request: Request, folder: RunFolder, config: Config) -> Start:
    folder.refuse_if_used()
    check_accumulation(config.arch.train)
    refuse_unused_keys(config, request.network_keys(config))
    pretrained, warnings = first_weights(request.pretrained, config)
    if pretrained and pretrained.config:
        config = in_form_of(pretrained.config, config, request.overrides)
    config = without_unread_keys(config, request.network_keys(config))
    warnings += check_pretrained(pretrained, config) if pretrained else []
    if request.minutes and (other := request.as_long_as):
        budget = Budget.stored_in(other.newest_whole()[1].facts, other.path, request.minutes)
        config = budget.applied_to(config)
    truths = [truth_of(Reader(config), split) for split in _scored_splits(config)]
    start = _with_scans(folder, config, truths, pretrained.trained_on if pretrained else ())
    facts = replace(
        start.facts,
        pretrained=pretrained.digest if pretrained else None,
        minutes=request.minutes,
    )
    return replace(start, facts=facts, notes=start.notes + warnings, pretrained=pretrained)


def _resumed_run(request: Request, folder: RunFolder) -> Start:
    path, checkpoint = folder.newest_whole()
    assert checkpoint.state
    earlier, step = checkpoint.facts, checkpoint.state.step
    # The command that began the run must continue it, even if its preset has changed since.
    given = _given_config(request, earlier.preset_format)
    refuse_other_code(earlier.user_code, request.code, folder.path)
    if given and earlier.pretrained:
        given = in_form_of(restore_config(earlier.config, str(path)), given, request.overrides)
    if request.minutes:
        budget = Budget.stored_in(earlier, folder.path, request.minutes)
        given = given and budget.applied_to(given)
    config = resumed_config(earlier, folder.path, given, request)
    changes = changes_of_rate(earlier, config, step)
    splits = [find_scans(config.data, split, missing_ok=True) for split in _scored_splits(config)]
    start, notes = _with_known_scans(folder, config, splits, earlier), []
    if start is None:
        truths = [Truth.of(Reader(config), refs) for refs in splits]
        start = _with_scans(folder, config, truths, earlier.also_seen, resuming=True)
        notes = compare_scans(earlier, start.facts, [*start.train, *start.valid], path)
    if path != folder.last:
        notes.append(folder.set_last_aside())
    same_length = config.arch.train.max_epochs == earlier.config["arch"]["train"]["max_epochs"]
    if config.arch.optimizer.schedule == "one_cycle" and not same_length:
        notes.append("warning: one_cycle now spans the new max_epochs, so the learning rate jumps")
    notes += [f"the learning rate changes: {change}" for change in changes]
    notes.append(f"resuming from {path} after step {step}")
    facts = replace(
        start.facts,
        # A scan that has been removed since was still trained on.
        trained_on=list(dict.fromkeys(earlier.trained_on + start.facts.trained_on)),
        validated_on=list(dict.fromkeys(earlier.validated_on + start.facts.validated_on)),
        user_code=earlier.user_code,
        pretrained=earlier.pretrained,
        minutes=earlier.minutes,
        changes=earlier.changes + changes,
        preset_format=earlier.preset_format,
    )
    return replace(start, facts=facts, notes=notes, resumed=checkpoint)


def _scored_splits(config: Config) -> list[str]:
    return ["train", "valid"] if config.data.split.valid else ["train"]


def _files_digest(config: Config, splits: Iterable[Sequence[ScanRef]]) -> str:
    everything = (*splits, assisted_scans(config.data))
    stamps = [[f"{ref.id}:{ref.stamp()}" for ref in refs] for refs in everything]
    return digest(json.dumps([config.plain()["data"], stamps]).encode())


def _fingerprint(train: list[ScanRef], valid: list[ScanRef]) -> str:
    listing = "\n".join([*map(short_key, train), "", *map(short_key, valid)])
    return digest(listing.encode(errors="backslashreplace"))


def _with_known_scans(
    folder: RunFolder, config: Config, splits: list[list[ScanRef]], earlier: RunFacts
) -> Start | None:
    """Return a resumed run's start without reading a file, or None if any file has changed."""
    if _files_digest(config, splits) != earlier.files_digest:
        return None
    trained, validated = KnownScans(earlier.trained_on).ids, KnownScans(earlier.validated_on).ids
    train = [ref for ref in (*splits[0], *assisted_scans(config.data)) if ref.id in trained]
    valid = [ref for refs in splits[1:] for ref in refs if ref.id in validated]
    if _fingerprint(train, valid) != earlier.fingerprint:
        return None  # some scans have lost their labels before an earlier resume
    facts = replace(earlier, config=config.plain(), relative_root=_relative_root(folder, config))
    return Start(folder, config, train, valid, facts, [])


def _relative_root(folder: RunFolder, config: Config) -> str:
    return relative_path(Path(config.data.root or "."), folder.path.resolve())


def _with_scans(
    folder: RunFolder,
    config: Config,
    truths: list[Truth],
    seen_before: Sequence[str],
    *,
    resuming: bool = False,
) -> Start:
    """Check and measure both splits. `seen_before` are the scans behind the first weights."""
    reader = Reader(config)
    train, valid = truths[0].usable("train"), [r for t in truths[1:] for r in t.usable("valid")]
    digests = {"train": truths[0].digest(train), "valid": truths[-1].digest(valid)}
    notes = [] if resuming else [f"warning: {text}" for text in [truths[0].on_background()] if text]
    if config.data.split.assisted:
        assisted, digests["assisted"], line = for_training(reader, train)
        train, notes = [*train, *assisted], [*notes, line]
        if not train:
            raise UserError(f"{line}, which leaves none. Lower split.gap, or empty split.valid.")
    check_last_batch(config.arch.train, len(train))
    trained_on, points = list(in_batches(scan_key, train, 8)), point_keys(reader, train)
    overlaps_training = _check_splits(reader, train, valid, [*trained_on, *points])

    # A run that continues keeps the rows that it began with.
    config, on_beams = (config, []) if resuming else with_measured_beams(config, train)
    config, on_ground = (config, []) if resuming else with_ground_and_body(config, train)
    config, on_features = with_measured_features(config, train)
    config, on_shares = with_class_shares(config, train)
    notes += [*on_features, *on_beams, *on_shares, *on_ground]
    reader = Reader(config)
    sample = spread(train, PROFILE_SCANS)
    profile = typical(in_threads(lambda ref: profile_of(reader.cloud(ref), config.sensor), sample))
    for finding in drift(profile, {}, config.sensor):
        if finding.kind != "intensity" or config.sensor.has_intensity:
            notes.append(f"warning: the scans do not suit dataset.sensor; {finding.text}")
    if not overlaps_training and (seen := copies_among(valid, seen_before, reader)):
        overlaps_training = True
        notes.append(f"warning: the weights have been trained on {seen[0].id} of split.valid")

    chances = sampling_chances(config, train)
    facts = RunFacts(
        config=config.plain(),
        profile=profile,
        trained_on=trained_on,
        validated_on=list(in_batches(scan_key, valid, 8)),
        also_seen=list(dict.fromkeys([*points, *seen_before])),
        fingerprint=_fingerprint(train, valid),
        label_digests=digests,
        relative_root=_relative_root(folder, config),
        files_digest=_files_digest(config, (truth.refs for truth in truths)),
        overlaps_training=overlaps_training,
        chances=[] if chances is None else chances.tolist(),
    )
    return Start(folder, config, train, valid, facts, notes)


def _check_splits(
    reader: Reader, train: list[ScanRef], valid: list[ScanRef], train_keys: list[str]
) -> bool:
    """Tell whether the two splits share scans, and refuse that unless the data file allows it."""
    shared = copies_among(valid, train_keys, reader)
    # Two scans whose middles hold no returns have one key, so their points decide.
    sizes = {ref.size() for ref in shared}
    alike = [ref for ref in train if ref.size() in sizes]
    known = KnownScans([*train_keys, *(point_key(reader.scan(ref).xyz) for ref in alike)])
    shared = [ref for ref in shared if known.holds(point_key(reader.scan(ref).xyz))]
    if shared and not reader.data.allow_overlap:
        raise UserError(
            f"split.train and split.valid share {len(shared)} scans, such as {shared[0].id}. "
            "Separate them, or set allow_overlap: true to get scores marked as seen data."
        )
    return bool(shared)
