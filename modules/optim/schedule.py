"""The learning rate, as a pure function of the step."""

import math
from bisect import bisect_right

from rangeseg.config.arch import Cosine, Decay, OneCycle, Optimizer


def learning_rate(config: Optimizer, step: int, steps_per_epoch: int, epochs: int) -> float:
    """Return the learning rate at `step`, counted from 0, in a run of that many `epochs`."""
    if config.schedule == "cosine":
        return _cosine(config.cosine, step, steps_per_epoch, epochs)
    if config.schedule == "decay":
        return _decay(config.decay, step, steps_per_epoch)
    return _one_cycle(config.one_cycle, step, steps_per_epoch * epochs)


def _rise_and_fall(step: float, warmup: int, falling: float) -> float:
    if step < warmup:
        return step / warmup
    return (1 + math.cos(math.pi * (step - warmup) / falling)) / 2


def _cosine(config: Cosine, step: int, steps_per_epoch: int, epochs: int) -> float:
    warmup = int(config.warmup_epochs * steps_per_epoch)
    if config.restarts:
        borders = sorted({(first - 1) * steps_per_epoch for first in (1, *config.restarts)})
        cycle = bisect_right(borders, step) - 1
        end = [*borders, epochs * steps_per_epoch][cycle + 1]
        share = _rise_and_fall(step - borders[cycle], warmup, max(1, end - borders[cycle] - warmup))
        return config.min_lr + (config.max_lr * config.gamma**cycle - config.min_lr) * share
    falling = max(1, int(config.first_cycle * steps_per_epoch) - warmup)
    peak = config.max_lr
    while step >= warmup + falling:
        step -= warmup + falling
        falling, peak = int(falling * config.cycle), peak * config.gamma
    return config.min_lr + (peak - config.min_lr) * _rise_and_fall(step, warmup, falling)


def _decay(config: Decay, step: int, steps_per_epoch: int) -> float:
    warmup = int(config.warmup_epochs * steps_per_epoch)
    if step < warmup:
        return config.lr * (step + 1) / warmup
    return config.lr * config.lr_decay ** ((step - warmup) / steps_per_epoch)


def _one_cycle(config: OneCycle, step: int, steps: int) -> float:
    warmup = int(config.warmup * steps)
    return config.max_lr * _rise_and_fall(step + 1, warmup, steps + 1 - warmup)
