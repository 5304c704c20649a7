"""The schedules against their published formulas, and against torch's own."""

import math

import numpy as np
import pytest
import torch

from rangeseg.config.arch import Optimizer
from rangeseg.modules.optim.schedule import learning_rate


def rates(steps, steps_per_epoch, epochs=100, **keys):
    return [
        learning_rate(Optimizer(**keys), step, steps_per_epoch, epochs) for step in range(steps)
    ]


def test_cosine_without_a_warm_up_is_torchs_sgdr():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 8, 2, 0.001)
    wanted = []
    for _ in range(60):
        wanted.append(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
    cosine = {"min_lr": 0.001, "max_lr": 0.1, "first_cycle": 2, "cycle": 2, "warmup_epochs": 0}
    assert rates(60, 4, cosine=cosine) == pytest.approx(wanted)


def test_each_cosine_cycle_warms_up_again_to_a_lower_peak():
    cosine = {"min_lr": 0, "max_lr": 1, "first_cycle": 3, "warmup_epochs": 1, "gamma": 0.5}
    cycle = [0, 0.5, *((1 + math.cos(math.pi * step / 4)) / 2 for step in range(4))]
    assert rates(12, 2, cosine=cosine) == pytest.approx([*cycle, *(lr / 2 for lr in cycle)])


def test_decay_rises_in_a_line_and_then_falls_by_its_factor_each_epoch():
    found = rates(9, 2, schedule="decay", decay={"lr": 1, "warmup_epochs": 2, "lr_decay": 0.25})
    assert found == pytest.approx([0.25, 0.5, 0.75, 1, 1, 0.5, 0.25, 0.125, 0.0625])


def test_one_cycle_rises_then_falls_to_nearly_nothing():
    one_cycle = {"max_lr": 1, "warmup": 0.1}
    found = rates(100, 10, schedule="one_cycle", epochs=10, one_cycle=one_cycle)
    assert found[:10] == pytest.approx(np.arange(1, 11) / 10)
    assert (np.diff(found[9:]) < 0).all() and 0 < found[-1] < 1e-3


def test_restarts_give_the_rates_of_cenets_three_runs_one_after_the_other():
    whole = Optimizer(cosine={"restarts": [51, 101, 131]})
    wanted = [
        learning_rate(Optimizer(cosine={"first_cycle": cycle}), step, 7, epochs)
        for cycle, epochs in ((50, 100), (30, 30), (30, 30))
        for step in range(7 * epochs)
    ]
    assert [learning_rate(whole, step, 7, 160) for step in range(7 * 160)] == pytest.approx(wanted)
