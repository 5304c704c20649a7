"""`train.compile` is traced here. Generating code for it would take many minutes."""

from functools import partial

import pytest
import torch

from rangeseg import train
from rangeseg.dataset.sampling import samples
from tests.helpers import TINY

pytestmark = pytest.mark.slow

TILTED = ["dataset.sensor.up=[0.1, 0, 1]", "post.interleave=2", "train.augment.polar_paste=1"]


@pytest.mark.parametrize(("preset", "settings"), [("large", []), ("small", TILTED), ("res", [])])
def test_features_network_and_loss_are_one_graph_each(
    streets, tmp_path, monkeypatch, preset, settings
):
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph.code)
        return graph

    torch.compiler.reset()
    samples._compiled_inputs.cache_clear()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True))
    settings = [
        *TINY,
        "train.epoch_steps=3",
        "loss.pixels=0" if preset == "res" else "loss.pixels=64",
        *settings,
    ]
    plain, compiled = (
        train(
            preset,
            streets,
            logs=tmp_path,
            name=str(on),
            overrides=[*settings, f"train.compile={on}"],
        )
        for on in (False, True)
    )
    samples._compiled_inputs.cache_clear()
    features, network, loss = graphs
    assert "cat" in features and "conv2d" not in features
    assert "conv2d" in network and "argsort" in loss
    for key in ("train_loss", "valid_loss"):
        assert compiled.history[0][key] == pytest.approx(plain.history[0][key], rel=1e-3)
