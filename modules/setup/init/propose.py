"""A working configuration for a folder of scans."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rangeseg.common.errors import UserError, refuse
from rangeseg.common.streams import spread
from rangeseg.common.text import counted, warn
from rangeseg.config.load import Config, Overrides, restore_config, sets
from rangeseg.dataset.assisted import assisted_scans, for_training, scans_to_train
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.formats.edited import field_names
from rangeseg.dataset.formats.file_scan import FileScan
from rangeseg.dataset.layouts import find_scans, pairing_problems
from rangeseg.dataset.layouts.bag import is_bag
from rangeseg.dataset.layouts.folder import EVERYTHING
from rangeseg.dataset.layouts.splitting import split_folder, split_of_files
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.record import CLICKS
from rangeseg.dataset.scan import LABEL_FIELDS, ScanRef
from rangeseg.dataset.sensor.file_keys import scan_keys
from rangeseg.dataset.sensor.image_size import MIN_WIDTH
from rangeseg.dataset.sensor.statistics import SAMPLE_SCANS, measure, with_measured_beams
from rangeseg.dataset.sensor.survey import sample_scans, survey
from rangeseg.dataset.truth import Truth
from rangeseg.modules.configure import configure
from rangeseg.modules.networks import suited_to_network
from rangeseg.modules.setup.init.by_place import places_of, split_entries, split_files
from rangeseg.modules.setup.init.discover import (
    clicked_keys,
    discover_classes,
    discover_layout,
    label_keys,
    new_classes,
    read_classes,
)
from rangeseg.modules.setup.init.new_scans import scans_named, scans_of

ROW_KEYS = ("rows", "rings", "beams")
# Stands in until the classes are known, since a data file needs some.
NO_CLASSES = [{"name": "no labels yet", "ids": [0], "ignore": False}]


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
    labelled: list[ScanRef] = field(default_factory=list)  # of both splits
    hides_by_design: bool = False  # the sensor has no beams

    def config(self) -> Config:
        arch = {**self.arch, "dataset": {**self.arch["dataset"], "sensor": self.sensor}}
        files = {"arch": arch, "data": {"classes": NO_CLASSES, **self.data}}
        return restore_config(files, str(self.root), self.overrides, self.root)


def propose(
    root: Path,
    recipe: str,
    ignore: Sequence[int],
    overrides: Overrides,
    topic: str | None = None,
    poses: Path | None = None,
    classes: Sequence[str] = (),
) -> Draft:
    """Measure a folder or a bag, and draft its configuration. `overrides` win over the findings."""
    start = configure(recipe, "semantic-kitti")
    name = root.resolve().name
    sensor = {"name": name, "wrap": start.sensor.wrap, "features": list(start.sensor.features)}
    sensor |= {"img_means": [], "img_stds": []}
    data: dict[str, Any]
    if is_clicked := (root / CLICKS).is_file():
        if classes or poses or topic or ignore:
            raise UserError(f"{root} is of `label`, and knows its classes, poses and topic itself.")
        data = {"name": name, **clicked_keys(root)}
    elif root.exists() and is_bag(root):
        data = {"name": name, "layout": "bag", "split": {"train": [name]}, "topic": topic}
        root = root.resolve().parent
    elif topic:
        raise UserError(f"--topic is for bags, and {root} is none.")
    else:
        data = {"name": name, **discover_layout(root)}
    data |= {"classes": read_classes(classes)} if classes else {}
    draft = Draft(root, overrides, start.plain()["arch"], sensor, data)

    config = suited_to_network(draft.config())
    draft.sensor["coordinates"] = config.sensor.coordinates
    if is_clicked:
        labelled = _take_clicked(draft)
    else:
        draft.sensor |= scan_keys(scans_of(config, ("train", "valid")), config.sensor)
        truth = find_labels(draft)
        # Placeholders decide which slots are empty, and so the sensor comes before the classes.
        _measure_sensor(draft, find_scans(draft.config().data, "train"))
        labelled = share_out(draft, truth, ignore, poses)

    train = [*scans_to_train(draft.config().data)]
    config, _ = with_measured_beams(draft.config(), train)
    reader, draft.sensor["beams"] = Reader(config), config.sensor.beams
    draft.train, in_training = train, {ref.id for ref in train}
    labelled_train = [ref for ref in labelled if ref.id in in_training]
    sample = spread(labelled_train or train, SAMPLE_SCANS)
    statistics = measure(reader, sample, labelled=bool(labelled_train))
    for finding in statistics.useless_fields(reader.sensor):
        warn(finding)
    draft.sensor |= {"features": list(reader.sensor.features), **statistics.sensor_keys()}
    if statistics.classes.any():
        draft.data["content"] = reader.classes.content(statistics.classes)
    if labelled and not config.data.split.valid:
        cure = "more answers on the page of `label`" if is_clicked else "a second labelled scan"
        warn(f"split.valid is empty, so nothing can be scored. That takes {cure}")
    return draft


def _take_clicked(draft: Draft) -> list[ScanRef]:
    """Measure the drive behind a folder of `label`, and return its scans."""
    assisted = assisted_scans(draft.config().data)
    scans = [ref.scan for ref in assisted]
    draft.sensor |= scan_keys(scans, draft.config().sensor)
    _measure_sensor(draft, scans)
    kept, _, line = for_training(Reader(draft.config()), [])
    if not kept:
        warn("the drive shows only one place, so no part of it is held out")
        draft.data["split"]["valid"] = []
    draft.labelled = [*assisted]
    draft.findings += [line] * bool(kept)
    return draft.labelled


def find_labels(draft: Draft) -> Truth:
    """Guess where the labels are and put that into the draft. Then read them all."""
    config = draft.config()
    splits = [split for split in ("train", "valid") if getattr(config.data.split, split)]
    for split in splits:
        refuse(pairing_problems(config.data, split, find_scans(config.data, split)))
    if not config.data.label_field:
        # What comes from an editor is read whatever these keys say, so the others decide.
        refs = scans_of(config, splits)
        plain = [ref for ref in refs if not ref.is_edited()]
        with_files = [ref for ref in plain if ref.has_labels()]
        if any(isinstance(ref, FileScan) and ref.label_files() for ref in refs):
            plain = []  # beside label files, a field `label` is the driver's
        draft.data |= label_keys(spread(with_files, 8) or _with_fields(plain), config.sensor)
        config = draft.config()
    truth = Truth.of(Reader(config), scans_of(config, splits))
    refuse(list(truth.faults.values()), "Run `rangeseg check` to list every damaged file.", most=5)
    if on_predictions := truth.on_predictions():
        warn(on_predictions)
    return truth


def _with_fields(refs: list[ScanRef]) -> list[ScanRef]:
    """Return a few scans in which to look for a label field, first those whose header has one."""
    files = [ref for ref in refs if isinstance(ref, FileScan)]
    named = [ref for ref in files if not field_names(ref.scan).isdisjoint(LABEL_FIELDS)]
    return [*spread(named, 8), *spread(refs, 8)]


def share_out(
    draft: Draft, truth: Truth, ignore: Sequence[int], poses: Path | None
) -> list[ScanRef]:
    """Set the classes and, for plain folders, the splits. Return the scans that have labels."""
    config = draft.config()
    truth = replace(truth, reader=Reader(config))
    if draft.data.get("classes", NO_CLASSES) != NO_CLASSES:
        classes = [*config.data.classes, *new_classes(config.data.classes, truth, ignore)]
        draft.data["classes"] = [entry.plain() for entry in classes]
    elif truth.ids() - set(ignore):
        draft.data |= discover_classes(truth, ignore)
    config = draft.config()
    labelled = draft.labelled = truth.true(ClassMap(config.data).ignored_ids | set(ignore))
    if labelled and (on_background := replace(truth, reader=Reader(config)).on_background()):
        warn(on_background)
    draft.findings += truth.on_corrections()
    places, draft.data["poses"] = places_of(truth.refs, config, poses)
    by_place = None
    if config.data.layout == "folder" and draft.data["split"] == {"train": [EVERYTHING]}:
        root = Path(config.data.root or ".")
        paths: dict[ScanRef, Path] = {
            ref: ref.scan.relative_to(root) for ref in truth.refs if isinstance(ref, FileScan)
        }
        refs = labelled or list(paths)
        chosen, others = [paths.pop(ref) for ref in refs], list(paths.values())
        draft.data["split"] = split_of_files(chosen, others)
        if places and any(map(split_folder, chosen)):
            warn("the folders are named like the splits, so the poses do not change those")
        elif places:
            by_place = split_files(places, dict(zip(refs, chosen, strict=True)), others)
    elif places and (split := config.data.split).valid:
        scans = {entry: scans_named(config, entry) for entry in (*split.train, *split.valid)}
        by_place = split_entries(places, scans, split.valid)
    if places and by_place:
        draft.data["split"] |= by_place[0] | {"gap": places.gap}
        draft.findings.append(by_place[1])

    if len(labelled) < len(truth.refs):
        draft.data["skip_unlabelled"] = True
    if not labelled:
        warn(
            f"no scan has labels: {next(iter(truth.missing()), 'see above.')} If they exist, add "
            "--set label_root=DIR or label_field=NAME. If not, run `init --update` once they do"
        )
    elif len(labelled) < len(truth.refs):
        draft.findings.append(
            f"{counted(len(labelled), 'scan')} of {len(truth.refs):,} have labels; "
            "skip_unlabelled: true passes over the others"
        )
    return labelled


def _measure_sensor(draft: Draft, train: list[ScanRef]) -> None:
    config = draft.config()
    found = survey(sample_scans(train, config.sensor), config.sensor)
    size = found.keys["img_prop"]
    size["width"] = max(MIN_WIDTH, math.ceil(size["width"] / config.arch.post.interleave))
    sets_rows = any(sets(draft.overrides, f"dataset.sensor.{key}") for key in ROW_KEYS)
    sets_height = sets(draft.overrides, "dataset.sensor.img_prop.height")
    if sets_height and config.sensor.img_prop.height != size["height"] and not sets_rows:
        # A table of beams or rings fits only its own height.
        found.keys |= {"rows": "angle", "rings": [], "beams": []}
    draft.sensor |= found.keys
    draft.findings += found.findings
    draft.hides_by_design = found.hidden_by_design > 0
    for warning in found.warnings:
        warn(warning)
