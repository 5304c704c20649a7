"""The result for one scan, and the function from scans to results that every command runs."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from rangeseg.common.errors import UserError
from rangeseg.common.streams import in_threads
from rangeseg.config.load import Config
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.image.cloud import Cloud
from rangeseg.dataset.scan import Scan, ScanRef

# If the first so many scans all fail, the settings are at fault, and not the scans.
HOPELESS_SCANS = 100
# Where the scans that cannot be read are entered, with the causes. With None, the first one raises.
Failures = dict[ScanRef, str] | None
T = TypeVar("T")


class LabelledScan(NamedTuple):
    """A scan of N slots with a class for each. The confidence and all after it are optional."""

    ref: ScanRef
    scan: Scan
    cloud: Cloud
    classes: np.ndarray  # (N,)
    confidence: np.ndarray | None = None  # (N,), and 0 for a slot that has got no label
    probabilities: np.ndarray | None = None  # (N, C), and all 0 for such a slot
    checked: np.ndarray | None = None  # (N,): the ids that a person has given, and else -1
    instances: np.ndarray | None = None  # (N,): each point's object, if a file has given that

    def ids(self, classes: ClassMap) -> np.ndarray:
        """Return the ids (N,) to write. Those that a person has given stay exactly as they are."""
        ids = classes.ids[self.classes]
        kept = ids if self.checked is None else np.where(self.checked < 0, ids, self.checked)
        return kept.astype("<u4")


@dataclass(frozen=True)
class Predictor:
    """A function that labels scans, with all that a record or a score of its labels must say.

    The labels may come from a model alone, from fusing, from labelled frames or from files.
    """

    label: Callable[[Sequence[ScanRef], Failures], Iterator[LabelledScan]]
    config: Config
    source: str  # names the files from which its labels come
    name: str = ""  # says where and how it computes
    # Those on which the labels depend, apart from the weights and `config`.
    settings: dict[str, Any] = field(default_factory=dict)
    weights: str = ""  # the model's digest, if there is one
    trained_on: Sequence[str] = ()
    # The `provenance` keys of true labels, which a prediction could equal and must not discredit.
    true_keys: Collection[str] = ()


def read_ahead(
    read: Callable[[ScanRef], T], refs: Sequence[ScanRef], failures: Failures, ahead: int = 4
) -> Iterator[T]:
    """Yield `read` of each readable scan in order, while threads read `ahead` further scans."""

    def attempt(ref: ScanRef) -> T | UserError:
        try:
            return read(ref)
        except UserError as error:
            return error

    failed, threads = 0, max(2, ahead // 4)
    for position, result in enumerate(in_threads(attempt, refs, threads, ahead)):
        if not isinstance(result, UserError):
            yield result
            continue
        if failures is None or failed == position == HOPELESS_SCANS:
            raise result
        failures[refs[position]] = str(result)
        failed += 1
