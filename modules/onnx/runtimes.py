"""The two programs that can run an ONNX file, with their telemetry turned off."""

import io
import os
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from rangeseg.common.errors import UserError, require
from rangeseg.config.schema import choose
from rangeseg.modules.onnx.openvino_rewrites import for_openvino
from rangeseg.modules.onnx.stages import Runner, StagedGraph

if TYPE_CHECKING:
    from onnx import ModelProto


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
    def of_stage(cls, stage: "ModelProto") -> Runner:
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

    name = "openvino"

    def __init__(self, content: bytes) -> None:
        self._graph, self._lock = StagedGraph(content, self.of_stage), threading.Lock()

    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]:
        with self._lock:
            return [output.copy() for output in self._graph(*inputs)]

    @classmethod
    def of_stage(cls, stage: "ModelProto") -> Runner:
        """Compile one stage. Its outputs are OpenVINO's memory, which the next call overwrites."""
        core = _openvino_core()
        settings = {
            # Left to itself it takes bf16 where it can, which moves points into other pixels.
            "INFERENCE_PRECISION_HINT": "f32",
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "ENABLE_CPU_PINNING": False,
        }
        graph = core.read_model(io.BytesIO(for_openvino(stage).SerializeToString()))
        request = core.compile_model(graph, "CPU", settings).create_infer_request()

        def run(*inputs: np.ndarray) -> Sequence[np.ndarray]:
            return request.infer(list(inputs), share_inputs=True, share_outputs=True).to_tuple()

        return run


RUNTIMES: dict[str, type[Session]] = {"openvino": OpenVino, "onnxruntime": Onnxruntime}


def choose_runtime(name: str | None) -> type[Session]:
    if name is None:
        return OpenVino if find_spec("openvino") else Onnxruntime
    return RUNTIMES[choose(name, RUNTIMES, "runtime")]
