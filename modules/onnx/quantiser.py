"""Convolutions in 8 bits, written as ONNX's standard pairs of quantising and dequantising nodes.

Everything up to the first convolutions stays in fp32, and so do they: 8 bits cannot hold a range.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from copy import deepcopy
from typing import TYPE_CHECKING

import numpy as np

from rangeseg.modules.onnx.graph import Graph, set_metadata
from rangeseg.modules.onnx.runtimes import Onnxruntime

if TYPE_CHECKING:
    from onnx import ModelProto, NodeProto

# 7 bits. A processor without VNNI adds two products up in 16 bits, which 8 would overflow.
MAX_WEIGHT = 63
LEVELS = 255
VALUES_PER_SCAN = 30_000  # of each map, for choosing its range

Grid = tuple[np.float32, np.uint8]  # the step between two levels, and the level that means 0


def best_grid(values: np.ndarray) -> Grid:
    """The one with the least squared error. Cutting off rare values makes the steps finer."""

    def grid(share: float) -> Grid:
        low, high = min(values.min(), 0), max(values.max(), 0)
        reach = share * max(-low, high)
        low, high = max(low, -reach), min(high, reach)
        step = max((high - low) / LEVELS, 1e-12)
        return np.float32(step), np.uint8(round(-low / step))

    def error(candidate: Grid) -> float:
        step, zero = float(candidate[0]), int(candidate[1])
        return np.square((values / step).round().clip(-zero, LEVELS - zero) * step - values).sum()

    return min(map(grid, np.linspace(0.2, 1, 17)), key=error)


class Quantiser:
    """Measures a graph's maps once, and then gives it with any of its `layers` in 8 bits."""

    def __init__(self, model: "ModelProto", inputs: Iterable[np.ndarray]) -> None:
        self.model = model
        graph = Graph(model)
        convolved = [node.output[0] for node in graph.convolutions]
        convolving = [node.input[0] for node in graph.convolutions]
        after_first, before_last = graph.downstream(convolved), graph.upstream(convolving)
        # A runtime takes its integer kernel only if the input and the output are both quantised.
        self._maps = {
            node.output[0]: (_unwrapped(node, graph), _output_of(node, graph))
            for node in graph.convolutions
            if node.input[0] in after_first
            and node.output[0] in before_last
            and graph.has_fixed_weights(node)
        }
        self.layers = list(self._maps)
        measured = dict.fromkeys(name for maps in self._maps.values() for name in maps)
        values = _sampled(model, list(measured), inputs) if measured else {}
        self._grids = {name: best_grid(own) for name, own in values.items()}

    def with_layers(self, layers: Sequence[str]) -> "ModelProto":
        model = deepcopy(self.model)
        graph = Graph(model)
        grids = {name: self._grids[name] for layer in layers for name in self._maps[layer]}
        nodes = []
        for node in graph.nodes:
            if node.output[0] in layers:
                given = self._maps[node.output[0]][0]
                nodes += _quantised_weights(node, grids[given][0], graph)
                if given != node.input[0]:
                    nodes += _wrapped_in_int8(node, given, grids[given], graph)
            nodes.append(node)
            for place, name in enumerate(node.output):
                if name in grids:
                    node.output[place] = f"{name} in fp32"
                    nodes += _rounded(node.output[place], name, grids[name], graph)
        graph.replace_nodes(nodes)
        set_metadata(model, {"precision": "int8"})
        return model


def _output_of(convolution: "NodeProto", graph: Graph) -> str:
    """After its ReLU if it has one, since quantising cuts off what is below 0 as well."""
    users = graph.users[convolution.output[0]]
    return (users[0] if [user.op_type for user in users] == ["Relu"] else convolution).output[0]


def _unwrapped(convolution: "NodeProto", graph: Graph) -> str:
    """Its input, before any columns from across the seam were joined to it."""
    joined = graph.maker[convolution.input[0]]
    if joined.op_type == "Concat" and len(joined.input) == 3:
        left, whole, right = joined.input
        sides = [graph.maker.get(name) for name in (left, right)]
        if all(side and side.op_type == "Slice" and side.input[0] == whole for side in sides):
            return whole
    return convolution.input[0]


