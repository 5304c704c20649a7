"""The rewrites of a traced graph keep its results."""

import numpy as np
import pytest
import torch
from onnx import helper

from rangeseg.modules.onnx.export_rewrites import compare_planes
from rangeseg.modules.onnx.graph import with_outputs
from rangeseg.modules.onnx.runtimes import Onnxruntime, OpenVino
from rangeseg.modules.onnx.tracing import trace
from tests.modules.onnx.test_openvino_rewrites import model_of, operators


@pytest.mark.parametrize("kind", ["Min", "Max"])
@pytest.mark.parametrize("keepdims", [0, 1])
@pytest.mark.parametrize(
    ("shape", "axis", "by_planes"),
    [([5, "N"], 0, True), ([1, "N"], 0, True), ([5, "N"], 1, False), (["N", 5], 0, False)],
)
def test_only_a_short_first_axis_is_reduced_by_planes(kind, keepdims, shape, axis, by_planes):
    node = helper.make_node(f"Reduce{kind}", ["x", "axes"], ["y"], keepdims=keepdims)
    model = model_of([node], {"x": shape, "y": None}, "y", {"axes": np.array([axis])})
    compare_planes(model)
    assert (f"Reduce{kind}" not in operators(model)) == by_planes
    x = np.random.default_rng(0).normal(size=[7 if n == "N" else n for n in shape]).astype("f4")
    expected = getattr(x, kind.lower())(axis, keepdims=bool(keepdims))
    np.testing.assert_array_equal(
        Onnxruntime(model.SerializeToString())(x)[0], expected, strict=True
    )


class Branching(torch.nn.Module):
    def forward(self, x):
        doubled = x * 2  # which only the branches read
        return [torch.cond(x.sum() > 0, lambda v: v + 1, lambda v: v - 1, (doubled,)), -x]


def test_a_tensor_that_only_a_branch_reads_is_kept():
    ones = np.ones((3, 4), "f4")
    model = trace(Branching(), ones, "x", ["y", "unwanted"], {})
    for runtime in (Onnxruntime, OpenVino):
        session = runtime(with_outputs(model.SerializeToString(), ["y"]))
        np.testing.assert_array_equal([session(ones), session(-ones)], [[3 * ones], [-3 * ones]])
