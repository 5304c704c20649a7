"""The base class that labels scans with a checkpoint or an ONNX file, and warns of unlike data."""

import math
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any, NamedTuple

from rangeseg.common.errors import UserError
from rangeseg.common.streams import in_threads
from rangeseg.config.load import Config
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.image.cloud import Cloud
from rangeseg.dataset.image.rows import ON_WRONG_RINGS
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import Scan, ScanRef
from rangeseg.dataset.sensor.drift import Finding, Profile, drift, profile_of
from rangeseg.modules.checkpoint.saved_model import SavedModel
from rangeseg.modules.inference.pipeline import PointLabels

# A finding that an odd place could explain is warned of only if half of the last 15 scans show it.
RECENT_SCANS = 15
# If so many scans fail before the first one is read, the settings are at fault.
HOPELESS_SCANS = 50
PROJECTION, NETWORK, BACK_PROJECTION = STAGES = ("projection", "network", "back-projection")
# For a stage's name, a context that is entered for as long as that stage runs.
Timer = Callable[[str], AbstractContextManager[object]]


class LabelledScan(NamedTuple):
    """A scan that has been read and labelled."""

    ref: ScanRef
    scan: Scan
    cloud: Cloud
    labels: PointLabels


def mean_confidence(labels: PointLabels) -> float:
    """Return the mean confidence of the points that are in the image, or 1 if there are none."""
    return float(labels.confidence()[labels.placed].mean()) if labels.placed.any() else 1.0


class Labeller(ABC):
    """Labels scans, and warns once of each way in which they are unlike the training data.

    Threads may share it. As text, it says where and in which precision it computes.
    """

    precision: str
    batch_size = 1  # the number of scans that `predict_batch` should get at once

    def __init__(self, model: SavedModel, config: Config, warn: Callable[[str], None]) -> None:
        self.model, self.config, self.warn = model, config, warn
        self.classes = ClassMap(config.data)
        self._recent: deque[set[str]] = deque(maxlen=RECENT_SCANS)
        self._warned: set[str] = set()
        self._latest: Profile = {}
        self._drift_lock = threading.Lock()
        self._has_read_a_scan = False

    def label(self, scan: Scan, cloud: Cloud, source: object) -> PointLabels:
        """Label one scan, whose cloud is `cloud`, and warn if it is unlike the training data."""
        self._warn_of_drift(cloud, source)
        return self.predict(scan, cloud)

    def label_all(
        self,
        refs: Iterable[ScanRef],
        reader: Reader,
        *,
        labelled: bool = False,
        failures: dict[ScanRef, str] | None = None,
    ) -> Iterator[LabelledScan]:
        """Read the scans ahead, with their true labels if `labelled`, and label them in batches.

        With `failures`, a scan that cannot be read is entered there, and the others go on.
        """

        def read(ref: ScanRef) -> tuple[ScanRef, Scan, Cloud] | None:
            try:
                result = ref, *reader.scan_and_cloud(ref, labelled=labelled)
            except UserError as error:
                if failures is None or (
                    len(failures) >= HOPELESS_SCANS and not self._has_read_a_scan
                ):
                    raise
                failures[ref] = str(error)
                return None
            self._has_read_a_scan = True
            return result

        size = self.batch_size
        ready = filter(None, in_threads(read, refs, threads=max(2, size // 2), ahead=2 * size))
        while batch := list(islice(ready, size)):
            own_refs, scans, clouds = zip(*batch, strict=True)
            for ref, cloud in zip(own_refs, clouds, strict=True):
                self._warn_of_drift(cloud, ref.source)
            yield from map(LabelledScan, own_refs, scans, clouds, self.predict_batch(scans, clouds))

    @abstractmethod
    def predict(self, scan: Scan, cloud: Cloud) -> PointLabels:
        """Label one scan without comparing it with the training data."""

    def predict_batch(
        self, scans: Sequence[Scan], clouds: Sequence[Cloud]
    ) -> Sequence[PointLabels]:
        """Label several scans without comparing them with the training data."""
        return list(map(self.predict, scans, clouds))

    def time_stages(self, scan: Scan, cloud: Cloud, timed: Timer) -> None:  # noqa: B027
        """Label one scan with each of the `STAGES` that it has inside `timed`."""

    def _warn_of_drift(self, cloud: Cloud, source: object) -> None:
        if notes := self._new_drift(cloud):
            self.warn(f"{source} is unlike the training data: {'; '.join(notes)}")

    def require_confidence(self) -> None:  # noqa: B027
        """Raise a `UserError` if the model cannot give each point's confidence."""

    def require_probabilities(self) -> None:  # noqa: B027
        """Raise a `UserError` if the model cannot give the probabilities of all classes."""

    def _new_drift(self, cloud: Cloud) -> list[str]:
        """Describe how this scan is unlike the training data, if some of that is new."""
        sensor = self.config.sensor
        # Against the view that the model has learnt, which no override changes.
        learnt = (self.model.config or self.config).sensor
        view = {"fov_up": learnt.fov_up, "fov_down": learnt.fov_down}
        profile = profile_of(cloud, sensor.model_copy(update=view), self._latest)
        self._latest = profile
        findings = drift(profile, self.model.profile, sensor)
        # A tilt or a rise explains why the rings do not fit, and its advice cures that too.
        if cloud.rows_were_wrong and sensor.rows == "ring" and not findings:
            findings = [Finding("rings", ON_WRONG_RINGS.format(sensor.ring_field), math.inf)]
        with self._drift_lock:
            if profile:
                self._recent.append({finding.kind for finding in findings})
            due = [finding for finding in findings if finding.certain or self._is_usual(finding)]
            if all(finding.kind in self._warned for finding in due):
                return []
            self._warned.update(finding.kind for finding in findings)
        return [finding.text for finding in findings]

    def _is_usual(self, finding: Finding) -> bool:
        return 2 * sum(finding.kind in kinds for kinds in self._recent) >= RECENT_SCANS

    def settings(self) -> dict[str, Any]:
        """Return the settings on which a score depends, apart from the weights."""
        return {
            "width": self.config.sensor.img_prop.width,
            "precision": self.precision,
            "post_processing": str(self.config.arch.post),
        }
