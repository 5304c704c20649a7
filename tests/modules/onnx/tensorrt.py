"""The operators that onnx-tensorrt's docs/operators.md marks as supported.

Those for recurrent networks, signals, detection and random numbers are left out.
"""

IN_8_5 = set(
    """Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization
    Cast Ceil Celu Clip Concat Constant ConstantOfShape Conv ConvTranspose Cos Cosh CumSum
    DepthToSpace Div Einsum Elu Equal Erf Exp Expand Flatten Floor Gather GatherElements GatherND
    Gemm GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual GridSample HardSigmoid HardSwish
    Identity
    If InstanceNormalization IsNaN LeakyRelu Less LessOrEqual Log LogSoftmax Loop MatMul Max MaxPool
    Mean Min Mod Mul Neg NonZero Not OneHot Or Pad Pow PRelu Range Reciprocal ReduceL1 ReduceL2
    ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize Round
    ScatterElements ScatterND Selu Shape Sigmoid Sign Sin Sinh Size Slice Softmax Softplus
    SpaceToDepth Split Sqrt Squeeze Sub Sum Tan Tanh Tile TopK Transpose Trilu Unsqueeze Where
    Xor""".split()  # noqa: SIM905
)
IN_10_15 = IN_8_5 | {
    "CastLike",
    "Gelu",
    "GroupNormalization",
    "IsInf",
    "LayerNormalization",
    "Mish",
}


def assert_tensorrt_lists(model):
    """The image form's operators for 8.5, and the point form's for 10, with the table's limits."""
    is_image = model.graph.input[0].name == "image"
    assert [(entry.domain, entry.version) for entry in model.opset_import] == [
        ("", 17 if is_image else 18)
    ]
    assert {node.op_type for node in model.graph.node} <= (IN_8_5 if is_image else IN_10_15)
    # Version 8 would run the point form wrongly, and so must refuse it.
    assert is_image or "CastLike" in {node.op_type for node in model.graph.node} - IN_8_5
    assert model.ir_version == 8
    constants = {tensor.name for tensor in model.graph.initializer}
    for node in model.graph.node:
        attributes = {attribute.name: attribute for attribute in node.attribute}
        if node.op_type == "ScatterND" or is_image:
            assert "reduction" not in attributes or attributes["reduction"].s == b"none"
        if node.op_type.startswith("Reduce") or node.op_type in ("Squeeze", "Unsqueeze"):
            assert set(node.input[1:]) <= constants
        if node.op_type == "TopK":
            assert "sorted" not in attributes or attributes["sorted"].i == 1
        if node.op_type in ("MaxPool", "AveragePool"):
            assert len(node.output) == 1 and len(attributes["kernel_shape"].ints) == 2
