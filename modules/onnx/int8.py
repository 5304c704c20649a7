"""`export --int8`: quantise the convolutions, and keep as many in fp32 as the score needs."""

import json
import logging
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import numpy as np
import onnx
from onnx import ModelProto, NodeProto

from rangeseg.common.errors import RunError, UserError, require
from rangeseg.common.streams import in_threads, progress, spread
from rangeseg.common.text import counted, say
from rangeseg.config.load import Config
from rangeseg.dataset.assisted import scans_to_train
from rangeseg.dataset.layouts import loose_scans
from rangeseg.dataset.reader import Reader
from rangeseg.dataset.scan import ScanRef
from rangeseg.dataset.truth import MIN_CHOOSING_POINTS, truth_of
from rangeseg.modules.onnx.exported_model import graph_input
from rangeseg.modules.onnx.forms import Form
from rangeseg.modules.onnx.graph import Graph
from rangeseg.modules.onnx.runtimes import Onnxruntime, Session, choose_runtime, import_onnxruntime
from rangeseg.modules.scores.confusion_matrix import ConfusionMatrix

CALIBRATION_SCANS, SCORED_SCANS = 16, 200
Outputs = list[np.ndarray]  # of a graph, for one input


@dataclass(frozen=True)
class Int8Options:
    """The flags that go with --int8."""

    calibrate: Sequence[Path]
    topic: str | None
    max_loss: float  # in points of mIoU
    runtime: str | None


