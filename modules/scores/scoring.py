"""Comparing labels with the truth: in all, by distance, and with a confidence interval."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import compress, pairwise
from typing import Any

import numpy as np
import scipy
import torch

from rangeseg.common.distributed.ranks import Ranks
from rangeseg.common.errors import UserError
from rangeseg.common.streams import progress
from rangeseg.common.text import counted, table
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.image.cloud import norm
from rangeseg.dataset.scan import ScanRef
from rangeseg.dataset.truth import ON_BACKGROUND
from rangeseg.modules.inference.predictor import Predictor
from rangeseg.modules.scores.class_matching import LeftOut
from rangeseg.modules.scores.confusion_matrix import ConfusionMatrix
from rangeseg.modules.scores.panoptic import Panoptic, have_instances, matches

# Neighbouring frames show the same things, so blocks of them are left out, and not single scans.
MAX_BLOCKS = 10

Interval = tuple[float, float]


def block_of(index: int, scans: int) -> int:
    """Return the block of neighbouring scans to which scan `index` of `scans` belongs."""
    return index * min(scans, MAX_BLOCKS) // scans


def interval(blocks: list[ConfusionMatrix], averaged: np.ndarray) -> Interval | None:
    """Return the jackknife's 95% interval of the mean IoU over the classes `averaged` (S,)."""
    blocks = [block for block in blocks if block.support.any()]
    if len(blocks) < 2 or not averaged.any():
        return None
    total = sum(blocks[1:], blocks[0])
    scores = []
    for block in blocks:
        rest = ConfusionMatrix(total.counts - block.counts, total.classes)
        # Of a class that only this block has, the others tell nothing.
        scores.append(np.where(rest.support > 0, rest.iou, total.iou)[averaged].mean())
    error = np.sqrt(len(blocks) - 1) * np.std(scores)
    middle = total.iou[averaged].mean()
    margin = scipy.special.stdtrit(len(blocks) - 1, 0.975) * error
    return float(max(middle - margin, 0)), float(min(middle + margin, 1))


# In metres. Up to the last edge, these are the bands of semantic-kitti-api.
EDGES = (10, 20, 30, 40, 50)
BANDS = [*(f"{near}-{far} m" for near, far in pairwise((0, *EDGES))), f"over {EDGES[-1]} m"]
WORST = 6


@dataclass(frozen=True)
class Facts:
    """What was scored, and how. The last four may be unknown for a folder of predictions."""

    source: str
    data: str
    split: str
    scans: int
    scans_digest: str
    seen_data: bool
    width: int | None = None
    precision: str | None = None
    post_processing: str | None = None
    run: dict[str, Any] | None = None  # the seed and the settings, by which `compare` groups


