"""Draws images/starter.png: `python -m docs.draw_starter`."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.starter.scanning import simulate
from benchmarks.starter.sensors import KINDS
from benchmarks.starter.training import recipe
from rangeseg import Segmenter
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.image.cloud import rotation

SEED = [100, 3]  # the scans of its training begin with the number of their kind

CAMERA, TURN = np.array([-17.0, -3.0, 9.5]), (0, 27, 8)  # in metres, and roll, pitch and yaw
BACKGROUND = "#0d1117"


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
    xyz, classes = simulate(KINDS["64x2048"], SEED).xyz.T, ClassMap(recipe().data)
    found = classes.to_classes(Segmenter.load("starter")(xyz), "the scan")
    picture(xyz, np.full(len(xyz), 0.4), found, classes).savefig(
        Path(__file__).parent / "images" / "starter.png"
    )
