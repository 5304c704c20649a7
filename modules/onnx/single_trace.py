"""A short cut through torch's ONNX exporter, which leans on its internals.

After tracing a module, the exporter runs the whole graph twice more, to replace the nodes that work
in place, mix types or lack an ONNX operator. Here only those few nodes are traced again.
"""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.experimental.proxy_tensor import make_fx


@contextmanager
def tracing_once() -> Iterator[None]:
    """Within this context, an export may fail in any way, and its result must be checked."""
    preparation = "torch.onnx._internal.exporter._core._prepare_exported_program_for_export"
    with ExitStack() as stack:
        stack.enter_context(patch(preparation, _prepared))
        stack.enter_context(patch("torch.fx.config.do_not_emit_stack_traces", True, create=True))
        if gc.isenabled():  # the exporter makes millions of objects, and drops few
            gc.disable()
            stack.callback(gc.enable)
        yield


def _prepared(program: Any, *, registry: Any) -> Any:
    """Rewrite a traced program's graph in the operators that the exporter's `registry` has."""
    graph, known = program.graph, torch._decomp.decomposition_table
    decompositions = {op: known[op] for op in known if not registry.is_registered(op)}
    _refuse_shared_writes(graph)
    for node in [node for node in graph.nodes if isinstance(node.target, torch._ops.OpOverload)]:
        name, overload = node.target.__name__.split(".")
        if name.startswith(("_assert", "sym_constrain")):
            graph.erase_node(node)
            continue
        if _writes(node):
            node.target = getattr(getattr(torch.ops.aten, name.removesuffix("_")), overload)
        if _casts(node) or not registry.is_registered(node.target):
            steps = _traced_again(node, decompositions)
            inputs = dict(zip(steps.nodes, node.all_input_nodes, strict=False))
            with graph.inserting_before(node):
                result = graph.graph_copy(steps, inputs)
            node.replace_all_uses_with(result)
            program.graph_signature.replace_all_uses(node.name, result.name)
            graph.erase_node(node)
    return program


def _writes(node: Any) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _refuse_shared_writes(graph: fx.Graph) -> None:
    """Raise an error if a tensor is changed in place, and another view of it is read afterwards."""
    places = {node: place for place, node in enumerate(graph.nodes)}
    last_read: dict[object, int] = {}  # for each storage, through the views that it has so far
    for node, place in places.items():
        if isinstance(value := node.meta.get("val"), Tensor):
            storage = value.untyped_storage()
            if _writes(node) and last_read[storage] > place:
                raise NotImplementedError(f"{node} writes into a shared tensor")
            last_read[storage] = max([last_read.get(storage, 0), *(places[u] for u in node.users)])


def _casts(node: Any) -> dict[int, torch.dtype]:
    """Return the type in which an elementwise node computes, for each argument that has another."""
    if torch.Tag.pointwise not in node.target.tags:
        return {}
    args = fx.map_arg(node.args, lambda source: source.meta["val"])
    dtype = node.meta["val"].dtype
    if dtype == torch.bool and len(args) > 1:  # a comparison
        dtype = torch.result_type(*(1 if isinstance(x, torch.SymInt) else x for x in args[-2:]))
    first = 1 if "where" in str(node.target) else 0  # its condition stays a mask
    computed = (i for i in range(first, len(args)) if isinstance(node.args[i], fx.Node))
    return {i: dtype for i in computed if getattr(args[i], "dtype", None) != dtype}


def _traced_again(node: Any, decompositions: dict[Any, Any]) -> fx.Graph:
    """Return the graph of one node, with its casts spelt out and by these decompositions."""
    inputs, casts = node.all_input_nodes, _casts(node)

    def compute(*values: Any) -> Tensor:
        args, keywords = fx.map_arg((node.args, node.kwargs), lambda n: values[inputs.index(n)])
        args = list(args)
        for i, dtype in casts.items():
            is_size = not isinstance(args[i], Tensor)
            args[i] = torch.scalar_tensor(args[i], dtype=dtype) if is_size else args[i].to(dtype)
        return node.target.overloadpacket(*args, **keywords)

    with node.meta["val"].fake_mode, enable_python_dispatcher():
        return make_fx(compute, decompositions)(*(each.meta["val"] for each in inputs)).graph
