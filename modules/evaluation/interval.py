"""How far a score on few scans can be trusted."""

import numpy as np

from rangeseg.modules.evaluation.confusion_matrix import ConfusionMatrix

# Neighbouring frames show the same things, so runs of them are left out, and not single scans.
MAX_RUNS = 10
# Student's t for 95%, by the number of runs.
T_FACTORS = dict(enumerate((12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262), 2))

Interval = tuple[float, float]


def run_of(index: int, scans: int) -> int:
    """The run that a split's scan belongs to."""
    return index * min(scans, MAX_RUNS) // scans


def interval(runs: list[ConfusionMatrix], averaged: np.ndarray) -> Interval | None:
    """Of the mean IoU over the classes `averaged` (S,), at 95%, by the jackknife."""
    runs = [run for run in runs if run.support.any()]
    if len(runs) < 2 or not averaged.any():
        return None
    total = sum(runs[1:], runs[0])
    scores = []
    for run in runs:
        rest = ConfusionMatrix(total.counts - run.counts, total.classes)
        # Of a class that only this run has, the others tell nothing.
        scores.append(np.where(rest.support > 0, rest.iou, total.iou)[averaged].mean())
    error = np.sqrt(len(runs) - 1) * np.std(scores)
    middle, reach = total.iou[averaged].mean(), T_FACTORS[len(runs)] * error
    return float(max(middle - reach, 0)), float(min(middle + reach, 1))
