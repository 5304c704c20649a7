"""`compare`: the mean and spread of scores over their seeds, beside what tells them apart."""

import csv
import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from datetime import timedelta
from itertools import chain
from pathlib import Path
from typing import Any

from rangeseg.common import outputs
from rangeseg.common.text import as_cell, listed, say, table, warn
from rangeseg.modules.evaluation.compare.groups import Group, Key, Spread, grouped, read_results

# Scores are not comparable between groups that differ in one of these keys, or in a known digest.
SCORING_KEYS = ("scoring", "scored_classes", "classes.ids", "classes.ignored")
SCORING_DIGESTS = ("scored scans", "scored labels", "valid labels")
MAX_SHOWN_KEYS, MAX_SHOWN_CHARACTERS = 8, 48
ON_BEST = " The best mIoU picks its epoch by the score, and so flatters."
LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"[": "{[}", "*": "{*}"}  # at a row's start, these would belong to the line break before it
)


def compare(
    places: Sequence[Path],
    json_file: Path | None,
    csv_file: Path | None,
    latex_file: Path | None,
    plot_file: Path | None,
    overwrite: bool,
) -> None:
    """Print a comparison of the results in `places`, and write it into the files that are given."""
    outputs.reserve(json_file, csv_file, latex_file, plot_file, overwrite=overwrite)
    groups = grouped(read_results(places))
    plot = as_plot(groups, plot_file) if plot_file else b""  # first, since it may refuse the format
    say(as_text(groups))
    if not _scored_alike(groups):
        warn("these runs were not scored on the same scans, labels and classes")
    for path, content in ((json_file, as_json), (csv_file, as_csv), (latex_file, as_latex)):
        if path:
            outputs.deliver(path, content(groups))
    if plot_file:
        outputs.deliver(plot_file, plot)


def _scored_alike(groups: Sequence[Group]) -> bool:
    """Tell whether all groups were scored on the same scans, labels and classes."""
    digests = ({g.differences.get(key) for g in groups} - {None} for key in SCORING_DIGESTS)
    keys = {key.removeprefix("--set ") for key in groups[0].differences}
    return keys.isdisjoint(SCORING_KEYS) and all(len(known) <= 1 for known in digests)


def as_text(groups: Sequence[Group]) -> str:
    """Return the groups' scores, then the settings that differ, then each class's IoU."""
    return "\n\n".join(filter(None, [_summary(groups), _differences(groups), _class_table(groups)]))


def _class_table(groups: Sequence[Group]) -> str:
    ious = [group.by_class for group in groups]
    rows = [[name, *(iou.get(name, "") for iou in ious)] for name in dict.fromkeys(chain(*ious))]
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


def _summary(groups: Sequence[Group]) -> str:
    """Return a table of the main figures, without the columns that would tell nothing."""
    scores = [group.scores for group in groups]
    best = [figures.get("best_miou") for figures in scores]
    flatters = any(b and b != figures["miou"] for b, figures in zip(best, scores, strict=True))
    columns: dict[str, list[Any]] = {
        "runs": [group.title for group in groups],
        "with seeds": [",".join(map(str, group.seeds)) for group in groups],
        "mIoU": [figures["miou"] for figures in scores],
        "best mIoU": best if flatters else [],
        "mAcc": [figures.get("mean_class_accuracy") for figures in scores],
        "parameters": [g.parameters and f"{g.parameters:,}" for g in groups],
        "training time": [g.seconds and str(timedelta(0, round(g.seconds.mean))) for g in groups],
    }
    shown = {title: cells for title, cells in columns.items() if any(cells)}
    rows = [[cell or "-" for cell in row] for row in zip(*shown.values(), strict=True)]
    return f"{table(list(shown), rows)}\nmean +- std over the seeds.{ON_BEST if flatters else ''}"


def as_latex(groups: Sequence[Group]) -> str:
    """Return a table in percent, with a row for each group, and a column for each class."""

    def text(name: str) -> str:
        return " ".join(name.split()).translate(LATEX_ESCAPES)

    names = list(dict.fromkeys(chain(*(group.by_class for group in groups))))
    rows = [["Method", "mIoU", *(rf"\rotatebox{{90}}{{{text(name)}}}" for name in names)]]
    for group in groups:
        miou, ious = group.scores["miou"], group.by_class
        spread = "" if miou.std is None else rf" $\pm$ {100 * miou.std:.1f}"
        cells = [f"{100 * ious[name].mean:.1f}" if name in ious else "--" for name in names]
        rows.append([text(group.title), f"{100 * miou.mean:.1f}{spread}", *cells])
    header, *body = (" & ".join(row) + r" \\" for row in rows)
    lines = [
        r"% Needs \usepackage{booktabs,graphicx}",
        rf"\begin{{tabular}}{{lc{'r' * len(names)}}}",
    ]
    lines += [r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
    return "\n".join(lines) + "\n"


def as_json(groups: Sequence[Group]) -> str:
    """Return the text of a JSON file with every figure of each group."""
    entries = [
        {
            "name": group.name,
            "runs": [str(result.path) for result in group.results],
            "seeds": group.seeds,
            "epochs": [result.epoch for result in group.results],
            "finished": group.finished,
            "seen_data": group.seen_data,
            "differences": group.differences,
            "parameters": group.parameters,
            "train_seconds": asdict(group.seconds) if group.seconds else None,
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
            "runs": len(group.results),
            "seeds": " ".join(map(str, group.seeds)),
            "finished": group.finished,
            "seen_data": group.seen_data,
            **{key.lstrip("-"): value for key, value in group.differences.items()},
            "parameters": group.parameters,
        }
        figures = ({"train_seconds": group.seconds} if group.seconds else {}) | group.scores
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


def as_plot(groups: Sequence[Group], path: Path) -> bytes:
    from rangeseg.modules.drawing import charts  # which takes a second, with matplotlib and torch

    series = [charts.Series(g.name, _pairs(g.by_epoch), _pairs(g.by_class)) for g in groups]
    return charts.comparison(series, charts.plot_format(path, "--plot"))


def _pairs(spreads: Mapping[Key, Spread]) -> dict[Key, tuple[float, float]]:
    return {key: (spread.mean, spread.std or 0) for key, spread in spreads.items()}
