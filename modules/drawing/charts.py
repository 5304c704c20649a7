"""Plots, mostly as RGB arrays (H, W, 3). Class names are never read as formulas."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rangeseg.common.errors import UserError
from rangeseg.dataset.classes import ClassMap
from rangeseg.modules.drawing.views import drawable, drawn_names

PLOT_FORMATS = ("png", "pdf", "svg", "jpg", "jpeg", "tif", "tiff", "webp", "eps")


def plot_format(path: Path, flag: str) -> str:
    kind = path.suffix.lower().removeprefix(".") or "png"
    if kind not in PLOT_FORMATS:
        raise UserError(f"{flag} {path}: the plot's formats are {', '.join(PLOT_FORMATS)}.")
    return kind


def _file_content(figure: Figure, kind: str) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=kind)
    return buffer.getvalue()


def _render(figure: Figure) -> np.ndarray:
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3].copy()


def curves(rows: Sequence[Mapping[str, Any]]) -> np.ndarray:
    """Plot the loss, the mIoU and the accuracy in the lines of metrics.jsonl over the epochs."""
    figure = Figure((11, 3.4))
    figure.subplots_adjust(0.05, 0.15, 0.99, 0.9)
    seen = any(row.get("valid_seen_data") for row in rows)
    legend = {"train": "training", "valid": "validation (seen data)" if seen else "validation"}
    titles = {"loss": "loss", "iou": "mIoU", "acc": "accuracy"}
    for axes, (key, title) in zip(figure.subplots(1, 3), titles.items(), strict=True):
        for split, label in legend.items():
            known = [row for row in rows if row[f"{split}_{key}"] is not None]
            axes.plot(
                [r["epoch"] for r in known], [r[f"{split}_{key}"] for r in known], ".-", label=label
            )
        axes.set(title=title, xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
    axes.legend()
    return _render(figure)


def confusion(counts: np.ndarray, support: np.ndarray, classes: ClassMap) -> np.ndarray:
    """Draw the scored classes' confusion matrix (S, S), each row as shares of its support (S,)."""
    side = min(14, 3.5 + 0.22 * len(counts))
    figure = Figure((side, side), layout="tight")
    axes = figure.subplots()
    axes.imshow(counts / np.maximum(support, 1)[:, None], cmap="Blues", vmin=0, vmax=1)
    names = np.take(drawn_names(classes), classes.scored)
    places = range(len(names))
    axes.set_xticks(places, names, rotation=90, parse_math=False)
    axes.set_yticks(places, names, parse_math=False)
    axes.set(xlabel="prediction", ylabel="truth", title="share of each true class")
    return _render(figure)


def class_shares(names: Sequence[str], shares: Mapping[str, np.ndarray], kind: str) -> bytes:
    """Plot the classes' shares as bars, and return the bytes of a file of the format `kind`."""
    figure = Figure((max(7, min(30, 0.5 * len(names))), 4.5), layout="tight")
    axes = figure.subplots()
    width = 0.8 / len(shares)
    for i, (label, values) in enumerate(shares.items()):
        axes.bar(
            np.arange(len(names)) - 0.4 + (i + 0.5) * width, values, width, label=label, log=True
        )
    axes.set_xticks(range(len(names)), names, rotation=60, ha="right", parse_math=False)
    axes.set_ylabel("share of points")
    axes.legend()
    return _file_content(figure, kind)


class Series(NamedTuple):
    """The figures of one group of runs for `comparison`. Each is a mean and its spread."""

    name: str
    by_epoch: Mapping[int, tuple[float, float]]
    by_class: Mapping[str, tuple[float, float]]


def comparison(groups: Sequence[Series], kind: str) -> bytes:
    """Plot the groups' mIoU over the epochs and their last IoUs, as a file of the format `kind`."""
    names = list(dict.fromkeys(name for group in groups for name in group.by_class))
    panels = 1 + any(group.by_epoch for group in groups)  # an evaluation has no epochs
    figure = Figure((max(8, min(30, 0.5 * len(names))), 4 * panels), layout="tight")
    axes = figure.subplots(panels, squeeze=False)[:, 0]
    over_time, by_class = axes[0], axes[-1]
    width = 0.8 / len(groups)
    bars = []
    for i, group in enumerate(groups):
        if epochs := list(group.by_epoch):
            mean, spread = np.transpose(list(group.by_epoch.values()))
            over_time.plot(epochs, mean, ".-", color=f"C{i}")
            over_time.fill_between(epochs, mean - spread, mean + spread, color=f"C{i}", alpha=0.2)
        places = [names.index(name) - 0.4 + (i + 0.5) * width for name in group.by_class]
        mean, spread = np.transpose(list(group.by_class.values()))
        bars.append(by_class.bar(places, mean, width, yerr=spread, color=f"C{i}"))
    if panels > 1:
        over_time.set(xlabel="epoch", ylabel="validation mIoU")
        over_time.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        over_time.grid(alpha=0.3)
    axes[0].set_title("mean and standard deviation over the seeds")
    # Named afterwards, since matplotlib would drop a name that begins with an underscore.
    legend = axes[0].legend(bars, ["run"] * len(bars))
    for text, group in zip(legend.get_texts(), groups, strict=True):
        text.set(text=drawable(group.name), parse_math=False)
    labels = [drawable(name) for name in names]
    by_class.set_xticks(range(len(names)), labels, rotation=60, ha="right", parse_math=False)
    by_class.set_ylabel("IoU")
    return _file_content(figure, kind)
