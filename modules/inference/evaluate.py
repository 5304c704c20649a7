"""`evaluate`, as a command and as a function."""

import json
import warnings
from pathlib import Path
from typing import Any

import torch

from rangeseg.common import files, outputs
from rangeseg.common.memory import LESS_IN_LABELLING, advising_on_memory
from rangeseg.common.text import say, warn
from rangeseg.config.data import SPLITS
from rangeseg.config.load import Overrides
from rangeseg.config.schema import choose
from rangeseg.modules.inference.label_sources import Query, open_source
from rangeseg.modules.inference.loading import Running
from rangeseg.modules.inference.report import render
from rangeseg.modules.inference.scoring import score
from rangeseg.modules.user_code import Given


class Scores(dict[str, Any]):
    """What `evaluate --json` writes. Printed, it gives the command's tables."""

    text = ""

    def __str__(self) -> str:
        return self.text


def evaluate(
    source: str | Path,
    scans: str | Path | None = None,
    *,
    data: str | Path | None = None,
    root: str | Path | None = None,
    split: str | None = None,
    overrides: Overrides = (),
    network: Given | None = None,
    device: str | torch.device | None = None,
    runtime: str | None = None,
) -> Scores:
    """Score a model or a folder of predictions. See docs/python.md."""
    query = Query(
        source=files.expand(source),
        scans=files.expand(scans) if scans else None,
        data=data,
        root=files.expand(root) if root else None,
        split=choose(split, SPLITS, "split") if split else None,
        running=Running(overrides, network, device, runtime),
    )
    with advising_on_memory(LESS_IN_LABELLING):
        evaluation = score(open_source(query, warnings.warn))
    scores = Scores(evaluation.summary())
    scores.text = str(evaluation)
    return scores


def print_scores(
    query: Query, json_file: Path | None, html_file: Path | None, overwrite: bool
) -> None:
    """The `evaluate` command."""
    files.check_outputs(json_file, html_file, overwrite=overwrite)
    with advising_on_memory(LESS_IN_LABELLING):
        source = open_source(query, warn)
        evaluation = score(source)
        say(evaluation)
        if json_file:
            outputs.deliver(json_file, json.dumps(evaluation.summary(), indent=1) + "\n")
        if html_file:
            outputs.deliver(html_file, render(evaluation, source))
