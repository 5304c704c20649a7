"""Labels scans with a checkpoint, in PyTorch on any device."""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import nn

from rangeseg.common.cpu import adapt_spinning
from rangeseg.common.device import Compute, UnusableGpu, choose_compute, has_precision
from rangeseg.common.distributed.cluster import device_of
from rangeseg.common.distributed.ranks import Ranks
from rangeseg.common.errors import UserError
from rangeseg.common.text import listed
from rangeseg.config.load import Config, Overrides, sets
from rangeseg.dataset.image.cloud import Cloud, stacked
from rangeseg.dataset.image.projection import project
from rangeseg.dataset.scan import MAX_POINTS, Scan
from rangeseg.modules.checkpoint.saved_model import SavedModel
from rangeseg.modules.inference.labeller import (
    BACK_PROJECTION,
    NETWORK,
    PROJECTION,
    Labeller,
    ReadScan,
    Timer,
)
from rangeseg.modules.inference.pipeline import Extras, Outputs, PointPipeline, scans_per_batch
from rangeseg.modules.networks import build_network
from rangeseg.modules.user_code import Given, UserCode


def restore_network(model: SavedModel, config: Config, code: UserCode | None) -> nn.Module:
    """Build the model's network, and load its weights but for those of heads that it lacks."""
    if config.sensor.unmeasured or (model.config and config.sensor.features != model.features):
        raise UserError(
            f"{model.path} takes the features {', '.join(model.features)}, each with its mean and "
            "std. To change them, fine-tune it with train -p."
        )
    with torch.random.fork_rng(devices=[]):
        network = build_network(config, code)
    built = network.state_dict()
    weights = {k: w for k, w in model.weights.items() if k in built or not k.startswith("aux_head")}
    wanted = {(key, w.shape) for key, w in built.items()}
    stored = {(key, w.shape) for key, w in weights.items()}
    if wanted != stored:
        name, channels = config.arch.network.name, config.arch.network.channels
        raise UserError(
            f"{model.path} does not fit a {name} network of {channels} channels and "
            f"{len(config.data.classes)} classes: {min(wanted ^ stored)[0]} differs."
        )
    network.float().load_state_dict(weights)  # whatever the program's default dtype is
    return network


def _edited_network(model: SavedModel, code: UserCode | None) -> str | None:
    """Return a warning if --network is not the code that trained the weights, and else None."""
    used = [record for record in model.user_code if record.flag == "--network"]
    # Code that Python has passed lies in some script, which differs between training and use.
    if not (code and used and code.argument and used[-1].argument):
        return None
    if not (edited := code.edits_since(used[-1])):
        return None
    return (
        f"{code} is not the code that trained {model.path}: it differs in {listed(edited)}. "
        "The run folder's user_code/ has copies"
    )


def labelling_compute(
    config: Config,
    overrides: Overrides,
    device: str | torch.device | None,
    ranks: Ranks,
    warn: Callable[[str], None],
) -> Compute:
    """Choose the device and precision. Fall back only where the user did not name one."""
    try:
        chosen = device_of(ranks, device)
    except UnusableGpu as error:
        if device:
            raise
        warn(f"the CPU is used: {error}")
        chosen = torch.device("cpu")
    precision = config.arch.train.precision
    if not (has_precision(chosen, precision) or sets(overrides, "train.precision")):
        precision = "auto"
    return choose_compute(precision, chosen)


class TorchLabeller(Labeller):
    """A labeller that runs a checkpoint's network in a `PointPipeline`."""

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
        code = None if network is None else UserCode.load("--network", network)
        one_head = config.changed({"network.aux_heads": False})
        self.pipeline = PointPipeline(restore_network(model, one_head, code), one_head, compute)
        if edited := _edited_network(model, code):
            warn(edited)

    @torch.no_grad()
    def predict(self, scan: Scan, cloud: Cloud, extras: Extras = ()) -> Outputs:
        adapt_spinning()
        image = project(cloud.to(self.compute.device), self.pipeline.sensor)
        return self.pipeline.label(image, extras)

    def predict_batch(self, batch: Sequence[ReadScan], extras: Extras) -> list[Outputs]:
        _, scans, clouds = zip(*batch, strict=True)
        if len(batch) == 1 or len(batch) * max(map(len, scans)) > MAX_POINTS:
            return super().predict_batch(batch, extras)
        on_device = self.predict(scans[0], stacked(clouds, self.classes.void), extras)
        # Each output leaves the device once for all scans.
        padded = {name: tensor.cpu() for name, tensor in on_device.items()}
        return [
            {name: tensor[row, : len(scan)] for name, tensor in padded.items()}
            for row, scan in enumerate(scans)
        ]

    @torch.no_grad()
    def time_stages(self, scan: Scan, cloud: Cloud, timed: Timer) -> None:
        with timed(PROJECTION):
            image = project(cloud.to(self.compute.device), self.pipeline.sensor)
            features = self.pipeline.network_input(image)
            self.compute.synchronize()
        with timed(NETWORK):
            back_project = self.pipeline.run_network(image, features)
            self.compute.synchronize()
        with timed(BACK_PROJECTION):
            back_project(())["classes"].cpu()

    def __str__(self) -> str:
        return str(self.compute)
