"""`export`: write an ONNX file, after verifying that it gives PyTorch's results."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import torch
from onnx import ModelProto

from rangeseg.common import files
from rangeseg.common.device import choose_compute
from rangeseg.common.errors import RunError, UserError, require
from rangeseg.common.exportable import fixed_shapes
from rangeseg.common.outputs import check_outputs, reserve
from rangeseg.common.text import report, say, warn
from rangeseg.config.load import Config
from rangeseg.dataset.layouts import loose_scans
from rangeseg.dataset.reader import Reader
from rangeseg.modules.checkpoint.saved_model import open_checkpoint
from rangeseg.modules.inference.adaptation import adapted
from rangeseg.modules.inference.torch_labeller import TorchLabeller
from rangeseg.modules.onnx.exported_model import (
    NEEDS_32_BITS,
    data_note,
    data_path,
    graph_columns,
    graph_input,
    metadata_of,
)
from rangeseg.modules.onnx.forms import Form, ImageForm, PointForm, simulated_scan, spell_out_norms
from rangeseg.modules.onnx.int8 import Int8Job, Int8Options
from rangeseg.modules.onnx.runtimes import (
    Onnxruntime,
    OpenVino,
    Session,
    choose_runtime,
    import_onnxruntime,
)
from rangeseg.modules.onnx.single_trace import tracing_once

AGREEMENT = 0.999
RETRIES, NOISE = 5, 2e-4  # the noise is a share of each coordinate
# OpenVINO's arc tangent puts a few points into the next column, and in int8 it rounds otherwise.
AGREEMENT_OF_OPENVINO, AGREEMENT_IN_INT8 = 0.995, 0.95
MIN_SAMPLE_POINTS = 100
# In metres. Beyond this, 32 bits round a coordinate by more than a millimetre.
MAX_MOUNT_SHIFT = 16_384


class Expected(NamedTuple):
    """Some points (N, columns), the graph's input for them, and PyTorch's outputs for that."""

    points: np.ndarray
    example: np.ndarray
    outputs: list[np.ndarray]

    @classmethod
    def of(cls, form: Form, points: np.ndarray) -> "Expected":
        example = form.input_of(points)
        return cls(points, example, form.outputs_of(example))


def export(
    model: Path,
    output: Path,
    *,
    points: bool,
    static: bool,
    sample: Path | None,
    int8: Int8Options | None,
    root: Path | None,
    overrides: Sequence[str],
    network: str | None,
    overwrite: bool,
) -> None:
    """Write a checkpoint as an ONNX file, with a sample and a note on its scans beside it."""
    check_outputs(output, overwrite=overwrite)  # first, since `.` has no sample's name
    reserve(output, sample_path(output), data_path(output), overwrite=overwrite)
    import_onnxruntime()
    require("onnxscript", "onnx")
    saved = open_checkpoint(model)
    own_sample = sample if saved.is_for_any_sensor else None
    if own_sample:
        saved = adapted(saved, loose_scans([own_sample]), overrides, report)
    elif saved.is_for_any_sensor:
        raise UserError("an exported file has one sensor. Name a scan of it with --sample.")
    config = saved.configured(
        [*overrides, "train.precision=fp32", "train.cpu_speedups=false"], root
    )
    if points and np.abs(config.sensor.mount.translation).max() > MAX_MOUNT_SHIFT:
        warn("the file takes 32-bit points, which lose their detail in these map coordinates")
    sample_points = _sample_points(config, sample)
    job = Int8Job(int8, config, own_sample) if int8 else None

    labeller = TorchLabeller(saved, config, choose_compute("fp32", "cpu"), network, warn)
    spell_out_norms(labeller.pipeline.network)
    form: Form = PointForm(labeller) if points else ImageForm(labeller)
    if static:
        form.fix_shapes(sample_points)
    expected, graph = Expected.of(form, sample_points), None
    with fixed_shapes(static):
        with suppress(Exception), tracing_once():  # what fails here, the long way mends or names
            graph = _checked_graph(form, expected)
        graph = graph or _checked_graph(form, expected)
    _, example, outputs = expected
    metadata = metadata_of(saved, config, form.name)
    onnx.helper.set_model_props(graph, {key: json.dumps(metadata[key]) for key in metadata})
    if job:
        graph = job.quantised(graph, form)
        outputs = Onnxruntime(graph.SerializeToString())(example)
    least = AGREEMENT_IN_INT8 if job else AGREEMENT_OF_OPENVINO
    if choose_runtime(None) is OpenVino and not _openvino_agrees(
        graph, form, example, outputs, least
    ):
        warn("OpenVINO does not give this file's results. Use it with --runtime onnxruntime")

    arrays = dict(zip((form.name, *form.outputs), (example, *outputs), strict=True))
    content = graph.SerializeToString()
    # Neither file appears until both are written.
    with files.atomic(sample_path(output)) as for_sample, files.atomic(output) as for_model:
        for_model.write_bytes(content)
        with for_sample.open("wb") as file:
            np.savez_compressed(file, **arrays)  # type: ignore[arg-type]
    files.write(data_path(output), data_note(content, config))
    say(f"wrote {output}, {sample_path(output)} and {data_path(output)}")
    say(f"its runtime must compute in {NEEDS_32_BITS}")
    if points:
        say(f"its input has the columns {', '.join(graph_columns(config.sensor))}")


def _checked_graph(form: Form, expected: Expected) -> ModelProto:
    """Trace the form, and refuse a graph that does not give the `expected` outputs."""
    graph = form.traced(expected.example)
    agreement = best_agreement(form, Onnxruntime(graph.SerializeToString()), expected)
    if not agreement >= AGREEMENT:
        raise RunError(
            f"onnxruntime agrees with PyTorch on only {agreement:.3%}, so the file is not written."
        )
    say(f"onnxruntime agrees with PyTorch on {agreement:.3%} of the sample")
    return graph


def best_agreement(form: Form, session: Session, expected: Expected) -> float:
    """Return the share of the `expected` outputs that `session` gives.

    A point on a pixel's border may be rounded to either side, and sways hundreds of others through
    the network. So a poor result is tried again with a little noise, which mends no wrong graph.
    """
    best = form.agreement(session(expected.example), expected.outputs)
    rng = np.random.default_rng(0)
    for _ in range(RETRIES):
        if best >= AGREEMENT:
            break
        # Noise would turn a driver's placeholder into a return, which a wrong graph may get right.
        is_return = np.asarray(form.cloud(torch.from_numpy(expected.points)).returned)
        points = expected.points.copy()
        points[is_return, :3] *= rng.normal(1, NOISE, (is_return.sum(), 3))
        noisy = Expected.of(form, points)
        best = max(best, form.agreement(session(noisy.example), noisy.outputs))
    return best


def _openvino_agrees(
    graph: ModelProto, form: Form, example: np.ndarray, outputs: list[np.ndarray], least: float
) -> bool:
    """Tell whether OpenVINO runs the graph, and gives at least that share of the `outputs`."""
    try:
        actual = OpenVino(graph.SerializeToString())(example)
    except RuntimeError:  # it lacks an operator of the user's network
        return False
    return form.agreement(actual[:2], outputs[:2]) >= least


def sample_path(path: Path) -> Path:
    return path.with_suffix(".sample.npz")


def _sample_points(config: Config, sample: Path | None) -> np.ndarray:
    """Return the points (N, columns) to verify the graph on: of `sample`, or simulated ones."""
    if sample is None:
        return graph_input(simulated_scan(config.sensor), None, config.sensor)
    scan, cloud = Reader(config).scan_and_cloud(loose_scans([sample])[0], labelled=False)
    if len(scan) < MIN_SAMPLE_POINTS:
        raise UserError(f"{sample} has {len(scan)} points, too few to check the file with.")
    return graph_input(scan, cloud, config.sensor)
