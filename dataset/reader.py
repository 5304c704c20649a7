"""Reading the scans of a configured data set."""

import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from rangeseg.common.errors import UserError, refuse
from rangeseg.common.streams import in_batches, in_threads, progress, spread
from rangeseg.config.data import NO_LABEL
from rangeseg.config.load import Config
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.formats.file_scan import FileScan
from rangeseg.dataset.image.cloud import Cloud, to_cloud
from rangeseg.dataset.image.features import file_fields
from rangeseg.dataset.scan import Scan, ScanRef

PROBED_SCANS = 8
# With these keys, a reader asks nothing of the scans but their points' places.
ONLY_XYZ = {
    "dataset.sensor.intensity_field": "none",
    "dataset.sensor.rows": "angle",
    "dataset.sensor.features": ["range"],
    "dataset.sensor.img_means": [0],
    "dataset.sensor.img_stds": [1],
}
ON_MISSING_LABELS = (
    "If the labels lie in another tree, set label_root=DIR. To pass over the scans that have none, "
    "set skip_unlabelled=true."
)


class Reader:
    """Reads scans by the configuration's sensor keys, and turns their ids into classes."""

    def __init__(self, config: Config, *, confirms_all: bool = False) -> None:
        self.confirms_all = confirms_all  # whether to guess the format of every file, for `check`
        self._confirmed: set[str] = set()
        self.sensor, self.data = config.sensor, config.data
        self.label_field = config.data.label_field
        self.classes = ClassMap(config.data)
        # New scans are often saved like the labelled ones, but for that column.
        others = [c for c in self.sensor.columns if c.lower() != (self.label_field or "").lower()]
        self._without_label_column = None
        if others != self.sensor.columns:
            self._without_label_column = self.sensor.model_copy(update={"columns": others})
        if self.label_field and self.label_field.lower() in file_fields(self.sensor):
            raise UserError(
                f"dataset.sensor.features names '{self.label_field}', which is the label_field, "
                "so the network would be shown its answers. Leave it out."
            )

    def scan(self, ref: ScanRef, *, labelled: bool = False) -> Scan:
        """Read a scan. The first one of each folder is also checked against the stated format."""
        errors = []
        for sensor in filter(None, (self.sensor, self._without_label_column)):
            try:
                self._confirm(ref, sensor)
                return ref.read(sensor, labelled=labelled, label_field=self.label_field)
            except UserError as error:
                errors.append(error)
        raise errors[0]

    def _confirm(self, ref: ScanRef, sensor: Sensor) -> None:
        folder = os.path.dirname(ref.source)
        # With two possible sets of columns, only each file's own content can tell which it has.
        if self.confirms_all or self._without_label_column or folder not in self._confirmed:
            ref.confirm_format(sensor)
            self._confirmed.add(folder)

    def has_labels(self, ref: ScanRef) -> bool:
        """Tell whether a scan has a label file or field, be it true labels or a prediction."""
        if not self.label_field:
            return ref.has_labels()
        if isinstance(ref, FileScan) and ref.has_labels():
            return True
        try:
            return self.label_field.lower() in ref.read_fields(self.sensor)
        except UserError:
            return self._without_label_column is None  # then reading it names its fault

    def cloud(self, ref: ScanRef, *, labelled: bool = True) -> Cloud:
        return self.scan_and_cloud(ref, labelled=labelled)[1]

    def scan_and_cloud(self, ref: ScanRef, *, labelled: bool = True) -> tuple[Scan, Cloud]:
        scan = self.scan(ref, labelled=labelled)
        cloud = to_cloud(scan, self.sensor, ref.source)
        if scan.labels is None:
            return scan, cloud
        assert cloud.returned is not None
        ids = scan.labels
        if not (self.data.score_no_returns or cloud.returned.all()):
            ids = np.where(cloud.returned.numpy(), ids, NO_LABEL)  # such a slot is no point
        classes = self.classes.to_classes(ids, self.label_source(ref))
        return scan, replace(cloud, classes=torch.from_numpy(classes))

    def label_source(self, ref: ScanRef) -> str:
        if not self.label_field:
            return ref.label_source
        return str(next(iter(ref.label_paths()), ref.source))

    def raw_labels(self, ref: ScanRef) -> np.ndarray:
        """Return a scan's ids (N,). If they have a file of their own, the points are not read."""
        if self.label_field or ref.is_edited():
            return np.asarray(self.scan(ref, labelled=True).labels)
        return ref.read_labels()

    def class_counts(self, refs: Sequence[ScanRef]) -> np.ndarray:
        """Count each scan's returns by class, as (scans, C)."""

        def of_returns(ref: ScanRef) -> np.ndarray:
            cloud = self.cloud(ref)
            return self.classes.counts(cloud.truth[cloud.returned].numpy())

        def of_all_slots(ref: ScanRef) -> np.ndarray:
            ids = self.raw_labels(ref)
            return self.classes.counts(self.classes.to_classes(ids, self.label_source(ref)))

        # The labels alone are much quicker to read, and serve if the files hold only returns.
        probes = spread(list(refs), PROBED_SCANS)
        only_returns = all(
            np.asarray(self.cloud(ref, labelled=False).returned).all() for ref in probes
        )
        count = of_all_slots if only_returns else of_returns
        return np.array(list(progress(in_threads(count, refs, 8), len(refs), "counting labels")))

    def preflight(self, refs: Sequence[ScanRef]) -> None:
        """Refuse, before any long work, the scans whose sizes or headers are wrong."""

        def problem(ref: ScanRef) -> str | None:
            try:
                ref.check(self.sensor, labelled=False)
            except UserError as error:
                if self._without_label_column is None:
                    return str(error)
            return None

        refuse([message for message in in_batches(problem, refs, 8) if message], most=5)
