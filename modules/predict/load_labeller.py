"""Opens a checkpoint or an ONNX file, and loads the labeller that runs it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path

import torch

from rangeseg.common.distributed.ranks import Ranks
from rangeseg.common.errors import UserError
from rangeseg.common.files import expand
from rangeseg.config.load import Config, Overrides
from rangeseg.dataset.layouts.bag import is_bag
from rangeseg.dataset.layouts.pairing import scan_files
from rangeseg.modules.checkpoint.saved_model import (
    CENET_NAMES,
    STARTER,
    SavedModel,
    find_checkpoint,
    is_onnx,
    read_checkpoint,
    read_model_file,
)
from rangeseg.modules.inference.ensemble import EnsembleLabeller
from rangeseg.modules.inference.labeller import Labeller
from rangeseg.modules.inference.torch_labeller import TorchLabeller, labelling_compute
from rangeseg.modules.networks import CUSTOM
from rangeseg.modules.user_code import Given


def open_model(place: str | Path) -> SavedModel:
    """Open a checkpoint, the best one of a run folder, or an ONNX file."""
    path, content = read_model_file(place)
    if not is_onnx(path, content):
        return read_checkpoint(path, content)
    from rangeseg.modules.onnx.exported_model import read_exported

    return read_exported(path, content)


def as_paths(places: str | Path | Sequence[str | Path]) -> list[Path]:
    """Return Python's argument for one model or several as a list."""
    if not places:
        raise UserError("no model is named.")
    return list(map(expand, [places] if isinstance(places, str | Path) else places))


def models_and_scans(places: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """Part a command's paths into the models, which come first, and the scans."""

    def is_model(place: Path) -> bool:
        if str(place).lower() == STARTER and not place.exists():
            return True
        if not (place.is_dir() and find_checkpoint(place)):
            return place.suffix.lower() in (".pt", ".pth", ".onnx") or place.name in CENET_NAMES
        # A folder of scans stays one, although a checkpoint lies in it.
        scans = {file.name for file in scan_files(place)} - {"log.txt", "model.txt"}
        return not (scans or is_bag(place))

    models = [places[0], *takewhile(is_model, places[1:])]
    return models, list(places[len(models) :])


@dataclass(frozen=True)
class LabellerOptions:
    """How a model is to be run: the flags --set, --network, --device and --runtime, and by whom."""

    overrides: Overrides = ()
    network: Given | None = None
    device: str | torch.device | None = None
    runtime: str | None = None
    ranks: Ranks = field(default_factory=Ranks)

    def load(self, model: SavedModel, config: Config, warn: Callable[[str], None]) -> Labeller:
        """Return the labeller for `model`. `config` must have the overrides applied already."""
        if model.weights:  # an ONNX file has none
            if self.runtime:
                raise UserError(f"--runtime is for ONNX files, and {model.path} is a checkpoint.")
            compute = labelling_compute(config, self.overrides, self.device, self.ranks, warn)
            return TorchLabeller(model, config, compute, self.network, warn)
        if self.network:
            raise UserError(f"{model.path} holds its network. Leave out --network.")
        if self.device and str(self.device).lower() != "cpu":
            raise UserError(f"{model.path} runs on the CPU. For {self.device}, use the checkpoint.")
        from rangeseg.modules.onnx.exported_model import OnnxLabeller

        return OnnxLabeller(model, config, self.runtime, warn)

    def load_together(
        self, models: Sequence[SavedModel], config: Config, warn: Callable[[str], None]
    ) -> Labeller:
        """Return the labeller for the mean of one or more models. `config` is the first one's."""
        configs = [config, *(model.configured(self.overrides) for model in models[1:])]
        custom = [each.arch.network.name == CUSTOM for each in configs]
        for_built_in = replace(self, network=None) if any(custom) else self
        members = [
            (self if is_custom else for_built_in).load(model, its_config, warn)
            for model, its_config, is_custom in zip(models, configs, custom, strict=True)
        ]
        return EnsembleLabeller(members) if len(members) > 1 else members[0]
