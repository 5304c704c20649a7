"""Running an ONNX file in onnxruntime or OpenVINO, whole or in stages, with no telemetry."""

import io
import os
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import cache
from importlib.util import find_spec
from types import ModuleType
from typing import Any, Literal

import numpy as np
import onnx
import torch
from onnx import ModelProto, ValueInfoProto

from rangeseg.common.errors import UserError, require
from rangeseg.config.schema import choose
from rangeseg.modules.inference.labeller import BACK_PROJECTION, NETWORK, PROJECTION, STAGES, Timer
from rangeseg.modules.onnx.graph import Graph, read_by
from rangeseg.modules.onnx.openvino_rewrites import for_openvino, take_by_columns

# From a graph's inputs to its outputs, both in the graph's order.
Runner = Callable[..., Sequence[np.ndarray]]


class StagedGraph:
    """A graph that runs as separate stages, each of which takes earlier tensors by name."""

    def __init__(self, content: bytes, prepare: Callable[[ModelProto], Runner]) -> None:
        model = onnx.load_from_string(content)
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


def cut(model: ModelProto) -> dict[str, ModelProto]:
    """Cut a graph before its first and after its last convolutions. Return the stages by name."""
    graph = Graph(model)
    stage_of = _stage_of_tensors(graph)
    if len(set(stage_of.values())) == 1:
        return {NETWORK if graph.convolutions else "whole graph": model}

    taken: dict[str, set[str]] = {stage: set() for stage in STAGES}
    inputs = set(_names(model.graph.input))
    for node in graph.nodes:
        for stage in {stage_of[name] for name in node.output if name in stage_of}:
            taken[stage].update(
                name
                for name in read_by(node)
                if name in inputs or stage_of.get(name, stage) != stage
            )
    handed_on = set(_names(model.graph.output)).union(*taken.values()) - inputs
    extractor = onnx.utils.Extractor(onnx.shape_inference.infer_shapes(model))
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


def _names(tensors: Iterable[ValueInfoProto]) -> list[str]:
    return [tensor.name for tensor in tensors]


def import_onnxruntime() -> ModuleType:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it is read at the import
    onnxruntime = require("onnxruntime", "onnx")
    onnxruntime.disable_telemetry_events()
    return onnxruntime


def import_openvino() -> ModuleType:
    """Import OpenVINO with its telemetry package hidden, so that it reports nothing."""
    hidden = "openvino_telemetry"
    if hidden in sys.modules:
        return require("openvino", "openvino")
    sys.modules[hidden] = None  # type: ignore[assignment]
    try:
        return require("openvino", "openvino")
    finally:
        del sys.modules[hidden]


@cache
def _openvino_core() -> Any:
    """Return the one OpenVINO core that the whole process shares.

    Each core gives the process a stack for its signal handlers. If two are dropped in the order in
    which they were made, a freed stack stays in use, and the next Ctrl-C is a segmentation fault.
    """
    return import_openvino().Core()


class Session(ABC):
    """One graph in a runtime, which uses as many threads as torch. Threads may share it."""

    name: str
    # The order in memory in which it reads points (N, columns) fastest, as numpy names it.
    order: Literal["C", "F"] = "C"

    @abstractmethod
    def __init__(self, content: bytes) -> None: ...

    @abstractmethod
    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]:
        """Run the graph. The inputs and the outputs are in the graph's order."""

    @classmethod
    def opened(cls, content: bytes, source: object) -> "Session":
        """Load a graph, and turn any failure of the runtime into a message on `source`."""
        try:
            return cls(content)
        except (UserError, MemoryError):
            raise
        except Exception as error:
            (other,) = set(RUNTIMES) - {cls.name}
            raise UserError(
                f"{cls.name} cannot run {source}: it lacks one of the network's operators, or the "
                f"file is damaged. Try --runtime {other}; --debug prints the cause."
            ) from error

    @classmethod
    def of_stage(cls, stage: ModelProto) -> Runner:
        """Return a function that runs one stage of a `StagedGraph`, for one thread at a time."""
        return cls(stage.SerializeToString())


class Onnxruntime(Session):
    """A session of onnxruntime, which runs on any processor."""

    name = "onnxruntime"

    def __init__(self, content: bytes) -> None:
        onnxruntime = import_onnxruntime()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 4  # what fails raises an error as well
        self._session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        self._names = [entry.name for entry in self._session.get_inputs()]

    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]:
        return self._session.run(None, dict(zip(self._names, inputs, strict=True)))


class OpenVino(Session):
    """A session of OpenVINO, which is usually the faster runtime.

    It runs the graph in its stages. The network then has fixed shapes, and what OpenVINO does to a
    graph with int8 layers cannot reach the geometry.
    """

    name, order = "openvino", "F"

    def __init__(self, content: bytes) -> None:
        self._graph, self._lock = StagedGraph(content, self.of_stage), threading.Lock()

    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]:
        with self._lock:
            return [output.copy() for output in self._graph(*inputs)]

    @classmethod
    def of_stage(cls, stage: ModelProto) -> Runner:
        """Compile one stage. Its outputs are OpenVINO's memory, which the next call overwrites."""
        core = _openvino_core()
        settings = {
            # Left to itself it takes bf16 where it can, which moves points into other pixels.
            "INFERENCE_PRECISION_HINT": "f32",
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "ENABLE_CPU_PINNING": False,
        }
        rewritten = for_openvino(stage)
        by_columns = take_by_columns(rewritten)
        graph = core.read_model(io.BytesIO(rewritten.SerializeToString()))
        request = core.compile_model(graph, "CPU", settings).create_infer_request()

        def run(first: np.ndarray, *others: np.ndarray) -> Sequence[np.ndarray]:
            inputs = [first.T if by_columns else first, *others]
            return request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple()

        return run


RUNTIMES: dict[str, type[Session]] = {"openvino": OpenVino, "onnxruntime": Onnxruntime}


def choose_runtime(name: str | None) -> type[Session]:
    if name is None:
        return OpenVino if find_spec("openvino") else Onnxruntime
    return RUNTIMES[choose(name, RUNTIMES, "runtime")]
