"""The image form and the point form of an export: how each is traced, fed and compared."""

from abc import ABC, abstractmethod
from copy import copy

import numpy as np
import torch
from onnx import ModelProto
from torch import Tensor, nn

from rangeseg.common.exportable import finite, look_up
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.image.cloud import Cloud, calibrate, rotation
from rangeseg.dataset.image.features import file_fields
from rangeseg.dataset.image.projection import project, split_columns
from rangeseg.dataset.image.rows import ring_order, ring_table
from rangeseg.dataset.scan import MAX_POINTS, Scan
from rangeseg.dataset.simulate.streets import street_scan
from rangeseg.modules.inference.labeller import Labeller
from rangeseg.modules.inference.obstacles import obstacles
from rangeseg.modules.inference.pipeline import PointPipeline
from rangeseg.modules.inference.torch_labeller import TorchLabeller
from rangeseg.modules.onnx.export_rewrites import at_opset_17, keep_from_tensorrt_8
from rangeseg.modules.onnx.exported_model import (
    RING_COLUMN,
    OnnxLabeller,
    graph_columns,
    read_exported,
)
from rangeseg.modules.onnx.runtimes import Session
from rangeseg.modules.onnx.tracing import trace

SAME_CONFIDENCE = 0.01
# Where exported arc tangents and casts go wrong: the axes, and no-returns.
AWKWARD = [
    (-5, 0, 0),
    (5, 0, 0),
    (-0.0, 5, 0),
    (0, -5, 0),
    (0, 0, 5),
    (0, 0, 0),
    (np.nan, 1, 1),
    (np.inf, 0, 0),
]


