"""Python numbers in a graph: reading them from tensors, their arithmetic, and assertions on them."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from latebind.lowering.errors import Unsupported
from latebind.lowering.frontend import python_floats
from latebind.lowering.frontend.builder import Builder
from latebind.lowering.frontend.registry import NUMBER_RULES, lowers
from latebind.lowering.frontend.tensor_operations import axis
from latebind.lowering.tensor_ir import bounds, ir, scalar, sizes
from latebind.lowering.tensor_ir.expr import FALSE, TRUE, Apply, Expr
from latebind.lowering.tensor_ir.sizes import Size
from latebind.lowering.tensor_ir.values import Value

_NAMED_ERRORS = (ValueError, IndexError, ZeroDivisionError, OverflowError, torch.linalg.LinAlgError)
_LOWEST, _HIGHEST = -sizes.INT64_LIMIT, sizes.INT64_LIMIT - 1
# Sizes are only taken to be small, so Python's arithmetic on them is checked this far before its bound.
_UNCHECKED = sizes.INT64_LIMIT >> 8
# Beyond this a result is a hash or the like, whose polynomial would grow with every step. It gets a symbol.
_LARGEST_POLYNOMIAL = sizes.INT64_LIMIT << 16


@lowers("_local_scalar_dense item")
def item(b: Builder, x: Value) -> Any:
    b.check_equal(x.numel, 1, "a tensor with {} elements cannot be converted to a number")
    element = x[[0] * x.rank]
    if x.dtype == torch.bool:
        return element
    if x.dtype.is_floating_point:
        return scalar.cast(element, torch.float64)
    # Saying so again settles the check that it is a size, which alone would keep an unused number alive.
    return b.define(scalar.maximum(element, 0) if _is_never_negative(b, x) else element)


def _is_never_negative(b: Builder, x: Value) -> bool:
    maker = next((op for op in reversed(b.block.ops) if x in op.results), None)
    low = bounds.of(maker.bodies[0]).low if isinstance(maker, ir.Map) and x.dtype == torch.int64 else None
    return low is not None and sizes.is_nonnegative(low)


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
    named = (error for error in _NAMED_ERRORS if message.startswith(f"{error.__name__}: "))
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
    return isinstance(value, float) or (isinstance(value, Expr) and value.dtype == torch.float64)


def _is_huge(value: Any) -> bool:
    """Whether it is a constant beyond int64."""
    return type(value) is int and not _LOWEST <= value <= _HIGHEST


def _float(value: Any) -> Expr:
    return scalar.cast(float(value) if isinstance(value, int) else value, torch.float64)


def _check_fits(b: Builder, fits: Expr) -> None:
    b.check(fits, "an integer does not fit in 64 bits", error=OverflowError)


def _integer(b: Builder, value: Any) -> Size:
    if _is_float(value):
        b.check(scalar.eq(value, value), "cannot convert float NaN to integer", error=ValueError)
        fits = (_float(value) >= -(2.0**63)) & (_float(value) < 2.0**63)
        b.check(fits, "cannot convert infinity or a huge float to a 64-bit integer", error=OverflowError)
    elif _is_huge(value):
        _check_fits(b, FALSE)
    return b.define(value)


def _is_small(b: Builder, value: Size) -> bool:
    return sizes.magnitude(value) < _UNCHECKED and b.integer_arguments.isdisjoint(value.free_symbols)


def _check_estimate(b: Builder, result: Expr, estimate: Expr) -> None:
    # Wrapping is off by 2**64 at least. A host program in Python does not wrap, and fails the other tests.
    is_near = scalar.apply("abs", _float(result) - estimate) < 2.0**62
    _check_fits(b, is_near & (result >= _LOWEST) & (result <= _HIGHEST))


def _arithmetic(name: str) -> Any:
    function = getattr(operator, name)

    def compute(b: Builder, x: Any, y: Any) -> Any:
        if _is_float(x) or _is_float(y):
            return function(_float(x), _float(y))
        x, y = _integer(b, x), _integer(b, y)
        result = sizes.size(function(x, y))
        if _is_small(b, result):
            return result
        if sizes.magnitude(result) > _LARGEST_POLYNOMIAL or max(map(abs, _coefficients(result))) > _HIGHEST:
            result = b.define(Apply(name, (scalar.lift(x), scalar.lift(y)), torch.int64))
        _check_estimate(b, scalar.lift(result), function(_float(x), _float(y)))
        return result

    return compute


def _coefficients(polynomial: Size) -> list[int]:
    return [int(coefficient) for coefficient in polynomial.as_coefficients_dict().values()]


_add, _subtract, _multiply = map(_arithmetic, ("add", "sub", "mul"))


def _check_divisor(b: Builder, y: Any) -> None:
    if not _is_huge(y):
        divisor = y if _is_float(y) else scalar.cast(y, torch.int64)
        b.check(scalar.ne(divisor, 0), "division by zero", error=ZeroDivisionError)


def _divide(b: Builder, x: Any, y: Any) -> Expr:
    _check_divisor(b, y)
    return _float(x) / _float(y)


def _floor_divide(b: Builder, x: Any, y: Any) -> Any:
    _check_divisor(b, y)
    if _is_float(x) or _is_float(y):
        return python_floats.floor_division(_float(x), _float(y))
    x, y = _integer(b, x), _integer(b, y)
    if not (sizes.is_nonnegative(x) or sizes.is_nonnegative(y)):
        _check_fits(b, scalar.ne(x, _LOWEST) | scalar.ne(y, -1))
    return sizes.floor_div(x, y)


def _remainder(b: Builder, x: Any, y: Any) -> Any:
    _check_divisor(b, y)
    if _is_float(x) or _is_float(y):
        rest = python_floats.remainder(_float(x), _float(y))
        return scalar.apply("copysign", rest, _float(y))  # of a zero too
    x, y = _integer(b, x), _integer(b, y)
    if sizes.magnitude(x) > sizes.INT64_LIMIT:
        return b.define(scalar.apply("remainder", x, y))
    return sizes.mod(x, y)


def _negate(b: Builder, x: Any) -> Any:
    return -scalar.lift(x) if _is_float(x) else _subtract(b, 0, x)


def _absolute(b: Builder, x: Any) -> Any:
    return scalar.apply("abs", x) if _is_float(x) else sizes.maximum(_integer(b, x), _negate(b, x))


def _power(b: Builder, x: Any, y: Any) -> Any:
    if _is_float(x) or _is_float(y) or isinstance(b.traced, torch.SymFloat | float):
        return python_floats.power(b, _float(x), _float(y))
    if isinstance(y, int) and y <= 8:
        return functools.reduce(functools.partial(_multiply, b), [x] * y, 1)
    x, y = _integer(b, x), _integer(b, y)
    result = scalar.apply("pow", x, y)
    _check_estimate(b, result, scalar.apply("pow", _float(x), _float(y)))
    return b.define(result)


def _shift_count(b: Builder, count: Any) -> Expr:
    number = scalar.lift(_integer(b, count))
    b.check(number >= 0, "negative shift count", error=ValueError)
    return number


def _shift_left(b: Builder, x: Any, count: Any) -> Size:
    x, count = _integer(b, x), _shift_count(b, count)
    result = scalar.apply("shift_left", x, count)
    _check_fits(b, scalar.eq(scalar.apply("shift_right", result, scalar.minimum(count, 63)), x))
    return b.define(result)


def _shift_right(b: Builder, x: Any, count: Any) -> Size:
    return b.define(scalar.apply("shift_right", _integer(b, x), scalar.minimum(_shift_count(b, count), 63)))


def _on_common_type(function: str) -> Any:
    def compute(b: Builder, x: Any, y: Any) -> Any:
        if all(scalar.lift(value).dtype == torch.bool for value in (x, y)):
            return scalar.apply(function, x, y)
        return b.define(scalar.apply(function, _integer(b, x), _integer(b, y)))

    return compute


def _compared(function: str, x: Any, y: Any) -> Expr:
    if not (_is_float(x) or _is_float(y)):
        if _is_huge(x) or _is_huge(y):  # Tracing asserts such bounds.
            holds = getattr(operator, function)(*(n if _is_huge(n) else 0 for n in (x, y)))
            return TRUE if holds else FALSE
        return scalar.apply(function, scalar.cast(x, torch.int64), scalar.cast(y, torch.int64))
    first, second = _float(x), _float(y)
    roughly = scalar.apply(function, first, second)
    whole, real = (y, first) if _is_float(x) else (x, second)
    if _is_float(whole) or (isinstance(whole, int) and float(whole) == whole):
        return roughly
    # Python compares exactly, so where the integer rounds to the float, what rounding took off decides.
    if isinstance(whole, int):
        excess = scalar.lift(1 if whole > float(whole) else -1)
    else:
        difference = scalar.cast(whole, torch.int64) - scalar.cast(
            scalar.minimum(real, 2.0**63 - 1024), torch.int64
        )
        excess = scalar.where(real < 2.0**63, difference, -1)
    exactly = scalar.apply(function, *((0, excess) if _is_float(x) else (excess, 0)))
    return scalar.where(scalar.eq(first, second), exactly, roughly)


def _comparison(function: str, swapped: bool = False) -> Any:
    return lambda b, x, y: _compared(function, y, x) if swapped else _compared(function, x, y)


def _extreme(function: str, beats: Callable[[Any, Any], Any]) -> Any:
    def compute(b: Builder, x: Any, y: Any) -> Any:
        if _is_float(x) or _is_float(y):  # Python keeps the first unless the second beats it, as no NaN does.
            return scalar.where(beats(_float(y), _float(x)), _float(y), _float(x))
        if _is_huge(x) or _is_huge(y):
            huge, other = (x, y) if _is_huge(x) else (y, x)
            return _integer(b, huge if beats(huge, 0) else other)
        return _on_common_type(function)(b, x, y)

    return compute


def _rounding(function: str) -> Any:
    return lambda b, x: _integer(b, scalar.apply(function, x) if _is_float(x) else x)


def _round(b: Builder, x: Any, digits: Any = None) -> Any:
    if digits is None or not _is_float(x):  # Capture has spelt out the rounding of an integer to tens.
        return _rounding("round")(b, x)
    result = python_floats.round_to_digits(_float(x), _float(digits))
    fits = python_floats.is_finite(result) | ~python_floats.is_finite(_float(x))
    b.check(fits | (_float(digits) >= 0), "rounded value too large to represent", error=OverflowError)
    return result


def _choose(b: Builder, condition: Any, x: Any, y: Any) -> Any:
    chosen = scalar.where(condition, x, y)
    return b.define(chosen) if chosen.dtype == torch.int64 else chosen


@lowers("latebind::python_math")
def python_math(b: Builder, name: str, operands: Sequence[Value]) -> Value:
    numbers = [operand[()] for operand in operands]
    if name != "round" and name not in python_floats.MATH_FUNCTIONS:
        raise Unsupported(f"it has no function {name!r}")
    result = _round(b, *numbers) if name == "round" else python_floats.call_math(b, name, *numbers)
    return b.full((), torch.float64, result)


_MATH = "sqrt cos cosh sin sinh tan tanh asin acos atan log2"

NUMBER_RULES |= {
    operator.add: _add,
    operator.sub: _subtract,
    operator.mul: _multiply,
    operator.floordiv: _floor_divide,
    operator.mod: _remainder,
    operator.truediv: _divide,
    operator.pow: _power,
    operator.neg: _negate,
    operator.pos: lambda b, x: x,
    operator.abs: _absolute,
    operator.lt: _comparison("lt"),
    operator.le: _comparison("le"),
    operator.gt: _comparison("lt", swapped=True),
    operator.ge: _comparison("le", swapped=True),
    operator.eq: _comparison("eq"),
    operator.ne: _comparison("ne"),
    operator.and_: _on_common_type("and"),
    operator.or_: _on_common_type("or"),
    operator.xor: _on_common_type("xor"),
    operator.lshift: _shift_left,
    operator.rshift: _shift_right,
    operator.not_: lambda b, x: ~scalar.cast(x, torch.bool),
    torch.sym_not: lambda b, x: ~scalar.cast(x, torch.bool),
    torch.sym_min: _extreme("minimum", operator.lt),
    torch.sym_max: _extreme("maximum", operator.gt),
    torch.sym_ite: _choose,
    torch.sym_float: lambda b, x: _float(x),
    torch.sym_int: _integer,
    torch.sym_sum: lambda b, terms: functools.reduce(functools.partial(_add, b), terms, 0),
    math.floor: _rounding("floor"),
    math.ceil: _rounding("ceil"),
    math.trunc: _integer,
    round: _round,
    **{
        function: lambda b, x, name=name: python_floats.call_math(b, name, _float(x))
        for name in _MATH.split()
        for function in (getattr(math, name), getattr(torch, f"_sym_{name}"))
    },
}
