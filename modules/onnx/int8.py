"""`export --int8`: quantising, and keeping as many layers in fp32 as the score needs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from rangeseg.common.errors import RunError, UserError
from rangeseg.common.streams import in_threads, progress, spread
from rangeseg.common.text import counted, say
from rangeseg.config.load import Config
from rangeseg.dataset.layouts import find_scans, loose_scans
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import ScanRef
from rangeseg.dataset.truth import labelled_scans
from rangeseg.modules.evaluation.confusion_matrix import ConfusionMatrix
from rangeseg.modules.onnx.forms import Form
from rangeseg.modules.onnx.metadata import graph_input
from rangeseg.modules.onnx.quantiser import Quantiser
from rangeseg.modules.onnx.runtimes import Onnxruntime, choose_runtime

if TYPE_CHECKING:
    from onnx import ModelProto

CALIBRATION_SCANS, SCORED_SCANS = 16, 200


@dataclass(frozen=True)
class Int8Options:
    """The flags that go with --int8."""

    calibrate: Sequence[Path]
    topic: str | None
    max_loss: float  # in points of mIoU
    runtime: str | None


class Int8Job:
    """Finds its scans when it is made, so that a mistake shows before the long work."""

    def __init__(self, wanted: Int8Options, config: Config) -> None:
        self.max_loss, self.runtime = wanted.max_loss, choose_runtime(wanted.runtime)
        self.reader = reader = Reader(config)
        scans = loose_scans(wanted.calibrate, wanted.topic) if wanted.calibrate else None
        try:
            self.calibration = spread(scans or find_scans(config.data, "train"), CALIBRATION_SCANS)
            valid = labelled_scans(reader, "valid")
        except UserError as error:
            raise UserError(f"--int8 needs the model's scans, to score it: {error}") from error
        self.valid = spread(valid, SCORED_SCANS)
        reader.preflight(self.calibration)

    def quantised(self, graph: "ModelProto", form: Form) -> "ModelProto":
        inputs = [self._input(ref, form) for ref in self.calibration]
        quantiser = Quantiser(graph, progress(inputs, len(inputs), "calibrating"))
        if not quantiser.layers:
            raise UserError("this network has no convolution between its first and its last one.")
        say(
            f"calibrated on {counted(len(inputs), 'scan')}; scoring with {self.runtime.name} on "
            f"{counted(len(self.valid), 'validation scan')}"
        )
        before = self._score(graph, form, "fp32")
        losses = []
        for layers in _choices(quantiser, form, inputs[len(inputs) // 2]):
            candidate = quantiser.with_layers(layers)
            title = f"int8 in {len(layers)} of {counted(len(quantiser.layers), 'layer')}"
            losses.append(100 * (before - self._score(candidate, form, title)))
            if losses[-1] <= self.max_loss:
                return candidate
        raise RunError(
            f"int8 loses {min(losses):.2f} points, and --max-loss is {self.max_loss:g}, so nothing "
            "is written. Raise that, or --calibrate on scans like the validation ones."
        )

    def _input(self, ref: ScanRef, form: Form) -> np.ndarray:
        scan, cloud = self.reader.scan_and_cloud(ref, labelled=False)
        return form.input_of(graph_input(scan, cloud, self.reader.sensor))

    def _score(self, graph: "ModelProto", form: Form, title: str) -> float:
        """Of the classes present, since absent ones would thin a loss out."""
        labeller, classes = form.labeller(graph, self.runtime), self.reader.classes
        total = ConfusionMatrix.empty(classes)
        scans = in_threads(self.reader.scan_and_cloud, self.valid)
        for scan, cloud in progress(scans, len(self.valid), "scoring"):
            assert cloud.classes is not None
            total += ConfusionMatrix.of(
                labeller.answer(scan, cloud).classes, cloud.classes, classes
            )
        say(f"{title}: mIoU {total.miou:.4f}, of the classes present {total.miou_present:.4f}")
        return total.miou_present


def _choices(quantiser: Quantiser, form: Form, given: np.ndarray) -> Iterator[list[str]]:
    """All layers, and then all but the 1, 2, 4 ... that change the most labels by themselves."""
    yield quantiser.layers

    def outputs(layers: list[str]) -> list[np.ndarray]:
        return Onnxruntime(quantiser.with_layers(layers).SerializeToString())(given)[:1]

    exact = outputs([])
    trials = progress(
        quantiser.layers, len(quantiser.layers), "finding the sensitive ones", "layer"
    )
    agreement = {layer: form.agreement(outputs([layer]), exact) for layer in trials}
    by_harm = sorted(agreement, key=agreement.__getitem__)
    kept = 1
    while kept < len(by_harm):
        yield by_harm[kept:]
        kept *= 2
