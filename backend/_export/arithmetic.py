"""Turns a symbolic number's formula into nodes, with only the functions that a saved program may hold."""

from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING, Any

import sympy
import torch

from latebind._export.interruptions import Refusal

if TYPE_CHECKING:
    from latebind._export.graphs import Graphs

aten = torch.ops.aten

_FUNCTIONS: dict[str, Any] = {
    name: function
    for names, function in {
        "Add": operator.add,
        "Mul": operator.mul,
        "And BitwiseFn_bitwise_and": operator.and_,
        "Or BitwiseFn_bitwise_or": operator.or_,
        "Max": torch.sym_max,
        "Min": torch.sym_min,
        "FloorDiv CleanDiv": operator.floordiv,
        "Mod PythonMod": operator.mod,
        "Pow PowByNatural FloatPow": operator.pow,
        "IntTrueDiv FloatTrueDiv": operator.truediv,
        "Equality": operator.eq,
        "Unequality": operator.ne,
        "StrictLessThan": operator.lt,
        "LessThan": operator.le,
        "StrictGreaterThan": operator.gt,
        "GreaterThan": operator.ge,
        "Not": torch.sym_not,
        "ToFloat": torch.sym_float,
        "TruncToInt": math.trunc,
    }.items()
    for name in names.split()
}
_ON_TENSORS = {
    "Abs": "abs",
    "CeilToInt": "ceil",
    "FloorToInt": "floor",
    "RoundToInt": "round",
    "TruncToFloat": "trunc",
    "ceiling": "ceil",
    "floor": "floor",
}


def compute(graphs: Graphs, expr: Any) -> Any:
    kind, value = type(expr).__name__, graphs.world.number(expr)
    if kind == "Piecewise":
        (chosen, condition), *rest = expr.args
        parts = (condition, chosen, sympy.Piecewise(*rest))
        return graphs.call(torch.sym_ite, [graphs.number(part) for part in parts], value)
    if kind == "Identity":
        return graphs.number(expr.args[0])
    if kind == "ITE":
        return graphs.number(expr.to_nnf())
    if kind == "RoundDecimal" and expr.args[1].is_Integer:
        return _through_tensor(graphs, aten.round.decimals, expr.args[0], value, decimals=int(expr.args[1]))
    if kind in _ON_TENSORS or kind.startswith("OpaqueUnaryFn_"):
        name = _ON_TENSORS.get(kind, kind.partition("_")[2])
        return _through_tensor(graphs, getattr(aten, name).default, expr.args[0], value)
    if kind not in _FUNCTIONS:
        raise Refusal(f"cannot export the arithmetic `{expr}`.", "Do it on tensors rather than on numbers.")
    if len(expr.args) > 2:
        rest = expr.func(*expr.args[:-1])
        return graphs.call(_FUNCTIONS[kind], [graphs.number(rest), graphs.number(expr.args[-1])], value)
    return graphs.call(_FUNCTIONS[kind], [graphs.number(part) for part in expr.args], value)


def _through_tensor(graphs: Graphs, op: Any, operand: Any, value: Any, **settings: Any) -> Any:
    def box(dtype: torch.dtype) -> torch.Tensor:
        return graphs.world.tensor((), dtype, torch.device("cpu"))

    wide = box(torch.float64)
    node = graphs.call(aten.scalar_tensor.default, [graphs.number(operand)], wide, {"dtype": wide.dtype})
    node = graphs.call(op, [node], wide, settings)
    if isinstance(value, torch.SymInt):
        node = graphs.call(aten._to_copy.default, [node], box(torch.int64), {"dtype": torch.int64})
    return graphs.call(aten._local_scalar_dense.default, [node], value)
