"""What may change when a run continues."""

import os
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from rangeseg.common.errors import refuse
from rangeseg.config.load import Config, Overrides, restore_config

CHANGEABLE = (
    "root",
    "label_root",
    "split.test",
    "train.max_epochs",
    "train.patience",
    "train.max_skipped",
    "train.accumulate",
    "train.precision",
    "train.compile",
    "train.workers",
    "train.report_*",
    "train.save_*",
    "train.show_scans",
)


def relative_root(config: Config, run: Path) -> str:
    return os.path.relpath(config.data.root or ".", run.resolve())


def resumed_config(
    content: dict[str, Any],
    run: Path,
    given: Config | None,
    overrides: Overrides,
    root: Path | None,
) -> Config:
    """The stored config with the user's changes, all of which must leave the run the same run."""
    stored = restore_config(content["config"], str(run))
    moved = (run / content["relative_root"]).resolve()
    if not Path(stored.data.root or ".").is_dir() and moved.is_dir():
        stored = stored.with_data(root=str(moved))  # the scans have moved along with the run
    config = given or stored.changed(overrides, root)
    if not config.data.content:
        config = config.with_data(content=stored.data.content)  # measured at the start
    problems = [
        f"{key} is {old} in {run}, and cannot become {new} on resume."
        for key, old, new in stored.differences(config)
        if not any(fnmatch(key, pattern) for pattern in CHANGEABLE)
    ]
    refuse(problems, f"Start a new run from its weights instead: -p {run}")
    return config