class Scaling(nn.Module):
    """A trained batch norm as a factor and an offset for each channel."""

    factor: Tensor
    offset: Tensor

    def __init__(self, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        assert norm.running_mean is not None and norm.running_var is not None
        factor = (norm.running_var + norm.eps).rsqrt() * (norm.weight if norm.affine else 1)
        offset = (norm.bias if norm.affine else 0) - norm.running_mean * factor
        self.register_buffer("factor", factor[:, None, None])
        self.register_buffer("offset", offset[:, None, None])

    def forward(self, x: Tensor) -> Tensor:
        return x * self.factor + self.offset


def spell_out_norms(network: nn.Module) -> None:
    """Replace each unfolded batch norm by a `Scaling`, since torch 2.6 cannot export it."""
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.BatchNorm2d and child.track_running_stats:
                setattr(parent, name, Scaling(child))


def simulated_scan(sensor: Sensor) -> Scan:
    """Return a street in this sensor's frame and units, with the `AWKWARD` points added."""
    street, mount = street_scan(0), sensor.mount
    assert street.intensity is not None
    xyz = np.vstack([(street.xyz - mount.translation) @ rotation(*mount.rotation), AWKWARD])
    xyz /= sensor.xyz_scale
    count = len(xyz)
    usual_intensity = sensor.means.get("intensity", 1) / sensor.intensity_scale
    intensity = np.resize(street.intensity / street.intensity.mean(), count) * usual_intensity
    order = ring_order(sensor)
    ring = np.take(order, np.arange(count) * len(order) // count)
    rng = np.random.default_rng(0)
    fields = {
        name: rng.normal(sensor.means[name], sensor.stds[name], count)
        for name in file_fields(sensor)
    }
    return Scan(xyz, intensity, ring, fields=fields)


class Form(nn.Module, ABC):
    """The module that is traced for one form of export. Its only input has the form's name."""

    name: str
    outputs: tuple[str, ...]
    rows: Tensor

    def __init__(self, labeller: TorchLabeller) -> None:
        super().__init__()
        self.source, self.sensor = labeller, labeller.pipeline.sensor
        self.register_buffer("rows", torch.from_numpy(ring_table(self.sensor)))

    def cloud(self, points: Tensor) -> Cloud:
        """Return the cloud of points (N, columns), whose columns are the `graph_columns`."""
        sensor, rows = self.sensor, None
        columns = [row[0] for row in points.T.split(1)]  # much faster than selecting each
        if sensor.rows_are_given:
            ring = columns[RING_COLUMN]
            if sensor.rows == "unfold":
                rows = finite(ring).floor().clamp(0, sensor.img_prop.height - 1)
            else:
                unknown = len(self.rows) - 1  # as are a negative ring and NaN
                rows = look_up(self.rows, ring.clamp(max=unknown).where(ring >= 0, unknown).long())
        names = graph_columns(sensor)
        fields = [columns[names.index(name)] for name in file_fields(sensor)]
        return calibrate(torch.stack([*columns[:4], *fields]), sensor, rows)

    def images_of(self, points: np.ndarray) -> Tensor:
        """Return the network's input (K, channels, H, W) for points (N, columns)."""
        features = project(self.cloud(torch.from_numpy(points)), self.sensor).features
        return split_columns(features, self.source.pipeline.post.interleave).contiguous()

    def fix_shapes(self, points: np.ndarray) -> None:
        """Let a network whose shapes follow the scan fix them, by these points (N, columns)."""
        if fix := getattr(self.source.pipeline.network, "fix_shapes", None):
            fix(self.images_of(points))

    def input_of(self, points: np.ndarray) -> np.ndarray:
        """Return the graph's input for the points (N, columns) that `graph_input` gives."""
        return points

    @torch.no_grad()
    def outputs_of(self, example: np.ndarray) -> list[np.ndarray]:
        """Return PyTorch's outputs for one input of the graph."""
        return [tensor.numpy() for tensor in self(torch.from_numpy(example))]

    @abstractmethod
    def traced(self, example: np.ndarray) -> ModelProto:
        """Trace the module on an example of its input, and return it as an ONNX graph."""

    @abstractmethod
    def agreement(self, actual: list[np.ndarray], expected: list[np.ndarray]) -> float:
        """Return the share of the points or pixels on which two sets of outputs agree."""

    @abstractmethod
    def labeller(self, graph: ModelProto, runtime: type[Session]) -> Labeller:
        """Return a labeller that runs `graph` in that runtime."""


class PointForm(Form):
    """The whole pipeline, from the sensor's points to their labels."""

    name, outputs = "points", ("labels", "pixels", "confidence", "obstacle")
    ids: Tensor

    def __init__(self, labeller: TorchLabeller) -> None:
        super().__init__(labeller)
        self.pipeline = labeller.pipeline
        self.register_buffer("ids", torch.from_numpy(labeller.classes.ids.astype(np.int32)))

    def forward(self, points: Tensor) -> list[Tensor]:
        """Return the ids, pixels, confidences and obstacles, each (N,), of points (N, columns)."""
        image = project(cloud := self.cloud(points), self.sensor)
        outputs = self.pipeline.label(image, ["confidence"])
        ids = self.ids.index_select(0, outputs["classes"])
        is_obstacle = obstacles(cloud, outputs["classes"], self.source.classes, self.sensor)
        return [ids, image.pixel, outputs["confidence"], is_obstacle]

    def traced(self, example: np.ndarray) -> ModelProto:
        any_count = {0: torch.export.Dim("N", max=MAX_POINTS)}  # torch 2.6 needs a bound
        model = trace(self, example, self.name, self.outputs, any_count)
        keep_from_tensorrt_8(model, np.int32)
        return model

    def agreement(self, actual: list[np.ndarray], expected: list[np.ndarray]) -> float:
        pairs = zip(actual, expected, strict=True)
        return min(float(np.mean(abs(1.0 * a - b) <= SAME_CONFIDENCE)) for a, b in pairs)

    def labeller(self, graph: ModelProto, runtime: type[Session]) -> Labeller:
        exported = read_exported(self.source.model.path, graph.SerializeToString())
        return OnnxLabeller(exported, exported.config, runtime.name, self.source.warn)


class ImageForm(Form):
    """The network alone. Its caller projects, normalises and back-projects."""

    name, outputs = "image", ("logits",)

    def __init__(self, labeller: TorchLabeller) -> None:
        super().__init__(labeller)
        self.network = labeller.pipeline.checked_network()

    def forward(self, image: Tensor) -> list[Tensor]:
        """Return the logits (K, C, H, W) of K interleaved images (K, channels, H, W)."""
        return self.network(image).heads[:1]

    def input_of(self, points: np.ndarray) -> np.ndarray:
        return self.images_of(points).numpy()

    def traced(self, example: np.ndarray) -> ModelProto:
        return at_opset_17(trace(self, example, self.name, self.outputs, {}))

    def agreement(self, actual: list[np.ndarray], expected: list[np.ndarray]) -> float:
        return float(np.mean(actual[0].argmax(1) == expected[0].argmax(1)))

    def labeller(self, graph: ModelProto, runtime: type[Session]) -> Labeller:
        labeller = copy(self.source)
        network = _SessionAsNetwork(runtime.opened(graph.SerializeToString(), labeller.model.path))
        labeller.pipeline = PointPipeline(nn.Identity(), labeller.config, labeller.compute)
        labeller.pipeline.network = network
        return labeller


class _SessionAsNetwork(nn.Module):
    """An ONNX session in the network's place, between projection and back-projection."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session

    def forward(self, image: Tensor) -> list[Tensor]:
        return [torch.from_numpy(self.session(image.contiguous().numpy())[0])]