class Int8Job:
    """One quantisation. It finds its scans when it is made, so that a mistake shows early."""

    def __init__(self, wanted: Int8Options, config: Config, sample: Path | None) -> None:
        """A model that has no scans of its own gets a `sample`, and is held to its own labels."""
        self.max_loss, self.runtime = wanted.max_loss, choose_runtime(wanted.runtime)
        self.reader = reader = Reader(config)
        scans = loose_scans(wanted.calibrate, wanted.topic) if wanted.calibrate else None
        self.valid: list[ScanRef] = []
        if sample:
            self.calibration = spread(scans or loose_scans([sample]), CALIBRATION_SCANS)
            return
        try:
            self.calibration = spread(scans or [*scans_to_train(config.data)], CALIBRATION_SCANS)
            truth = truth_of(reader, split := "valid" if config.data.split.valid else "train")
            valid = truth.usable(split)
        except UserError as error:
            raise UserError(f"--int8 needs the model's scans, to score it: {error}") from error
        self.valid = spread(valid, SCORED_SCANS) if truth.points() >= MIN_CHOOSING_POINTS else []
        reader.preflight(self.calibration)

    def quantised(self, graph: ModelProto, form: Form) -> ModelProto:
        """Return `graph` with as many layers in int8 as lose no more than `max_loss`."""
        inputs = [self._input(ref, form) for ref in self.calibration]
        all_layers = inner_convolutions(graph)
        if not all_layers:
            raise UserError("this network has no convolution between its first and its last one.")
        scored = (
            counted(len(self.valid), "validation scan") if self.valid else "their labels in fp32"
        )
        calibrated = counted(len(inputs), "scan")
        say(f"calibrated on {calibrated}; scoring with {self.runtime.name} on {scored}")
        score: Callable[[ModelProto, Form, str], float]
        if self.valid:
            score, before = self._score, self._score(graph, form, "fp32")
        else:
            exact = _labels(self.runtime, graph, inputs)
            score, before = partial(self._agreement, inputs, exact), 1
        losses = []
        for layers in _choices(graph, form, inputs[len(inputs) // 2]):
            candidate = quantise(graph, layers, inputs)
            title = f"int8 in {len(layers)} of {counted(len(all_layers), 'layer')}"
            losses.append(100 * (before - score(candidate, form, title)))
            if losses[-1] <= self.max_loss:
                return candidate
        raise RunError(
            f"int8 loses {min(losses):.2f} points, and --max-loss is {self.max_loss:g}, so nothing "
            "is written. Raise that, or --calibrate on scans like the validation ones."
        )

    def _input(self, ref: ScanRef, form: Form) -> np.ndarray:
        scan, cloud = self.reader.scan_and_cloud(ref, labelled=False)
        return form.input_of(graph_input(scan, cloud, self.reader.sensor))

    def _score(self, graph: ModelProto, form: Form, title: str) -> float:
        """Return the mIoU of the classes present; absent ones would hide a drop."""
        labeller, classes = form.labeller(graph, self.runtime), self.reader.classes
        total = ConfusionMatrix.empty(classes)
        scans = in_threads(self.reader.scan_and_cloud, self.valid)
        for scan, cloud in progress(scans, len(self.valid), "scoring"):
            total += ConfusionMatrix.of(
                labeller.predict(scan, cloud)["classes"], cloud.truth, classes
            )
        say(f"{title}: mIoU {total.miou:.4f}, of the classes present {total.miou_present:.4f}")
        return total.miou_present

    def _agreement(
        self,
        inputs: list[np.ndarray],
        exact: list[Outputs],
        graph: ModelProto,
        form: Form,
        title: str,
    ) -> float:
        """Return the share of the `exact` labels of `inputs` that `graph` gives too."""
        share = fmean(map(form.agreement, _labels(self.runtime, graph, inputs), exact))
        say(f"{title}: {share:.2%} of the labels are the same")
        return share


def _labels(runtime: type[Session], graph: ModelProto, inputs: list[np.ndarray]) -> list[Outputs]:
    """Return the graph's first output for each of the `inputs`."""
    session = runtime(graph.SerializeToString())
    return [session(example)[:1] for example in inputs]


def inner_convolutions(model: ModelProto) -> list[str]:
    """Return the names of the convolutions that may be quantised: all but the first and the last.

    The first ones read the ranges, which 8 bits cannot hold, and the last ones give the logits.
    """
    graph = Graph(model)
    after_first = graph.downstream(node.output[0] for node in graph.convolutions)
    before_last = graph.upstream(node.input[0] for node in graph.convolutions)
    on_voxels = [node for node in graph.nodes if node.op_type == "MatMul" and _lookup(node, graph)]
    inner = [node for node in graph.convolutions + on_voxels if node.input[0] in after_first]
    return [n.name for n in inner if n.output[0] in before_last and graph.has_fixed_weights(n)]


def _lookup(node: NodeProto, graph: Graph) -> NodeProto | None:
    """Return the Gather whose reshaped result is `node`'s input, as in a convolution on voxels."""
    reshape = graph.producer.get(node.input[0])
    if reshape is None or reshape.op_type != "Reshape":
        return None
    source = graph.producer.get(reshape.input[0])
    return source if source is not None and source.op_type == "Gather" else None


def _quantise_before_lookups(model: ModelProto) -> None:
    """Edit `model` to quantise each voxel once, and not the 27 copies that neighbours look up."""
    graph = Graph(model)
    moved: dict[str, NodeProto] = {}  # by the name of the lookup before which it now stands
    for node in graph.nodes:
        if node.op_type == "QuantizeLinear" and (lookup := _lookup(node, graph)):
            reshape = graph.producer[node.input[0]]
            if (
                len(graph.consumers[reshape.output[0]])
                == len(graph.consumers[reshape.input[0]])
                == 1
            ):
                reshape.output[0], node.input[0] = node.output[0], lookup.input[0]
                lookup.output[0] = reshape.input[0] = f"{lookup.name} result"
                lookup.input[0] = node.output[0] = f"{lookup.name} table"
                moved[lookup.name] = node
    nodes, names = [], {node.name for node in moved.values()}
    for node in graph.nodes:
        nodes += [moved[node.name]] if node.name in moved else []
        nodes += [] if node.name in names else [node]
    graph.replace_nodes(nodes)


def quantise(model: ModelProto, layers: list[str], inputs: list[np.ndarray]) -> ModelProto:
    """Return a copy of `model` with those convolutions in 8 bits, calibrated on `inputs`."""
    import_onnxruntime()
    library, graph = require("onnxruntime.quantization", "onnx"), Graph(model)
    # A ReLU is absorbed by the quantisation before it, which cuts off negative values too.
    outputs = [node.output[0] for node in graph.convolutions if node.name in layers]
    relus = [
        user.name for name in outputs for user in graph.consumers[name] if user.op_type == "Relu"
    ]
    feeds = iter([{model.graph.input[0].name: values} for values in inputs])
    with tempfile.TemporaryDirectory() as folder:
        before, after = Path(folder, "fp32.onnx"), Path(folder, "int8.onnx")
        onnx.save(model, before)
        logging.disable(logging.WARNING)  # it advises steps that this graph does not need
        try:
            library.quantize_static(
                before,
                after,
                SimpleNamespace(get_next=lambda: next(feeds, None)),
                op_types_to_quantize=["Conv", "MatMul", "Relu"],
                nodes_to_quantize=layers + relus,
                per_channel=True,
                reduce_range=True,  # a CPU without VNNI would overflow on weights of all 8 bits
                activation_type=library.QuantType.QUInt8,
                # A normalisation follows, which needs floats.
                extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul"]},
            )
        finally:
            logging.disable(logging.NOTSET)
        result = onnx.load(after)
    _quantise_before_lookups(result)
    result.producer_name = model.producer_name  # by which `is_onnx` knows the file
    # The quantiser adds an entry that is not JSON, and a robot's program reads every entry as that.
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    onnx.helper.set_model_props(result, metadata | {"precision": json.dumps("int8")})
    return result


def _choices(model: ModelProto, form: Form, example: np.ndarray) -> Iterator[list[str]]:
    """Yield the layers to try in int8: all, then all but the 1, 2, 4 ... most sensitive ones."""
    layers = inner_convolutions(model)
    yield layers

    (exact,), agreement = _labels(Onnxruntime, model, [example]), {}
    for layer in progress(layers, len(layers), "finding the sensitive layers", "layer"):
        (labels,) = _labels(Onnxruntime, quantise(model, [layer], [example]), [example])
        agreement[layer] = form.agreement(labels, exact)
    by_harm = sorted(agreement, key=agreement.__getitem__)
    kept = 1
    while kept < len(by_harm):
        yield by_harm[kept:]
        kept *= 2
