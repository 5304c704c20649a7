"""Draws images/cover.png: `python -m docs.draw_cover`. It trains a model for that first."""

import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from rangeseg import Segmenter, train
from rangeseg.config.load import load_config
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.image.cloud import rotation
from rangeseg.dataset.simulate.streets import street_scan, write_streets

COLUMNS = 2048
STREET = 31  # the seed of the scan that is shown; the model has not seen it
CAMERA, TURN = np.array([-17.0, -3.0, 9.5]), (0, 27, 8)  # in metres, and roll, pitch and yaw
BACKGROUND = "#0d1117"


def draw(logs: Path) -> Figure:
    """Train `small` on simulated streets, and show one more street before and after labelling."""
    data = write_streets(logs / "scans", 40, 4, hard=True, columns=COLUMNS)
    settings = ["train.max_epochs=1", "train.epoch_steps=1500"]
    settings += [f"dataset.sensor.img_prop.width={COLUMNS}"]
    run = train("small", data, logs=logs, overrides=settings).folder
    scan, classes = (
        street_scan(STREET, hard=True, columns=COLUMNS),
        ClassMap(load_config(None, data).data),
    )
    ids = Segmenter.load(run)(np.column_stack([scan.xyz, scan.intensity]))
    return picture(scan.xyz, scan.intensity, classes.to_classes(ids, "the scan"), classes)


def picture(xyz: np.ndarray, intensity: np.ndarray, found: np.ndarray, classes: ClassMap) -> Figure:
    """Show the points (N, 3) in perspective: by their intensity, and by their classes `found`."""
    ahead, left, up = ((xyz - CAMERA) @ rotation(*TURN)).T
    order = np.argsort(-ahead)[: np.count_nonzero(ahead > 3)]
    figure = Figure((12, 4.1), dpi=100, facecolor=BACKGROUND)
    greys = (0.3 + intensity[:, None]).clip(0, 1).repeat(3, 1)
    panels = {"your scan": greys, "a class for each point": classes.colours[found] / 255}
    for place, (title, colours) in enumerate(panels.items()):
        axes = figure.add_axes((place / 2 + 0.003, 0.08, 0.494, 0.92))
        x, y = -left[order] / ahead[order], up[order] / ahead[order]
        axes.scatter(x, y, (22 / ahead[order]).clip(0.4, 2), colours[order], linewidths=0)
        axes.set(xlim=(-0.7, 0.7), ylim=(-0.43, 0.46))
        axes.set_axis_off()
        axes.text(0.02, 0.94, title, color="white", size=13, transform=axes.transAxes)
    legend = [
        Patch(color=classes.colours[c] / 255, label=classes.names[c]) for c in np.unique(found)
    ]
    style = {"frameon": False, "labelcolor": "white", "columnspacing": 1, "handlelength": 0.8}
    figure.legend(handles=legend, loc="lower center", ncols=len(legend), fontsize=9, **style)
    return figure


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        draw(Path(folder)).savefig(Path(__file__).parent / "images" / "cover.png")
