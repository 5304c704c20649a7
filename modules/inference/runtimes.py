"""The two programs that can run an ONNX file, with their telemetry turned off."""

import io
import os
import sys
import threading
from abc import ABC, abstractmethod
from functools import cache
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import numpy as np
import torch

from rangeseg.common.errors import require
from rangeseg.config.schema import choose
from rangeseg.modules.inference.for_openvino import for_openvino
from rangeseg.modules.inference.onnx_graph import stages


def import_onnxruntime() -> ModuleType:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it is read at the import
    onnxruntime = require("onnxruntime", "onnx")
    onnxruntime.disable_telemetry_events()
    return onnxruntime


def import_openvino() -> ModuleType:
    """It reports its own import, unless the package that sends the reports seems to be missing."""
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
    """One for the whole process.

    Each core gives the process a stack for its signal handlers. If two are dropped in the order in
    which they were made, a freed stack stays in use, and the next Ctrl-C is a segmentation fault.
    """
    return import_openvino().Core()


class Session(ABC):
    """One graph, on as many of the processor's threads as torch takes. Threads may share it."""

    name: str

    @abstractmethod
    def __init__(self, content: bytes) -> None: ...

    @abstractmethod
    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]:
        """Inputs and outputs are in the graph's order."""


class Onnxruntime(Session):
    """Runs on any processor."""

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
    """Usually the faster one.

    It runs the graph in its stages. The network then has fixed shapes, and what OpenVINO does to a
    graph with int8 layers cannot reach the geometry.
    """

    name = "openvino"

    def __init__(self, content: bytes) -> None:
        core = _openvino_core()
        settings = {
            # Left to itself it takes bf16 where it can, which moves points into other pixels.
            "INFERENCE_PRECISION_HINT": "f32",
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "ENABLE_CPU_PINNING": False,
        }
        model = require("onnx", "openvino").load_from_string(content)
        self._inputs, self._outputs = _names(model)
        self._stages, self._lock = [], threading.Lock()
        for stage in stages(model).values():
            graph = core.read_model(io.BytesIO(for_openvino(stage).SerializeToString()))
            request = core.compile_model(graph, "CPU", settings).create_infer_request()
            self._stages.append((request, *_names(stage)))

    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]:
        tensors = dict(zip(self._inputs, inputs, strict=True))
        with self._lock:
            for request, taken, made in self._stages:
                given = [tensors[name] for name in taken]
                results = request.infer(given, share_inputs=True, share_outputs=True)
                tensors.update(zip(made, results.values(), strict=True))
            return [tensors[name].copy() for name in self._outputs]


def _names(model: Any) -> tuple[list[str], list[str]]:
    """Of an ONNX model's inputs, and of its outputs."""
    return [i.name for i in model.graph.input], [o.name for o in model.graph.output]


RUNTIMES: dict[str, type[Session]] = {"openvino": OpenVino, "onnxruntime": Onnxruntime}


def choose_runtime(name: str | None) -> type[Session]:
    if name is None:
        return OpenVino if find_spec("openvino") else Onnxruntime
    return RUNTIMES[choose(name, RUNTIMES, "runtime")]
