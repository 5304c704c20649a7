"""The confusion matrix, from which every IoU and accuracy in the project is computed."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Self

from rangeseg.common.text import table
from rangeseg.dataset.classes import ClassMap

# With fewer true points, a class's IoU is that of an object or two, and says little.
FEW_POINTS = 1000


def count_pairs(predicted: Tensor, truth: Tensor, classes: int) -> Tensor:
    """Count the pairs of true and predicted classes, as (C + 1, C + 1) with the truth by row."""
    return count_pairs_by_scan(predicted.flatten()[None], truth.flatten()[None], classes)[0]


def count_pairs_by_scan(predicted: Tensor, truth: Tensor, classes: int) -> Tensor:
    """Count each scan's pairs of classes (B, N) as (B, C + 1, C + 1), with no wait for a GPU."""
    size = classes + 1
    pairs = truth.long() * size + predicted
    counts = pairs.new_zeros(len(pairs), size * size).scatter_add_(1, pairs, torch.ones_like(pairs))
    return counts.view(-1, size, size)


@dataclass(frozen=True)
class ConfusionMatrix:
    """How often each true class was predicted as each class. Matrices can be added."""

    counts: np.ndarray  # int64 (C + 1, C + 1), truth by row; the last index is "no class"
    classes: ClassMap

    @classmethod
    def of(cls, predicted: Tensor, truth: Tensor, classes: ClassMap) -> Self:
        """Return the matrix of the predicted and the true classes (N,) of some points."""
        return cls.of_points(count_pairs(predicted, truth, classes.count).cpu().numpy(), classes)

    @classmethod
    def of_points(cls, counts: np.ndarray, classes: ClassMap) -> Self:
        """Return the matrix of `counts`, with each prediction as a benchmark's server gets it."""
        submitted = np.zeros_like(counts)
        np.add.at(submitted.T, classes.submitted, counts.T)
        return cls(submitted, classes)

    @classmethod
    def empty(cls, classes: ClassMap) -> Self:
        return cls(np.zeros((classes.count + 1,) * 2, np.int64), classes)

    def __add__(self, other: Self) -> Self:
        return type(self)(self.counts + other.counts, self.classes)

    @property
    def scored(self) -> np.ndarray:
        """The counts among the S classes that are not ignored, (S, S)."""
        return self.counts[np.ix_(self.classes.scored, self.classes.scored)]

    @property
    def support(self) -> np.ndarray:
        """The number of true points (S,) of each scored class, whatever they were predicted as."""
        return self.counts[self.classes.scored].sum(1)

    @property
    def few_points(self) -> np.ndarray:
        """The mask (S,) of the classes that are present, but too rare for a trustworthy IoU."""
        return (self.support > 0) & (self.support < FEW_POINTS)

    @property
    def union(self) -> np.ndarray:
        return self.support + self.scored.sum(0) - self.scored.diagonal()

    @property
    def iou(self) -> np.ndarray:
        return self.scored.diagonal() / np.maximum(self.union, 1)

    @property
    def averaged(self) -> np.ndarray:
        """The mask (S,) of the classes in the mIoU, by `scoring` and `scored_classes`."""
        if self.classes.scoring == "present":
            return self.present
        return ((self.union > 0) | (self.classes.scoring == "all")) & self.classes.in_miou

    @property
    def present(self) -> np.ndarray:
        """The mask (S,) of the classes that have true points, among the `scored_classes`."""
        return (self.support > 0) & self.classes.in_miou

    @property
    def miou(self) -> float:
        return _mean(self.iou[self.averaged])

    @property
    def miou_present(self) -> float:
        return _mean(self.iou[self.present])

    @property
    def accuracy(self) -> float:
        """SemanticKITTI's accuracy: the right share of the points predicted as a scored class."""
        return float(self.scored.trace() / max(self.scored.sum(), 1))

    @property
    def mean_class_accuracy(self) -> float:
        """The mAcc: the share of a class's points that are found, averaged over those present."""
        recall = self.scored.diagonal() / np.maximum(self.support, 1)
        return _mean(recall[self.present])

    @property
    def right_share(self) -> float:
        """The share of all scored points that were predicted rightly."""
        return float(self.scored.trace() / max(self.support.sum(), 1))

    @property
    def names(self) -> list[str]:
        return [self.classes.names[index] for index in self.classes.scored]

    def summary(self) -> dict[str, Any]:
        return {
            "miou": self.miou,
            "miou_present": self.miou_present,
            "accuracy": self.accuracy,
            "mean_class_accuracy": self.mean_class_accuracy,
            "iou": dict(zip(self.names, self.iou.tolist(), strict=True)),
            "points": dict(zip(self.names, self.support.tolist(), strict=True)),
        }

    def __str__(self) -> str:
        columns = zip(
            self.names, self.iou, self.support, self.averaged | (self.support > 0), strict=True
        )
        rows = [
            (name, f"{iou:.3f}" if counts else "-", f"{points:,}")
            for name, iou, points, counts in columns
        ]
        rows.append(("mIoU", f"{self.miou:.3f}", f"{self.support.sum():,}"))
        if self.averaged.sum() > self.present.sum():
            rows.append(
                (f"mIoU of the {self.present.sum()} present", f"{self.miou_present:.3f}", "")
            )
        header, *lines = table(("class", "IoU", "points"), rows).splitlines()
        for index in np.flatnonzero(self.few_points):
            lines[index] += "  (few points)"
        for index in np.flatnonzero(~self.classes.in_miou):
            lines[index] += "  (not in the mIoU)"
        return "\n".join([header, *lines])


def _mean(values: np.ndarray) -> float:
    return float(values.mean()) if len(values) else 0.0
