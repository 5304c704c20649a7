import json
import re
from copy import deepcopy

import numpy as np
import onnx
import pytest

from rangeseg import evaluate
from rangeseg.modules.onnx import int8
from rangeseg.modules.onnx.graph import Graph
from rangeseg.modules.onnx.runtimes import RUNTIMES

pytestmark = pytest.mark.filterwarnings("ignore:.*unlike the training data")


def printed_scores(text):
    return [float(value) for value in re.findall(r"of the classes present ([\d.]+)", text)]


def test_the_point_form_in_int8(small, exported, cli, tmp_path):
    text = cli("export", small, "-o", "m.onnx", "--int8", "--max-loss", 3)
    before, *_, after = printed_scores(text)
    assert before == pytest.approx(evaluate(exported)["miou_present"], abs=1e-4)
    assert after == pytest.approx(evaluate("m.onnx")["miou_present"], abs=1e-4)
    assert after != before and after >= before - 0.03 and evaluate("m.onnx")["precision"] == "int8"

    model = onnx.load(tmp_path / "m.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    own, in_full = (
        {entry.key: json.loads(entry.value) for entry in each.metadata_props}
        for each in (model, onnx.load(exported))
    )
    assert own.keys() == in_full.keys() and own["precision"] == "int8"
    graph = Graph(model)
    in_fp32 = [node.input[1] in graph.constants for node in graph.convolutions]
    assert in_fp32[0] and in_fp32[-1] and sum(in_fp32) < len(in_fp32) / 2

    # The geometry is untouched, and the runtimes round alike.
    sample, exact = np.load(tmp_path / "m.sample.npz"), np.load(exported.with_suffix(".sample.npz"))
    for runtime in RUNTIMES.values():
        labels, pixels, *_ = runtime(model.SerializeToString())(sample["points"])
        assert (pixels == exact["pixels"]).mean() > 0.999 and (
            labels == sample["labels"]
        ).mean() > 0.98


def test_the_image_form_of_res_calibrated_on_other_scans(trained_res, scan, cli):
    text = cli(
        "export",
        trained_res,
        "-o",
        "m.onnx",
        "--image",
        "--int8",
        "--calibrate",
        scan,
        "--max-loss",
        3,
    )
    assert "calibrated on 1 scan;" in text
    before, *_, after = printed_scores(text)
    assert (
        before == pytest.approx(evaluate(trained_res)["miou_present"], abs=1e-3)
        and after > before - 0.03
    )


def test_a_sensitive_layer_stays_in_fp32_and_a_lasting_loss_is_refused(
    small, cli, tmp_path, monkeypatch
):
    plain = int8.quantise

    def ruin(model, layers, inputs):
        """Quantise, but spoil the fourth convolution whenever it is among the layers."""
        graph = Graph(copy := deepcopy(model))
        node = graph.convolutions[3]
        if node.name in layers:
            node.input[1] = graph.constant("ruined", -30 * graph.value(node.input[1]))
        return plain(copy, layers, inputs)

    monkeypatch.setattr(int8, "quantise", ruin)
    inner = int8.inner_convolutions  # the search quantises each of them, and five are enough
    monkeypatch.setattr(int8, "inner_convolutions", lambda model: inner(model)[:5])
    line = ["export", small, "--image", "--int8", "--max-loss", 3, "--runtime", "onnxruntime", "-o"]

    before, first_try, second_try = printed_scores(cli(*line, "kept.onnx"))
    assert first_try < before - 0.1 and second_try >= before - 0.03
    graph = Graph(onnx.load(tmp_path / "kept.onnx"))
    assert [node.input[1] in graph.constants for node in graph.convolutions[2:5]] == [
        False,
        True,
        False,
    ]

    monkeypatch.setattr(int8, "_choices", lambda model, *_: [int8.inner_convolutions(model)])
    assert "nothing is written" in cli(*line, "lost.onnx", code=1)
    assert not list(tmp_path.glob("lost*"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-loss", 2], "is for --int8"),
        (["--int8", "--max-loss", "nan"], "expected a number"),
        (["--int8", "--calibrate", "nowhere"], "does not exist"),
        (["--int8", "--root", "nowhere"], "needs the model's scans"),
    ],
)
def test_mistakes(small, cli, flags, message):
    assert message in cli("export", small, "-o", "m.onnx", *flags, code=2)
