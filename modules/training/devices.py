"""How many ranks the `train` command starts, and whether a step fits into a device's memory."""

import math
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from rangeseg.common.device import DTYPES, LESS_IN_TRAINING, Compute, choose_device, total_memory
from rangeseg.common.distributed.cluster import launched_despite
from rangeseg.common.distributed.ranks import Ranks
from rangeseg.common.errors import UserError
from rangeseg.common.text import counted, report, warn
from rangeseg.config.load import Config
from rangeseg.modules.networks import CUSTOM, build_network
from rangeseg.modules.training.request import Request
from rangeseg.modules.training.resume import resumed_config
from rangeseg.modules.training.step import MIN_SCANS_PER_GPU

# A pass is about 1,000 launches, however few scans it has. With less arithmetic and less traffic in
# its memory than this, a GPU ends each before the host has sent the next, so sharing the batch out
# would shorten nothing.
MIN_FLOPS_PER_GPU, MIN_BYTES_PER_GPU = 500e9, 6e9
# Beside the network's pass, a step holds so many bytes for each weight, with the optimiser's state,
# and for each logit that the loss looks at.
WEIGHT_BYTES, LOGIT_BYTES = 12, 48
# A step takes between these multiples of its estimated memory. A CPU takes least.
LEAST_MEMORY, MOST_MEMORY = 1 / 2, 4 / 3


class StepCost(TorchDispatchMode):
    """The `flops`, the `traffic` and the peak `memory` of a built-in network's pass over `scans`.

    They are counted on tensors that hold no values, so they need neither a device nor a scan.
    """

    def __init__(self, config: Config, scans: int, precision: str = "bf16") -> None:
        super().__init__()
        arch, sensor = config.arch, config.sensor
        width = arch.crop_width(max([sensor.img_prop.width, *arch.train.widths.values()]))
        images, height = scans * arch.train.sectors_per_scan, sensor.img_prop.height
        self.traffic = self.memory = 0.0
        self._scale = DTYPES[precision].itemsize / 4  # such tensors know no autocast
        self._alive: WeakSet[torch.UntypedStorage] = WeakSet()
        with torch.device("meta"), FlopCounterMode(display=False) as counter, self:
            network = build_network(config)
            heads = network(torch.empty(images, sensor.channels, height, width))
            torch.autograd.backward([head.sum() for head in heads])
        self.flops = counter.get_total_flops()
        logits = heads[0].flatten(2)[..., : arch.loss.pixels or None].numel() * len(heads)
        weights = sum(weight.numel() for weight in network.parameters())
        self.memory += LOGIT_BYTES * logits + WEIGHT_BYTES * weights

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, Tensor)]
        if not op.is_view:
            self.traffic += self._scale * sum(tensor.nbytes for tensor in tensors)
        self._alive.update(tensor.untyped_storage() for tensor in tensors)
        self.memory = max(self.memory, self._scale * sum(held.nbytes() for held in self._alive))
        return result


def ranks_to_start(request: Request, devices: int | None) -> int:
    """Return how many ranks to launch; 1 if this process trains itself, alone or as a rank."""
    if place := launched_despite(devices):
        _warn_of_unused_devices(request, devices, place)
        return 1
    return _rank_count(request, devices)


def _rank_count(request: Request, devices: int | None) -> int:
    """Return the number of --devices, or by default that of the GPUs that the batch keeps busy."""
    device = choose_device(request.device)
    if device.type == "cpu":
        return devices or 1
    gpus = torch.cuda.device_count() if device.index is None else 1
    if devices and devices > gpus:
        limit = f"only {gpus} GPUs are visible" if device.index is None else f"{device} is one GPU"
        raise UserError(f"--devices {devices}: {limit}.")
    if devices or gpus == 1:
        return devices or 1
    config = _planned_config(request)
    count = min(gpus, useful_gpus(config))
    if count < gpus:
        report(
            f"using {count} of {gpus} GPUs, since train.batch_size {config.arch.train.batch_size} "
            "has too little work for more. Raise it, or pass --devices."
        )
    return count


def useful_gpus(config: Config) -> int:
    """Return the most GPUs that would each get enough scans and enough work in a pass."""
    arch, scans = config.arch, MIN_SCANS_PER_GPU
    if arch.network.name != CUSTOM:  # which may not run on tensors without values
        cost = StepCost(config, 1)
        busy = max(cost.flops / MIN_FLOPS_PER_GPU, cost.traffic / MIN_BYTES_PER_GPU)
        scans = max(scans, math.ceil(1 / busy))
    return max(1, arch.train.batch_size // (scans * arch.train.accumulate))


def _warn_of_unused_devices(request: Request, devices: int | None, place: Ranks) -> None:
    """Warn if torchrun or srun has started fewer ranks on this machine than it has devices."""
    wanted = devices or (0 if request.device else torch.cuda.device_count())
    if place.is_main and wanted > place.local_size:
        warn(
            f"only {place.local_size} of {wanted} devices are used: the launcher has started that "
            "many ranks on this machine. Raise --ntasks-per-node or --nproc-per-node."
        )


def check_memory(config: Config, scans: int, compute: Compute, ranks: int = 1) -> list[str]:
    """Refuse a built-in network's step that cannot fit, and warn of one that may not."""
    train, total = config.arch.train, total_memory(compute.device)
    if total is None or config.arch.network.name == CUSTOM:
        return []
    always_full = train.epoch_steps or train.last_batch == "pad"
    batch = train.batch_size if always_full else min(train.batch_size, scans)
    in_pass = math.ceil(batch / (ranks * train.accumulate))
    needed = StepCost(config, in_pass, compute.precision).memory
    if needed * MOST_MEMORY <= total:
        return []
    text = (
        f"a pass over {counted(in_pass, 'scan')} needs about {needed / 1e9:.1f} GB, and the device "
        f"has {total / 1e9:.1f} GB. {LESS_IN_TRAINING}"
    )
    if needed * LEAST_MEMORY > total:
        raise UserError(text)
    return [f"warning: memory may run out: {text}"]


def _planned_config(request: Request) -> Config:
    """Return the run's configuration, without touching its scans or changing its folder."""
    given = request.given_config()
    if given and not (request.resume and request.folder().resumable):
        return given
    folder = request.folder()
    facts = folder.newest_whole()[1].facts
    if given := request.given_config(facts.preset_format):
        return given
    return resumed_config(facts, folder.path, None, request)
