"""What a released version has stored must open in this one. Never regenerate these files."""

import shutil
from pathlib import Path

import numpy as np

from rangeseg import Segmenter, train
from tests.helpers import history, read_points

STORED = Path(__file__).parent / "stored"


def test_format_1_predicts_as_it_did_and_resumes_beside_its_scans(tmp_path):
    """A tiny run on three simulated scans, with the labels that it gave one of them."""
    folder = shutil.copytree(STORED / "format1", tmp_path / "moved")
    points = read_points(folder / "scans/sequences/01/velodyne/000000.bin")
    labels = Segmenter.load(folder / "run")(points)
    assert np.mean(labels == np.load(folder / "model-labelled.npy")) > 0.99
    assert train(resume=folder / "run", overrides=["train.max_epochs=31"]).finished
    assert [row["epoch"] for row in history(folder / "run")] == list(range(1, 32))
