"""Navigating and editing an ONNX graph: which node produces a tensor, and which consume it."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto


def with_outputs(content: bytes, names: Collection[str]) -> bytes:
    """Return the bytes of a graph that computes only the outputs of these names."""
    model = onnx.load_from_string(content)
    for output in [output for output in model.graph.output if output.name not in names]:
        model.graph.output.remove(output)
    graph = Graph(model)
    graph.replace_nodes(graph.nodes)
    return model.SerializeToString()


def read_by(node: NodeProto) -> list[str]:
    """Return the names of a node's inputs, and of the tensors that its branches or loop read."""
    inner = (each for attribute in node.attribute for each in attribute.g.node)
    return [*node.input, *(name for each in inner for name in read_by(each))]


class Steps:
    """The nodes that take one node's place. A call adds a node, and returns its output's name."""

    def __init__(self, replaced: NodeProto, graph: "Graph") -> None:
        self.output, self.graph = replaced.output[0], graph
        self.nodes: list[NodeProto] = []

    def __call__(self, kind: str, *inputs: str | float | np.ndarray, **attributes: Any) -> str:
        name, names = f"{self.output} {len(self.nodes)}", []
        for place, operand in enumerate(inputs):
            if not isinstance(operand, str):
                values = (
                    operand if isinstance(operand, np.ndarray) else np.array(operand, np.float32)
                )
                operand = self.graph.constant(f"{name} input {place}", values)
            names.append(operand)
        self.nodes.append(self.graph.node(kind, names, name, **attributes))
        return name

    def finished(self) -> list[NodeProto]:
        if self.nodes:
            self.nodes[-1].output[0] = self.output
        return self.nodes


class Graph:
    """An index of a model's nodes by the names of their tensors, with helpers for editing them."""

    def __init__(self, model: ModelProto) -> None:
        self.model = model
        self.nodes = list(model.graph.node)  # each comes after those whose outputs it uses
        self.constants = {tensor.name: tensor for tensor in model.graph.initializer}
        self.producer = {name: node for node in self.nodes for name in node.output}
        self.consumers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in self.nodes:
            for name in read_by(node):
                self.consumers[name].append(node)
        described = (*model.graph.input, *model.graph.value_info, *model.graph.output)
        self.types = {value.name: value.type.tensor_type for value in described}
        self.convolutions = [node for node in self.nodes if node.op_type == "Conv"]

    def value(self, name: str) -> np.ndarray | None:
        """Return the values of a constant tensor, or None if `name` is no constant."""
        if name not in self.constants:
            return None
        return onnx.numpy_helper.to_array(self.constants[name])

    def has_fixed_weights(self, convolution: NodeProto) -> bool:
        return all(name in self.constants for name in convolution.input[1:])

    def weights(self, convolution: NodeProto) -> list[np.ndarray]:
        """Return the kernel, and the bias if any, of a convolution that `has_fixed_weights`."""
        return [np.asarray(self.value(name)) for name in convolution.input[1:]]

    def shape(self, name: str) -> list[int | None] | None:
        """Return a tensor's shape, with None for a length that varies, or None if unknown."""
        if name in self.constants:
            return list(self.constants[name].dims)
        if name not in self.types or not self.types[name].HasField("shape"):
            return None
        return [
            d.dim_value if d.HasField("dim_value") else None for d in self.types[name].shape.dim
        ]

    def is_float(self, name: str) -> bool:
        return name in self.types and self.types[name].elem_type == onnx.TensorProto.FLOAT

    def attributes(self, node: NodeProto) -> dict[str, Any]:
        return {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}

    def downstream(self, names: Iterable[str]) -> set[str]:
        """Return the names of these tensors, and of all that the graph computes from them."""
        reached = set(names)
        for node in self.nodes:
            if not reached.isdisjoint(read_by(node)):
                reached.update(node.output)
        return reached

    def upstream(self, names: Iterable[str]) -> set[str]:
        """Return the names of these tensors, and of all that they are computed from."""
        reached = set(names)
        for node in reversed(self.nodes):
            if not reached.isdisjoint(node.output):
                reached.update(read_by(node))
        return reached

    def constant(self, name: str, values: np.ndarray) -> str:
        if name not in self.constants:
            self.model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
            self.constants[name] = self.model.graph.initializer[-1]
        return name

    def node(self, kind: str, inputs: list[str], output: str, **attributes: Any) -> NodeProto:
        return onnx.helper.make_node(kind, inputs, [output], f"{kind} {output}", **attributes)

    def replace_nodes(self, nodes: list[NodeProto]) -> None:
        """Give the model these nodes, less any that no output needs. This index is then stale."""
        graph = self.model.graph
        self.nodes = [onnx.NodeProto.FromString(node.SerializeToString()) for node in nodes]
        needed = self.upstream(output.name for output in graph.output)
        del graph.node[:]
        graph.node.extend(node for node in self.nodes if not needed.isdisjoint(node.output))
        for entries in (graph.initializer, graph.value_info):
            for index in reversed(range(len(entries))):
                if entries[index].name not in needed:
                    del entries[index]
