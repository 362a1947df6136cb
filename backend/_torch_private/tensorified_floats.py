"""Keeps AOTAutograd from computing floats that come from data on tensors.

Its tensorify pass serves a function's float arguments, which would otherwise compile anew for each value.
It also takes floats from data, which then lose Python's exceptions, and may be rounded to float32.
"""

from __future__ import annotations

from typing import Any

from torch._functorch._aot_autograd import graph_compile
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.passes import _tensorify_python_scalars
from torch.utils._sympy.symbol import SymT, symbol_is_type

from latebind._torch_private.gate import Hook, intercept


def install() -> None:
    intercept(graph_compile, "tensorify_python_scalars", _tensorify)
    intercept(_tensorify_python_scalars, "_run_sympy_handler", _compute_on_tensors)


def _has_float_argument(symbols: Any) -> bool:
    return any(symbol_is_type(symbol, SymT.FLOAT) for symbol in symbols)


def _tensorify(original: Hook, module: GraphModule, shape_env: ShapeEnv, *rest: Any) -> None:
    if _has_float_argument(shape_env.backed_var_to_val):
        original(module, shape_env, *rest)


def _compute_on_tensors(original: Hook, analysis: Any, operands: Any, expr: Any, *rest: Any) -> Any:
    is_from_data = any(symbol_is_type(x, (SymT.UNBACKED_FLOAT, SymT.UNBACKED_INT)) for x in expr.free_symbols)
    if is_from_data and not _has_float_argument(expr.free_symbols):
        raise NotImplementedError
    return original(analysis, operands, expr, *rest)
