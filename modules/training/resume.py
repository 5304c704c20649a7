"""What may change when a run continues."""

from fnmatch import fnmatch
from pathlib import Path

from rangeseg.common.errors import UserError, refuse
from rangeseg.common.files import relative_path
from rangeseg.config.load import Config, Overrides, restore_config
from rangeseg.dataset.identity import KnownScans
from rangeseg.dataset.scan import ScanRef
from rangeseg.modules.checkpoint import RunFacts
from rangeseg.modules.training.limits import check_accumulation
from rangeseg.modules.training.run_data import RunData

CHANGEABLE = (
    "root",
    "label_root",
    "split.test",
    "skip_unlabelled",
    "allow_overlap",
    "score_no_returns",
    "train.max_epochs",
    "train.patience",
    "train.max_skipped",
    "train.accumulate",
    "train.sync_bn",
    "train.precision",
    "train.compile",
    "train.cpu_speedups",
    "train.workers",
    "train.validate_epochs",
    "logging.*",
)
# These may gain entries, as when a scan turns out to hold an id that they lack.
EXTENSIBLE = ("classes.ids", "classes.colors")


def relative_root(config: Config, run: Path) -> str:
    return relative_path(Path(config.data.root or "."), run.resolve())


def resumed_config(
    facts: RunFacts,
    run: Path,
    given: Config | None,
    overrides: Overrides,
    root: Path | None,
) -> Config:
    """The stored config with the user's changes, all of which must leave the run the same run."""
    stored = restore_config(facts.config, str(run))
    moved = (run / facts.relative_root).resolve()
    if not Path(stored.data.root or ".").is_dir() and moved.is_dir():
        stored = stored.with_data(root=str(moved))  # the scans have moved along with the run
    config = given or stored.changed(overrides, root)
    config = _with_measurements(config, stored)
    problems = [
        f"{key} is {old} in {run}, and cannot become {new} on resume."
        for key, old, new in stored.differences(config)
        if not any(fnmatch(key, pattern) for pattern in CHANGEABLE)
        and not (key in EXTENSIBLE and old.items() <= new.items())
    ]
    refuse(problems, f"Start a new run from its weights instead: -p {run}")
    if config.arch.train.accumulate != stored.arch.train.accumulate:
        check_accumulation(config.arch.train)
    return config


def _with_measurements(config: Config, stored: Config) -> Config:
    """What the files leave open was measured when the run began."""
    if config.data.scoring == "present":  # the default of own data, and not yet in every run
        config = config.with_data(scoring=stored.data.scoring)
    if not config.data.content:
        config = config.with_data(content=stored.data.content)
    if config.sensor.rows_are_given and not config.sensor.knows_beams:
        config = config.changed({"dataset.sensor.beams": stored.sensor.beams})
    sensor = config.sensor
    if sensor.unmeasured and sensor.features == stored.sensor.features:
        given = len(sensor.img_means)
        means = sensor.img_means + stored.sensor.img_means[given:]
        stds = sensor.img_stds + stored.sensor.img_stds[given:]
        config = config.with_statistics(means, stds)
    return config


def compare_scans(facts: RunFacts, run_data: RunData, checkpoint: Path) -> list[str]:
    """Refuse other scans than the run's. A few that were removed or mended give a warning."""
    run = checkpoint.parent
    changed = []
    for refs, keys, stored in (
        (run_data.train, run_data.train_keys, facts.trained_on),
        (run_data.valid, run_data.valid_keys, facts.validated_on),
    ):
        if not stored:
            continue  # then only the fingerprint can show a change
        known = KnownScans(stored)
        added = [ref.id for ref in refs if ref.id not in known.ids]
        same = {ref.id for ref, key in zip(refs, keys, strict=True) if known.holds(key)}
        lost = sorted(known.ids - same)
        if added or len(lost) > max(2, len(known.ids) // 2):
            what = f"{added[0]} is new" if added else f"{len(lost):,} are missing or differ"
            raise UserError(
                f"the scans under {run_data.config.data.root} are not those that {run} began "
                f"with: {what}. Restore them, or start a new run from its weights: -p {run}"
            )
        changed += lost
    changed += _edited_since(checkpoint, [*run_data.train, *run_data.valid])
    same_labels = facts.label_digests in ({}, run_data.label_digests)
    if not changed and same_labels and run_data.fingerprint == facts.fingerprint:
        return []
    example = f", such as {changed[0]}" if changed else ""
    return [f"warning: scans were removed or changed{example}, so the run is no longer bit-exact"]


def _edited_since(checkpoint: Path, refs: list[ScanRef]) -> list[str]:
    """Mended labels keep their size, and show only in their files' times."""
    saved = checkpoint.stat().st_mtime
    edited = [ref.id for ref in refs if ref.modified(labels=True) > saved]
    # If most are new, they were copied, as onto a node's own disk at the start of each job.
    return edited if len(edited) <= len(refs) // 2 else []
