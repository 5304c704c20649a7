"""A weight whose gradient stays zero must not fill a long run with subnormal numbers."""

import pytest
import torch
from torch import nn

from rangeseg.common.device import Compute, map_tensors
from rangeseg.common.distributed.ranks import Ranks
from rangeseg.dataset.sampling.batches import Batch
from rangeseg.dataset.sampling.epoch_plan import MicroBatch
from rangeseg.modules.training import step
from tests.helpers import kitti, kitti_classes


class Dying(nn.Module):
    """After its first pass, the first layer's output is zero, and so is its gradient."""

    def __init__(self):
        super().__init__()
        self.dead, self.norm = nn.Conv2d(5, 4, 3, padding=1), nn.BatchNorm2d(4, momentum=0.5)
        self.head, self.alive = nn.Conv2d(4, 20, 1), 1

    def forward(self, image):
        x, self.alive = self.dead(image) * self.alive, 0
        return [self.head(self.norm(x))]


def subnormals_in_a_run(optimizer):
    """The most that any step leaves behind. Everything decays quickly here, to keep it short."""
    settings = f"optimizer={{name: {optimizer}, momentum: 0.5, weight_decay: 5, ema: 0.5}}"
    config = kitti(settings, "loss.terms={cross_entropy: 1}").arch
    torch.manual_seed(0)
    cpu = Compute(torch.device("cpu"), "fp32")
    train_step = step.TrainStep(Dying(), config, kitti_classes(), cpu, Ranks())
    images, targets = torch.randn(1, 5, 4, 4), torch.randint(1, 20, (1, 4, 4))
    batch, counts = Batch(images, targets, MicroBatch(0, (0,), (0,), 1, 1)), []

    def count(tensor):
        magnitude = tensor.abs()
        counts[-1] += int(((magnitude > 0) & (magnitude < torch.finfo().tiny)).sum())

    for number in range(300):
        assert not train_step.step([batch], 0.1, number).skipped
        if number == 0 and optimizer != "sgd":  # as thousands of steps at beta 2 would leave it
            train_step.optimizer.state[train_step.network.dead.bias]["exp_avg_sq"].fill_(1.2e-38)
        counts.append(0)
        map_tensors(count, [train_step.optimizer_state(), train_step.eval_network.state_dict()])
    assert train_step.network.head.bias.abs().max() > 1e-3
    return max(counts[1:])


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon"])
def test_no_weight_and_no_state_ever_becomes_subnormal(optimizer, monkeypatch):
    assert subnormals_in_a_run(optimizer) == 0
    assert torch.tensor(1e-38) / 4 > 0  # the process still has its own floating-point mode
    monkeypatch.setattr(step, "flush_optimizer", lambda _: None)
    assert subnormals_in_a_run(optimizer) > 100
