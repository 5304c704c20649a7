"""Scores. Every IoU in the project comes from a `ConfusionMatrix`."""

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
    """Return counts (C + 1, C + 1) of two tensors of one size, truth by row."""
    return count_pairs_by_scan(predicted.flatten()[None], truth.flatten()[None], classes)[0]


def count_pairs_by_scan(predicted: Tensor, truth: Tensor, classes: int) -> Tensor:
    """Return counts (B, C + 1, C + 1) of classes (B, N). `bincount` would wait for a GPU."""
    size = classes + 1
    pairs = truth.long() * size + predicted
    counts = pairs.new_zeros(len(pairs), size * size).scatter_add_(1, pairs, torch.ones_like(pairs))
    return counts.view(-1, size, size)


@dataclass(frozen=True)
class ConfusionMatrix:
    """How often each true class got each answer. Those of several scans can be added."""

    counts: np.ndarray  # int64 (C + 1, C + 1), truth by row; the last index is "no class"
    classes: ClassMap

    @classmethod
    def of(cls, predicted: Tensor, truth: Tensor, classes: ClassMap) -> Self:
        """Of points (N,)."""
        return cls.of_points(count_pairs(predicted, truth, classes.count).cpu().numpy(), classes)

    @classmethod
    def of_points(cls, counts: np.ndarray, classes: ClassMap) -> Self:
        """With each answer counted as the class that a submission would give in its place."""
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
        """True points (S,). Those predicted as an ignored class count, as false negatives."""
        return self.counts[self.classes.scored].sum(1)

    @property
    def few_points(self) -> np.ndarray:
        """(S,): the classes that are present, but too rare for their IoU to be trusted."""
        return (self.support > 0) & (self.support < FEW_POINTS)

    @property
    def union(self) -> np.ndarray:
        return self.support + self.scored.sum(0) - self.scored.diagonal()

    @property
    def iou(self) -> np.ndarray:
        return self.scored.diagonal() / np.maximum(self.union, 1)

    @property
    def averaged(self) -> np.ndarray:
        """(S,): the classes of the mean, which the data file's `scoring` chooses."""
        if self.classes.scoring == "present":
            return self.support > 0
        return (self.union > 0) | (self.classes.scoring == "all")

    @property
    def miou(self) -> float:
        return _mean(self.iou[self.averaged])

    @property
    def miou_present(self) -> float:
        return _mean(self.iou[self.support > 0])

    @property
    def accuracy(self) -> float:
        """As SemanticKITTI has it: among the points predicted as a scored class."""
        return float(self.scored.trace() / max(self.scored.sum(), 1))

    @property
    def right_share(self) -> float:
        """Among all scored points."""
        return float(self.scored.trace() / max(self.support.sum(), 1))

    @property
    def names(self) -> list[str]:
        return [self.classes.names[index] for index in self.classes.scored]

    def summary(self) -> dict[str, Any]:
        return {
            "miou": self.miou,
            "miou_present": self.miou_present,
            "accuracy": self.accuracy,
            "iou": dict(zip(self.names, self.iou.tolist(), strict=True)),
            "points": dict(zip(self.names, self.support.tolist(), strict=True)),
        }

    def __str__(self) -> str:
        columns = zip(self.names, self.iou, self.support, self.averaged, strict=True)
        rows = [
            (name, f"{iou:.3f}" if counts else "-", f"{points:,}")
            for name, iou, points, counts in columns
        ]
        rows.append(("mIoU", f"{self.miou:.3f}", f"{self.support.sum():,}"))
        if self.averaged.sum() > (self.support > 0).sum():
            rows.append(
                (f"mIoU of the {(self.support > 0).sum()} present", f"{self.miou_present:.3f}", "")
            )
        header, *lines = table(("class", "IoU", "points"), rows).splitlines()
        for index in np.flatnonzero(self.few_points):
            lines[index] += "  (few points)"
        return "\n".join([header, *lines])


def _mean(values: np.ndarray) -> float:
    return float(values.mean()) if len(values) else 0.0
