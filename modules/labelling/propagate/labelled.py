"""What `propagate` makes of --labelled: the scans' labels, their classes, and their frames."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from rangeseg.common.errors import UserError
from rangeseg.common.text import listed, warn
from rangeseg.config.data import NO_LABEL
from rangeseg.config.load import Config, load_config
from rangeseg.dataset import provenance
from rangeseg.dataset.identity import find_frames
from rangeseg.dataset.layouts.bag import is_bag
from rangeseg.dataset.reader import ONLY_XYZ, Reader
from rangeseg.dataset.scan import ScanRef, same_points
from rangeseg.dataset.sensor.file_keys import scan_keys
from rangeseg.dataset.sensor.survey import sample_scans, survey
from rangeseg.dataset.truth import Truth
from rangeseg.modules.predict.load_labeller import LabellerOptions
from rangeseg.modules.setup.init.discover import (
    discover_classes,
    discover_layout,
    new_classes,
    plain_config,
)
from rangeseg.modules.setup.init.new_scans import scans_of
from rangeseg.modules.setup.init.propose import Draft, find_labels

# Of a model's keys, these say where its own labels are. Those of --labelled are found anew.
LABEL_KEYS = {"label_type": "uint32"} | dict.fromkeys(
    ("label_field", "label_root", "train_label_root", "train_label_folder", "topic")
)


def surveyed(refs: list[ScanRef], options: LabellerOptions) -> Config:
    """Estimate the scans' mount, beams and view, for a configuration without a model."""
    config = plain_config(refs, options.overrides)
    measured = survey(sample_scans(refs, config.sensor), config.sensor).keys
    wanted = {
        key: measured[key] for key in measured.keys() - {"rows", "rings", "beams", "ring_field"}
    }
    return config.changed({"dataset.sensor": wanted}).changed(options.overrides)


def labels_in(folder: Path, config: Config, options: LabellerOptions) -> Truth:
    """Find and read the labels in `folder` as `init` does. Only the scans' points are needed."""
    if folder.exists() and is_bag(folder):
        raise UserError(f"--labelled takes a folder of labelled scans, and {folder} is a bag.")
    start = config.changed(ONLY_XYZ).plain()
    sensor = start["arch"]["dataset"]["sensor"]
    data = {key: value for key, value in start["data"].items() if key != "split"} | LABEL_KEYS
    draft = Draft(folder, options.overrides, start["arch"], sensor, data | discover_layout(folder))
    scans = scans_of(draft.config(), ("train", "valid"))
    draft.sensor |= scan_keys(scans, draft.config().sensor)
    return find_labels(draft)


def with_classes(
    config: Config, truth: Truth, ignore: Sequence[int], data: str | None, *, of_model: bool
) -> Config:
    """Return `config` with the model's or the data file's classes, plus one for each new id."""
    if data:
        config = config.with_data(classes=load_config(None, data).data.classes, content={})
    elif not of_model:
        if not truth.ids() - set(ignore):
            return config  # and there is no labelled frame, which is refused next
        return config.changed({"content": {}} | discover_classes(truth, ignore))
    added = new_classes(config.data.classes, truth, ignore)
    if carried := [str(entry.ids[0]) for entry in added if not entry.ignore]:
        warn(f"no class has the ids {listed(carried)}, so only the labelled frames can give them")
    return config.with_data(classes=[*config.data.classes, *added])


@dataclass(frozen=True)
class Sources:
    """The labelled scans from which `propagate` starts, by their frames' numbers in the drive."""

    scans: dict[int, ScanRef]
    truth: Truth
    frames: list[ScanRef]
    config: Config

    @cached_property
    def reader(self) -> Reader:
        """The reader of the drive's frames. `truth` has that of the labelled scans."""
        return Reader(self.config)

    @classmethod
    def find(
        cls, truth: Truth, frames: list[ScanRef], config: Config, folder: Path, drive: Path
    ) -> "Sources":
        """Match the labelled scans of `folder` with the `frames` of `drive`, or say why not."""
        reader = Reader(config)
        true = truth.true(reader.classes.ignored_ids)
        if not true:
            cause = truth.on_predictions() or next(iter(truth.missing()), "its ids are ignored.")
            raise UserError(f"no scan in {folder} has labels: {cause}")
        frame_of = find_frames(true, truth.reader, frames, reader)
        if not frame_of:
            raise UserError(
                f"no labelled scan in {folder} is a frame of {drive}: {true[0].source} has other "
                "points than all of them. Label frames that `suggest` or `extract` took from it."
            )
        if others := [ref.id for ref in true if ref not in frame_of]:
            warn(f"these labelled scans are no frames of {drive}: {listed(others)}")
        sources = cls({number: ref for ref, number in frame_of.items()}, truth, frames, config)
        for ref, number in frame_of.items():
            if sources.scans[number] != ref and not np.array_equal(
                sources.ids_of(number), replace(sources, scans={number: ref}).ids_of(number)
            ):
                raise UserError(
                    f"{ref.source} and {sources.scans[number].source} are the same frame, with "
                    "other labels. Keep the right one, and move the other away."
                )
        return sources

    def ids_of(self, number: int) -> np.ndarray:
        """Return the label id (N,) that a person gave each point of the drive's frame `number`."""
        ref = self.scans[number]
        labelled = self.truth.reader.scan(ref, labelled=True)
        frame = self.reader.scan(self.frames[number])
        indices = same_points(frame.xyz, labelled.xyz, self.reader.sensor)
        return np.append(np.asarray(labelled.labels), NO_LABEL)[indices]

    def digest(self) -> str:
        """Return a text that changes with the labelled frames, and with any of their labels."""
        return (
            f"{sorted(self.scans)}{self.truth.digest([r for _, r in sorted(self.scans.items())])}"
        )

    def true_keys(self) -> set[str]:
        """Return hashes of the real labels' histograms, so that they never pass for predicted."""
        return {
            provenance.key_of(labels.counts)
            for labels in self.truth.labels.values()
            if not labels.predicted
        }
