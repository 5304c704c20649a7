"""The layers' economies, which matter most on a GPU, against the plain forms."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rangeseg.common.device import choose_compute, map_tensors
from rangeseg.common.distributed.ranks import Ranks
from rangeseg.dataset.classes import ClassMap
from rangeseg.dataset.layouts import find_scans
from rangeseg.dataset.reader import Reader
from rangeseg.modules.checkpoint.saved_model import open_checkpoint
from rangeseg.modules.inference import back_projection
from rangeseg.modules.inference.pipeline import PointPipeline
from rangeseg.modules.inference.torch_labeller import restore_network
from rangeseg.modules.losses import Criterion
from rangeseg.modules.networks import build_network, deployed, layers, set_wrapping
from rangeseg.modules.training.validation import Validator, validation_reader
from tests.helpers import IMAGE_NETWORKS, TINY, kitti

CPU = choose_compute("fp32", "cpu")


class Operations(TorchDispatchMode):
    """Lists the operations that move data, each with the tensors that it reads and writes."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if not operation.is_view:
            tensors = [t for t in tree_leaves((args, result)) if isinstance(t, torch.Tensor)]
            self.seen.append((operation.overloadpacket.__name__, tensors))
        return result


@given(st.integers(2, 9), st.sampled_from(["conv", "strided", "pool"]))
def test_windows_across_the_seam(width, kind):
    x = torch.randn(2, 3, 5, width, dtype=torch.float64, requires_grad=True)
    padded = F.pad(x, (1, 1, 0, 0), "circular")
    if kind == "pool":
        layer, plain = layers.Pool(), F.avg_pool2d(padded, 3, 2, (1, 0))
    else:
        layer = layers.Conv(3, 4, 3, 1 if kind == "conv" else 2).double()
        layer.bias = nn.Parameter(torch.randn(4).double())  # as after folding
        plain = F.conv2d(padded, layer.weight, layer.bias, layer.stride, (1, 0))
    layer.wraps = True
    found, inputs, grad = layer(x), [x, *layer.parameters()], torch.randn_like(plain)
    torch.testing.assert_close(found, plain)
    # With a skip connection, whose gradient the seam's in-place sum must leave alone.
    torch.testing.assert_close(
        *(torch.autograd.grad((y * grad).sum() + x.sum(), inputs) for y in (found, plain))
    )


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("channels", [4, 16, 128])
def test_gradients_across_the_seam_in_bf16(channels, stride):
    """A CPU with bf16 in hardware takes kernels of its own here."""
    torch.manual_seed(0)
    layer = layers.Conv(channels, channels, 3, stride).to(memory_format=torch.channels_last)
    layer.wraps = True
    x = torch.randn(2, channels, 16, 8).to(memory_format=torch.channels_last).requires_grad_()
    plain = F.conv2d(F.pad(x, (1, 1, 0, 0), "circular"), layer.weight, None, stride, (1, 0))
    with torch.autocast("cpu", torch.bfloat16):
        narrow = layer(x)
    grad = torch.randn_like(plain)
    found, wanted = (
        torch.autograd.grad((y * grad).sum(), (x, layer.weight)) for y in (narrow, plain)
    )
    for one, other in zip(found, wanted, strict=True):
        assert (one - other).norm() < 0.02 * other.norm()


@pytest.mark.parametrize("name", ["res", "hardnet"])
def test_wrapping_adds_little_traffic(name):
    """Each padded input is copied once, and its gradient not at all."""

    def traffic(wraps):
        network = build_network(kitti(f"network.name={name}")).to("meta")
        set_wrapping(network, wraps)
        with Operations() as operations:
            sum(
                head.sum() for head in network(torch.empty(6, 5, 64, 512, device="meta"))
            ).backward()
        return sum(t.numel() for _, tensors in operations.seen for t in tensors)

    assert traffic(True) < 1.2 * traffic(False)


def test_upsampling_stays_narrow_and_its_gradient_exact():
    x = torch.randn(1, 4, 2, 8).bfloat16().requires_grad_()
    wide = x.detach().float().requires_grad_()
    found = layers._NarrowUpsample.apply(x, (16, 64))
    plain = F.interpolate(wide, (16, 64), mode="bilinear", align_corners=True)
    found.sum().backward()
    plain.sum().backward()
    assert found.dtype == torch.bfloat16 and torch.equal(x.grad, wide.grad.bfloat16())
    torch.testing.assert_close(found.float(), plain, atol=0.03, rtol=0)


@pytest.mark.parametrize("name", ["res", "hardnet", "fid"])
def test_the_input_is_not_rounded_and_no_weight_is_cast_again(name):
    config = kitti(*TINY, "network.blocks=[3,4,6,3]", f"network.name={name}")
    network = deployed(build_network(config), False, dtype=torch.bfloat16)
    image = torch.randn(1, 5, 16, 64)
    with Operations() as operations, torch.autocast("cpu", torch.bfloat16):
        network(image)
    first, *others = (tensors for name, tensors in operations.seen if name == "convolution")
    assert torch.equal(first[0], image) and all(t[0].dtype == torch.bfloat16 for t in others)
    casts = [tensors[0] for name, tensors in operations.seen if name == "_to_copy"]
    assert not any(cast is weight for cast in casts for weight in network.parameters())


