"""Keeps the formulas of sizes short under Dynamo.

A size such as `int(height * min(800 / short, 1333 / long))` enters every later one, and sympy takes
seconds to simplify each. As an `Abbreviation` it is a function of the input sizes that sympy cannot look
into. It still evaluates, and a guard on it prints the whole formula.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import sympy
import torch
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils._sympy.functions import ToFloat
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis, TensorReferenceAnalysis
from torch.utils._sympy.value_ranges import SymPyValueRangeAnalysis

from latebind._torch_private.patches.gate import add_handler
from latebind._torch_private.patches.shapes.number_formulas import FloatMul

_LONGEST_FORMULA = 24
_ROUNDINGS = ("CeilToInt", "FloorToInt", "RoundToInt", "TruncToInt")
# A formula, its symbols and its range. An abbreviation's first argument is a position here.
_definitions: list[tuple[Any, tuple[sympy.Symbol, ...], Any]] = []


class Abbreviation(sympy.Function):
    is_integer = True
    _torch_handler_name = "latebind_abbreviation"

    @classmethod
    def eval(cls, key: Any, *values: Any) -> Any:
        return _expanded(key, values) if all(value.is_Integer for value in values) else None

    def _eval_is_nonnegative(self) -> bool | None:
        return bool(_definitions[self.args[0]][2].lower >= 0) or None

    def _eval_is_positive(self) -> bool | None:
        return bool(_definitions[self.args[0]][2].lower > 0) or None

    def _torch_sympystr(self, printer: Any) -> str:
        return f"({printer._print(_expanded(self.args[0], self.args[1:]))})"


def _expanded(key: Any, values: Any) -> Any:
    formula, symbols, _ = _definitions[key]
    return formula.xreplace(dict(zip(symbols, values, strict=True)))


def _recording(rounding: Any) -> Any:
    def handler(x: Any, dtype: torch.dtype) -> Any:
        is_proxy = isinstance(x, torch.fx.Proxy)
        return x.tracer.create_proxy("call_function", rounding, (x,), {}) if is_proxy else rounding(x)

    return staticmethod(handler)


class _OnProxies(PythonReferenceAnalysis):
    """PyTorch's versions of these take only sympy's numbers."""

    int_truediv = staticmethod(operator.truediv)
    ceil_to_int, floor_to_int, round_to_int, trunc_to_int = map(
        _recording, (math.ceil, math.floor, round, math.trunc)
    )


def _compute(key: Any, *values: Any) -> Any:
    formula, symbols, _ = _definitions[key]
    return sympy_interp(_OnProxies, dict(zip(symbols, values, strict=True)), formula)


def _stay_a_number(*_: Any) -> Any:
    raise NotImplementedError


def install() -> None:
    """Teaches PyTorch's interpreters of formulas a function that only our traces hold."""
    name = Abbreviation._torch_handler_name
    add_handler(PythonReferenceAnalysis, name, _compute)
    add_handler(TensorReferenceAnalysis, name, _stay_a_number)
    add_handler(SymPyValueRangeAnalysis, name, lambda key, *_: _definitions[key.lower][2])


def is_unwieldy(expr: Any) -> bool:
    """Long formulas make every later guard slow to decide, and those over floats decide none."""
    parts = list(sympy.preorder_traversal(expr))
    has_floats = not all(part.is_integer for part in parts if isinstance(part, sympy.Expr))
    return bool(expr.args) and (has_floats or len(parts) > _LONGEST_FORMULA)


def _renamed(integer: torch.SymInt, expr: Any) -> torch.SymInt:
    node = integer.node
    return torch.SymInt(SymNode(expr, node.shape_env, int, node._hint, fx_node=node.fx_node))


def without_floats(integer: torch.SymInt) -> torch.SymInt:
    """`int(n * 2.0)` is `2 * n`, from which later sizes can tell that it is even."""
    expr = integer.node.expr
    if type(expr).__name__ not in _ROUNDINGS:
        return integer
    # The product is exact for any size. A number read from data may be large enough for it to round.
    whole = None if has_free_unbacked_symbols(expr) else _whole_product(expr.args[0])
    return integer if whole is None else _renamed(integer, whole)


def _whole_product(expr: Any) -> Any:
    """The integer that a float is, if it is one size times small whole numbers."""
    if isinstance(expr, ToFloat):
        return expr.args[0]
    if not isinstance(expr, FloatMul | sympy.Mul) or len(expr.args) != 2:
        return None
    factor, rest = sorted(expr.args, key=lambda part: not part.is_Number)
    if not (factor.is_Number and float(factor).is_integer() and abs(factor) <= 2**16):
        return None
    whole = _whole_product(rest)
    return None if whole is None else int(factor) * whole


def abbreviated(integer: torch.SymInt) -> torch.SymInt:
    expr = integer.node.expr
    symbols = tuple(sorted(expr.free_symbols, key=str))
    if isinstance(expr, Abbreviation) or has_free_unbacked_symbols(expr) or not is_unwieldy(expr):
        return integer
    if not all(symbol.is_integer for symbol in symbols):
        return integer
    # Tracing to ATen has to find the name that Dynamo gave, though ranges have narrowed since.
    shape_env: Any = integer.node.shape_env
    keys = vars(shape_env).setdefault("latebind_abbreviations", {})
    if expr not in keys:
        definition = (expr, symbols, shape_env.bound_sympy(expr))
        if definition not in _definitions:
            _definitions.append(definition)
        keys[expr] = _definitions.index(definition)
    return _renamed(integer, Abbreviation(keys[expr], *symbols))


def has_abbreviation(values: list[Any]) -> bool:
    sizes = (size for x in values if isinstance(x, torch.Tensor) and not x.is_nested for size in x.shape)
    return any(isinstance(size, torch.SymInt) and size.node.expr.has(Abbreviation) for size in sizes)
