"""Functions that sympy cannot look into, for the arithmetic that its algebra would get wrong.

sympy takes a float for a real number: it cancels `(a + b) - b`, and turns `not a < b` into `a >= b`, which
NaN contradicts. Each function here means exactly what Python's operator does.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, ClassVar

import sympy
import torch
from torch.utils._sympy.reference import PythonReferenceAnalysis, TensorReferenceAnalysis
from torch.utils._sympy.value_ranges import SymPyValueRangeAnalysis, ValueRanges

from latebind._torch_private.patches.gate import add_handler

aten = torch.ops.aten


class Operation(sympy.Function):
    is_real = True
    nargs = 2
    python: ClassVar[Callable[[Any, Any], Any]]
    text: ClassVar[str]  # as a guard prints it
    _torch_handler_name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._torch_handler_name = f"latebind_{cls.__name__}"

    @classmethod
    def eval(cls, first: Any, second: Any) -> Any:
        if not (first.is_Number and second.is_Number):
            return None
        result = cls.python(*(int(x) if x.is_Integer else float(x) for x in (first, second)))
        return sympy.Integer(int(result)) if cls.is_integer is True else sympy.Float(result)

    @functools.cached_property
    def depth(self) -> int:
        return 1 + max(map(depth, self.args))

    def _torch_sympystr(self, printer: Any) -> str:
        return self.text.format(*(f"({_text(part, printer)})" for part in self.args))


def _text(expr: Any, printer: Any) -> str:
    return f"float('{float(expr)}')" if expr.is_Number and not expr.is_finite else printer._print(expr)


def depth(expr: Any) -> int:
    """How deeply these functions are nested in a formula."""
    return expr.depth if isinstance(expr, Operation) else max(map(depth, expr.args), default=0)


class FloatAdd(Operation):
    python, text = operator.add, "({} + {})"


class FloatSub(Operation):
    python, text = operator.sub, "({} - {})"


class FloatMul(Operation):
    python, text = operator.mul, "({} * {})"


class FloatFloorDiv(Operation):
    python, text = operator.floordiv, "({} // {})"


class FloatMod(Operation):
    python, text = operator.mod, "({} % {})"


class FloatMin(Operation):
    python, text = torch.sym_min, "min({}, {})"


class FloatMax(Operation):
    python, text = torch.sym_max, "max({}, {})"


class SignedFloorDiv(Operation):
    """PyTorch rewrites `a // b // c` as `a // (b * c)`, which is wrong for a negative `c`."""

    is_integer = True
    python, text = operator.floordiv, "({} // {})"


class Comparison(Operation):
    """1 if it holds and 0 if not, so that its negation is no other comparison."""

    is_integer = True
    is_nonnegative = True


class IsLess(Comparison):
    python, text = operator.lt, "int({} < {})"


class IsAtMost(Comparison):
    python, text = operator.le, "int({} <= {})"


class IsEqual(Comparison):
    python, text = operator.eq, "int({} == {})"


def _flag(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: torch.sym_ite(compare(a, b), 1, 0)


def _stay_a_number(*_: Any) -> Any:
    raise NotImplementedError


def _range_of(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Ranges leave NaN out. They serve `int(x)`, which raises for NaN, and no comparison of such a float."""

    def bound(a: Any, b: Any) -> Any:
        return function(a, b) if a.is_float and b.is_float else _any_float()

    return bound


def _any_float(*_: Any) -> Any:
    return ValueRanges.unknown()


def install() -> None:
    """Teaches PyTorch's interpreters of formulas these functions, which only our traces hold."""
    ranges: Any = SymPyValueRangeAnalysis
    handlers: dict[type[Operation], tuple[Any, Any, Any]] = {
        FloatAdd: (operator.add, aten.add.Tensor, _range_of(ranges.add)),
        FloatSub: (
            operator.sub,
            aten.sub.Tensor,
            _range_of(lambda a, b: ranges.add(a, ValueRanges(-b.upper, -b.lower))),
        ),
        FloatMul: (operator.mul, aten.mul.Tensor, _range_of(ranges.mul)),
        FloatFloorDiv: (operator.floordiv, _stay_a_number, _any_float),
        FloatMod: (operator.mod, _stay_a_number, _any_float),
        FloatMin: (torch.sym_min, aten.minimum.default, _range_of(ranges.minimum)),
        FloatMax: (torch.sym_max, aten.maximum.default, _range_of(ranges.maximum)),
        SignedFloorDiv: (operator.floordiv, _stay_a_number, lambda *_: ValueRanges.unknown_int()),
        **{
            kind: (_flag(kind.python), _stay_a_number, lambda *_: ValueRanges(0, 1))
            for kind in (IsLess, IsAtMost, IsEqual)
        },
    }
    interpreters = (PythonReferenceAnalysis, TensorReferenceAnalysis, SymPyValueRangeAnalysis)
    for kind, row in handlers.items():
        for interpreter, handler in zip(interpreters, row, strict=True):
            add_handler(interpreter, kind._torch_handler_name, handler)
