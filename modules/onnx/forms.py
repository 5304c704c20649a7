"""The image form and the point form: how each is traced, fed, and compared with PyTorch."""

import io
import logging
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from copy import copy
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from rangeseg.common.errors import RunError, describe
from rangeseg.common.exportable import as_in_a_graph
from rangeseg.dataset.image.projection import project, split_columns
from rangeseg.dataset.scan import MAX_POINTS
from rangeseg.modules.inference.labeller import Labeller
from rangeseg.modules.inference.pipeline import PointPipeline
from rangeseg.modules.inference.torch_labeller import TorchLabeller
from rangeseg.modules.onnx.metadata import read_exported
from rangeseg.modules.onnx.onnx_labeller import OnnxLabeller
from rangeseg.modules.onnx.rewrites import at_opset_17, keep_from_tensorrt_8, speed_up
from rangeseg.modules.onnx.runtimes import Session
from rangeseg.modules.onnx.tracing import ImageGraph, PointGraph

if TYPE_CHECKING:
    from onnx import ModelProto

OPSET = 18  # the first whose scatter can take a minimum, and the oldest that torch exports
IR_VERSION = 8  # the oldest that has this opset. onnxruntime before 1.18 refuses the exporter's 10
SAME_CONFIDENCE = 0.01


@contextmanager
def _exporter_in_one_line() -> Iterator[None]:
    """It warns of its own insides. When it fails, it prints half a graph and buries the cause."""
    for name in ("torch.onnx", "torch.fx.experimental"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    with warnings.catch_warnings(), redirect_stderr(io.StringIO()):
        warnings.simplefilter("ignore")
        # torch 2.6 would go on, and write the branch that the sample takes for every scan.
        warnings.simplefilter("error", torch.jit.TracerWarning)
        try:
            yield
        except torch.onnx.OnnxExporterError as error:
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            raise RunError(f"torch cannot export this network: {describe(cause)}") from error


class Form(ABC):
    """A graph with one input, which has the form's name."""

    name: str
    outputs: list[str]
    module: nn.Module
    dynamic_axes: dict[int, Any]

    def __init__(self, loaded: TorchLabeller) -> None:
        self.loaded = loaded

    @abstractmethod
    def input_of(self, points: np.ndarray) -> np.ndarray:
        """For a scan's `graph_input`."""

    @abstractmethod
    def agreement(self, found: list[np.ndarray], expected: list[np.ndarray]) -> float:
        """The share of points or pixels on which two sets of outputs agree."""

    @abstractmethod
    def labeller(self, graph: "ModelProto", runtime: type[Session]) -> Labeller:
        """One whose answers are those of `graph`."""

    @torch.no_grad()
    def in_torch(self, given: np.ndarray) -> list[np.ndarray]:
        return [tensor.numpy() for tensor in self.module(torch.from_numpy(given))]

    @torch.no_grad()
    def traced(self, given: np.ndarray) -> "ModelProto":
        with as_in_a_graph(), _exporter_in_one_line():
            program = torch.onnx.export(
                self.module.eval(),
                (torch.from_numpy(given),),
                input_names=[self.name],
                output_names=self.outputs,
                dynamic_shapes=[self.dynamic_axes],
                opset_version=OPSET,
                dynamo=True,
                optimize=True,  # not yet torch 2.6's default
                verbose=False,
            )
        assert program
        model = program.model_proto
        model.ir_version = IR_VERSION
        # That version has no notes on a graph's parts, which hold this machine's paths.
        graph = model.graph
        values = (*graph.input, *graph.output, *graph.value_info, *graph.initializer)
        for part in (graph, *graph.node, *values):
            del part.metadata_props[:]
        if (opset := next(o.version for o in model.opset_import if not o.domain)) != OPSET:
            raise RunError(f"the exporter wrote opset {opset} instead of {OPSET}.")
        speed_up(model)
        return model


class PointsForm(Form):
    """Points (N, columns) -> labels, pixels and confidences, each (N,)."""

    name = "points"

    def __init__(self, loaded: TorchLabeller) -> None:
        super().__init__(loaded)
        self.outputs = ["labels", "pixels", "confidence"]
        self.module = PointGraph(loaded.pipeline)
        self.dynamic_axes = {0: torch.export.Dim("N", max=MAX_POINTS)}  # torch 2.6 needs a bound

    def input_of(self, points: np.ndarray) -> np.ndarray:
        return points

    def agreement(self, found: list[np.ndarray], expected: list[np.ndarray]) -> float:
        pairs = zip(found, expected, strict=True)
        return min(float(np.mean(abs(a - b) <= SAME_CONFIDENCE)) for a, b in pairs)

    def traced(self, given: np.ndarray) -> "ModelProto":
        model = super().traced(given)
        keep_from_tensorrt_8(model)
        return model

    def labeller(self, graph: "ModelProto", runtime: type[Session]) -> Labeller:
        exported = read_exported(self.loaded.model.path, graph.SerializeToString())
        return OnnxLabeller(exported, exported.config, runtime, self.loaded.warn)


class ImageForm(Form):
    """Images (K, channels, H, W) -> logits (K, C, H, W)."""

    name = "image"

    def __init__(self, loaded: TorchLabeller) -> None:
        super().__init__(loaded)
        self.outputs, self.dynamic_axes = ["logits"], {}
        self.module = ImageGraph(loaded.pipeline)

    def input_of(self, points: np.ndarray) -> np.ndarray:
        pipeline = self.loaded.pipeline
        cloud = PointGraph(pipeline).cloud(torch.from_numpy(points))
        features = project(cloud, pipeline.sensor).features
        return split_columns(features, pipeline.post.interleave).contiguous().numpy()

    def agreement(self, found: list[np.ndarray], expected: list[np.ndarray]) -> float:
        return float(np.mean(found[0].argmax(1) == expected[0].argmax(1)))

    def traced(self, given: np.ndarray) -> "ModelProto":
        return at_opset_17(super().traced(given))

    def labeller(self, graph: "ModelProto", runtime: type[Session]) -> Labeller:
        loaded = copy(self.loaded)
        network = _SessionAsNetwork(runtime.opened(graph.SerializeToString(), loaded.model.path))
        loaded.pipeline = PointPipeline(nn.Identity(), loaded.config, loaded.compute)
        loaded.pipeline.network = network
        return loaded


class _SessionAsNetwork(nn.Module):
    """Lets the image form take the network's place between projection and post-processing."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session

    def forward(self, image: Tensor) -> list[Tensor]:
        return [torch.from_numpy(self.session(image.contiguous().numpy())[0])]
