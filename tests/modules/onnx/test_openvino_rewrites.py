"""The rewrites for OpenVINO replace the slow operators, and keep the results."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from rangeseg.modules.onnx.openvino_rewrites import for_openvino, take_by_columns
from rangeseg.modules.onnx.runtimes import Onnxruntime, OpenVino


def model_of(nodes, shapes, outputs, constants=None):
    """A graph with the input `x`. `shapes` has those of the input and of all results."""
    info = {n: helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in shapes.items()}
    given, results = [info.pop("x")], [info.pop(name) for name in outputs]
    stored = [numpy_helper.from_array(values, name) for name, values in (constants or {}).items()]
    graph = helper.make_graph(nodes, "graph", given, results, stored, value_info=info.values())
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 18)])


def operators(model):
    return {node.op_type for node in model.graph.node}


def test_the_logarithm_as_a_series():
    model = model_of([helper.make_node("Log", ["x"], ["y"])], {"x": ["N"], "y": ["N"]}, "y")
    assert "Log" not in operators(for_openvino(model))
    session = OpenVino(model.SerializeToString())

    near, far = np.geomspace(1e-5, 1e5, 999, dtype="f4"), np.geomspace(1e5, 1e15, 99, dtype="f4")
    np.testing.assert_allclose(session(near)[0], np.log(near), rtol=0, atol=1e-5)
    np.testing.assert_allclose(session(far)[0], np.log(far), rtol=1e-3)


@pytest.mark.parametrize("order", ["C", "F"])
def test_points_are_taken_by_columns_in_either_order_of_memory(order):
    nodes = [
        helper.make_node("Transpose", ["x"], ["columns"], perm=[1, 0]),
        helper.make_node("Shape", ["x"], ["count"], start=0, end=1),
        helper.make_node("Cast", ["count"], ["factor"], to=TensorProto.FLOAT),
        helper.make_node("Mul", ["columns", "factor"], ["y"]),
    ]
    model = model_of(nodes, {"x": ["N", 3], "y": [3, "N"]}, "y")
    points = np.asarray(np.arange(15).reshape(5, 3), "f4", order)
    np.testing.assert_array_equal(OpenVino(model.SerializeToString())(points)[0], points.T * 5)
    assert take_by_columns(model) and "Transpose" not in operators(model)


@pytest.mark.parametrize("runtime", [Onnxruntime, OpenVino])
def test_the_first_and_the_last_convolution_become_matrix_products(runtime):
    rng = np.random.default_rng(0)
    shapes = {"x": (1, 3, 2, 5), "w1": (4, 3, 1, 1), "w2": (6, 4, 1, 1), "b2": (6,)}
    x, *weights = (rng.normal(size=shape).astype("f4") for shape in shapes.values())
    nodes = [
        helper.make_node("Conv", ["x", "w1"], ["inner"]),
        helper.make_node("Conv", ["inner", "w2", "b2"], ["y"]),
    ]
    constants = dict(zip(list(shapes)[1:], weights, strict=True))
    model = model_of(
        nodes, {"x": x.shape, "inner": (1, 4, 2, 5), "y": (1, 6, 2, 5)}, "y", constants
    )
    rewritten = for_openvino(model)
    assert "Conv" not in operators(rewritten)
    first, second, bias = weights
    wanted = np.einsum("ok,kc,bchw->bohw", second[..., 0, 0], first[..., 0, 0], x)
    found = runtime(rewritten.SerializeToString())(x)[0]
    np.testing.assert_allclose(found, wanted + bias[:, None, None], atol=1e-4)
