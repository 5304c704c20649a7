"""Rewrites a graph in the operators that OpenVINO runs fastest. The file suits onnxruntime."""

from copy import deepcopy

import numpy as np
import onnx
from onnx import ModelProto, NodeProto

from rangeseg.modules.onnx.graph import Graph, Steps

ROOTS = 5


def for_openvino(stage: ModelProto) -> ModelProto:
    """Return a copy of one stage of a `StagedGraph` that OpenVINO runs faster."""
    model = deepcopy(stage)
    graph, nodes = Graph(model), []
    for node in graph.nodes:
        steps = Steps(node, graph)
        if node.op_type == "GatherElements" and len(graph.shape(node.input[0]) or ()) == 1:
            node.op_type = "Gather"
        elif node.op_type == "Conv":
            _outer_convolution(node, steps, graph)
        # Among int8 layers, OpenVINO would take these steps' factors for a quantisation's.
        elif node.op_type == "Log" and not graph.convolutions and graph.is_float(node.output[0]):
            _logarithm(node.input[0], steps)
        nodes += steps.finished() or [node]
    graph.replace_nodes(nodes)
    return model


def _logarithm(x: str, step: Steps) -> None:
    """Add nodes for log x = 64 atanh((r - 1) / (r + 1)), where r is the 32nd root of x.

    OpenVINO computes a logarithm one value at a time, and these steps many at once.
    Four terms of that series are right to 1e-5 for x from 1e-5 to 1e5, and to 0.1% up to 1e15.
    """
    root = x
    for _ in range(ROOTS):
        root = step("Sqrt", root)
    t = step("Div", step("Sub", root, 1), step("Add", root, 1))
    square, factor = step("Mul", t, t), 2 ** (ROOTS + 1)
    series: str | float = factor / 7
    for power in (5, 3, 1):
        series = step("Add", step("Mul", square, series), factor / power)
    step("Mul", t, series)


def take_by_columns(stage: ModelProto) -> bool:
    """If a stage begins by transposing its input, make it take that transposed, and say so."""
    graph, points = Graph(stage), stage.graph.input[0]
    readers = graph.consumers[points.name]
    kinds = {node.op_type for node in readers}
    if len(graph.shape(points.name) or ()) != 2 or kinds - {"Shape"} != {"Transpose"}:
        return False
    if any(graph.attributes(node).get("end") != 1 for node in readers if node.op_type == "Shape"):
        return False
    for node in readers:
        del node.attribute[:]
        if node.op_type == "Shape":  # it asks for the number of rows
            node.attribute.append(onnx.helper.make_attribute("start", 1))
        else:
            node.op_type = "Identity"
    points.type.tensor_type.shape.dim.reverse()
    return True


def _outer_convolution(node: NodeProto, step: Steps, graph: Graph) -> None:
    """Add nodes that do a first or last 1 x 1 convolution as a matrix product.

    OpenVINO convolves with the channels last, and is slow to reorder a tensor. The product reorders
    it at no extra cost.
    """
    if not graph.has_fixed_weights(node):
        return
    weights, *bias = graph.weights(node)
    shape, result = graph.shape(node.input[0]), graph.shape(node.output[0])
    if not shape or not result or None in (*shape, *result):
        return
    if shape != [1, weights.shape[1], *result[2:]] or weights.shape[2:] != (1, 1):
        return
    matrix, inputs = weights[..., 0, 0], weights.shape[1]
    if not graph.consumers[node.output[0]]:
        last = step("Transpose", node.input[0], perm=[0, 2, 3, 1])
        pixels = step("Reshape", last, np.array([-1, inputs]))
        planes = step("Gemm", matrix, pixels, *(b[:, None] for b in bias), transB=1)
        step("Reshape", planes, np.array(result))
    elif node.input[0] not in graph.producer:
        planes = step("Reshape", node.input[0], np.array([inputs, -1]))
        product = step("Gemm", matrix, planes, *(b[:, None] for b in bias))
        step("Reshape", product, np.array(result))
