import numpy as np
import onnx
import pytest
import torch

from rangeseg import Segmenter
from rangeseg.modules.networks import build_network, deployed
from rangeseg.modules.onnx import res_head
from rangeseg.modules.onnx.runtimes import RUNTIMES
from tests.helpers import TINY, kitti, read_points
from tests.modules.onnx.tensorrt import IN_10_15

pytestmark = pytest.mark.filterwarnings("ignore:.*unlike the training data")


@pytest.fixture(autouse=True)
def at_any_width(monkeypatch):
    monkeypatch.setattr(res_head, "MIN_CHANNELS", 1)


@pytest.mark.parametrize("wraps", [False, True])
@pytest.mark.parametrize("size", [(32, 64), (13, 40), (4, 16)])
def test_it_gives_the_plain_heads_logits(wraps, size):
    network = deployed(build_network(kitti(*TINY, "network.aux_heads=false")), wraps)
    for parameter in network.conv_1.parameters():
        parameter.normal_()
    image = 30 * torch.randn(2, 5, *size)
    (wanted,) = network(image)
    res_head.shorten_head(network)
    assert isinstance(network.conv_1.conv, res_head.JoiningConv)
    torch.testing.assert_close(network(image)[0], wanted, atol=1e-4, rtol=1e-4)


def test_it_exports_in_int8(trained, scan, cli, tmp_path):
    cli("export", trained, "-o", "m.onnx", "--points", "--int8", "--max-loss", 3)
    operators = {node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node}
    assert operators - IN_10_15 == {"QuantizeLinear", "DequantizeLinear"}
    points = read_points(scan)
    for runtime in RUNTIMES:
        labels = Segmenter.load("m.onnx", runtime=runtime)(points)
        assert np.mean(labels == Segmenter.load(trained)(points)) > 0.95
