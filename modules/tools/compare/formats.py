"""A comparison as text, JSON, CSV and a plot."""

import csv
import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from datetime import timedelta
from typing import Any, TypeVar

from rangeseg.common.text import as_cell, table
from rangeseg.modules.drawing import charts
from rangeseg.modules.tools.compare.groups import Group, Spread

Key = TypeVar("Key")
MAX_SHOWN_CHARACTERS = 72
LEGEND = (
    "Each figure is the mean +- the standard deviation over the seeds, at the last validation.\n"
    "The best mIoU picks its epoch by the validation scans, and so flatters."
)


def as_text(groups: Sequence[Group]) -> str:
    parts = [_class_table(groups), _differences(groups), _summary_table(groups), LEGEND]
    return "\n\n".join(part for part in parts if part)


def _class_table(groups: Sequence[Group]) -> str:
    ious = [group.by_class for group in groups]
    rows = [[name, *(own.get(name, "") for own in ious)] for name in _class_names(groups)]
    return table(["IoU", *(group.name for group in groups)], rows)


def _class_names(groups: Sequence[Group]) -> list[str]:
    return list(dict.fromkeys(name for group in groups for name in group.by_class))


def _differences(groups: Sequence[Group]) -> str:
    lines = []
    for key in groups[0].differences:
        lines.append(f"{key}:")
        texts = [_written(group.differences[key]) for group in groups]
        variants = list(dict.fromkeys(texts))
        too_long = any(len(text) > MAX_SHOWN_CHARACTERS for text in texts)
        for group, text in zip(groups, texts, strict=True):
            shown = f"variant {variants.index(text) + 1}; see --json" if too_long else text
            lines.append(f"  {group.name}: {shown}")
    return "\n".join(lines)


def _written(value: Any) -> str:
    """As in a config file, on one line."""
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
            name += f", UNFINISHED after epoch {group.runs[0].epochs}"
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
    listed = [
        {
            "name": group.name,
            "runs": [str(run.folder) for run in group.runs],
            "seeds": [run.seed for run in group.runs],
            "epochs": [run.epochs for run in group.runs],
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
    return json.dumps({"groups": listed}, indent=1) + "\n"


def as_csv(groups: Sequence[Group]) -> str:
    """One line for each group."""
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
