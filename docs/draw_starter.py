"""Draws images/starter.png: `python -m docs.draw_starter`."""

from pathlib import Path

import numpy as np

from benchmarks.starter.scanning import simulate
from benchmarks.starter.sensors import KINDS
from benchmarks.starter.training import recipe
from docs.draw_cover import picture
from rangeseg import Segmenter
from rangeseg.dataset.classes import ClassMap

SEED = [100, 3]  # the scans of its training begin with the number of their kind

if __name__ == "__main__":
    xyz, classes = simulate(KINDS["64x2048"], SEED).xyz.T, ClassMap(recipe().data)
    found = classes.to_classes(Segmenter.load("starter")(xyz), "the scan")
    picture(xyz, np.full(len(xyz), 0.4), found, classes).savefig(
        Path(__file__).parent / "images" / "starter.png"
    )
