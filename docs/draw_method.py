"""Draws images/method.png from a run of the demo: `python -m docs.draw_method RUN`."""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from rangeseg.common.device import choose_compute
from rangeseg.config.sensor import BASIC_FEATURES
from rangeseg.dataset.layouts import find_scans
from rangeseg.dataset.reader import Reader
from rangeseg.modules.checkpoint.saved_model import open_checkpoint
from rangeseg.modules.drawing import views
from rangeseg.modules.inference.torch_labeller import TorchLabeller

REACH = 22  # metres


def draw(run: str) -> Figure:
    model = open_checkpoint(run)
    config = model.configured()
    loaded = TorchLabeller(model, config, choose_compute("fp32", "cpu"))
    cloud = Reader(config).cloud(find_scans(config.data, "valid")[0])
    result = loaded.pipeline(cloud)
    xyz, features = cloud.points[:3].numpy(), result.image.features.numpy()
    pixel_classes = result.probabilities.argmax(-1).numpy()

    figure = Figure((12, 3.3), dpi=90, layout="constrained")
    layout = [["points", "first", "labelled"], ["points", "second", "labelled"]]
    layout += [["points", "third", "labelled"], ["points", "classes", "labelled"]]
    axes = figure.subplot_mosaic(layout, width_ratios=[1, 1.75, 1])
    grey = np.full((xyz.shape[1], 3), 200, np.uint8)
    colours = loaded.classes.colours[result.classes.numpy()]
    own = config.sensor.features
    names = own[:3] if own != BASIC_FEATURES else ("range", "z", "intensity")
    images = [views.feature_view(features, name, config.sensor) for name in names]
    panels = {
        "points": ("1. A scan, seen from above", views.birds_eye(xyz, grey, REACH, 340)),
        "first": (f"2. Its range image: {names[0]},", images[0]),
        "second": (f"{names[1]},", images[1]),
        "third": (f"and {names[2]}", images[2]),
        "classes": (
            "3. The network's class for each pixel",
            views.class_view(pixel_classes, features, loaded.classes),
        ),
        "labelled": ("4. A class for each point", views.birds_eye(xyz, colours, REACH, 340)),
    }
    for name, (title, picture) in panels.items():
        axes[name].imshow(picture)
        axes[name].set_title(title, loc="left", fontsize=10, pad=2)
        axes[name].set_axis_off()
    return figure


if __name__ == "__main__":
    draw(sys.argv[1]).savefig(Path(__file__).parent / "images" / "method.png")
