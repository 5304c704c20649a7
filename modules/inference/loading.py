"""From a checkpoint or an ONNX file to its labeller."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from rangeseg.common.errors import UserError
from rangeseg.config.load import Config, Overrides
from rangeseg.modules.checkpoint.saved_model import SavedModel
from rangeseg.modules.inference.labeller import Labeller
from rangeseg.modules.inference.loaded_graph import LoadedGraph
from rangeseg.modules.inference.loaded_model import LoadedModel, labelling_compute
from rangeseg.modules.inference.runtimes import choose_runtime
from rangeseg.modules.user_code import Given


@dataclass(frozen=True)
class Running:
    """How a model is to be run: the flags --set, --network, --device and --runtime."""

    overrides: Overrides = ()
    network: Given | None = None
    device: str | torch.device | None = None
    runtime: str | None = None

    def load(self, model: SavedModel, config: Config, warn: Callable[[str], None]) -> Labeller:
        """`config` has the overrides already."""
        if not model.exported:
            if self.runtime:
                raise UserError(f"--runtime is for ONNX files, and {model.path} is a checkpoint.")
            compute = labelling_compute(config, self.overrides, self.device, warn)
            return LoadedModel(model, config, compute, self.network, warn)
        if self.network:
            raise UserError(f"{model.path} holds its network. Leave out --network.")
        if self.device and str(self.device).lower() != "cpu":
            raise UserError(f"{model.path} runs on the CPU. For {self.device}, use the checkpoint.")
        return LoadedGraph(model, config, choose_runtime(self.runtime), warn)
