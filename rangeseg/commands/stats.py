from argparse import Namespace
from pathlib import Path

import numpy as np

from rangeseg.common import files
from rangeseg.common.errors import UserError
from rangeseg.common.text import table, warn
from rangeseg.config import yaml_io
from rangeseg.config.load import load_config
from rangeseg.config.sensor import CHANNELS
from rangeseg.dataset import pictures
from rangeseg.dataset.layouts import find_scans
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.sampler import balanced_chances
from rangeseg.dataset.statistics import measure
from rangeseg.modules import charts


def run(flags: Namespace) -> None:
    plot = flags.output or files.unused(Path("stats.png"))
    files.refuse_existing(plot, overwrite=flags.overwrite)
    config = load_config(flags.arch, flags.data, flags.set, flags.root)
    reader = Reader(config)
    classes = reader.classes
    refs = {"train": find_scans(config.data, "train")}
    for split in ("valid", "test"):
        try:
            refs |= (
                {split: find_scans(config.data, split)} if getattr(config.data.split, split) else {}
            )
        except UserError as error:
            warn(f"left out: {error}")
    for split, scans in refs.items():
        reader.preflight(scans, labelled=split != "test")
    found = {
        split: measure(reader, scans, labelled=split != "test") for split, scans in refs.items()
    }

    counts = reader.class_counts(refs["train"])
    balanced = balanced_chances(counts, classes.scored) @ counts
    shares = {split: found[split].shares for split in found if split != "test"}
    shares["train, balanced"] = balanced / max(balanced.sum(), 1e-30)
    moments = {
        f"{split} {kind}": getattr(s, kind)
        for split, s in found.items()
        for kind in ("mean", "std")
    }
    for title, names, columns, form in (
        ("channel", CHANNELS, moments, ".7g"),
        ("class", classes.names, shares, ".3%"),
    ):
        cells = np.transpose(list(columns.values()))
        print(
            table(
                (title, *columns),
                [(n, *(format(v, form) for v in row)) for n, row in zip(names, cells, strict=True)],
            ),
            end="\n\n",
        )

    train = found["train"]
    print(
        "# For the architecture file:\n"
        + yaml_io.dump({"dataset": {"sensor": train.sensor_keys()}})
    )
    print("# For the data file:\n" + yaml_io.dump({"content": train.content(classes.ids)}))
    files.write(plot, pictures.png(charts.class_shares(classes.names, shares)))
    print(f"# Wrote {plot}")
