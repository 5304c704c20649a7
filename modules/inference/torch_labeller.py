"""A checkpoint, loaded onto a device and ready to label scans."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, nn

from rangeseg.common.cpu import adapt_spinning
from rangeseg.common.device import (
    Compute,
    UnusableGpu,
    choose_compute,
    choose_device,
    has_precision,
)
from rangeseg.common.errors import UserError
from rangeseg.config.load import Config, Overrides, sets
from rangeseg.dataset.image.cloud import Cloud, stacked
from rangeseg.dataset.scan import MAX_POINTS, Scan
from rangeseg.modules.checkpoint.saved_model import SavedModel
from rangeseg.modules.inference.labeller import Labeller, PointLabels
from rangeseg.modules.inference.pipeline import PointPipeline, scans_per_batch
from rangeseg.modules.networks import build_network
from rangeseg.modules.user_code import Given, UserCode


def restore_network(model: SavedModel, config: Config, own: UserCode | None) -> nn.Module:
    """The model's network without its auxiliary heads."""
    if config.sensor.unmeasured or (model.config and config.sensor.features != model.features):
        raise UserError(
            f"{model.path} takes the features {', '.join(model.features)}, each with its mean and "
            "std. To change them, fine-tune it with train -p."
        )
    with torch.random.fork_rng(devices=[]):
        network = build_network(config.changed({"network.aux_heads": False}), own)
    weights = {key: w for key, w in model.weights.items() if not key.startswith("aux_head")}
    wanted = {(key, w.shape) for key, w in network.state_dict().items()}
    found = {(key, w.shape) for key, w in weights.items()}
    if wanted != found:
        name, channels = config.arch.network.name, config.arch.network.channels
        raise UserError(
            f"{model.path} does not fit a {name} network of {channels} channels and "
            f"{len(config.data.classes)} classes: {min(wanted ^ found)[0]} differs."
        )
    network.float().load_state_dict(weights)  # whatever the program's default dtype is
    return network


def _edited_network(model: SavedModel, own: UserCode | None) -> str | None:
    """A warning if the file is not the one that trained the weights. They may fit all the same."""
    used = [record for record in model.user_code if record.flag == "--network"]
    # Code that Python has passed lies in some script, which differs between training and use.
    if not (own and used and own.argument and used[-1].argument):
        return None
    if (own.name, own.sha256) == (used[-1].name, used[-1].sha256):
        return None
    return (
        f"--network {own.argument} is not the code that trained {model.path}. That was "
        f"{used[-1].name} in the run folder's {used[-1].copy}"
    )


def labelling_compute(
    config: Config,
    overrides: Overrides,
    device: str | torch.device | None,
    warn: Callable[[str], None],
) -> Compute:
    """What the user asks for is done or refused. What merely came with the model may give way."""
    try:
        chosen = choose_device(device)
    except UnusableGpu as error:
        if device:
            raise
        warn(f"the CPU is used: {error}")
        chosen = torch.device("cpu")
    precision = config.arch.train.precision
    if not (has_precision(chosen, precision) or sets(overrides, "train.precision")):
        precision = "auto"
    return choose_compute(precision, chosen)


@dataclass(frozen=True)
class _ScanOfBatch:
    """One scan's part of a batch's answers. Each is fetched from the device once for all scans."""

    fetch: Callable[[str], Tensor]  # gives (B, N) by the name of a part of `PointLabels`
    row: int
    points: int

    @property
    def classes(self) -> Tensor:
        return self.fetch("classes")[self.row, : self.points]

    @property
    def placed(self) -> Tensor:
        return self.fetch("placed")[self.row, : self.points]

    def confidence(self) -> Tensor:
        return self.fetch("confidence")[self.row, : self.points]


class TorchLabeller(Labeller):
    """A checkpoint's network, with the way from points to it and back."""

    def __init__(
        self,
        model: SavedModel,
        config: Config,
        compute: Compute,
        network: Given | None = None,
        warn: Callable[[str], None] = warnings.warn,
    ) -> None:
        super().__init__(model, config, warn)
        self.compute, self.precision = compute, compute.precision
        if compute.on_gpu:
            self.batch_size = scans_per_batch(config, compute)
        own = None if network is None else UserCode.load("--network", network)
        self.pipeline = PointPipeline(restore_network(model, config, own), config, compute)
        if edited := _edited_network(model, own):
            warn(edited)

    @torch.no_grad()
    def answer(self, scan: Scan, cloud: Cloud) -> PointLabels:
        adapt_spinning()
        return self.pipeline.label(cloud.to(self.compute.device))

    @torch.no_grad()
    def answers(self, scans: Sequence[Scan], clouds: Sequence[Cloud]) -> Sequence[PointLabels]:
        if len(clouds) == 1 or len(clouds) * max(map(len, scans)) > MAX_POINTS:
            return super().answers(scans, clouds)
        result = self.pipeline.label(stacked(clouds, self.classes.void).to(self.compute.device))

        @cache
        def fetch(part: str) -> Tensor:
            return (result.confidence() if part == "confidence" else getattr(result, part)).cpu()

        return [_ScanOfBatch(fetch, row, len(scan)) for row, scan in enumerate(scans)]

    def __str__(self) -> str:
        return str(self.compute)
