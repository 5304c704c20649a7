"""Turning a module into an ONNX graph, by torch's exporter."""

import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from typing import Any

import numpy as np
import torch
from onnx import ModelProto
from torch import nn

from rangeseg.common.errors import RunError, describe
from rangeseg.common.exportable import as_in_a_graph
from rangeseg.modules.onnx.export_rewrites import compare_planes, use_gather_elements

OPSET = 18  # the first whose scatter can take a minimum, and the oldest that torch exports
IR_VERSION = 8  # the oldest that has this opset. onnxruntime before 1.18 refuses the exporter's 10
# Of onnxscript's patterns, those that occur. Trying all of them takes as long as the tracing.
# Not `flatten_to_reshape`, which gives two constants one name if a tensor is flattened twice.
PATTERNS = (
    *("max_min", "no_op_transpose", "materialize_reshape_shape"),
    *("reshape_reshape", "squeeze_reshape_1d"),
)


@contextmanager
def _exporter_in_one_line() -> Iterator[None]:
    """Silence torch's ONNX exporter, and turn its failure into one line with the root cause."""
    for name in ("torch.onnx", "torch.fx.experimental"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    with warnings.catch_warnings(), redirect_stderr(io.StringIO()):
        warnings.simplefilter("ignore")
        # torch 2.6 would go on, and write the branch that the sample takes for every scan.
        warnings.simplefilter("error", torch.jit.TracerWarning)
        try:
            yield
        except torch.onnx.OnnxExporterError as error:
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            raise RunError(f"torch cannot export this network: {describe(cause)}") from error


@torch.no_grad()
def trace(
    module: nn.Module, example: np.ndarray, name: str, outputs: Sequence[str], axes: dict[int, Any]
) -> ModelProto:
    """Return the graph of `module`. Its one input has that `name`, and those `axes` may vary."""
    from onnx_ir.passes import Sequential, common
    from onnxscript import optimizer, rewriter
    from onnxscript.rewriter.rules import common as rules

    options: dict[str, Any] = {"dynamo": True, "optimize": False, "verbose": False}
    options |= {"input_names": [name], "output_names": list(outputs), "dynamic_shapes": [axes]}
    inputs = (torch.from_numpy(example),)
    with as_in_a_graph(), _exporter_in_one_line():
        program = torch.onnx.export(module.eval(), inputs, opset_version=OPSET, **options)
    assert program
    tidy = Sequential(
        common.IdentityEliminationPass(),
        common.RemoveUnusedNodesPass(),
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        common.DeduplicateInitializersPass(),
        common.CommonSubexpressionEliminationPass(),
    )
    common.InlinePass()(program.model)
    optimizer.fold_constants(program.model, onnx_shape_inference=True)
    tidy(program.model)
    patterns = [getattr(rules, f"{pattern}_rule") for pattern in PATTERNS]
    rewriter.rewrite(program.model, [*patterns, *rules.mul_by_1_rule.commute()])
    tidy(program.model)

    model = program.model_proto
    model.ir_version = IR_VERSION
    # That version has no notes on a graph's parts, which hold this machine's paths.
    graph = model.graph
    values = (*graph.input, *graph.output, *graph.value_info, *graph.initializer)
    for part in (graph, *graph.node, *values):
        del part.metadata_props[:]
    if (opset := next(o.version for o in model.opset_import if not o.domain)) != OPSET:
        raise RunError(f"the exporter wrote opset {opset} instead of {OPSET}.")
    use_gather_elements(model)
    compare_planes(model)
    return model
