"""Rewrites a graph in the operators that OpenVINO runs fastest. The file suits onnxruntime."""

from copy import deepcopy
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto

from rangeseg.modules.onnx.graph import Graph

ROOTS = 5


def for_openvino(stage: ModelProto) -> ModelProto:
    """Return a copy of one stage of a `StagedGraph` that OpenVINO runs faster."""
    model = deepcopy(stage)
    graph, nodes = Graph(model), []
    for node in graph.nodes:
        steps = _Steps(node, graph)
        if node.op_type == "GatherElements" and len(graph.shape(node.input[0]) or ()) == 1:
            node.op_type = "Gather"
        elif node.op_type == "Conv":
            _outer_convolution(node, steps, graph)
        # Among int8 layers, OpenVINO would take these steps' factors for a quantisation's.
        elif node.op_type in ("Log", "Sign") and not graph.convolutions and _is_float(node, graph):
            (_logarithm if node.op_type == "Log" else _sign)(node.input[0], steps)
        nodes += steps.finished() or [node]
    graph.replace_nodes(nodes)
    return model


def _is_float(node: NodeProto, graph: Graph) -> bool:
    kind = graph.types.get(node.output[0])
    return kind is not None and kind.elem_type == onnx.TensorProto.FLOAT


class _Steps:
    """The nodes that take one node's place. A call adds a node, and returns its output's name."""

    def __init__(self, replaced: NodeProto, graph: Graph) -> None:
        self.output, self.graph = replaced.output[0], graph
        self.nodes: list[NodeProto] = []

    def __call__(self, kind: str, *inputs: str | float | np.ndarray, **attributes: Any) -> str:
        name, names = f"{self.output} {len(self.nodes)}", []
        for place, given in enumerate(inputs):
            if not isinstance(given, str):
                values = given if isinstance(given, np.ndarray) else np.array(given, np.float32)
                given = self.graph.constant(f"{name} input {place}", values)
            names.append(given)
        self.nodes.append(self.graph.node(kind, names, name, **attributes))
        return name

    def finished(self) -> list[NodeProto]:
        if self.nodes:
            self.nodes[-1].output[0] = self.output
        return self.nodes


def _sign(x: str, step: _Steps) -> None:
    step("Clip", step("Mul", x, 1e38), -1, 1)


def _logarithm(x: str, step: _Steps) -> None:
    """Add nodes for log x = 64 atanh((r - 1) / (r + 1)), where r is the 32nd root of x.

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


def _outer_convolution(node: NodeProto, step: _Steps, graph: Graph) -> None:
    """Add nodes that do a first or last 1 x 1 convolution as a matrix product.

    OpenVINO convolves with the channels last, and is slow to reorder a tensor. The product reorders
    it at no extra cost.
    """
    if not graph.has_fixed_weights(node):
        return
    weights, *bias = graph.weights(node)
    given, result = graph.shape(node.input[0]), graph.shape(node.output[0])
    if not given or not result or None in (*given, *result):
        return
    if given != [1, weights.shape[1], *result[2:]] or weights.shape[2:] != (1, 1):
        return
    matrix, inputs = weights[..., 0, 0], weights.shape[1]
    if not graph.consumers[node.output[0]]:
        last = step("Transpose", node.input[0], perm=[0, 2, 3, 1])
        pixels = step("Reshape", last, np.array([-1, inputs]))
        planes = step("Gemm", matrix, pixels, *(b[:, None] for b in bias), transB=1)
        step("Reshape", planes, np.array(result))
    elif node.input[0] not in graph.producer:
        planes = step("Reshape", node.input[0], np.array([inputs, -1]))
        pixels = step("Gemm", planes, matrix.T, *bias, transA=1)
        step(
            "Transpose", step("Reshape", pixels, np.array([1, *result[2:], -1])), perm=[0, 3, 1, 2]
        )
