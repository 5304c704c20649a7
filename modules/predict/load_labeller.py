"""Opens a checkpoint or an ONNX file, and loads the labeller that runs it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from rangeseg.common.errors import UserError
from rangeseg.config.load import Config, Overrides
from rangeseg.modules.checkpoint.saved_model import (
    SavedModel,
    is_onnx,
    read_checkpoint,
    read_model_file,
)
from rangeseg.modules.inference.labeller import Labeller
from rangeseg.modules.inference.torch_labeller import TorchLabeller, labelling_compute
from rangeseg.modules.user_code import Given


def open_model(place: str | Path) -> SavedModel:
    """Open a checkpoint, the best one of a run folder, or an ONNX file."""
    path, content = read_model_file(place)
    if not is_onnx(path, content):
        return read_checkpoint(path, content)
    from rangeseg.modules.onnx.exported_model import read_exported

    return read_exported(path, content)


@dataclass(frozen=True)
class LabellerOptions:
    """How a model is to be run: the flags --set, --network, --device and --runtime."""

    overrides: Overrides = ()
    network: Given | None = None
    device: str | torch.device | None = None
    runtime: str | None = None

    def load(self, model: SavedModel, config: Config, warn: Callable[[str], None]) -> Labeller:
        """Return the labeller for `model`. `config` must have the overrides applied already."""
        if model.weights:  # an ONNX file has none
            if self.runtime:
                raise UserError(f"--runtime is for ONNX files, and {model.path} is a checkpoint.")
            compute = labelling_compute(config, self.overrides, self.device, warn)
            return TorchLabeller(model, config, compute, self.network, warn)
        if self.network:
            raise UserError(f"{model.path} holds its network. Leave out --network.")
        if self.device and str(self.device).lower() != "cpu":
            raise UserError(f"{model.path} runs on the CPU. For {self.device}, use the checkpoint.")
        from rangeseg.modules.onnx.exported_model import OnnxLabeller

        return OnnxLabeller(model, config, self.runtime, warn)
