"""Whatever labels many scans for a job: a model alone, fused over a drive, or labelled frames."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from typing_extensions import Self

from rangeseg.config.load import Config
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import Scan, ScanRef
from rangeseg.modules.inference.labeller import LabelledScan, Labeller

# Where the scans that cannot be read are entered, with the causes. With None, the first one raises.
Failures = dict[ScanRef, str] | None


class Finished(NamedTuple):
    """A scan with its classes (N,). It holds no tensor, which keeps a long job's memory flat."""

    ref: ScanRef
    scan: Scan
    classes: np.ndarray
    confidence: np.ndarray | None  # (N,), and 0 for a slot that has got no label
    probabilities: np.ndarray | None = None  # (N, C)

    @classmethod
    def of(cls, done: LabelledScan, *, confidence: bool, probabilities: bool = False) -> "Finished":
        labels = done.labels
        return cls(
            done.ref,
            done.scan,
            labels.classes.cpu().numpy(),
            labels.confidence().cpu().numpy() if confidence else None,
            labels.probabilities().cpu().numpy() if probabilities else None,
        )


@dataclass(frozen=True)
class Predictor:
    """A function that labels scans, with all that a record of its labels needs to know."""

    name: str  # says where and how it computes
    source: str  # names the files from which its labels come
    config: Config
    label: Callable[[Sequence[ScanRef], Failures], Iterator[Finished]]
    settings: dict[str, Any]  # on which the labels depend, apart from the weights and `config`
    weights: str = ""  # the model's digest, if there is one
    trained_on: Sequence[str] = ()
    # The `provenance` keys of true labels, which a prediction could equal and must not discredit.
    true_keys: Collection[str] = ()

    @classmethod
    def of(cls, labeller: Labeller, *, confidence: bool, probabilities: bool = False) -> Self:
        """Return the predictor that labels each scan alone."""
        if confidence:
            labeller.require_confidence()
        if probabilities:
            labeller.require_probabilities()
        reader, model = Reader(labeller.config), labeller.model

        def label(refs: Sequence[ScanRef], failures: Failures) -> Iterator[Finished]:
            for done in labeller.label_all(refs, reader, failures=failures):
                yield Finished.of(done, confidence=confidence, probabilities=probabilities)

        return cls(
            name=str(labeller),
            source=str(model.path),
            config=labeller.config,
            label=label,
            settings=labeller.settings(),
            weights=model.digest,
            trained_on=model.trained_on,
        )
