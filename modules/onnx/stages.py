"""Cuts a graph into projection, network and back-projection, and runs them one after another."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

import numpy as np

from rangeseg.common.errors import require
from rangeseg.modules.onnx.graph import Graph

if TYPE_CHECKING:
    from onnx import ModelProto, ValueInfoProto

PROJECTION, NETWORK, BACK_PROJECTION = STAGES = ("projection", "network", "back-projection")

# From a graph's inputs to its outputs, both in the graph's order.
Runner = Callable[..., Sequence[np.ndarray]]
# Is entered for as long as the stage of that name runs.
Timer = Callable[[str], AbstractContextManager[object]]


class StagedGraph:
    """A graph that runs as separate stages, each of which takes earlier tensors by name."""

    def __init__(self, content: bytes, prepare: Callable[["ModelProto"], Runner]) -> None:
        model = require("onnx", "onnx").load_from_string(content)
        self._inputs, self._outputs = _names(model.graph.input), _names(model.graph.output)
        self._stages = {
            title: (prepare(part), _names(part.graph.input), _names(part.graph.output))
            for title, part in cut(model).items()
        }

    def __call__(self, *inputs: np.ndarray, timed: Timer = nullcontext) -> list[np.ndarray]:
        tensors = dict(zip(self._inputs, inputs, strict=True))
        for title, (run, taken, made) in self._stages.items():
            with timed(title):
                results = run(*(tensors[name] for name in taken))
            tensors.update(zip(made, results, strict=True))
        return [tensors[name] for name in self._outputs]


def cut(model: "ModelProto") -> dict[str, "ModelProto"]:
    """Cut a graph before its first and after its last convolutions. Return the stages by name."""
    graph = Graph(model)
    stage_of = _stage_of_tensors(graph)
    if len(set(stage_of.values())) == 1:
        return {NETWORK if graph.convolutions else "whole graph": model}

    taken: dict[str, set[str]] = {stage: set() for stage in STAGES}
    given = set(_names(model.graph.input))
    for node in graph.nodes:
        for stage in {stage_of[name] for name in node.output if name in stage_of}:
            from_before = (n for n in node.input if n in given or stage_of.get(n, stage) != stage)
            taken[stage].update(from_before)
    handed_on = set(_names(model.graph.output)).union(*taken.values()) - given
    extractor = graph.onnx.utils.Extractor(graph.onnx.shape_inference.infer_shapes(model))
    return {
        stage: extractor.extract_model(sorted(taken[stage]), made)
        for stage in STAGES
        if (made := sorted(name for name in handed_on if stage_of[name] == stage))
    }


def _stage_of_tensors(graph: Graph) -> dict[str, str]:
    """Return the stage of each tensor that lies between the graph's input and its outputs."""
    convolved = [node.output[0] for node in graph.convolutions]
    before_last, after_first = graph.upstream(convolved), graph.downstream(convolved)
    whole = graph.model.graph
    between = graph.downstream(_names(whole.input)) & graph.upstream(_names(whole.output))
    stage_of: dict[str, str] = {}
    for node in graph.nodes:
        if before_last.isdisjoint(node.output):
            stage = BACK_PROJECTION
        else:
            stage = NETWORK if node.output[0] in after_first else PROJECTION
        stage_of |= dict.fromkeys(between.intersection(node.output), stage)
    return stage_of


def _names(tensors: Iterable["ValueInfoProto"]) -> list[str]:
    return [tensor.name for tensor in tensors]
