"""Sizes that training refuses before it starts, since they would crawl or exhaust the memory."""

import math

from rangeseg.common.device import DTYPES, Compute
from rangeseg.common.errors import UserError
from rangeseg.common.memory import LESS_IN_TRAINING, total_memory
from rangeseg.config.arch import Train
from rangeseg.config.load import Config
from rangeseg.modules.networks import traits_of

MAX_PADDED_BATCH = 256
# The least that a built-in network keeps for the backward pass, in tensors of the image's size:
# so many of `channels` channels, and so many with a channel for each class.
FEATURE_MAPS, CLASS_MAPS = 10, 3
# A step takes up to this many times that least.
MEMORY_MARGIN = 4


def check_accumulation(train: Train) -> None:
    if train.accumulate > train.batch_size:
        raise UserError(
            f"train.accumulate: a batch of {train.batch_size} cannot be split into "
            f"{train.accumulate} passes. Lower it, or raise train.batch_size, which counts "
            "them all."
        )


def check_last_batch(train: Train, scans: int) -> None:
    if train.epoch_steps:
        return  # every batch is full
    if train.last_batch == "drop" and scans < train.batch_size:
        raise UserError(
            f"train.last_batch: drop leaves nothing of {scans} scans at batch_size "
            f"{train.batch_size}. Use keep, or a smaller batch."
        )
    if train.last_batch == "pad" and train.batch_size > max(scans, MAX_PADDED_BATCH):
        raise UserError(
            f"train.last_batch: pad would repeat {scans} scans to fill a batch_size of "
            f"{train.batch_size:,}. Use keep, or a smaller batch."
        )


def check_memory(config: Config, scans: int, compute: Compute, ranks: int = 1) -> list[str]:
    """Refuse a step that cannot fit, and give a warning for one that may not."""
    train = config.arch.train
    size = config.sensor.img_prop
    always_full = train.epoch_steps or train.last_batch == "pad"
    batch = train.batch_size if always_full else min(train.batch_size, scans)
    images = math.ceil(batch / (ranks * train.accumulate)) * train.sectors_per_scan
    width = round(max([size.width, *train.widths.values()]) * train.crop)
    channels = config.arch.network.channels if traits_of(config).full_size_activations else 0
    pixel_bytes = FEATURE_MAPS * channels * DTYPES[compute.precision].itemsize
    class_maps = 1 if config.arch.loss.pixels else CLASS_MAPS
    pixel_bytes += class_maps * len(config.data.classes) * 4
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
