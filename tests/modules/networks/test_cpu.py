"""The CPU's pass changes speed and memory, and no value or gradient."""

import gc
from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from benchmarks import baseline
from rangeseg.config.load import load_config
from rangeseg.modules.losses import Criterion
from rangeseg.modules.networks import build_network, set_wrapping
from rangeseg.modules.networks.cpu import recompute, speed_up, winograd
from rangeseg.modules.networks.layers import Conv
from rangeseg.modules.user_code import UserCode
from tests.helpers import IMAGE_NETWORKS, kitti, kitti_classes

CPU = torch.device("cpu")
seeds = st.integers(0, 10_000)


@given(seeds, st.integers(1, 19), st.integers(2, 9), st.booleans())
def test_winograd(seed, height, width, wraps):
    torch.manual_seed(seed)
    x = torch.randn(2, 3, height, width, dtype=torch.float64, requires_grad=True)
    weight = torch.randn(4, 3, 3, 3, dtype=torch.float64, requires_grad=True)
    padded = F.pad(x, (1, 1, 0, 0), mode="circular" if wraps else "constant")
    plain, fast = F.conv2d(padded, weight, padding=(1, 0)), winograd.convolve(x, weight, wraps)
    outer = torch.randn_like(plain)
    torch.testing.assert_close(fast, plain)
    torch.testing.assert_close(*(torch.autograd.grad(y, (x, weight), outer) for y in (fast, plain)))


def test_winograd_in_fp32_over_several_chunks():
    torch.manual_seed(0)
    conv, x = Conv(64, 64, 3), torch.randn(2, 64, 24, 1024, requires_grad=True)
    winograd.use_winograd(conv)
    fast, plain = conv(x), F.conv2d(x, conv.weight, padding=1)
    assert "Winograd" in fast.grad_fn.name()
    outer = torch.randn_like(plain)
    found, wanted = ((y, *torch.autograd.grad(y, (x, conv.weight), outer)) for y in (fast, plain))
    for one, other in zip(found, wanted, strict=True):
        assert (one - other).norm() < 2e-5 * other.norm()


def test_whole_step_with_recomputing_and_small_auxiliary_heads(monkeypatch):
    monkeypatch.setattr(recompute, "MIN_CHANNELS", 1)
    torch.manual_seed(0)
    config = kitti("network.channels=8")
    plain, network = baseline.Res(8).double(), build_network(config).double()
    network.load_state_dict(plain.state_dict())
    images, targets = torch.randn(2, 5, 16, 40).double(), torch.randint(0, 9, (2, 16, 40))
    criterion = Criterion(config.arch.loss, kitti_classes())
    wanted = baseline.loss(plain(images), targets, criterion.class_weights.double())
    found = criterion(speed_up(network, config.arch.train, CPU)(images), targets).total
    assert found.item() == pytest.approx(wanted.item(), rel=1e-5)
    (found + wanted).backward()
    own = dict(network.named_parameters())
    for name, parameter in plain.named_parameters():
        assert (own[name].grad - parameter.grad).norm() < 1e-3 * parameter.grad.norm(), name
    torch.testing.assert_close(network.state_dict(), plain.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", IMAGE_NETWORKS)
def test_recomputing_keeps_less_and_changes_nothing(name, dtype, monkeypatch):
    monkeypatch.setattr(recompute, "MIN_CHANNELS", 1)
    torch.manual_seed(0)
    network = build_network(
        kitti("network.channels=8", f"network.name={name}", "network.activation=SiLU")
    )
    images, outer = torch.randn(2, 5, 16, 32), torch.randn(2, 20, 16, 32)
    results = []
    for copy in (recompute.Recomputing(deepcopy(network)), deepcopy(network)):
        logits = None
        gc.collect()  # what is freed during the profile would count against it
        with torch.profiler.profile(profile_memory=True) as profile:  # noqa: SIM117
            with torch.autocast("cpu", dtype, dtype != torch.float32):
                logits = copy(images)[0]
        kept = sum(event.self_cpu_memory_usage for event in profile.key_averages())
        gradients = torch.autograd.grad(logits, copy.parameters(), outer, allow_unused=True)
        results.append((kept, torch.cat([g.flatten() for g in gradients if g is not None])))
    (few, fast), (many, plain) = results
    assert few < 0.7 * many
    assert (fast - plain).norm() < (1e-4 if dtype == torch.float32 else 2e-2) * plain.norm()


@pytest.mark.slow
@pytest.mark.parametrize("name", IMAGE_NETWORKS)
def test_the_key_turns_the_pass_off_and_both_ways_agree(name):
    results = []
    for wanted in (True, False):
        settings = [
            "network.channels=64",
            "network.activation=SiLU",
            f"train.cpu_speedups={wanted}",
        ]
        config = kitti(f"network.name={name}", *settings)
        torch.manual_seed(0)
        network = build_network(config)
        set_wrapping(network, True)
        forward = speed_up(network, config.arch.train, CPU)
        kinds = {type(module) for module in forward.modules()}
        assert ({winograd.WinogradConv, recompute.Recomputing} <= kinds) == wanted
        assert (forward is network) != wanted
        sum(head.square().mean() for head in forward(torch.randn(1, 5, 16, 128))).backward()
        grad = torch.cat([parameter.grad.flatten() for parameter in network.parameters()])
        results.append((grad, network.state_dict()))
    (fast, fast_state), (plain, plain_state) = results
    assert (fast - plain).norm() < 1e-2 * plain.norm()
    torch.testing.assert_close(fast_state, plain_state, atol=1e-3, rtol=1e-3)


def test_a_users_network_is_left_alone():
    config = kitti("network.name=custom")
    own = UserCode.load(
        "--network", lambda inputs, _: nn.Sequential(Conv(inputs, 512, 3), nn.BatchNorm2d(512))
    )
    network = build_network(config, own)
    assert speed_up(network, config.arch.train, CPU) is network


def test_a_change_in_place_gives_the_plain_gradient_or_the_plain_error():
    class Careless(nn.BatchNorm2d):
        def forward(self, x):
            y = super().forward(x)
            if self.after_activation:
                return y.relu().add_(1)  # relu needs its own result
            return F.silu(y.mul_(3)) * x

    network, x = Careless(64), torch.randn(2, 64, 4, 4, requires_grad=True)
    network.after_activation = False
    fast, plain = (
        torch.autograd.grad(n(x).sum(), x) for n in (recompute.Recomputing(network), network)
    )
    torch.testing.assert_close(fast, plain)
    network.after_activation = True
    with pytest.raises(RuntimeError, match="inplace"):
        recompute.Recomputing(network)(x).sum().backward()


@pytest.mark.parametrize(("preset", "wanted"), [("small", False), ("large", True)])
def test_only_a_network_that_is_wide_enough_recomputes(preset, wanted):
    network = build_network(load_config(preset, "semantic-kitti"), None)
    assert (recompute.with_recomputing(network) is not network) == wanted