@dataclass(frozen=True)
class Evaluation:
    """The scores of one source on one split."""

    by_distance: dict[str, ConfusionMatrix]
    worst: list[tuple[float, ScanRef]]  # by the share of wrong points
    facts: Facts
    blocks: list[ConfusionMatrix]  # of neighbouring scans
    left_out: LeftOut
    returns: int
    predictor: Predictor  # by which a report labels the worst scans again
    panoptic: Panoptic | None  # if the labels number their objects

    @property
    def total(self) -> ConfusionMatrix:
        first, *rest = self.by_distance.values()
        return sum(rest, first)

    @property
    def unlabelled(self) -> float:
        """The share of the returns that have no label, or an ignored one."""
        return max(0, 1 - float(self.total.support.sum()) / max(self.returns, 1))

    def accuracy(self, scores: ConfusionMatrix) -> float:
        """Return the accuracy, counting a predicted class that the data lacks as wrong."""
        return scores.right_share if self.left_out.only_in_model else scores.accuracy

    def intervals(self) -> dict[str, Interval | None]:
        return {
            "miou_interval": interval(self.blocks, self.total.averaged),
            "miou_present_interval": interval(self.blocks, self.total.support > 0),
        }

    def notes(self) -> list[str]:
        """Return sentences on how to read the score, such as its confidence interval."""
        mean_accuracy = f"Mean class accuracy (mAcc): {self.total.mean_class_accuracy:.4f}."
        unlabelled = f"{self.unlabelled:.1%} of the points have no label, and are not scored."
        notes = [f"{mean_accuracy} {unlabelled}", *self.left_out.notes()]
        of_all, of_present = self.intervals().values()
        if not (of_all and of_present):
            return [*notes, "One scan gives no interval: the next may score very differently."]
        text = "95% interval of the mIoU: {:.3f} to {:.3f}".format(*of_all)
        if of_present != of_all:
            text += ", and of the classes present {:.3f} to {:.3f}".format(*of_present)
        return [*notes, f"{text}. It holds for more scans like these, and not for other places."]

    def summary(self) -> dict[str, Any]:
        """Return the content of `evaluate --json`."""

        def figures(scores: ConfusionMatrix) -> dict[str, Any]:
            return scores.summary() | {"accuracy": self.accuracy(scores)}

        return {
            **figures(self.total),
            **{key: list(ends) if ends else None for key, ends in self.intervals().items()},
            "few_points": list(compress(self.total.names, self.total.few_points)),
            "unlabelled": self.unlabelled,
            "panoptic": self.panoptic and self.panoptic.summary(),
            "left_out": asdict(self.left_out),
            **asdict(self.facts),
            "by_distance": {band: figures(scores) for band, scores in self.by_distance.items()},
            "confusion": {"classes": self.total.names, "counts": self.total.scored.tolist()},
            "worst_scans": {ref.id: share for share, ref in self.worst},
        }

    def headline(self) -> str:
        """Return one line with the mIoU, the accuracy, and how they were measured."""
        facts, total = self.facts, self.total
        how = "width, precision and post-processing unknown"
        if facts.width:
            how = f"width {facts.width}, {facts.precision}, {facts.post_processing}"
        seen = ", SEEN DATA" if facts.seen_data else ""
        return (
            f"mIoU {total.miou:.4f}, accuracy {self.accuracy(total):.4f} on "
            f"{counted(facts.scans, 'scan')} ({facts.data}, {facts.split}){seen}; {how}"
        )

    def __str__(self) -> str:
        rows = [
            (
                band,
                f"{scores.miou:.3f}",
                f"{scores.miou_present:.3f}",
                f"{self.accuracy(scores):.3f}",
                f"{scores.support.sum():,}",
            )
            for band, scores in self.by_distance.items()
            if scores.support.any()
        ]
        bands = table(("distance", "mIoU", "mIoU of present", "accuracy", "points"), rows)
        objects = [str(self.panoptic), ""] if self.panoptic else []
        return "\n".join([str(self.total), "", bands, "", *objects, *self.notes(), self.headline()])


def score(
    predictor: Predictor, refs: Sequence[ScanRef], facts: Facts, left_out: LeftOut, ranks: Ranks
) -> Evaluation:
    """Score the predictor, whose results must have the true classes in their clouds.

    Of several ranks, only rank 0 gets scores.
    """
    classes = ClassMap(predictor.config.data)
    if len(classes.scored) < 2 and not left_out.only_in_model:
        raise UserError(
            f"with only one class that is not ignored, every score is 1. {ON_BACKGROUND}"
        )
    totals = [ConfusionMatrix.empty(classes) for _ in BANDS]
    blocks = [ConfusionMatrix.empty(classes) for _ in range(MAX_BLOCKS)]
    worst: list[tuple[float, int]] = []
    has_objects, all_objects = have_instances(refs, predictor.config), np.zeros((classes.count, 4))

    def by_band(
        share: Sequence[ScanRef],
    ) -> Iterator[tuple[list[ConfusionMatrix], int, np.ndarray]]:
        for result in predictor.label(share, None):
            cloud, predicted = result.cloud, torch.from_numpy(result.classes)
            band = torch.bucketize(norm(cloud.points), torch.tensor(EDGES), right=True)
            masks = (band == i for i in range(len(BANDS)))
            bands = [ConfusionMatrix.of(predicted[m], cloud.truth[m], classes) for m in masks]
            objects = matches(result, classes, predictor.config.sensor) if has_objects else 0
            yield bands, int(np.asarray(cloud.returned).sum()), np.asarray(objects)

    results, all_returns = progress(ranks.share_out(by_band, refs), len(refs), "scoring"), 0
    for index, (bands, returns, objects) in enumerate(results):
        all_returns, all_objects = all_returns + returns, all_objects + objects
        totals = [total + band for total, band in zip(totals, bands, strict=True)]
        whole = sum(bands[1:], bands[0])
        blocks[block_of(index, len(refs))] += whole
        wrong = (whole.support.sum() - whole.scored.trace()) / max(whole.support.sum(), 1)
        worst = heapq.nlargest(WORST, [*worst, (float(wrong), index)])
    by_distance = dict(zip(BANDS, totals, strict=True))
    worst_refs = [(share, refs[i]) for share, i in worst]
    panoptic = Panoptic(all_objects, classes) if has_objects else None
    return Evaluation(
        by_distance, worst_refs, facts, blocks, left_out, all_returns, predictor, panoptic
    )
