"""Keeps AOTAutograd from computing floats that come from data on tensors.

Its tensorify pass serves a function's float arguments, which would otherwise compile anew for each value.
It also takes floats from data, which then lose Python's exceptions, and may be rounded to float32.
"""

from __future__ import annotations

from typing import Any

import torch
from torch._functorch._aot_autograd import graph_compile
from torch.fx import Graph, GraphModule
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.passes import _tensorify_python_scalars
from torch.utils._sympy.symbol import SymT, symbol_is_type

from latebind._torch_private.patches.gate import Hook, intercept


def install() -> None:
    intercept(graph_compile, "tensorify_python_scalars", _tensorify)
    intercept(_tensorify_python_scalars, "_run_sympy_handler", _compute_on_tensors)


def _has_float_argument(symbols: Any) -> bool:
    return any(symbol_is_type(symbol, SymT.FLOAT) for symbol in symbols)


def _tensorify(original: Hook, module: GraphModule, shape_env: ShapeEnv, *rest: Any) -> None:
    if _has_float_argument(shape_env.backed_var_to_val):
        _add_a_node_for_each_size(module.graph)
        original(module, shape_env, *rest)


def _add_a_node_for_each_size(graph: Graph) -> None:
    """The pass needs one for each size in a float, as in `n / (n - 1)`, and drops the rest."""
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        for node in graph.find_nodes(op="placeholder"):
            for dim, size in enumerate(getattr(node.meta.get("val"), "shape", ())):
                if isinstance(size, torch.SymInt):
                    graph.call_function(torch.ops.aten.sym_size.int, (node, dim)).meta["val"] = size


def _compute_on_tensors(original: Hook, analysis: Any, operands: Any, expr: Any, *rest: Any) -> Any:
    is_from_data = any(symbol_is_type(x, (SymT.UNBACKED_FLOAT, SymT.UNBACKED_INT)) for x in expr.free_symbols)
    if is_from_data and not _has_float_argument(expr.free_symbols):
        raise NotImplementedError
    return original(analysis, operands, expr, *rest)
