"""`stats`: the means, stds and class shares of a data set, ready to paste into its files."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from rangeseg.common import files, outputs
from rangeseg.common.errors import UserError
from rangeseg.common.text import say, table, warn
from rangeseg.config import yaml_io
from rangeseg.config.data import Data
from rangeseg.config.load import Config
from rangeseg.config.sensor import BASIC_FEATURES
from rangeseg.dataset.assisted import scans_to_train
from rangeseg.dataset.layouts import find_scans
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.sampling.epoch_plan import balanced_chances
from rangeseg.dataset.scan import ScanRef
from rangeseg.dataset.sensor.statistics import measure, with_measured_beams
from rangeseg.dataset.truth import Truth
from rangeseg.modules.drawing import charts
from rangeseg.modules.drawing.views import drawn_names


def stats(config: Config, output: Path | None, overwrite: bool) -> None:
    """Print each split's means, stds and class shares, and plot the shares."""
    plot = output or files.unused(Path("stats.png"))
    outputs.reserve(plot, overwrite=overwrite)
    kind = charts.plot_format(plot, "-o")
    splits = _splits(config.data)
    reader = Reader(with_measured_beams(config, splits["train"])[0])
    classes, features = reader.classes, config.sensor.features
    labelled = {}
    for split, refs in splits.items():
        reader.preflight(refs)
        is_assisted = not getattr(config.data.split, split)
        truth = Truth.of(reader, [] if split == "test" or is_assisted else refs)
        if is_assisted:
            labelled[split] = refs
        elif truth.refs and truth.is_meant_to_be_labelled():
            labelled[split] = truth.usable(split)
    splits |= labelled
    found = {
        split: measure(reader, refs, labelled=split in labelled) for split, refs in splits.items()
    }

    moments = {}
    for split, statistics in found.items():
        moments[f"{split} mean"] = statistics.mean
        moments[f"{split} std"] = statistics.std
    say(_table("channel", features, moments, ".7g"))

    train = found["train"]
    shares = {split: found[split].shares for split in labelled}
    if "train" in labelled:
        counts = reader.class_counts(labelled["train"])
        balanced = balanced_chances(counts, classes.scored) @ counts
        shares["train, balanced"] = balanced / max(balanced.sum(), 1e-30)
    if shares:
        say(_table("class", classes.names, shares, ".3%"))

    for finding in train.useless_fields(config.sensor):
        warn(finding)
    named = {} if features == BASIC_FEATURES else {"features": list(features)}
    sensor = {**named, **train.sensor_keys()}
    say("# For the architecture file:\n" + yaml_io.dump({"dataset": {"sensor": sensor}}))
    if "train" in labelled:
        say("# For the data file:\n" + yaml_io.dump({"content": classes.content(train.classes)}))
    if not shares:
        say("# No scan has labels, so there are no class shares to plot.")
        return
    outputs.deliver(plot, charts.class_shares(drawn_names(classes), shares, kind))
    say(f"# Wrote {plot}")


def _splits(data: Data) -> dict[str, list[ScanRef]]:
    """Return the scans of each split, leaving out a `valid` or `test` that cannot be found."""
    splits = {"train": [*scans_to_train(data)]}
    for split in ("valid", "test"):
        if getattr(data.split, split):
            try:
                splits[split] = find_scans(data, split)
            except UserError as error:
                warn(f"left out: {error}")
    return splits


def _table(title: str, names: Sequence[str], columns: Mapping[str, np.ndarray], form: str) -> str:
    rows = []
    for i, name in enumerate(names):
        rows.append([name, *(format(values[i], form) for values in columns.values())])
    return table([title, *columns], rows) + "\n"
