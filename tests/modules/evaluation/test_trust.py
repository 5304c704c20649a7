"""Scores across sets of classes, and how far a score can be trusted."""

import numpy as np
import pytest

from rangeseg import Segmenter, UserError, evaluate
from rangeseg.modules.scores.confusion_matrix import ConfusionMatrix
from rangeseg.modules.scores.scoring import interval
from tests.helpers import kitti_classes, read_points

OTHER_CLASSES = """
split: {valid: [1]}
classes:
- {name: Ground, ids: [40]}
- {name: thing, ids: [30, 80]}
- {name: building, ids: [50, 70]}
- {name: car, ids: [10]}
"""


def test_classes_are_matched_by_name(trained, streets, tmp_path):
    (tmp_path / "data.yaml").write_text(OTHER_CLASSES)
    scores = evaluate(trained, data=tmp_path / "data.yaml")
    assert scores["left_out"] == {
        "only_in_data": ["thing"],
        "only_in_model": ["tree", "pole", "person"],
    }
    assert "no such class: thing." in str(scores)

    segmenter, folder = Segmenter.load(trained), streets.parent / "sequences/01"
    predicted = np.hstack([segmenter(read_points(p)) for p in sorted(folder.glob("velodyne/*"))])
    truth = np.hstack([np.fromfile(path, "<u4") for path in sorted(folder.glob("labels/*"))])
    truth[truth == 70] = 50
    scored = ~np.isin(truth, [30, 80])
    predicted, truth = predicted[scored], truth[scored]
    ious = {
        name: ((predicted == i) & (truth == i)).sum() / ((predicted == i) | (truth == i)).sum()
        for name, i in {"Ground": 40, "building": 50, "car": 10}.items()
    }
    assert scores["iou"] == pytest.approx(ious)
    assert scores["miou"] == pytest.approx(np.mean(list(ious.values())))
    assert scores["accuracy"] == pytest.approx((predicted == truth).mean())


def test_no_name_in_common(trained, tmp_path):
    (tmp_path / "data.yaml").write_text("split: {valid: [1]}\nclasses: {a: 1, b: 2}")
    with pytest.raises(UserError, match="none is named like"):
        evaluate(trained, data=tmp_path / "data.yaml")


def test_the_interval_holds_the_true_score_about_as_often_as_it_says():
    classes, rng = kitti_classes(), np.random.default_rng(0)

    def scan():
        """Three classes, with a share of errors that differs from scan to scan."""
        counts = np.zeros((classes.count + 1, classes.count + 1), np.int64)
        for truth in (1, 2, 3):
            points, wrong = rng.integers(500, 2000), rng.beta(2, 6)
            counts[truth, [truth, truth % 3 + 1]] = points * (1 - wrong), points * wrong
        return ConfusionMatrix(counts, classes)

    everything = sum((scan() for _ in range(5000)), scan())
    ends = np.array(
        [interval([scan() for _ in range(6)], everything.support > 0) for _ in range(400)]
    )
    inside = (ends[:, 0] <= everything.miou_present) & (everything.miou_present <= ends[:, 1])
    assert 0.91 < inside.mean() < 0.98


def test_few_points_and_one_scan(trained, own_streets):
    scores = evaluate(trained, data=own_streets)
    low, high = scores["miou_interval"]
    assert low < scores["miou"] < high and f"{low:.3f} to {high:.3f}" in str(scores)

    for path in sorted(own_streets.parent.glob("sequences/01/*/*")):
        if int(path.stem):
            path.unlink()
    scores = evaluate(trained, data=own_streets)
    assert scores["miou_interval"] is None and "One scan gives no interval" in str(scores)
    rare = [name for name, count in scores["points"].items() if 0 < count < 1000]
    marked = [line.split()[0] for line in str(scores).splitlines() if "(few points)" in line]
    assert scores["few_points"] == marked == rare and 0 < len(rare) < 6
