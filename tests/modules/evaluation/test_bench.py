"""The size of a network that `bench` gives, against a count by hand."""

import json

from tests.helpers import TINY

NETWORK = (
    "from torch import nn\ndef Net(inputs, classes): return nn.Conv2d(inputs, classes, 3, 1, 1)"
)


def test_parameters_and_flops_of_one_convolution(streets, cli, tmp_path):
    (tmp_path / "counted_net.py").write_text(NETWORK)
    network = ["--network", "counted_net.py:Net"]
    keys = [key for key in TINY if not key.startswith("network.")]
    files = ["-c", "res", "-d", streets, *network, "--set", *keys]
    cli("train", "-n", "run", *files)
    classes = (
        len(json.loads((tmp_path / "logs/run/metrics.jsonl").read_text())["valid_class_iou"]) + 1
    )
    weights = 3 * 3 * 5 * classes
    for flags, images in ((files, 1), (["logs/run", *network, "--set", "post.interleave=2"], 2)):
        text = cli("bench", "--steps", 1, "--json", "b.json", "--overwrite", *flags)
        figures = json.loads((tmp_path / "b.json").read_text())
        assert figures["parameters"] == weights + classes and f"{weights + classes:,} param" in text
        assert figures["flops"] == 2 * weights * 16 * 64 * images
    assert f"{figures['scans_per_second']:.1f} scans/s" in text
    assert "exists already" in cli("bench", *files, "--json", "b.json", code=2)
