"""How many ranks the `train` command starts, and whether a step fits into a device's memory."""

import math
import os

import torch
from torch.utils.flop_counter import FlopCounterMode

from rangeseg.common.device import DTYPES, LESS_IN_TRAINING, Compute, choose_device, total_memory
from rangeseg.common.distributed.cluster import launched_as
from rangeseg.common.distributed.ranks import Ranks
from rangeseg.common.errors import UserError
from rangeseg.common.text import report, warn
from rangeseg.config.load import Config
from rangeseg.modules.networks import CUSTOM, build_network, configured_traits
from rangeseg.modules.training.request import Request
from rangeseg.modules.training.resume import resumed_config
from rangeseg.modules.training.step import MIN_SCANS_PER_GPU

# A pass is about 1,000 launches, however few scans it has. With less arithmetic than this, a GPU
# ends each before the host has sent the next, so sharing the batch out would shorten nothing.
MIN_FLOPS_PER_GPU = 500e9
# The least that a built-in network keeps for the backward pass, in tensors of the image's size:
# this many activations of `channels` channels, and this many with a channel for each class.
ACTIVATIONS, CLASS_TENSORS = 10, 3
# A step takes up to this many times as much.
MEMORY_MARGIN = 4


def ranks_to_start(request: Request, devices: int | None) -> int:
    """Return how many ranks to launch; 1 if this process trains itself, alone or as a rank."""
    if devices and "MASTER_ADDR" not in os.environ:
        # SLURM's tasks cannot meet without an address, so this one is meant to work alone.
        os.environ.pop("SLURM_STEP_NUM_TASKS", None)
    if place := launched_as():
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
    """Return the most GPUs that would each get enough scans and enough arithmetic in a pass."""
    train = config.arch.train
    scans = MIN_SCANS_PER_GPU
    if config.arch.network.name != CUSTOM:  # which is not imported before the ranks start
        scans = max(scans, math.ceil(MIN_FLOPS_PER_GPU / _flops_per_scan(config)))
    return max(1, train.batch_size // (scans * train.accumulate))


def _flops_per_scan(config: Config) -> float:
    """Count the network's arithmetic for one training scan, on tensors that hold no values."""
    arch, sensor = config.arch, config.sensor
    width = arch.crop_width(arch.width_at(arch.train.max_epochs - 1))
    shape = (arch.train.sectors_per_scan, sensor.channels, sensor.img_prop.height, width)
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        build_network(config).eval()(torch.empty(shape))
    return 3 * counter.get_total_flops()  # the backward pass takes twice the forward pass's


def _warn_of_unused_devices(request: Request, devices: int | None, place: Ranks) -> None:
    """Warn if torchrun or srun has started fewer ranks on this machine than it has devices."""
    wanted = devices or (0 if request.device else torch.cuda.device_count())
    if place.is_main and wanted > place.local_size:
        warn(
            f"only {place.local_size} of {wanted} devices are used: the launcher has started that "
            "many ranks on this machine. Raise --ntasks-per-node or --nproc-per-node."
        )


def check_memory(config: Config, scans: int, compute: Compute, ranks: int = 1) -> list[str]:
    """Refuse a step that cannot fit, and give a warning for one that may not."""
    train = config.arch.train
    size = config.sensor.img_prop
    always_full = train.epoch_steps or train.last_batch == "pad"
    batch = train.batch_size if always_full else min(train.batch_size, scans)
    images = math.ceil(batch / (ranks * train.accumulate)) * train.sectors_per_scan
    width = round(max([size.width, *train.widths.values()]) * train.crop)
    channels = (
        config.arch.network.channels if configured_traits(config).full_size_activations else 0
    )
    pixel_bytes = ACTIVATIONS * channels * DTYPES[compute.precision].itemsize
    class_tensors = 1 if config.arch.loss.pixels else CLASS_TENSORS
    pixel_bytes += class_tensors * len(config.data.classes) * 4
    least = images * size.height * width * pixel_bytes
    total = total_memory(compute.device)
    if total is None or least * MEMORY_MARGIN <= total:
        return []
    text = (
        f"a pass over {images} images of {size.height} x {width} needs at least "
        f"{least / 1e9:.1f} GB, and the device has {total / 1e9:.1f} GB. {LESS_IN_TRAINING}"
    )
    if least > total:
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
    return resumed_config(facts, folder.path, None, request.overrides, request.root_path)
