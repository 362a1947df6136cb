"""Turns a symbolic number's formula into nodes, with only the functions that a saved program may hold."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import sympy
import torch
from torch import fx

from latebind._torch_private.fake_tensors import FakeEnv
from latebind._torch_private.patches.shapes.number_formulas import Comparison, Operation
from latebind._tracer.interruptions import Refusal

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
_ROUNDINGS = {
    "CeilToInt": aten.ceil.default,
    "FloorToInt": aten.floor.default,
    "RoundToInt": aten.round.default,
    "ceiling": aten.ceil.default,
    "floor": aten.floor.default,
}


class Graphs(Protocol):
    """What this file needs of `graphs.py`, which calls it."""

    fake_env: FakeEnv

    def call(
        self, target: Any, args: Sequence[Any], value: Any, kwargs: Mapping[str, Any] = ...
    ) -> fx.Node: ...

    def number(self, expr: Any) -> Any: ...


def compute(graphs: Graphs, expr: Any) -> Any:
    kind = type(expr).__name__
    if kind == "Identity":
        return graphs.number(expr.args[0])
    if kind == "ITE":
        return graphs.number(expr.to_nnf())
    value = _traced_value(graphs, expr)

    def call(function: Any, *parts: Any) -> Any:
        return graphs.call(function, [graphs.number(part) for part in parts], value)

    if kind == "Equality" and isinstance(expr.lhs, Comparison) and expr.rhs == 1:
        return call(type(expr.lhs).python, *expr.lhs.args)
    if isinstance(expr, Comparison):
        return call(torch.sym_ite, sympy.Eq(expr, 1), sympy.S.One, sympy.S.Zero)
    if isinstance(expr, Operation):
        return call(type(expr).python, *expr.args)
    if kind == "Piecewise":
        (chosen, condition), *rest = expr.args
        return call(torch.sym_ite, condition, chosen, sympy.Piecewise(*rest))
    if kind == "Abs" and expr.is_integer:
        return call(torch.sym_max, expr.args[0], -expr.args[0])
    if kind == "BitwiseFn_bitwise_xor":
        parts = [graphs.number(part) for part in expr.args]
        either, both = (graphs.call(op, parts, _unknown(graphs, int)) for op in (operator.or_, operator.and_))
        return graphs.call(operator.sub, [either, both], value)
    if kind in _ROUNDINGS:
        rounded = graphs.call(_ROUNDINGS[kind], [_boxed(graphs, expr.args[0])], _box(graphs))
        return graphs.call(math.trunc, [_unboxed(graphs, rounded, _unknown(graphs, float))], value)
    if kind == "TruncToFloat":
        truncated = graphs.call(aten.trunc.default, [_boxed(graphs, expr.args[0])], _box(graphs))
        return _unboxed(graphs, truncated, value)
    if kind in ("Abs", "RoundDecimal") or kind.startswith("OpaqueUnaryFn_"):
        name = {"Abs": "fabs", "RoundDecimal": "round"}.get(kind, kind.partition("_")[2])
        operands = [_boxed(graphs, part) for part in expr.args]
        result = graphs.call(torch.ops.latebind.python_math.default, [name, operands], _box(graphs))
        return _unboxed(graphs, result, value)
    if kind not in _FUNCTIONS:
        raise Refusal(f"cannot export the arithmetic `{expr}`.", "Do it on tensors rather than on numbers.")
    if len(expr.args) > 2:
        return call(_FUNCTIONS[kind], expr.func(*expr.args[:-1]), expr.args[-1])
    return call(_FUNCTIONS[kind], *expr.args)


def _traced_value(graphs: Graphs, expr: Any) -> Any:
    """What a node says of its value. PyTorch could not load a formula with a function of ours in it."""
    value = graphs.fake_env.number(expr)
    return _unknown(graphs, value.node.pytype) if expr.has(Operation) else value


def _unknown(graphs: Graphs, kind: type) -> Any:
    shape_env = graphs.fake_env.shape_env
    if kind is float:
        return shape_env.create_unbacked_symfloat()
    return shape_env.create_unbacked_symint() if kind is int else shape_env.create_unbacked_symbool()


def _box(graphs: Graphs) -> torch.Tensor:
    return graphs.fake_env.tensor((), torch.float64, torch.device("cpu"))


def _boxed(graphs: Graphs, expr: Any) -> Any:
    options = {"dtype": torch.float64}
    return graphs.call(aten.scalar_tensor.default, [graphs.number(expr)], _box(graphs), options)


def _unboxed(graphs: Graphs, node: Any, value: Any) -> Any:
    return graphs.call(aten._local_scalar_dense.default, [node], value)
