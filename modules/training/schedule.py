"""The learning rate, as a pure function of the step."""

import math

from rangeseg.config.arch import Cosine, Decay, OneCycle, Train


def learning_rate(keys: Train, step: int, steps_per_epoch: int) -> float:
    if keys.scheduler == "consine":
        return _cosine(keys.consine, step, steps_per_epoch)
    if keys.scheduler == "decay":
        return _decay(keys.decay, step, steps_per_epoch)
    return _one_cycle(keys.one_cycle, step, steps_per_epoch * keys.max_epochs)


def _rise_and_fall(step: float, warmup: int, falling: float) -> float:
    if step < warmup:
        return step / warmup
    return (1 + math.cos(math.pi * (step - warmup) / falling)) / 2


def _cosine(keys: Cosine, step: int, steps_per_epoch: int) -> float:
    warmup = int(keys.wup_epochs * steps_per_epoch)
    falling = max(1, int(keys.first_cycle * steps_per_epoch) - warmup)
    peak = keys.max_lr
    while step >= warmup + falling:
        step -= warmup + falling
        falling, peak = int(falling * keys.cycle), peak * keys.gamma
    return keys.min_lr + (peak - keys.min_lr) * _rise_and_fall(step, warmup, falling)


def _decay(keys: Decay, step: int, steps_per_epoch: int) -> float:
    warmup = int(keys.wup_epochs * steps_per_epoch)
    if step < warmup:
        return keys.lr * (step + 1) / warmup
    return keys.lr * keys.lr_decay ** ((step - warmup) / steps_per_epoch)


def _one_cycle(keys: OneCycle, step: int, steps: int) -> float:
    warmup = int(keys.warmup * steps)
    return keys.max_lr * _rise_and_fall(step + 1, warmup, steps + 1 - warmup)
