import numpy as np
from onnx import TensorProto, helper

from rangeseg.modules.onnx.runtimes import OpenVino


def test_its_own_logarithm_and_sign():
    def tensor(name):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N"])

    nodes = [helper.make_node("Log", ["x"], ["log"]), helper.make_node("Sign", ["x"], ["sign"])]
    graph = helper.make_graph(nodes, "both", [tensor("x")], [tensor("log"), tensor("sign")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])
    session = OpenVino(model.SerializeToString())

    near, far = np.geomspace(1e-5, 1e5, 999, dtype="f4"), np.geomspace(1e5, 1e15, 99, dtype="f4")
    np.testing.assert_allclose(session(near)[0], np.log(near), rtol=0, atol=1e-5)
    np.testing.assert_allclose(session(far)[0], np.log(far), rtol=1e-3)
    values = np.float32([-1e30, -1e-30, 0, 1e-20, 3, np.inf])
    np.testing.assert_array_equal(session(values)[1], np.sign(values))
