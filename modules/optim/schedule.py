"""The learning rate, as a pure function of the step."""

import math

from rangeseg.config.arch import Cosine, Decay, OneCycle, Train


def learning_rate(config: Train, step: int, steps_per_epoch: int) -> float:
    if config.scheduler == "consine":
        return _cosine(config.consine, step, steps_per_epoch)
    if config.scheduler == "decay":
        return _decay(config.decay, step, steps_per_epoch)
    return _one_cycle(config.one_cycle, step, steps_per_epoch * config.max_epochs)


def _rise_and_fall(step: float, warmup: int, falling: float) -> float:
    if step < warmup:
        return step / warmup
    return (1 + math.cos(math.pi * (step - warmup) / falling)) / 2


def _cosine(config: Cosine, step: int, steps_per_epoch: int) -> float:
    warmup = int(config.wup_epochs * steps_per_epoch)
    falling = max(1, int(config.first_cycle * steps_per_epoch) - warmup)
    peak = config.max_lr
    while step >= warmup + falling:
        step -= warmup + falling
        falling, peak = int(falling * config.cycle), peak * config.gamma
    return config.min_lr + (peak - config.min_lr) * _rise_and_fall(step, warmup, falling)


def _decay(config: Decay, step: int, steps_per_epoch: int) -> float:
    warmup = int(config.wup_epochs * steps_per_epoch)
    if step < warmup:
        return config.lr * (step + 1) / warmup
    return config.lr * config.lr_decay ** ((step - warmup) / steps_per_epoch)


def _one_cycle(config: OneCycle, step: int, steps: int) -> float:
    warmup = int(config.warmup * steps)
    return config.max_lr * _rise_and_fall(step + 1, warmup, steps + 1 - warmup)
