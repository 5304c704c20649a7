"""`compare`: the mean and spread of runs over their seeds, beside what tells them apart."""

from collections.abc import Sequence
from pathlib import Path

from rangeseg.common import files, outputs
from rangeseg.common.text import say, warn
from rangeseg.modules.drawing.charts import plot_format
from rangeseg.modules.tools.compare.formats import as_csv, as_json, as_plot, as_text
from rangeseg.modules.tools.compare.groups import Group, group_runs
from rangeseg.modules.tools.compare.runs import read_runs

# Scores are not comparable between groups that differ in one of these.
SCORING_KEYS = ("split.valid", "valid labels", "scoring", "classes.ids", "classes.ignored")


def compare(
    places: Sequence[Path],
    json_file: Path | None,
    csv_file: Path | None,
    plot_file: Path | None,
    overwrite: bool,
) -> None:
    files.check_outputs(json_file, csv_file, plot_file, overwrite=overwrite)
    kind = plot_format(plot_file, "--plot") if plot_file else ""
    groups = group_runs(read_runs(places))
    say(as_text(groups))
    if not _scored_alike(groups):
        warn("these runs were not scored on the same scans, labels and classes")
    if json_file:
        outputs.deliver(json_file, as_json(groups))
    if csv_file:
        outputs.deliver(csv_file, as_csv(groups))
    if plot_file:
        outputs.deliver(plot_file, as_plot(groups, kind))


def _scored_alike(groups: Sequence[Group]) -> bool:
    known_scans = {run.validated_on for group in groups for run in group.runs if run.validated_on}
    return len(known_scans) <= 1 and not any(key in groups[0].differences for key in SCORING_KEYS)