def _wrapped_in_int8(node: "NodeProto", whole: str, grid: Grid, graph: Graph) -> list["NodeProto"]:
    """Joins those columns to the 8-bit map, and makes the result the convolution's input."""
    name, levels = node.output[0], f"{whole} in int8"
    step, zero = f"{whole} step", f"{whole} zero"
    joined = graph.maker[node.input[0]]
    left, right = (
        graph.node("Slice", [levels, *graph.maker[side].input[1:]], f"{name} {side}")
        for side in joined.input[::2]
    )
    parts = [left.output[0], levels, right.output[0]]
    nodes = [
        left,
        right,
        graph.node("Concat", parts, f"{name} wrapped", **graph.attributes(joined)),
    ]

    pads: list[int] = next((entry.ints for entry in node.attribute if entry.name == "pads"), [])
    if any(pads) and grid[1]:  # or OpenVINO would convolve this layer in fp32
        widths = graph.constant(f"{name} pads", np.array([0, 0, *pads[:2], 0, 0, *pads[2:]]))
        nodes.append(graph.node("Pad", [f"{name} wrapped", widths, zero], f"{name} padded"))
        pads[:] = [0] * len(pads)
    node.input[0] = f"{name} input"
    return [
        *nodes,
        graph.node("DequantizeLinear", [nodes[-1].output[0], step, zero], node.input[0]),
    ]


def _sampled(
    model: "ModelProto", names: list[str], inputs: Iterable[np.ndarray]
) -> dict[str, np.ndarray]:
    """Some of each map's values. All of them would not fit into the memory."""
    probe = deepcopy(model)
    graph, rng = Graph(probe), np.random.default_rng(0)
    flat = graph.constant("flat", np.array([-1]))
    nodes = list(graph.nodes)
    del probe.graph.output[:]
    for name in names:
        size = np.prod(np.array(graph.shape(name)))
        places = graph.constant(f"{name} places", np.sort(rng.integers(size, size=VALUES_PER_SCAN)))
        # Right after the map, so that its memory is free again at once.
        after = next(i for i, node in enumerate(nodes) if name in node.output) + 1
        nodes[after:after] = [
            graph.node("Reshape", [name, flat], f"{name} flat"),
            graph.node("Gather", [f"{name} flat", places], f"{name} sample"),
        ]
        probe.graph.output.add().name = f"{name} sample"
    graph.replace_nodes(nodes)

    session, samples = Onnxruntime(probe.SerializeToString()), defaultdict(list)
    for given in inputs:
        for name, values in zip(names, session(given), strict=True):
            samples[name].append(values)
    return {name: np.concatenate(parts) for name, parts in samples.items()}


def _rounded(source: str, target: str, grid: Grid, graph: Graph) -> list["NodeProto"]:
    step = graph.constant(f"{target} step", np.array(grid[0]))
    zero = graph.constant(f"{target} zero", np.array(grid[1]))
    return [
        graph.node("QuantizeLinear", [source, step, zero], f"{target} in int8"),
        graph.node("DequantizeLinear", [f"{target} in int8", step, zero], target),
    ]


def _quantised_weights(
    node: "NodeProto", input_step: np.float32, graph: Graph
) -> list["NodeProto"]:
    """Each output channel has a step of its own. The convolution gets these nodes as its inputs."""
    weights, *biases = graph.weights(node)
    steps = np.abs(weights).max((1, 2, 3)) / MAX_WEIGHT
    for bias in biases:  # a channel whose weights have decayed must still hold its bias
        steps = np.maximum(steps, np.abs(bias) / input_step / 2**30)
    steps = np.maximum(steps, 1e-12).astype(np.float32)
    parts = [((weights / steps[:, None, None, None]).round().astype(np.int8), steps)]
    parts += [
        ((b / (steps * input_step)).round().astype(np.int32), steps * input_step) for b in biases
    ]

    nodes = []
    for place, (levels, own_steps) in enumerate(parts, 1):
        name = node.input[place] = f"{node.output[0]} input {place}"
        constants = {
            "levels": levels,
            "step": own_steps,
            "zero": np.zeros(len(steps), levels.dtype),
        }
        inputs = [graph.constant(f"{name} {key}", value) for key, value in constants.items()]
        nodes.append(graph.node("DequantizeLinear", inputs, name, axis=0))
    return nodes
