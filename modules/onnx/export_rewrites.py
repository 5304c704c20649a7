"""Changes to a traced graph that keep its results: for speed, and for an older opset."""

from copy import deepcopy

import numpy as np
import onnx
from onnx import ModelProto, NodeProto

from rangeseg.common.text import warn
from rangeseg.modules.onnx.graph import Graph, Steps

# Attributes that opset 18 has added, with the value that means what opset 17 does.
NEW_IN_18 = {"antialias": 0, "keep_aspect_ratio_policy": b"stretch", "noop_with_empty_axes": 0}
MAX_PLANES = 64  # each becomes a tensor of its own


def use_gather_elements(model: ModelProto) -> None:
    """Turn each lookup in a flat table into the operator that onnxruntime runs fastest."""
    graph = Graph(model)
    for node in graph.nodes:
        if node.op_type == "Gather" and all(len(graph.shape(i) or ()) == 1 for i in node.input):
            node.op_type = "GatherElements"  # the same here, and ten times as fast in onnxruntime


def compare_planes(model: ModelProto) -> None:
    """Take each minimum or maximum along a short first axis plane by plane.

    onnxruntime compares whole planes five times as fast as it reduces such an axis.
    """
    graph, nodes = Graph(model), []
    for node in graph.nodes:
        step = Steps(node, graph)
        if node.op_type in ("ReduceMin", "ReduceMax") and len(node.input) == 2:
            (values, axes), count = node.input, (graph.shape(node.input[0]) or [None])[0]
            is_first = np.array_equal(np.asarray(graph.value(axes)), [0])
            if is_first and graph.is_float(values) and count and count <= MAX_PLANES:
                planes = [f"{node.output[0]} plane {index}" for index in range(count)]
                nodes.append(onnx.helper.make_node("Split", [values], planes, num_outputs=count))
                extreme = step(node.op_type.removeprefix("Reduce"), *planes)
                if not graph.attributes(node).get("keepdims", 1):
                    step("Squeeze", extreme, axes)
        nodes += step.finished() or [node]
    graph.replace_nodes(nodes)


def keep_from_tensorrt_8(model: ModelProto, output_type: type) -> None:
    """Pass the first output through an operator that TensorRT 8 lacks, so that it refuses the file.

    It would load the scatters, ignore that they take a minimum, and give wrong labels.
    """
    graph, output = Graph(model), model.graph.output[0].name
    before = f"{output} before their cast"
    for node in graph.nodes:
        for names in (node.input, node.output):
            names[:] = [before if name == output else name for name in names]
    like = graph.constant(f"{output} type", np.zeros(1, output_type))
    model.graph.node.append(graph.node("CastLike", [before, like], output))


def at_opset_17(model: ModelProto) -> ModelProto:
    """Return `model` in opset 17, the newest of TensorRT 8, unless it needs 18."""
    older = deepcopy(model)
    graph = Graph(older)
    for node in graph.nodes:
        _to_17(node, graph)
    graph.replace_nodes([part for node in graph.nodes for part in _for_tensorrt_8(node, graph)])
    next(entry for entry in older.opset_import if not entry.domain).version = 17
    try:
        if any(graph.attributes(node).get("reduction") in (b"min", b"max") for node in graph.nodes):
            raise ValueError("a scatter takes a minimum or a maximum")
        onnx.checker.check_model(older)
    except (ValueError, onnx.checker.ValidationError):
        warn("this network has an operator that needs opset 18, and so TensorRT 10")
        keep_from_tensorrt_8(model, np.float32)
        return model
    return older


def _for_tensorrt_8(node: NodeProto, graph: Graph) -> list[NodeProto]:
    """Return `node`, or the steps of a layer norm along the last axis, which TensorRT 8.5 lacks."""
    attributes = graph.attributes(node)
    if node.op_type != "LayerNormalization" or attributes.get("axis", -1) != -1:
        return [node]
    (x, gain, *bias), step = node.input, Steps(node, graph)
    centred = step("Sub", x, step("ReduceMean", x, axes=[-1]))
    variance = step("ReduceMean", step("Mul", centred, centred), axes=[-1])
    deviation = step("Sqrt", step("Add", variance, attributes.get("epsilon", 1e-5)))
    scaled = step("Mul", step("Div", centred, deviation), gain)
    if any(bias):
        step("Add", scaled, *bias)
    return step.finished()


def _to_17(node: NodeProto, graph: Graph) -> None:
    """Rewrite one node's attributes and inputs, in place, as opset 17 has them."""
    attributes = graph.attributes(node)
    if node.op_type != "ReduceSum":
        attributes = {k: v for k, v in attributes.items() if NEW_IN_18.get(k) != v}
        axes = graph.value(node.input[-1]) if node.op_type.startswith("Reduce") else None
        if axes is not None and len(node.input) == 2:
            attributes["axes"] = axes.tolist()
            del node.input[1]
    if node.op_type == "Split" and (shapes := graph.shape(node.input[0])):
        count, length = attributes.pop("num_outputs", None), shapes[attributes.get("axis", 0)]
        if count and length:
            sizes = np.diff([*range(0, length, -(-length // count)), length])
            node.input.append(graph.constant(f"{node.output[0]} sizes", sizes.astype(np.int64)))
    del node.attribute[:]
    node.attribute.extend(onnx.helper.make_attribute(*item) for item in attributes.items())
