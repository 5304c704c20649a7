"""Labels scans with an exported point form, in an ONNX runtime."""

from collections.abc import Callable

import numpy as np
import torch

from rangeseg.common.errors import UserError
from rangeseg.config.arch import Arch
from rangeseg.config.data import NO_LABEL
from rangeseg.config.load import Config
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.image.cloud import Cloud
from rangeseg.dataset.scan import Scan
from rangeseg.modules.inference.labeller import Labeller
from rangeseg.modules.inference.pipeline import PointLabels
from rangeseg.modules.onnx.metadata import ExportedModel, graph_input
from rangeseg.modules.onnx.runtimes import Session

# These say only how a file is read. The architecture's other keys are part of the graph.
READING_KEYS = {
    f"dataset.sensor.{key}"
    for key in ("name", "columns", "value_type", "intensity_field", "ring_field")
}


class OnnxLabeller(Labeller):
    """A labeller whose graph takes the scan's own values, and does all the work."""

    def __init__(
        self,
        model: ExportedModel,
        config: Config,
        runtime: type[Session],
        warn: Callable[[str], None],
    ) -> None:
        super().__init__(model, config, warn)
        self.exported, self.precision = model, model.precision
        self._refuse_changes()
        self.session = runtime.opened(self.exported.content, model.path)
        ids = ClassMap(self.exported.config.data).ids
        self._class_of_id = np.zeros(NO_LABEL + 1, np.int64)
        self._class_of_id[ids] = np.arange(len(ids))
        size = config.whole_sensor.img_prop
        self._pixels = size.height * size.width

    def _refuse_changes(self) -> None:
        """Refuse an override of a key that is fixed in the graph, as it could have no effect."""
        exported, asked = self.exported.config, self.config
        keys = [key for key, _, _ in exported.differences(asked) if key not in READING_KEYS]
        fixed = [key for key in keys if key.partition(".")[0] in Arch.model_fields]
        if exported.sensor.has_intensity != asked.sensor.has_intensity:
            fixed.append("dataset.sensor.intensity_field")
        if not np.array_equal(ClassMap(exported.data).ignored, self.classes.ignored):
            fixed.append("which classes are ignored")
        if fixed:
            raise UserError(
                f"{fixed[0]} is fixed in {self.model.path}. Export the checkpoint again with that "
                "value in --set."
            )

    def require_confidence(self) -> None:
        if not self.exported.has_confidence:
            raise UserError(f"{self.model.path} gives no confidence. Export the checkpoint again.")

    def predict(self, scan: Scan, cloud: Cloud) -> PointLabels:
        ids, pixels, *confidence = self.session(graph_input(scan, cloud, self.config.sensor))
        return PointLabels(
            torch.from_numpy(self._class_of_id.take(ids)),
            torch.from_numpy(pixels < self._pixels),
            lambda: torch.from_numpy(confidence[0]),
        )

    def __str__(self) -> str:
        return f"{self.session.name}, {self.precision}"
