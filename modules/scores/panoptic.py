"""Objects found, missed and invented, and the panoptic quality (Kirillov et al. 2019).

As in SemanticKITTI's benchmark, a segment is the points that have one value in a label file. So a
class without objects is one segment in each scan.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rangeseg.common.streams import spread
from rangeseg.common.text import table
from rangeseg.config.load import Config
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.formats.labels import read_instances
from rangeseg.dataset.scan import ScanRef
from rangeseg.modules.inference.planning import instances_of
from rangeseg.modules.inference.predictor import LabelledScan

# A segment without a match counts only from so many points on.
MIN_POINTS = 50
PROBED_SCANS = 16


def _true_segments(ref: ScanRef) -> np.ndarray | None:
    paths = [] if ref.is_edited() else ref.label_paths()
    return read_instances(paths[0], paths[0].stat().st_size // 4) if paths else None


def have_instances(refs: Sequence[ScanRef], config: Config) -> bool:
    """Tell whether these scans' label files number their objects."""
    probes = spread(list(refs), PROBED_SCANS) if config.data.label_type == "uint32" else []
    return any(_true_segments(ref) is not None for ref in probes)


def _totals(keys: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the distinct `keys`, each entry's place among them, and the sums of their `counts`."""
    distinct, places = np.unique(keys, return_inverse=True)
    return distinct, places, np.bincount(places, counts)


def matches(result: LabelledScan, classes: ClassMap, sensor: Sensor) -> np.ndarray:
    """Count by class (C, 4) the segments found, missed and invented, and sum the matches' IoU."""
    truth, true_values = result.cloud.truth.numpy(), _true_segments(result.ref)
    true_values = truth if true_values is None else true_values
    values = instances_of(result, classes, sensor) if result.instances is None else result.instances
    scored = np.flatnonzero(np.append(~classes.ignored, False).take(truth))

    # A key holds both a point's class and its segment.
    true_keys, keys = (
        of.take(scored).astype(np.int64) << 32 | within.take(scored)
        for of, within in ((truth, true_values), (result.classes, values))
    )
    # Neighbours mostly have the same keys, and each such run of points is sorted as one.
    starts = np.flatnonzero(np.diff(true_keys, prepend=-1) | np.diff(keys, prepend=-1))
    lengths = np.diff(starts, append=len(keys))
    true, true_of, true_sizes = _totals(true_keys[starts], lengths)
    given, given_of, sizes = _totals(keys[starts], lengths)
    pairs, _, shared = _totals(true_of * len(given) + given_of, lengths)
    a, b = np.divmod(pairs, len(given) or 1)
    iou = shared / (true_sizes[a] + sizes[b] - shared)
    is_match = (iou > 0.5) & (true[a] >> 32 == given[b] >> 32)
    true_sizes[a[is_match]] = sizes[b[is_match]] = 0
    columns = [
        (true[a], is_match),
        (true, true_sizes >= MIN_POINTS),
        (given, sizes >= MIN_POINTS),
        (true[a], iou * is_match),
    ]
    counts = [np.bincount(of >> 32, weights, classes.count + 1) for of, weights in columns]
    return np.transpose(counts)[:-1]


@dataclass(frozen=True)
class Panoptic:
    """The sum of all scans' `matches`."""

    counts: np.ndarray  # (C, 4)
    classes: ClassMap

    @property
    def quality(self) -> np.ndarray:
        found, missed, invented, iou = self.counts.T
        return iou / np.maximum(found + (missed + invented) / 2, 1e-9)

    def summary(self) -> dict[str, Any]:
        classes, is_present = self.classes, self.counts[:, :2].sum(1) > 0
        # As for the mIoU, a benchmark counts an absent class as 0.
        averaged = [c for c in classes.scored if classes.scoring == "all" or is_present[c]]
        objects = {
            classes.names[c]: {"found": found, "missed": missed, "invented": invented}
            for c, (found, missed, invented, _) in enumerate(self.counts.astype(int).tolist())
            if c in classes.sizes and found + missed + invented
        }
        by_class = {classes.names[c]: float(self.quality[c]) for c in classes.scored}
        return {
            "pq": float(self.quality[averaged].mean()),
            "by_class": by_class,
            "objects": objects,
        }

    def __str__(self) -> str:
        summary = self.summary()
        rows = [
            (name, *(f"{count:,}" for count in counts.values()), f"{summary['by_class'][name]:.3f}")
            for name, counts in summary["objects"].items()
        ]
        text = table(("objects", "found", "missed", "invented", "PQ"), rows)
        return f"{text}\nPanoptic quality (PQ) over all classes: {summary['pq']:.4f}."
