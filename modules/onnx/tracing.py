"""The modules that are traced for the two forms, and a scan to trace and check them with."""

import numpy as np
import torch
from torch import Tensor, nn

from rangeseg.common.exportable import finite, look_up
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.image.cloud import Cloud, calibrate, rotation
from rangeseg.dataset.image.features import file_fields
from rangeseg.dataset.image.rows import ring_order, ring_table
from rangeseg.dataset.scan import Scan
from rangeseg.dataset.simulate.streets import street_scan
from rangeseg.modules.inference.pipeline import PointPipeline
from rangeseg.modules.onnx.metadata import RING_COLUMN, graph_columns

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
    """For those that were not folded, as in a user's network. torch 2.6 cannot export them."""
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.BatchNorm2d and child.track_running_stats:
                setattr(parent, name, Scaling(child))


class ImageGraph(nn.Module):
    """The network alone. Its caller projects, normalises and post-processes."""

    def __init__(self, pipeline: PointPipeline) -> None:
        super().__init__()
        self.network = pipeline.network

    def forward(self, image: Tensor) -> tuple[Tensor]:
        """(K, channels, H, W) -> logits (K, C, H, W), for K interleaved images."""
        return (self.network(image)[0],)


class PointGraph(nn.Module):
    """The whole way from the sensor's points to their labels."""

    ids: Tensor
    rows: Tensor

    def __init__(self, pipeline: PointPipeline) -> None:
        super().__init__()
        self.pipeline, self.sensor = pipeline, pipeline.sensor
        self.register_buffer("ids", torch.from_numpy(pipeline.classes.ids.astype(np.int32)))
        self.register_buffer("rows", torch.from_numpy(ring_table(self.sensor)))

    def cloud(self, points: Tensor) -> Cloud:
        sensor, rows = self.sensor, None
        columns = [row[0] for row in points.T.split(1)]  # much faster than selecting each
        if sensor.rows_are_given:
            given = columns[RING_COLUMN]
            if sensor.rows == "unfold":
                rows = finite(given).floor().clamp(0, sensor.img_prop.height - 1)
            else:
                unknown = len(self.rows) - 1  # as are a negative ring and NaN
                rings = given.clamp(max=unknown).where(given >= 0, unknown)
                rows = look_up(self.rows, rings.long())
        names = graph_columns(sensor)
        fields = [columns[names.index(name)] for name in file_fields(sensor)]
        return calibrate(torch.stack([*columns[:4], *fields]), sensor, rows)

    def forward(self, points: Tensor) -> list[Tensor]:
        """(N, columns) as in `graph_columns` -> ids, pixels and confidences, each (N,)."""
        result = self.pipeline.label(self.cloud(points))
        return [self.ids.index_select(0, result.classes), result.image.pixel, result.confidence()]


def simulated_scan(sensor: Sensor) -> Scan:
    """A street in this sensor's frame and units, with the `AWKWARD` points."""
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
