"""`check`: reading a whole data set to find all that is wrong with it."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from functools import reduce
from operator import add
from pathlib import Path
from typing import Any

import numpy as np

from rangeseg.common import outputs
from rangeseg.common.errors import UserError, refuse
from rangeseg.common.streams import cores, in_threads, progress, spread
from rangeseg.common.text import counted, say, table
from rangeseg.config.data import SPLITS
from rangeseg.config.load import Config
from rangeseg.dataset.assisted import for_training
from rangeseg.dataset.image.projection import project
from rangeseg.dataset.image.rows import ON_WRONG_RINGS
from rangeseg.dataset.layouts import find_scans, pairing_problems
from rangeseg.dataset.reader import ON_MISSING_LABELS, Reader
from rangeseg.dataset.scan import ScanRef
from rangeseg.dataset.sensor.drift import outside_view
from rangeseg.dataset.sensor.statistics import Statistics, with_measured_beams
from rangeseg.dataset.sensor.survey import refuse_map_frame
from rangeseg.dataset.truth import Truth
from rangeseg.modules.scores.confusion_matrix import ConfusionMatrix
from rangeseg.modules.setup.image_costs import (
    MAX_LOST_MIOU,
    MAX_LOST_RAYS,
    FullSize,
    RayCounts,
    count_rays,
    cut_off,
    perfect_labels,
)

# Every scan is checked for faults, and so many of each split give the table's figures.
TALLIED_SCANS = 40
SHARES = ("beyond_limits", "beside_view", "hidden", "unlabelled")


@dataclass(frozen=True)
class Tally:
    """The counts and scores of one scan, or of several added together."""

    statistics: Statistics
    rays: RayCounts
    labelled: int  # returns whose class is not ignored
    outside: int  # returns above or below the image, which go into its outer rows
    best: ConfusionMatrix  # of perfect pixel labels
    within_limits: ConfusionMatrix  # if only the range limits cost anything
    within_view: ConfusionMatrix  # and if only the horizontal view did

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*(getattr(self, f.name) + getattr(other, f.name) for f in fields(self)))

    @property
    def best_miou(self) -> float | None:
        return self.best.miou_present if self.best.support.any() else None


def check(config: Config, json_file: Path | None = None, overwrite: bool = False) -> None:
    """Read the whole data set, print its figures and warnings, and refuse it if it has errors."""
    outputs.reserve(json_file, overwrite=overwrite)
    audit = Audit(config)
    audit.run()
    if audit.tallies:
        say(_table(audit))
    for line in (*audit.notes, *(f"warning: {warning}" for warning in audit.warnings)):
        say(line)
    if json_file:
        splits = {split: _figures(*entry) for split, entry in audit.tallies.items()}
        train = splits.get("train", {})
        summary = {key: train.get(key) for key in ("hidden", "best_miou")}
        summary |= {"errors": audit.errors, "warnings": audit.warnings, "splits": splits}
        outputs.deliver(json_file, json.dumps(summary, indent=1) + "\n")
    refuse(audit.errors, ON_MISSING_LABELS if audit.labels_missing else "", most=len(audit.errors))
    say(f"no errors, {counted(len(audit.warnings), 'warning')}")


def _figures(scans: int, all_rays: int, tally: Tally) -> dict[str, Any]:
    rays = tally.rays
    return {
        "scans": scans,
        "rays": all_rays,
        "beyond_limits": rays.share(rays.beyond_limits),
        "beside_view": rays.share(rays.beside_view),
        "hidden": rays.share(rays.hidden),
        "best_miou": tally.best_miou,
        "unlabelled": 1 - tally.labelled / max(tally.statistics.points, 1),
    }


def _table(audit: "Audit") -> str:
    rows = []
    for split, entry in audit.tallies.items():
        figures = _figures(*entry)
        shares = [f"{figures[key]:.1%}" for key in SHARES]
        best = "" if figures["best_miou"] is None else f"{figures['best_miou']:.3f}"
        rows.append((split, f"{figures['scans']:,}", f"{figures['rays']:,}", *shares, best))
    header = ("split", "scans", "rays", *(key.replace("_", " ") for key in SHARES), "best mIoU")
    size = audit.config.sensor.img_prop
    return (
        f"{table(header, rows)}\nbest mIoU: of the classes present, from perfect pixel labels at "
        f"{size.height} x {size.width} and {audit.config.arch.post}"
    )


@dataclass
class Audit:
    """Reads every scan of every split, and collects what it finds."""

    config: Config
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # For each split: its scans, its rays, and the tally of its sample.
    tallies: dict[str, tuple[int, int, Tally]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    labels_missing: bool = False
    wrong_rings: bool = False

    def __post_init__(self) -> None:
        self.reader = Reader(self.config, confirms_all=True)
        self._first_place: dict[bytes, tuple[str, str]] = {}

    def run(self) -> None:
        data = self.config.data
        for split in SPLITS:
            if split != "train" and not getattr(data.split, split):
                if split == "valid":
                    self.warnings.append("split.valid is empty, so nothing will be scored.")
                continue
            try:
                refs = find_scans(data, split)
            except UserError as error:
                (self.warnings if split == "test" else self.errors).append(str(error))
                continue
            if not refs:  # all that trains is assisted
                continue
            if split == "train":  # as `train` does, so that the same scans get rows
                self.reader = Reader(with_measured_beams(self.config, refs)[0], confirms_all=True)
            self._read(split, *self._taken(split, refs))
        if data.split.assisted:
            try:
                self.notes.append(for_training(self.reader, find_scans(data, "train"))[2])
            except UserError as error:
                self.errors.append(str(error))
        if self.wrong_rings:
            self.warnings.append(f"{ON_WRONG_RINGS.format(self.config.sensor.ring_field)}.")
        self.errors = list(dict.fromkeys(self.errors))

    def _taken(self, split: str, refs: list[ScanRef]) -> tuple[list[ScanRef], bool]:
        """Return the scans of a split that training would use, and whether they have true labels.

        Missing, faulty and predicted labels go into the audit's errors and warnings.
        """
        if split == "test":
            return refs, False
        data, truth = self.config.data, Truth.of(self.reader, refs)
        self.errors += [*pairing_problems(data, split, refs), *truth.faults.values()]
        if on_predictions := truth.on_predictions():
            (self.warnings if data.skip_unlabelled else self.errors).append(on_predictions)
        try:
            self.warnings += filter(None, [truth.on_background()] if split == "train" else [])
        except UserError as error:
            self.errors.append(str(error))
        true, missing = truth.true(), truth.missing()
        if not data.skip_unlabelled:
            self.errors += missing
            self.labels_missing |= bool(missing)
        elif not true:
            self.warnings.append(f"no scan of split.{split} has labels, and training needs some.")
        elif missing:
            self.warnings.append(f"{split}: {counted(len(missing), 'scan')} without labels.")
        return true or [ref for ref in refs if ref not in truth.faults], bool(true)

    def _inspect(self, ref: ScanRef, labelled: bool) -> tuple[bytes, np.ndarray, int] | str:
        """Read one scan. Return a digest of its points, its classes' and its valid returns' counts.

        If it is faulty, return its error instead.
        """
        try:
            cloud = self.reader.cloud(ref, labelled=labelled)
            xyz, valid = cloud.points[:3].numpy(), cloud.valid.numpy()
            refuse_map_frame(xyz.compress(valid, 1), ref.source)
        except UserError as error:
            return str(error)
        if cloud.rows_were_wrong and self.config.sensor.rows == "ring":
            self.wrong_rings = True
        labels = cloud.truth.numpy()[valid] if labelled else np.zeros(0, int)
        return (
            hashlib.sha256(xyz.data).digest(),
            self.reader.classes.counts(labels),
            int(valid.sum()),
        )

    def _tally(self, ref: ScanRef, labelled: bool) -> Tally:
        """Measure what the image costs on one scan, which takes ten times as long as reading it."""
        config, classes = self.config, self.reader.classes
        cloud = self.reader.cloud(ref, labelled=labelled)
        image = project(cloud, config.whole_sensor)
        best = within_limits = within_view = ConfusionMatrix.empty(classes)
        if cloud.classes is not None:
            labels = perfect_labels(cloud, image, config, classes)
            best = ConfusionMatrix.of(labels, cloud.classes, classes)
            within_limits = cut_off(cloud, cloud.valid, classes)
            within_view = cut_off(cloud, image.placed | ~cloud.valid, classes)
        statistics = Statistics.of(cloud, config.sensor, classes.count)
        return Tally(
            statistics=statistics,
            labelled=int(statistics.classes[classes.scored].sum()),
            rays=count_rays(cloud, config),
            outside=int(outside_view(cloud.points[:3, image.placed].numpy(), config.sensor).sum()),
            best=best,
            within_limits=within_limits,
            within_view=within_view,
        )

    def _read(self, split: str, refs: list[ScanRef], with_labels: bool) -> None:
        """Read all scans of one split, tally a sample of them, and note errors and warnings."""
        class_counts = np.zeros(self.reader.classes.count, int)
        returns: dict[ScanRef, int] = {}  # of the scans without a fault
        labelled = []
        results = in_threads(lambda ref: self._inspect(ref, with_labels), refs, cores())
        for ref, result in zip(refs, progress(results, len(refs), split), strict=True):
            if isinstance(result, str):
                self.errors.append(result)
                continue
            digest, counts, returns[ref] = result
            class_counts += counts
            if counts.any():
                labelled.append(ref)
            home, twin = self._first_place.setdefault(digest, (split, ref.id))
            if not returns[ref]:
                self.warnings.append(f"{ref.source} has no returns.")
            elif home != split:
                leak = home == "train" and not self.config.data.allow_overlap
                text = f"{ref.id} in {split} is the same scan as {twin} in {home}."
                (self.errors if leak else self.warnings).append(text)
        if not (whole := list(returns)):
            return
        sample = spread(whole, TALLIED_SCANS)
        total = reduce(add, in_threads(lambda ref: self._tally(ref, with_labels), sample, cores()))
        scale = sum(returns.values()) / total.statistics.points if total.statistics.points else 1
        self.tallies[split] = len(refs), round(total.rays.rays * scale), total
        found = [*self._on_limits(total), *self._on_statistics(total, class_counts)]
        if split == "train" or total.rays.share(total.rays.hidden) > MAX_LOST_RAYS:
            found += self._on_image(total, FullSize.measure(self.config, whole, labelled))
        self.warnings += [f"{split}: {finding}" for finding in found]

    def _on_image(self, tally: Tally, full: FullSize) -> Iterator[str]:
        hidden = tally.rays.share(tally.rays.hidden)
        if hidden > full.hidden_by_design + MAX_LOST_RAYS or full.lost_miou > MAX_LOST_MIOU:
            cost = _costing(full.lost_miou)
            yield f"the image hides {hidden:.1%} of the rays{cost}. {full.advice()}"
        elif full.is_too_fine:
            yield f"most of the image's pixels are empty, which costs time. {full.advice()}"
        elif {"fillers", "filler_range"} & full.keys.keys():
            yield f"some points are placeholders for a missing return. {full.advice()}"

    def _on_limits(self, tally: Tally) -> Iterator[str]:
        rays = tally.rays
        causes = (
            (
                "the range limits leave",
                rays.beyond_limits,
                tally.within_limits,
                "min_range and max_range",
            ),
            ("the view leaves", rays.beside_view, tally.within_view, "fov_left and fov_right"),
        )
        for cause, count, scores, keys in causes:
            lost_miou = 1 - scores.miou_present if scores.support.any() else 0
            # Where labels tell, rays that have none are no loss, such as those on the vehicle.
            lost = 1 - scores.right_share if scores.support.any() else rays.share(count)
            if lost > MAX_LOST_RAYS or lost_miou > MAX_LOST_MIOU:
                yield (
                    f"{cause} out {rays.share(count):.1%} of the rays{_costing(lost_miou)}. "
                    f"Unless that is meant, widen dataset.sensor.{keys}."
                )
        if tally.outside > 0.02 * tally.statistics.points:
            yield (
                f"{tally.outside / tally.statistics.points:.1%} of the points are outside the "
                "field of view, and crowd the outer rows. Check dataset.sensor.fov_up, fov_down "
                "and mount."
            )

    def _on_statistics(self, tally: Tally, class_counts: np.ndarray) -> Iterator[str]:
        found, classes, sensor = tally.statistics, self.reader.classes, self.config.sensor
        absent = [classes.names[c] for c in classes.scored if not class_counts[c]]
        if class_counts.any() and absent:
            yield f"it has no point of: {', '.join(absent)}."
        yield from found.useless_fields(sensor)
        for name, mean, std in zip(sensor.features, found.mean, found.std, strict=True):
            if name in sensor.unmeasured or (name == "intensity" and not sensor.has_intensity):
                continue
            given_mean, given_std = sensor.means[name], sensor.stds[name]
            other_scale = std > 0 and not given_std / 3 <= std <= 3 * given_std
            if other_scale or abs(mean - given_mean) > given_std:
                yield (
                    f"{name} has mean {mean:.4g} and std {std:.4g}, but img_means and img_stds say "
                    f"{given_mean:.4g} and {given_std:.4g}. See `rangeseg stats`."
                )


def _costing(lost_miou: float) -> str:
    if lost_miou < 0.005:
        return ""
    return f", which costs {counted(round(100 * lost_miou), 'point')} of the best mIoU"
