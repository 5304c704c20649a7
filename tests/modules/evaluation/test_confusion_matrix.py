"""Scores against the benchmark's definitions, counted point by point."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rangeseg.dataset.classes import ClassMap
from rangeseg.modules.scores.confusion_matrix import ConfusionMatrix
from tests.helpers import kitti

CLASSES = {scoring: ClassMap(kitti(f"scoring={scoring}").data) for scoring in ("all", "seen")}


@given(st.integers(0, 1000), st.sampled_from(["all", "seen"]))
def test_iou_and_accuracy_follow_semantickittis_definitions(seed, scoring):
    rng = np.random.default_rng(seed)
    truth, predicted = rng.integers(0, 5, 200), rng.integers(0, 7, 200)
    scores = ConfusionMatrix.of(torch.tensor(predicted), torch.tensor(truth), CLASSES[scoring])

    # Points without a label do not count at all. Class 0 is the ignored one.
    truth, predicted = truth[truth > 0], predicted[truth > 0]
    unions = np.array([np.sum((truth == c) | (predicted == c)) for c in range(1, 20)])
    hits = np.array([np.sum((truth == c) & (predicted == c)) for c in range(1, 20)])
    ious = hits / (unions + 1e-15)
    assert scores.iou == pytest.approx(ious)
    assert scores.miou == pytest.approx(
        ious.mean() if scoring == "all" else ious[unions > 0].mean()
    )
    assert scores.miou_present == pytest.approx(ious[:4].mean())
    assert scores.accuracy == pytest.approx(hits.sum() / np.sum(predicted > 0))
    recalls = [np.mean(predicted[truth == c] == c) for c in np.unique(truth)]
    assert scores.mean_class_accuracy == pytest.approx(np.mean(recalls))
