"""Python numbers in a graph: reading them from tensors, their arithmetic, and assertions on them."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from latebind.lowering import scalar, sizes
from latebind.lowering.builder import Builder
from latebind.lowering.expr import Expr
from latebind.lowering.registry import lowers
from latebind.lowering.rules.common import axis
from latebind.lowering.sizes import Size
from latebind.lowering.values import Value


@lowers("_local_scalar_dense item")
def item(b: Builder, x: Value) -> Any:
    b.check_equal(x.numel, 1, "a tensor with {} elements cannot be converted to a number")
    element = x[[0] * x.rank]
    if x.dtype == torch.bool:
        return element
    return scalar.cast(element, torch.float64) if x.dtype.is_floating_point else b.define(element)


@lowers("sym_size.int", any_dtype=True)
def sym_size(b: Builder, x: Value, dim: int) -> Size:
    return x.shape[axis(dim, x.rank)]


@lowers("sym_numel", any_dtype=True)
def sym_numel(b: Builder, x: Value) -> Size:
    return x.numel


def _as_text(message: str) -> str:
    return message.replace("{}", "{ }")


@lowers("_assert_scalar")
def assert_scalar(b: Builder, condition: Any, message: str) -> None:
    named = (error for error in (ValueError, IndexError) if message.startswith(f"{error.__name__}: "))
    error = next(named, RuntimeError)
    text = _as_text(message.removeprefix(f"{error.__name__}: "))
    b.check(scalar.cast(condition, torch.bool), text, error=error)


@lowers("_assert_async _assert_async.msg")
def assert_async(b: Builder, condition: Value, message: str = "Expected a nonzero tensor") -> None:
    assert_scalar(b, item(b, condition), message)


@lowers("sym_constrain_range")
def constrain_range(b: Builder, value: Any, low: int | None, high: int | None) -> None:
    if low is not None:
        b.check(scalar.lift(value) >= low, "{} must be at least {}", value, low)
    if high is not None:
        b.check(scalar.lift(value) <= high, "{} must be at most {}", value, high)


@lowers("sym_constrain_range_for_size")
def constrain_size(b: Builder, value: Any, low: int | None, high: int | None) -> None:
    constrain_range(b, value, low or 0, high)


@lowers("_assert_tensor_metadata", any_dtype=True)
def assert_metadata(b: Builder, *_: Any) -> None:
    """Tracing has checked it."""


def _is_float(value: Any) -> bool:
    return scalar.lift(value).dtype == torch.float64


def _float(value: Any) -> Expr:
    return scalar.cast(value, torch.float64)


def _integer(b: Builder, value: Any) -> Size:
    if _is_float(value):
        b.check(scalar.apply("abs", value) < 2.0**63, "cannot convert NaN or a huge float to an integer")
    return b.define(value)


def _arithmetic(on_sizes: Callable[[Size, Size], Size], on_floats: Callable[[Expr, Expr], Expr]) -> Any:
    def compute(b: Builder, x: Any, y: Any) -> Any:
        if _is_float(x) or _is_float(y):
            return on_floats(_float(x), _float(y))
        return sizes.size(on_sizes(b.define(x), b.define(y)))

    return compute


def _dividing(compute: Callable[..., Any]) -> Any:
    def checked(b: Builder, x: Any, y: Any) -> Any:
        b.check(scalar.ne(y, 0), "division by zero", error=ZeroDivisionError)
        return compute(b, x, y)

    return checked


def _saturated(number: Any) -> Any:
    """Tracing asserts bounds beyond int64, which must not wrap."""
    return max(-(1 << 63), min(number, (1 << 63) - 1)) if type(number) is int else number


def _on_common_type(function: str, swapped: bool = False) -> Any:
    def compute(b: Builder, x: Any, y: Any) -> Any:
        x, y = _saturated(x), _saturated(y)
        kinds = {scalar.lift(x).dtype, scalar.lift(y).dtype}
        dtype = next(dtype for dtype in (torch.float64, torch.int64, torch.bool) if dtype in kinds)
        operands = [scalar.cast(x, dtype), scalar.cast(y, dtype)]
        return _number(b, scalar.apply(function, *(reversed(operands) if swapped else operands)))

    return compute


def _number(b: Builder, value: Expr) -> Any:
    return b.define(value) if value.dtype == torch.int64 else value


def _rounding(function: str) -> Any:
    return lambda b, x: _integer(b, scalar.apply(function, x) if _is_float(x) else x)


def _power(b: Builder, x: Any, y: Any) -> Any:
    if _is_float(x) or _is_float(y) or isinstance(b.traced, torch.SymFloat | float):
        return scalar.apply("pow", _float(x), _float(y))
    return (
        sizes.product([b.define(x)] * y) if isinstance(y, int) and y <= 8 else _on_common_type("pow")(b, x, y)
    )


def _round(b: Builder, x: Any, digits: int | None = None) -> Any:
    if digits is None or not _is_float(x):
        return _rounding("round")(b, x)
    return scalar.apply("round", x * 10.0**digits) / 10.0**digits


def _choose(b: Builder, condition: Any, x: Any, y: Any) -> Any:
    return _number(b, scalar.where(condition, x, y))


def _floor_of_ratio(x: Expr, y: Expr) -> Expr:
    return scalar.apply("floor", x / y)


_add = _arithmetic(operator.add, operator.add)
_MATH = "sqrt cos cosh sin sinh tan tanh asin acos atan log2"

FUNCTIONS: dict[Any, Callable[..., Any]] = {
    operator.add: _add,
    operator.sub: _arithmetic(operator.sub, operator.sub),
    operator.mul: _arithmetic(operator.mul, operator.mul),
    operator.floordiv: _dividing(_arithmetic(sizes.floor_div, _floor_of_ratio)),
    operator.mod: _dividing(_arithmetic(sizes.mod, lambda x, y: x - y * _floor_of_ratio(x, y))),
    operator.truediv: _dividing(lambda b, x, y: _float(x) / _float(y)),
    operator.pow: _power,
    operator.neg: lambda b, x: _number(b, -scalar.lift(x)),
    operator.pos: lambda b, x: x,
    operator.abs: lambda b, x: scalar.apply("abs", x) if _is_float(x) else sizes.maximum(x, -x),
    operator.lt: _on_common_type("lt"),
    operator.le: _on_common_type("le"),
    operator.gt: _on_common_type("lt", swapped=True),
    operator.ge: _on_common_type("le", swapped=True),
    operator.eq: _on_common_type("eq"),
    operator.ne: _on_common_type("ne"),
    operator.and_: _on_common_type("and"),
    operator.or_: _on_common_type("or"),
    operator.xor: _on_common_type("xor"),
    operator.lshift: _on_common_type("shift_left"),
    operator.rshift: _on_common_type("shift_right"),
    operator.not_: lambda b, x: ~scalar.cast(x, torch.bool),
    torch.sym_not: lambda b, x: ~scalar.cast(x, torch.bool),
    torch.sym_min: _on_common_type("minimum"),
    torch.sym_max: _on_common_type("maximum"),
    torch.sym_ite: _choose,
    torch.sym_float: lambda b, x: _float(x),
    torch.sym_int: _integer,
    torch.sym_sum: lambda b, terms: functools.reduce(functools.partial(_add, b), terms, 0),
    math.floor: _rounding("floor"),
    math.ceil: _rounding("ceil"),
    math.trunc: _integer,
    round: _round,
    **{
        function: lambda b, x, name=name: scalar.apply(name, _float(x))
        for name in _MATH.split()
        for function in (getattr(math, name), getattr(torch, f"_sym_{name}"))
    },
}
