"""Turning a module into an ONNX graph, by torch's exporter."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any

import torch
from onnx import ModelProto
from torch import Tensor, nn

from rangeseg.common.errors import RunError, describe
from rangeseg.common.exportable import as_in_a_graph

OPSET = 18  # the first whose scatter can take a minimum, and the oldest that torch exports
# Of onnxscript's patterns, those that occur. Trying all of them takes as long as the tracing.
PATTERNS = (
    *("max_min", "no_op_transpose", "flatten_to_reshape", "materialize_reshape_shape"),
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
def trace(module: nn.Module, example: Tensor, **naming: Any) -> ModelProto:
    """Return the graph of `module`. `naming` has the names of its tensors and dynamic axes."""
    from onnx_ir.passes import Sequential, common
    from onnxscript import optimizer, rewriter
    from onnxscript.rewriter.rules import common as rules

    options: dict[str, Any] = naming | {"dynamo": True, "optimize": False, "verbose": False}
    with as_in_a_graph(), _exporter_in_one_line():
        program = torch.onnx.export(module.eval(), (example,), opset_version=OPSET, **options)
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
    patterns = [getattr(rules, f"{name}_rule") for name in PATTERNS]
    rewriter.rewrite(program.model, [*patterns, *rules.mul_by_1_rule.commute()])
    tidy(program.model)
    return program.model_proto
