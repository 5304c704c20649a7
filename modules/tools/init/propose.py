"""A working configuration for a folder of scans."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import Any

from rangeseg.common.errors import UserError
from rangeseg.common.sampling import spread
from rangeseg.common.streams import cores, in_batches
from rangeseg.common.text import counted, warn
from rangeseg.config.load import Config, Overrides, restore_config, sets
from rangeseg.dataset.layouts import find_scans
from rangeseg.dataset.layouts.bag import is_bag
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import ScanRef
from rangeseg.modules.configure import configure
from rangeseg.modules.geometry.image import MIN_WIDTH
from rangeseg.modules.geometry.survey import survey
from rangeseg.modules.statistics import SAMPLE_SCANS, measure
from rangeseg.modules.tools.init.discover import discover_classes, discover_layout
from rangeseg.modules.tools.init.file_types import label_keys, scan_keys
from rangeseg.modules.tools.sample import sample_scans

ROW_KEYS = ("rows", "rings", "beams")
# Stands in until the classes are known, since a data file needs some.
NO_CLASSES = {"labels": {0: "no labels yet"}, "learning_map": {0: 0}, "learning_map_inv": {0: 0}}


@dataclass
class Draft:
    """The keys found so far. Each finding changes how the scans are read for the next one."""

    root: Path
    overrides: Overrides
    arch: dict[str, Any]
    sensor: dict[str, Any]
    data: dict[str, Any]
    findings: list[str] = field(default_factory=list)  # sentences for the user
    train: list[ScanRef] = field(default_factory=list)

    def config(self) -> Config:
        arch = {**self.arch, "dataset": {**self.arch["dataset"], "sensor": self.sensor}}
        files = {"arch": arch, "data": {**NO_CLASSES, **self.data}}
        return restore_config(files, str(self.root), self.overrides, self.root)


def propose(
    root: Path, recipe: str, ignore: Sequence[int], overrides: Overrides, topic: str | None = None
) -> Draft:
    """What the user sets in `overrides` guides the survey, and wins over its findings."""
    start = configure(recipe, "semantic-kitti")
    name = root.resolve().name
    sensor = {"name": name, "wrap": start.sensor.wrap, "features": list(start.sensor.features)}
    sensor |= {"img_means": [], "img_stds": []}
    if root.exists() and is_bag(root):
        data = {"name": name, "layout": "bag", "split": {"train": [name]}, "topic": topic}
        root = root.resolve().parent
    elif topic:
        raise UserError(f"--topic is for bags, and {root} is none.")
    else:
        data = {"name": name, **discover_layout(root)}
    draft = Draft(root, overrides, start.plain()["arch"], sensor, data)

    config = draft.config()
    train = draft.train = find_scans(config.data, "train")
    valid = find_scans(config.data, "valid") if config.data.split.valid else []
    draft.sensor |= scan_keys(max(spread(train, 8), key=lambda ref: ref.size()), config.sensor)
    labelled = find_labels(draft, [*train, *valid])
    _measure_sensor(draft, train)
    if labelled and "labels" not in draft.data:
        draft.data |= discover_classes(Reader(draft.config()), labelled, ignore)

    reader = Reader(draft.config())
    in_training = {ref.id for ref in train}
    labelled_train = [ref for ref in labelled if ref.id in in_training]
    sample = spread(labelled_train or train, SAMPLE_SCANS)
    statistics = measure(reader, sample, labelled=bool(labelled_train))
    for finding in statistics.useless_fields(reader.sensor):
        warn(finding)
    draft.sensor |= {"features": list(reader.sensor.features), **statistics.sensor_keys()}
    if statistics.classes.any():
        draft.data["content"] = statistics.content(reader.classes.ids)
    if labelled and not valid:
        warn("split.valid is empty, and training needs a second labelled scan to score on")
    return draft


def find_labels(draft: Draft, refs: list[ScanRef]) -> list[ScanRef]:
    """Set the keys that say where the labels are. Returns the scans that have some."""
    config = draft.config()
    if not config.data.label_field:
        # What comes from an editor is read whatever these keys say, so the others decide.
        plain = [ref for ref in refs if not ref.is_edited()]
        with_files = [ref for ref in plain if ref.has_labels()]
        draft.data |= label_keys(spread(with_files or plain or refs, 8), config.sensor)
        config = draft.config()
    if config.data.label_type != "uint32":
        splits = [split for split in ("train", "valid") if getattr(config.data.split, split)]
        refs = [ref for split in splits for ref in find_scans(config.data, split)]
    reader = Reader(config)
    labelled = list(compress(refs, in_batches(reader.has_labels, refs, cores())))
    reader.preflight(labelled)
    if len(labelled) < len(refs):
        draft.data["skip_unlabelled"] = True
    if not labelled:
        warn(
            f"no scan has labels: there is no {refs[0].label_source}, and no field such as "
            "'label'. If they exist, add --set label_root=DIR or label_field=NAME. If not, run "
            "`init --update` once they do"
        )
    elif len(labelled) < len(refs):
        draft.findings.append(
            f"{counted(len(labelled), 'scan')} of {len(refs):,} have labels; skip_unlabelled: true "
            "passes over the others"
        )
    return labelled


def _measure_sensor(draft: Draft, train: list[ScanRef]) -> None:
    config = draft.config()
    found = survey(sample_scans(train, config.sensor), config.sensor)
    size = found.keys["img_prop"]
    size["width"] = max(MIN_WIDTH, math.ceil(size["width"] / config.arch.post.interleave))
    own_rows = any(sets(draft.overrides, f"dataset.sensor.{key}") for key in ROW_KEYS)
    own_height = sets(draft.overrides, "dataset.sensor.img_prop.height")
    if own_height and config.sensor.img_prop.height != size["height"] and not own_rows:
        # A table of beams or rings fits only its own height.
        found.keys |= {"rows": "angle", "rings": [], "beams": []}
    draft.sensor |= found.keys
    draft.findings += found.findings
    for warning in found.warnings:
        warn(warning)
