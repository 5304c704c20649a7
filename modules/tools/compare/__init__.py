"""`compare`: the mean and spread of runs over their seeds, beside what tells them apart."""

import csv
import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from datetime import timedelta
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from rangeseg.common import files, outputs
from rangeseg.common.text import as_cell, listed, say, table, warn
from rangeseg.modules.drawing import charts
from rangeseg.modules.drawing.charts import plot_format
from rangeseg.modules.tools.compare.groups import Group, Spread, group_runs, read_runs

# Scores are not comparable between groups that differ in one of these.
SCORING_KEYS = ("split.valid", "valid labels", "scoring", "classes.ids", "classes.ignored")


def compare(
    places: Sequence[Path],
    json_file: Path | None,
    csv_file: Path | None,
    plot_file: Path | None,
    overwrite: bool,
) -> None:
    """Print a comparison of the runs in `places`, and write it into the files that are given."""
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
    """Tell whether all groups were scored on the same scans, labels and classes."""
    scans = [run.facts.validated_on for group in groups for run in group.runs]
    known_scans = set(map(frozenset, filter(None, scans)))
    return len(known_scans) <= 1 and not any(key in groups[0].differences for key in SCORING_KEYS)


Key = TypeVar("Key")
MAX_SHOWN_KEYS, MAX_SHOWN_CHARACTERS = 8, 48
LEGEND = "mean +- std over the seeds. The best mIoU picks its epoch by the score, and so flatters."


def as_text(groups: Sequence[Group]) -> str:
    """Return the groups' scores, then the settings that differ, then each class's IoU."""
    parts = [f"{_summary_table(groups)}\n{LEGEND}", _differences(groups), _class_table(groups)]
    return "\n\n".join(part for part in parts if part)


def _class_table(groups: Sequence[Group]) -> str:
    ious = [group.by_class for group in groups]
    rows = [[name, *(own.get(name, "") for own in ious)] for name in dict.fromkeys(chain(*ious))]
    return table(["IoU", *(group.name for group in groups)], rows)


def _differences(groups: Sequence[Group]) -> str:
    """Return a table of the first few settings that differ and are short enough to show."""
    rows = [[key, *(_written(g.differences[key]) for g in groups)] for key in groups[0].differences]
    shown = [row for row in rows if max(map(len, row)) <= MAX_SHOWN_CHARACTERS][:MAX_SHOWN_KEYS]
    lines = [table(["differs", *(group.name for group in groups)], shown)] if shown else []
    if others := [row[0] for row in rows if row not in shown]:
        lines.append(f"--json has further differences: {listed(others)}")
    return "\n".join(lines)


def _written(value: Any) -> str:
    """Return a value as a config file would have it, on one line."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_written(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_written, value)) + "]"
    return value if isinstance(value, str) else json.dumps(value)


def _summary_table(groups: Sequence[Group]) -> str:
    rows = []
    for group in groups:
        name = group.name
        if not group.finished:
            name += f", UNFINISHED after epoch {group.runs[0].state.epoch}"
        if group.seen_data:
            name += ", SEEN DATA"
        seeds = ",".join(str(run.seed) for run in group.runs)
        scores = group.scores
        time = timedelta(seconds=round(group.seconds.mean))
        rows.append(
            [name, seeds, scores["miou"], scores["best_miou"], f"{group.parameters:,}", time]
        )
    return table(["runs", "with seeds", "mIoU", "best mIoU", "parameters", "training time"], rows)


def as_json(groups: Sequence[Group]) -> str:
    entries = [
        {
            "name": group.name,
            "runs": [str(run.folder) for run in group.runs],
            "seeds": [run.seed for run in group.runs],
            "epochs": [run.state.epoch for run in group.runs],
            "finished": group.finished,
            "seen_data": group.seen_data,
            "differences": group.differences,
            "parameters": group.parameters,
            "train_seconds": asdict(group.seconds),
            **{name: asdict(spread) for name, spread in group.scores.items()},
            "iou": {name: asdict(spread) for name, spread in group.by_class.items()},
        }
        for group in groups
    ]
    return json.dumps({"groups": entries}, indent=1) + "\n"


def as_csv(groups: Sequence[Group]) -> str:
    """Return the text of a CSV file with a line for each group."""
    rows = []
    for group in groups:
        row: dict[str, Any] = {
            "name": group.name,
            "runs": len(group.runs),
            "seeds": " ".join(str(run.seed) for run in group.runs),
            "finished": group.finished,
            "seen_data": group.seen_data,
            **{key.lstrip("-"): value for key, value in group.differences.items()},
            "parameters": group.parameters,
        }
        figures = {"train_seconds": group.seconds, **group.scores}
        figures |= {f"iou_{name}": spread for name, spread in group.by_class.items()}
        for name, spread in figures.items():
            row |= {f"{name}_mean": spread.mean, f"{name}_std": spread.std}
        rows.append({column: _cell(value) for column, value in row.items()})
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(column for row in rows for column in row)))
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _cell(value: Any) -> Any:
    if value is None or isinstance(value, int | float):
        return value
    return as_cell(_written(value))


def as_plot(groups: Sequence[Group], kind: str) -> bytes:
    series = [charts.Series(g.name, _pairs(g.by_epoch), _pairs(g.by_class)) for g in groups]
    return charts.comparison(series, kind)


def _pairs(spreads: Mapping[Key, Spread]) -> dict[Key, tuple[float, float]]:
    return {key: (spread.mean, spread.std or 0) for key, spread in spreads.items()}
