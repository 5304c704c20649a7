"""Checks that a resumed run is still the same run: in its keys, its scans and its user code."""

from collections.abc import Sequence
from pathlib import Path

from rangeseg.common.errors import UserError, refuse
from rangeseg.common.text import listed
from rangeseg.config import migrate
from rangeseg.config.load import Config, restore_config
from rangeseg.config.schema import Affects
from rangeseg.config.unused_keys import why_unused, without_unread_keys
from rangeseg.dataset.identity import KnownScans
from rangeseg.dataset.sampling.epoch_plan import check_accumulation
from rangeseg.dataset.scan import ScanRef
from rangeseg.modules.checkpoint import CodeRecord, RunFacts
from rangeseg.modules.checkpoint.run_folder import CODE_LISTING
from rangeseg.modules.training.request import Request
from rangeseg.modules.user_code import UserCode, given_by


def resumed_config(facts: RunFacts, run: Path, given: Config | None, request: Request) -> Config:
    """Return a run's configuration with the user's changes, and refuse those that alter the run."""
    stored = restore_config(facts.config, str(run))
    moved = (run / facts.relative_root).resolve()
    if not Path(stored.data.root or ".").is_dir() and moved.is_dir():
        stored = stored.with_data(root=str(moved))  # the scans have moved along with the run
    config = given or stored.changed(request.overrides, request.root_path)
    stored, config = (without_unread_keys(c, request.network_keys(c)) for c in (stored, config))
    kept = migrate.data_keys_of_run(facts.config["data"], facts.preset_format)
    config = _with_measurements(config.with_data(**kept), stored)
    problems = [
        f"{key} is {old} in {run}, and cannot become {new} on resume."
        for key, old, new in stored.differences(config, Affects.TRAINING)
        # The classes may gain ids, as when a scan turns out to hold one that they lack.
        if not (key == "classes.ids" and old.items() <= new.items())
    ]
    refuse(problems, f"Start a new run from its weights instead: -p {run}")
    if config.arch.train.accumulate != stored.arch.train.accumulate:
        check_accumulation(config.arch.train)
    return config


def changes_of_rate(facts: RunFacts, config: Config, step: int) -> list[str]:
    """Return a line for each key of the learning rate that changes as a run resumes."""
    changes = []
    for key, old, new in restore_config(facts.config, "the run").differences(config):
        if key.startswith("optimizer."):
            if why := why_unused(key, config.arch):
                raise UserError(f"{key} has no effect {why}. Leave it as it was.")
            changes.append(f"{key} from {old} to {new} after step {step}")
    return changes


def _with_measurements(config: Config, stored: Config) -> Config:
    """Fill what `config` leaves open with the values that were measured when the run began."""
    if not config.data.content:
        config = config.with_data(content=stored.data.content)
    if config.sensor.rows_are_given and not config.sensor.knows_beams:
        config = config.changed({"dataset.sensor.beams": stored.sensor.beams})
    if config.sensor.body is None:
        config = config.changed({"dataset.sensor.body": stored.sensor.body})
    ground = {entry.name: entry.ground for entry in stored.data.classes}
    config = config.with_data(
        classes=[c.found_ground(ground.get(c.name)) for c in config.data.classes]
    )
    sensor = config.sensor
    if sensor.unmeasured and sensor.features == stored.sensor.features:
        given = len(sensor.img_means)
        means = sensor.img_means + stored.sensor.img_means[given:]
        stds = sensor.img_stds + stored.sensor.img_stds[given:]
        config = config.with_statistics(means, stds)
    return config


def compare_scans(
    earlier: RunFacts, now: RunFacts, refs: list[ScanRef], checkpoint: Path
) -> list[str]:
    """Refuse scans other than those that the run began with. Warn if a few are gone or mended."""
    run, changed = checkpoint.parent, []
    for stored, keys in (
        (earlier.trained_on, now.trained_on),
        (earlier.validated_on, now.validated_on),
    ):
        if not stored:
            continue  # then only the fingerprint can show a change
        known = KnownScans(stored)
        added = sorted(KnownScans(keys).ids - known.ids)
        lost = sorted(known.ids - KnownScans(filter(known.holds, keys)).ids)
        if added or len(lost) > max(2, len(known.ids) // 2):
            what = f"{added[0]} is new" if added else f"{len(lost):,} are missing or differ"
            raise UserError(
                f"the scans under {now.config['data']['root']} are not those that {run} began "
                f"with: {what}. Restore them, or start a new run from its weights: -p {run}"
            )
        changed += lost
    changed += _edited_since(checkpoint, refs)
    same_labels = earlier.label_digests in ({}, now.label_digests)
    if not changed and same_labels and now.fingerprint == earlier.fingerprint:
        return []
    example = f", such as {changed[0]}" if changed else ""
    return [f"warning: scans were removed or changed{example}, so the run is no longer bit-exact"]


def _edited_since(checkpoint: Path, refs: list[ScanRef]) -> list[str]:
    """Return the ids of the scans whose files have changed since the checkpoint was written."""
    saved = checkpoint.stat().st_mtime
    edited = [ref.id for ref in refs if ref.modified(labels=True) > saved]
    # If most are new, they were copied, as onto a node's own disk at the start of each job.
    return edited if len(edited) <= len(refs) // 2 else []


def continued_records(
    stored: Sequence[CodeRecord], code: Sequence[UserCode], run: Path, step: int
) -> tuple[list[CodeRecord], list[str]]:
    """Return the code records of a run that goes on with `code`, and warnings of edited files."""
    records, warnings = list(stored), []
    for part in code:
        # There is one network, whatever it is called now, and there may be several of the others.
        earlier = [
            record
            for record in stored
            if record.flag == part.flag and (part.flag == "--network" or record.name == part.name)
        ]
        edited = part.edits_since(earlier[-1]) if earlier else []
        if edited or not earlier:
            records.append(part.record(step))
        if edited:
            warnings.append(
                f"warning: {part} is not the code that the run has used so far: it differs in "
                f"{listed(edited)}. {run / CODE_LISTING} lists the earlier code"
            )
    return records, warnings


def refuse_other_code(stored: Sequence[CodeRecord], code: Sequence[UserCode], run: Path) -> None:
    """Refuse to resume with other losses or augmentations than those that the run began with."""
    for flag in ("--loss", "--augment"):
        used = {record.name: record for record in stored if record.flag == flag}
        given = [part.name for part in given_by(flag, code)]
        if added := [name for name in given if name not in used]:
            raise UserError(
                f"{run} began without {flag} {added[0]}, which cannot change on resume. "
                f"Start a new run from its weights instead: -p {run}"
            )
        # The losses are summed, but each augmentation works on the result of the one before.
        if set(given) != used.keys() or (flag == "--augment" and given != list(used)):
            flags = [f"{flag} {r.argument or f'FILE.py:{name}'}" for name, r in used.items()]
            raise UserError(
                f"{run} trains with your own code, and rangeseg imports no code that a file "
                f"names. Pass {' '.join(flags)} (in Python, {flag[2:]}=...)."
            )
