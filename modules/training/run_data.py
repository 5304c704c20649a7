"""Finding and checking a run's scans before it starts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rangeseg.common.errors import UserError
from rangeseg.common.outputs import digest
from rangeseg.common.streams import in_threads, spread
from rangeseg.config.load import Config
from rangeseg.dataset.identity import (
    KnownScans,
    copies_among,
    point_key,
    point_keys,
    scan_key,
    short_key,
)
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.sampling.epoch_plan import balanced_chances
from rangeseg.dataset.scan import ScanRef
from rangeseg.dataset.truth import truth_of
from rangeseg.modules.sensor.drift import Profile, drift, profile_of, typical, with_own_differences
from rangeseg.modules.sensor.statistics import with_measured_beams, with_measured_features
from rangeseg.modules.training.limits import check_last_batch

PROFILE_SCANS = 48
CONTENT_SCANS = 2000


@dataclass
class RunData:
    """A run's scans, and what was measured on them."""

    config: Config  # with `content` and the features' means and stds filled in
    train: list[ScanRef]
    valid: list[ScanRef]
    overlaps_training: bool  # some validation scans are trained on, or were before -p
    profile: Profile
    chances: np.ndarray | None  # of each training scan to be drawn; None if all are equal
    notes: list[str]
    train_keys: list[str]  # see `scan_key`
    valid_keys: list[str]
    fingerprint: str  # of both splits' scans, in order
    also_seen: list[str]  # the training scans' `point_key`, and what the weights had seen before
    label_digests: dict[str, str]  # by split


def find_run_data(
    config: Config, seen_before: Sequence[str] = (), *, resuming: bool = False
) -> RunData:
    """`seen_before` are the keys of the scans that the run's first weights were trained on."""
    reader = Reader(config)
    train, train_digest = _labelled(reader, "train", resuming)
    valid, valid_digest = _labelled(reader, "valid", resuming)
    check_last_batch(config.arch.train, len(train))
    train_keys, points = list(in_threads(scan_key, train, 8)), point_keys(reader, train)
    overlaps_training = _check_splits(reader, train, valid, [*train_keys, *points])

    # A run that continues keeps the rows that it began with.
    config, on_beams = (config, []) if resuming else with_measured_beams(config, train)
    config, notes = with_measured_features(config, train)
    notes += on_beams
    sensor = config.sensor
    reader = Reader(config)
    profile = _profile(reader, train, valid)
    for finding in drift(profile, None, sensor):
        notes.append(f"warning: the scans do not suit dataset.sensor; {finding.text}")
    if not config.data.content:
        sample = spread(train, CONTENT_SCANS)
        config = config.with_data(content=_class_shares(reader, sample))
        notes.append(f"class shares: measured on {len(sample)} training scans")
    if not overlaps_training and (seen := copies_among(valid, seen_before, reader)):
        overlaps_training = True
        notes.append(f"warning: the weights have been trained on {seen[0].id} of split.valid")
    chances = None
    if config.arch.train.sampler == "balanced":
        chances = balanced_chances(reader.class_counts(train), reader.classes.scored)

    listing = "\n".join([*map(short_key, train), "", *map(short_key, valid)])
    return RunData(
        config=config,
        train=train,
        valid=valid,
        overlaps_training=overlaps_training,
        profile=profile,
        chances=chances,
        notes=notes,
        train_keys=train_keys,
        valid_keys=list(in_threads(scan_key, valid, 8)),
        fingerprint=digest(listing.encode(errors="backslashreplace")),
        also_seen=[*points, *seen_before],
        label_digests={"train": train_digest, "valid": valid_digest},
    )


def _labelled(reader: Reader, split: str, resuming: bool) -> tuple[list[ScanRef], str]:
    """Return the split's scans, and the digest of their labels."""
    truth = truth_of(reader, split, resuming=resuming)
    refs = truth.usable(split)
    return refs, truth.digest(refs)


def _profile(reader: Reader, train: list[ScanRef], valid: list[ScanRef]) -> Profile:
    """Return the figures of a typical training scan, and how far the run's scans stray from it."""

    def of(refs: list[ScanRef]) -> list[Profile]:
        sample = spread(refs, PROFILE_SCANS)
        return list(in_threads(lambda ref: profile_of(reader.cloud(ref), reader.sensor), sample))

    trained = of(train)
    return with_own_differences(typical(trained), [*trained, *of(valid)], reader.sensor)


def _check_splits(
    reader: Reader, train: list[ScanRef], valid: list[ScanRef], train_keys: list[str]
) -> bool:
    """Returns whether they share scans, which the data file must allow."""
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


def _class_shares(reader: Reader, refs: list[ScanRef]) -> dict[int, float]:
    """By raw id, as the data file's `content` has them."""
    counts = reader.class_counts(refs).sum(0)
    if not counts[reader.classes.scored].any():
        raise UserError("split.train has no point of a class that is not ignored.")
    return reader.classes.content(counts)
