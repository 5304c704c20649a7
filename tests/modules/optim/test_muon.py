import copy

import pytest
import torch
from torch import nn

from rangeseg.modules.optim.muon import orthogonalised
from rangeseg.modules.optim.optimizer import build_optimizer
from tests.helpers import kitti


@pytest.mark.parametrize("shape", [(8, 72), (72, 8)])
def test_directions_stay_and_their_lengths_become_alike(shape):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    lengths = 1e-3 * torch.logspace(0, -1.5, 8)
    result = orthogonalised([(left * lengths @ right)[None]])[0][0]
    in_that_basis = left.T @ result @ right.T
    torch.testing.assert_close(in_that_basis, in_that_basis.diag().diag(), atol=1e-3, rtol=0)
    assert in_that_basis.diag().min() > 0.65 and in_that_basis.diag().max() < 1.25


def learner(name):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(4, 4, 3), nn.Conv2d(4, 4, 3), nn.Conv2d(4, 2, 1))
    network.to(memory_format=torch.channels_last)
    config = kitti(f"optimizer.name={name}", "optimizer.weight_decay=0.5").arch.optimizer
    optimizer = build_optimizer(list(network.parameters()), config)
    for group in optimizer.param_groups:
        group["lr"] = 0.1
    return network, optimizer


def give_gradients(network):
    for parameter in network.parameters():
        parameter.grad = torch.randn_like(parameter)


def test_two_steps_equal_the_formula_and_other_parameters_take_adamw():
    ends = {}
    for name in ("adamw", "muon"):
        network, optimizer = learner(name)
        wanted, momentum = network[1].weight.detach().clone(), 0
        for _ in range(2):
            give_gradients(network)
            optimizer.step()
            gradient = network[1].weight.grad
            momentum = 0.9 * momentum + gradient
            direction = orthogonalised([(gradient + 0.9 * momentum).reshape(1, 4, 36)])[0]
            wanted = wanted * (1 - 0.1 * 0.5) - 0.1 * 0.2 * 6 * direction.view(4, 4, 3, 3)
        ends[name] = network
    torch.testing.assert_close(ends["muon"][1].weight.detach(), wanted, atol=1e-4, rtol=0)
    assert torch.equal(ends["muon"][2].weight, ends["adamw"][2].weight)
    assert torch.equal(ends["muon"][0].bias, ends["adamw"][0].bias)


def test_a_skipped_step_leaves_no_trace():
    network, optimizer = learner("muon")
    give_gradients(network)
    optimizer.step()
    before = copy.deepcopy((network.state_dict(), optimizer.state_dict()["state"]))
    give_gradients(network)
    network[0].weight.grad[0] = torch.nan
    network[1].weight.grad[0] = torch.inf
    optimizer.found_inf = torch.tensor(1.0)
    optimizer.step()
    after = network.state_dict(), optimizer.state_dict()["state"]
    torch.testing.assert_close(after, before, atol=0, rtol=0)


def test_stacks_of_other_sizes_give_together_what_each_gives_by_the_plain_iteration():
    stacks = [torch.randn(2, 4, 36), torch.randn(1, 9, 5) * 1e-6, torch.zeros(1, 6, 7)]
    for x, found in zip(stacks, orthogonalised(stacks), strict=True):
        x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
        for _ in range(4):
            gram = x @ x.mT
            x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
        torch.testing.assert_close(found, x, atol=1e-3, rtol=0)
