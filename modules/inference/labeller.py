"""The base class that labels scans with a checkpoint or an ONNX file, and warns of unlike data."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any

from rangeseg.config.load import Config
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.image.cloud import Cloud
from rangeseg.dataset.image.rows import ON_WRONG_RINGS
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import Scan, ScanRef
from rangeseg.dataset.sensor.drift import Finding, Profile, drift
from rangeseg.dataset.sensor.statistics import profile_of
from rangeseg.modules.checkpoint.saved_model import SavedModel
from rangeseg.modules.inference.pipeline import Extras, Outputs
from rangeseg.modules.inference.predictor import Failures, LabelledScan, Predictor, read_ahead

PROJECTION, NETWORK, BACK_PROJECTION = STAGES = ("projection", "network", "back-projection")
# For a stage's name, a context that is entered for as long as that stage runs.
Timer = Callable[[str], AbstractContextManager[object]]
ReadScan = tuple[ScanRef, Scan, Cloud]


class Labeller(ABC):
    """Labels scans, and warns once of each way in which they are unlike the training data.

    Threads may share it. As text, it says where and in which precision it computes.
    """

    precision: str
    batch_size = 1  # the number of scans that `predict_batch` should get at once

    def __init__(self, model: SavedModel, config: Config, warn: Callable[[str], None]) -> None:
        self.model, self.config, self.warn = model, config, warn
        self.classes = ClassMap(config.data)
        self._warned: set[str] = set()
        self._latest: Profile = {}
        self._drift_lock = threading.Lock()

    def label(self, scans: Iterable[ReadScan], extras: Extras = ()) -> Iterator[LabelledScan]:
        """Label scans that have been read, and warn if they are unlike the training data."""
        remaining = iter(scans)
        while batch := list(islice(remaining, self.batch_size)):
            for ref, _, cloud in batch:
                if notes := self._new_drift(cloud):
                    self.warn(f"{ref.source} is unlike the training data: {'; '.join(notes)}")
            predictions = self.predict_batch(batch, extras)
            for (ref, scan, cloud), outputs in zip(batch, predictions, strict=True):
                arrays = {name: tensor.numpy(force=True) for name, tensor in outputs.items()}
                yield LabelledScan(ref, scan, cloud, **arrays)

    def predictor(
        self, extras: Extras = (), reader: Reader | None = None, *, with_truth: bool = False
    ) -> Predictor:
        """Return the predictor that reads scans with `reader`, and labels each by itself.

        `with_truth` also reads each scan's true classes into its cloud.
        """
        self.prepare(extras)
        scan_and_cloud = (reader or Reader(self.config)).scan_and_cloud

        def read(ref: ScanRef) -> ReadScan:
            return ref, *scan_and_cloud(ref, labelled=with_truth)

        def label(refs: Sequence[ScanRef], failures: Failures) -> Iterator[LabelledScan]:
            return self.label(read_ahead(read, refs, failures, 2 * self.batch_size), extras)

        return Predictor(
            label,
            self.config,
            source=str(self.model.path),
            name=str(self),
            settings=self.settings(),
            weights=self.model.digest,
            trained_on=self.model.trained_on,
        )

    def prepare(self, extras: Extras = ()) -> None:  # noqa: B027
        """Get ready to give these `extras`, or raise a `UserError` if the model cannot."""

    @abstractmethod
    def predict(self, scan: Scan, cloud: Cloud, extras: Extras = ()) -> Outputs:
        """Return one scan's classes and `extras`, without comparing it with the training data."""

    def predict_batch(self, batch: Sequence[ReadScan], extras: Extras) -> list[Outputs]:
        """Return what `predict` gives for each of several scans."""
        return [self.predict(scan, cloud, extras) for _, scan, cloud in batch]

    def time_stages(self, scan: Scan, cloud: Cloud, timed: Timer) -> None:  # noqa: B027
        """Label one scan with each of the `STAGES` that it has inside `timed`."""

    def _new_drift(self, cloud: Cloud) -> list[str]:
        """Describe how this scan is unlike the training data, if some of that is new."""
        sensor = self.config.sensor
        image, learnt = sensor.img_prop, (self.model.config or self.config).sensor.img_prop
        pixel_ratio = image.width * image.height / (learnt.width * learnt.height)
        self._latest = profile = profile_of(cloud, sensor, self._latest)
        findings = drift(profile, self.model.profile, sensor, pixel_ratio)
        # A tilt or a rise explains why the rings do not fit, and its advice cures that too.
        if cloud.rows_were_wrong and sensor.rows == "ring" and not findings:
            findings = [Finding("rings", ON_WRONG_RINGS.format(sensor.ring_field))]
        with self._drift_lock:
            if all(finding.kind in self._warned for finding in findings):
                return []
            self._warned.update(finding.kind for finding in findings)
        return [finding.text for finding in findings]

    @property
    def misses_beams(self) -> bool:
        """Whether the latest scan has clearly more points above or below the image than usual."""
        return self._latest.get("outside", 0) > self.model.profile.get("outside", 0) + 0.02

    def settings(self) -> dict[str, Any]:
        """Return the settings on which a score depends, apart from the weights."""
        return {
            "width": self.config.sensor.img_prop.width,
            "precision": self.precision,
            "post_processing": str(self.config.arch.post),
        }