def test_a_norm_behind_an_activation_is_not_folded():
    class Salsa(layers.ConvNormAct):
        def forward(self, x):
            return self.bn(self.act(self.conv(x)))

    network = build_network(kitti(*TINY))
    network.conv_2 = Salsa(8, 4, 3, nn.LeakyReLU)
    image = torch.randn(2, 5, 16, 64)
    for _ in range(10):
        network(image)  # gives the norms statistics
    copy = deployed(network, False)
    torch.testing.assert_close(copy(image)[0], network.eval()(image)[0], atol=1e-4, rtol=0)
    assert sum(isinstance(module, nn.BatchNorm2d) for module in copy.modules()) == 1


def with_circular_padding(network):
    """A copy in which every window is computed the plain way, on an image padded with itself."""

    def padded(x, reach):
        return F.pad(x, (reach, reach, 0, 0), "circular")

    def convolution(conv):
        reach = conv.kernel_size[0] // 2
        return lambda x: F.conv2d(padded(x, reach), conv.weight, conv.bias, conv.stride, (reach, 0))

    copy = deepcopy(network)
    for module in copy.modules():
        if isinstance(module, nn.Conv2d):
            module.forward = convolution(module)
        elif isinstance(module, layers.Pool):
            module.forward = lambda x: F.avg_pool2d(padded(x, 1), 3, 2, (1, 0))
    return copy


@pytest.mark.parametrize("wraps", [False, True])
@pytest.mark.parametrize("name", IMAGE_NETWORKS)
def test_wrapping_has_no_seam_and_folding_changes_nothing(name, wraps):
    torch.manual_seed(0)
    network = build_network(kitti("network.channels=8", f"network.name={name}"))
    images = torch.randn(2, 5, 16, 64)
    for _ in range(20):
        network(images)  # gives the norms statistics
    network.eval().requires_grad_(False)
    set_wrapping(network, wraps)
    heads = network(images)
    for head, plain in zip(heads, with_circular_padding(network)(images), strict=True):
        assert torch.allclose(head, plain, atol=1e-4) == wraps
    # The last head sees the deepest map, in which 8 columns of the image are one.
    turned = network(images.roll(8, 3))[-1]
    assert torch.allclose(turned, heads[-1].roll(1, 3), atol=1e-4) == wraps

    folded = deployed(network, wraps)
    assert not any(isinstance(module, nn.BatchNorm2d) for module in folded.modules())
    torch.testing.assert_close(folded(images), heads, atol=1e-4, rtol=1e-4)


def test_validation_in_batches_scores_as_scan_by_scan(trained, monkeypatch):
    model = open_checkpoint(trained)
    network, passes = restore_network(model, model.config, None), []
    network.register_forward_pre_hook(lambda _, inputs: passes.append(len(inputs[0])))
    results = []
    for size in (4, 1):
        monkeypatch.setattr("rangeseg.modules.inference.pipeline.MAX_BATCH_SCANS", size)
        config = model.configured(["post={interleave: 2, mirror: true}"])
        criterion = Criterion(config.arch.loss, ClassMap(config.data))
        validator = Validator(
            config,
            find_scans(config.data, "valid"),
            validation_reader(config, CPU, 0),
            criterion,
            CPU,
            Ranks(),
        )
        results.append(validator(network, 64))
    batched, single = results
    assert passes == [8, 8, 6, 6] + [2] * 14
    assert batched.loss == pytest.approx(single.loss, rel=1e-5)
    scored = batched.points.classes.scored  # the other rows count a batch's padding too
    assert abs(batched.points.counts - single.points.counts)[scored].sum() <= 10


@pytest.mark.parametrize("method", ["knn", "nearest", "blend"])
def test_a_gpus_post_processing_needs_memory_for_one_chunk(trained, monkeypatch, method):
    model = open_checkpoint(trained)
    config = model.configured([f"post.method={method}"])
    pipeline = PointPipeline(restore_network(model, config, None), config, CPU)
    cloud = Reader(config).cloud(find_scans(config.data, "valid")[0])
    cloud = map_tensors(lambda part: torch.cat([part] * 8, -1), cloud)
    wanted = pipeline(cloud).classes
    monkeypatch.setattr(back_projection, "_eager_cpu", lambda _: False)
    monkeypatch.setattr(back_projection, "GPU_CHUNK", 2048)
    with Operations() as operations:
        assert torch.equal(pipeline(cloud).classes, wanted)
    assert max(t.numel() for _, tensors in operations.seen for t in tensors) <= 6 * len(wanted)
