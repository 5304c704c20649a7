"""Finding one's way in an ONNX graph: who makes and who uses a tensor."""

import json
from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from rangeseg.common.errors import require

if TYPE_CHECKING:
    from onnx import ModelProto, NodeProto


def set_metadata(model: "ModelProto", values: dict[str, Any]) -> None:
    """Each value as JSON. Other keys stay."""
    stored = {entry.key: entry.value for entry in model.metadata_props}
    stored |= {key: json.dumps(value) for key, value in values.items()}
    require("onnx", "onnx").helper.set_model_props(model, stored)


class Graph:
    """A model's nodes by their tensors' names, and the means to give it other nodes."""

    def __init__(self, model: "ModelProto") -> None:
        self.onnx, self.model = require("onnx", "onnx"), model
        self.nodes = list(model.graph.node)  # each comes after those whose outputs it uses
        self.constants = {tensor.name: tensor for tensor in model.graph.initializer}
        self.maker = {name: node for node in self.nodes for name in node.output}
        self.users: dict[str, list[NodeProto]] = defaultdict(list)
        for node in self.nodes:
            for name in node.input:
                self.users[name].append(node)
        described = (*model.graph.input, *model.graph.value_info, *model.graph.output)
        self.types = {value.name: value.type.tensor_type for value in described}
        self.convolutions = [node for node in self.nodes if node.op_type == "Conv"]

    def value(self, name: str) -> np.ndarray | None:
        """Of a constant, and None for any other tensor."""
        if name not in self.constants:
            return None
        return self.onnx.numpy_helper.to_array(self.constants[name])

    def has_fixed_weights(self, convolution: "NodeProto") -> bool:
        return all(name in self.constants for name in convolution.input[1:])

    def weights(self, convolution: "NodeProto") -> list[np.ndarray]:
        """The kernel, and the bias if there is one, of a convolution that `has_fixed_weights`."""
        return [np.asarray(self.value(name)) for name in convolution.input[1:]]

    def shape(self, name: str) -> list[int | None] | None:
        """With None for a length that depends on the scan. None itself if nothing is known."""
        if name in self.constants:
            return list(self.constants[name].dims)
        if name not in self.types or not self.types[name].HasField("shape"):
            return None
        return [
            d.dim_value if d.HasField("dim_value") else None for d in self.types[name].shape.dim
        ]

    def attributes(self, node: "NodeProto") -> dict[str, Any]:
        return {a.name: self.onnx.helper.get_attribute_value(a) for a in node.attribute}

    def downstream(self, names: Iterable[str]) -> set[str]:
        """These tensors, and all that are computed from them."""
        found = set(names)
        for node in self.nodes:
            if not found.isdisjoint(node.input):
                found.update(node.output)
        return found

    def upstream(self, names: Iterable[str]) -> set[str]:
        """These tensors, and all that they are computed from."""
        found = set(names)
        for node in reversed(self.nodes):
            if not found.isdisjoint(node.output):
                found.update(node.input)
        return found

    def constant(self, name: str, values: np.ndarray) -> str:
        if name not in self.constants:
            self.model.graph.initializer.append(self.onnx.numpy_helper.from_array(values, name))
            self.constants[name] = self.model.graph.initializer[-1]
        return name

    def node(self, kind: str, inputs: list[str], output: str, **attributes: Any) -> "NodeProto":
        return self.onnx.helper.make_node(kind, inputs, [output], f"{kind} {output}", **attributes)

    def replace_nodes(self, nodes: list["NodeProto"]) -> None:
        """Whatever no output needs any more is dropped. This object is then out of date."""
        graph = self.model.graph
        self.nodes = [self.onnx.NodeProto.FromString(node.SerializeToString()) for node in nodes]
        needed = self.upstream(output.name for output in graph.output)
        del graph.node[:]
        graph.node.extend(node for node in self.nodes if not needed.isdisjoint(node.output))
        for entries in (graph.initializer, graph.value_info):
            for index in reversed(range(len(entries))):
                if entries[index].name not in needed:
                    del entries[index]
