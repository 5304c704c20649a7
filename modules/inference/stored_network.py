"""`load_network`: a stored model's network as a torch module, as a teacher for distillation."""

from pathlib import Path

import torch
from torch import Tensor, nn

from rangeseg.common.errors import UserError
from rangeseg.config.sensor import Sensor
from rangeseg.dataset.classes import ClassMap
from rangeseg.modules.checkpoint.saved_model import open_checkpoint
from rangeseg.modules.inference.torch_labeller import restore_network
from rangeseg.modules.networks import deployed, set_wrapping
from rangeseg.modules.networks.outputs import CheckedNetwork
from rangeseg.modules.networks.traits import traits_of
from rangeseg.modules.user_code import Given, UserCode


class StoredNetwork(nn.Module):
    """A frozen network that takes the images of another run, whose sensor keys are `sensor`."""

    def __init__(self, path: str | Path, sensor: Sensor, network: Given | None) -> None:
        super().__init__()
        model = open_checkpoint(path)
        config = model.configured({"network.aux_heads": False})
        trained = config.sensor
        lacking = [name for name in trained.features if name not in sensor.features]
        if lacking or (trained.coordinates and not sensor.coordinates):
            wanted = f"the features {', '.join(lacking)}" if lacking else "Traits(coordinates=True)"
            raise UserError(f"{path} needs {wanted}, which this run lacks.")
        code = None if network is None else UserCode.load("--network", network)
        frozen = deployed(restore_network(model, config, code), wraps=False)
        self.class_names = ClassMap(config.data).names
        self.network = CheckedNetwork(frozen, traits_of(frozen), len(self.class_names), aux=False)
        self.sensor, self.trained = sensor, trained

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits (B, classes, H, W) of the other run's images (B, channels, H, W)."""
        sensor, trained = self.sensor, self.trained
        occupied = images.ne(0).any(1)
        channels = []
        for name in trained.features:
            values = images[:, sensor.features.index(name)] * sensor.stds[name] + sensor.means[name]
            channels.append((values - trained.means[name]) / trained.stds[name] * occupied)
        channels += images[:, len(sensor.features) :].unbind(1) if trained.coordinates else ()
        set_wrapping(self.network, sensor.wraps and images.shape[3] == sensor.img_prop.width)
        # It stays in eval mode, even inside a network that trains.
        return self.network.eval()(torch.stack(channels, 1)).heads[0]


def load_network(path: str | Path, sensor: Sensor, network: Given | None = None) -> StoredNetwork:
    """Return the frozen network of a checkpoint or run folder, for images of `sensor`'s features.

    `network` is the user's code, if the stored model is no built-in network.
    """
    return StoredNetwork(path, sensor, network)
