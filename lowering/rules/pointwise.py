"""Pointwise operators. Each is a formula on elements that are already broadcast and promoted."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from latebind.lowering.errors import Unsupported
from latebind.lowering.frontend import python_floats
from latebind.lowering.frontend.builder import Builder, Indices
from latebind.lowering.frontend.registry import lowers
from latebind.lowering.frontend.tensor_operations import broadcast_element, broadcast_shape, broadcast_to
from latebind.lowering.rules.checked_numbers import check_converts
from latebind.lowering.tensor_ir import dtypes, scalar
from latebind.lowering.tensor_ir.expr import Const, Expr, ExprLike
from latebind.lowering.tensor_ir.scalar import apply, eq, maximum, minimum, ne, where
from latebind.lowering.tensor_ir.values import Value

Formula = Callable[..., ExprLike]


def elementwise(
    b: Builder, operands: Sequence[Any], formula: Formula, dtype: torch.dtype | None = None
) -> Value:
    """`formula` over broadcast tensors, numbers or None. It computes in `dtype`, else the result's."""
    common = dtype or b.dtype
    shape = broadcast_shape(b, *(x.shape for x in operands if isinstance(x, Value)))

    def promoted(x: Any, indices: Indices) -> Expr | None:
        if x is None:
            return None
        # As in eager, a scalar beside half-precision tensors keeps the precision of float32.
        is_scalar = not isinstance(x, Value) or (x.rank == 0 and x.dtype != common)
        keeps_precision = is_scalar and common.is_floating_point and dtype is None
        return scalar.cast(
            broadcast_element(x, indices, shape), dtypes.computed(common) if keeps_precision else common
        )

    return b.map(shape, b.dtype, lambda i: formula(*(promoted(x, i) for x in operands)))


def promoted_dtype(first: Any, second: Any) -> torch.dtype:
    """`torch.result_type`: tensors outrank 0-d tensors, which outrank numbers, within a category."""

    def described(x: Any) -> tuple[int, torch.dtype]:
        if isinstance(x, Value):
            return (2 if x.rank else 1), x.dtype
        dtype = scalar.lift(x).dtype
        return 0, torch.get_default_dtype() if dtype.is_floating_point else dtype

    def category(dtype: torch.dtype) -> int:
        return 2 if dtype.is_floating_point else int(dtype != torch.bool)

    (weak_rank, weak), (strong_rank, strong) = sorted(
        map(described, (first, second)), key=lambda pair: pair[0]
    )
    if weak_rank == strong_rank:
        return torch.promote_types(weak, strong)
    return strong if category(strong) >= category(weak) else weak


def pointwise(names: str, formula: Formula) -> None:
    """Registers operators all of whose arguments are operands of `formula`."""
    lowers(names)(lambda b, *operands: elementwise(b, operands, formula))


def _checking(names: str, formula: Formula, first: int, widens: bool = False) -> None:
    """As `pointwise`, where the numbers from position `first` on must fit the result's dtype.

    If it `widens`, half precision takes whatever float32 does.
    """

    def rule(b: Builder, *operands: Any) -> Value:
        dtype = dtypes.computed(b.dtype) if widens and b.dtype.is_floating_point else b.dtype
        for number in operands[first:]:
            if not isinstance(number, Value):
                check_converts(b, number, dtype)
        return elementwise(b, operands, formula)

    lowers(names)(rule)


def _function(name: str) -> Formula:
    return lambda *operands: apply(name, *operands)


def _is_float(x: Expr) -> bool:
    return x.dtype.is_floating_point


def _on_floats(name: str) -> Formula:
    return lambda x: apply(name, x) if _is_float(x) else x


_SAME_NAME = (
    "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh"
    " atanh erf erfc sigmoid lgamma neg atan2 hypot nextafter minimum maximum"
)
for _name in _SAME_NAME.split():
    pointwise(_name, _function(_name))
for _name in ("floor", "ceil", "trunc", "round"):
    pointwise(_name, _on_floats(_name))
for _name in ("and", "or", "xor"):
    pointwise(
        f"bitwise_{_name}.Tensor bitwise_{_name}.Scalar bitwise_{_name}.Scalar_Tensor", _function(_name)
    )
    pointwise(f"logical_{_name}", _function(_name))


def _clamp(x: Expr, low: Expr | None, high: Expr | None) -> Expr:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def sign(x: Expr) -> Expr:
    return x if x.dtype == torch.bool else scalar.cast(x > 0, x.dtype) - scalar.cast(x < 0, x.dtype)


def _lerp(start: Expr, end: Expr, weight: Expr) -> Expr:
    return where(
        apply("abs", weight) < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight)
    )


def power(x: Expr, exponent: Expr) -> ExprLike:
    if isinstance(exponent, Const):
        special: dict[Any, Callable[[], ExprLike]] = {
            0: lambda: 1,
            1: lambda: x,
            2: lambda: x * x,
            3: lambda: x * x * x,
        }
        if _is_float(x):
            special |= {0.5: lambda: apply("sqrt", x), -0.5: lambda: apply("rsqrt", x)}
            special |= {-1: lambda: 1 / x, -2: lambda: 1 / (x * x)}
        if exponent.value in special:
            return special[exponent.value]()
    if x.dtype == torch.bool:
        return x | ~exponent
    return apply("pow", x, exponent)


def _elu(x: Expr, alpha: Expr, scale: Expr, input_scale: Expr) -> Expr:
    return where(x > 0, x * scale, apply("expm1", x * input_scale) * (alpha * scale))


def _silu_gradient(grad: Expr, x: Expr) -> Expr:
    gate = apply("sigmoid", x)
    return grad * gate * (1 + x * (1 - gate))


def _mish_gradient(grad: Expr, x: Expr) -> Expr:
    gate = apply("tanh", apply("log1p", apply("exp", x)))
    return grad * (gate + x * apply("sigmoid", x) * (1 - gate * gate))


_checking("add.Tensor add.Scalar", lambda x, y, alpha: x + y * alpha, first=2)
_checking("sub.Tensor sub.Scalar", lambda x, y, alpha: x - y * alpha, first=2)
_checking("rsub.Tensor rsub.Scalar", lambda x, y, alpha: y - x * alpha, first=2)
pointwise("mul.Tensor mul.Scalar", _function("mul"))
pointwise("div.Tensor div.Scalar true_divide.Tensor", _function("div"))
pointwise("_neg_view", _function("neg"))
pointwise("reciprocal", lambda x: 1 / x)
pointwise("abs", lambda x: x if x.dtype == torch.bool else apply("abs", x))
pointwise("sign sgn", sign)
pointwise("bitwise_not logical_not", _function("not"))
pointwise("copysign.Tensor copysign.Scalar", _function("copysign"))
_checking("clamp clamp.Tensor hardtanh", _clamp, first=1)
_checking("clamp_min clamp_min.Tensor", maximum, first=1)
_checking("clamp_max clamp_max.Tensor", minimum, first=1)
pointwise("fmax", lambda x, y: where(ne(x, x), y, where(ne(y, y), x, maximum(x, y))))
pointwise("fmin", lambda x, y: where(ne(x, x), y, where(ne(y, y), x, minimum(x, y))))
pointwise("pow.Tensor_Tensor pow.Scalar", power)
pointwise("lerp.Scalar lerp.Tensor", _lerp)
_checking("addcmul", lambda x, a, c, value: x + value * a * c, first=3, widens=True)
_checking("addcdiv", lambda x, a, c, value: x + value * a / c, first=3, widens=True)
pointwise("relu", lambda x: maximum(x, 0))
pointwise("leaky_relu", lambda x, slope: where(x > 0, x, x * slope))
pointwise("elu", _elu)
pointwise("silu", lambda x: x * apply("sigmoid", x))
pointwise(
    "softplus", lambda x, beta, top: where(x * beta > top, x, apply("log1p", apply("exp", x * beta)) / beta)
)
pointwise("hardsigmoid", lambda x: minimum(maximum(x + 3, 0), 6) / 6)
pointwise("hardswish", lambda x: x * minimum(maximum(x + 3, 0), 6) / 6)
_checking("threshold", lambda x, limit, value: where(x <= limit, value, x), first=2)
pointwise("threshold_backward", lambda grad, x, limit: where(x <= limit, 0, grad))
pointwise("tanh_backward", lambda grad, y: grad * (1 - y * y))
pointwise("sigmoid_backward", lambda grad, y: grad * (1 - y) * y)
pointwise("silu_backward", _silu_gradient)
pointwise("mish_backward", _mish_gradient)
pointwise("angle", lambda x: where(x < 0, math.pi, where(ne(x, x), x, 0)))


@lowers("pow.Tensor_Scalar")
def power_of_number(b: Builder, x: Value, exponent: Any) -> Value:
    if dtypes.is_integer(b.dtype):
        is_natural = scalar.cast(exponent, torch.int64) >= 0
        b.check(is_natural, "Integers to negative integer powers are not allowed.")
        check_converts(b, exponent, b.dtype)
    return elementwise(b, [x, exponent], power)


@lowers("round.decimals")
def round_to_decimals(b: Builder, x: Value, decimals: int) -> Value:
    def formula(v: Expr, unit: Expr) -> Expr:
        return apply("round", v / unit) * unit if decimals < 0 else apply("round", v * unit) / unit

    return elementwise(b, [x, 10.0 ** abs(decimals)], formula)


_CUBIC, _TANH_SCALE = 0.044715, math.sqrt(2 / math.pi)


def _gelu_gate(x: Expr, approximate: str) -> Expr:
    if approximate == "tanh":
        return 0.5 * (1 + apply("tanh", _TANH_SCALE * (x + _CUBIC * x * x * x)))
    return 0.5 * (1 + apply("erf", x * math.sqrt(0.5)))


@lowers("gelu")
def gelu(b: Builder, x: Value, approximate: str) -> Value:
    return elementwise(b, [x], lambda v: v * _gelu_gate(v, approximate))


@lowers("gelu_backward")
def gelu_backward(b: Builder, grad: Value, x: Value, approximate: str) -> Value:
    def formula(g: Expr, v: Expr) -> Expr:
        gate = _gelu_gate(v, approximate)
        if approximate == "tanh":
            slope = 2 * gate * (1 - gate) * _TANH_SCALE * (1 + 3 * _CUBIC * v * v)
        else:
            slope = apply("exp", -0.5 * v * v) * (1 / math.sqrt(2 * math.pi))
        return g * (gate + v * slope)

    return elementwise(b, [grad, x], formula)


def _predicate(names: str, formula: Formula) -> None:
    def rule(b: Builder, *operands: Any) -> Value:
        return elementwise(b, operands, formula, promoted_dtype(operands[0], operands[-1]))

    lowers(names)(rule)


for _name in ("lt", "le", "eq", "ne"):
    _predicate(f"{_name}.Tensor {_name}.Scalar", _function(_name))
_predicate("gt.Tensor gt.Scalar", lambda x, y: y < x)
_predicate("ge.Tensor ge.Scalar", lambda x, y: y <= x)
_predicate("isnan", lambda x: apply("isnan", x) if _is_float(x) else False)
_predicate("isinf", lambda x: eq(apply("abs", x), math.inf) if _is_float(x) else False)
_predicate("signbit", lambda x: apply("signbit", x) if _is_float(x) else x < 0)


def _division(function: str, on_floats: Formula) -> Callable[[Builder, Any, Any], Value]:
    def rule(b: Builder, x: Any, y: Any) -> Value:
        def formula(top: Expr, bottom: Expr) -> ExprLike:
            if _is_float(top):
                return on_floats(top, bottom)
            return scalar.require(ne(bottom, 0), apply(function, top, bottom), b.failure("ZeroDivisionError"))

        return elementwise(b, [x, y], formula)

    return rule


_floor_divide = lowers("floor_divide floor_divide.Scalar")(
    _division("floor_div", python_floats.floor_division)
)
_trunc_divide = _division("trunc_div", lambda x, y: apply("trunc", x / y))
lowers("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor")(
    _division("remainder", python_floats.remainder)
)
lowers("fmod.Tensor fmod.Scalar")(_division("fmod", _function("fmod")))


@lowers("div.Tensor_mode div.Scalar_mode")
def divide(b: Builder, x: Any, y: Any, rounding: str | None) -> Value:
    if rounding is None:
        return elementwise(b, [x, y], _function("div"))
    return (_floor_divide if rounding == "floor" else _trunc_divide)(b, x, y)


for _side, _method in (("left", "__lshift__"), ("right", "__rshift__")):
    _overloads = " ".join(
        f"bitwise_{_side}_shift.{kind}" for kind in ("Tensor", "Tensor_Scalar", "Scalar_Tensor")
    )
    pointwise(f"{_overloads} {_method}.Tensor {_method}.Scalar", _function(f"shift_{_side}"))


@lowers("where.self")
def choose(b: Builder, condition: Value, x: Any, y: Any) -> Value:
    shape = broadcast_shape(b, *(v.shape for v in (condition, x, y) if isinstance(v, Value)))

    def element(indices: Indices) -> Expr:
        test, first, second = (broadcast_element(v, indices, shape) for v in (condition, x, y))
        return where(scalar.cast(test, torch.bool), scalar.cast(first, b.dtype), scalar.cast(second, b.dtype))

    return b.map(shape, b.dtype, element)


@lowers("masked_fill.Scalar masked_fill.Tensor")
def masked_fill(b: Builder, x: Value, mask: Value, fill: Any) -> Value:
    check_converts(b, fill, x.dtype)
    return choose(b, mask, fill, x)


@lowers("nan_to_num")
def nan_to_num(b: Builder, x: Value, nan: Any, above: Any, below: Any) -> Value:
    if not x.dtype.is_floating_point:
        return x
    largest = torch.finfo(x.dtype).max
    fills = [
        default if given is None else given
        for given, default in ((nan, 0.0), (above, largest), (below, -largest))
    ]

    def formula(v: Expr, nan: Expr, above: Expr, below: Expr) -> Expr:
        return where(apply("isnan", v), nan, where(eq(v, math.inf), above, where(eq(v, -math.inf), below, v)))

    return elementwise(b, [x, *fills], formula)


@lowers("_to_copy prims::convert_element_type")
def convert(b: Builder, x: Any, *_: Any) -> Value:
    if not isinstance(x, Value):  # vmap promotes a Python number this way.
        return b.full((), b.dtype, x)
    if x.device != b.device:
        raise Unsupported("it moves a tensor between devices")
    return elementwise(b, [x], lambda v: v, b.dtype)


@lowers("copy")
def copy(b: Builder, target: Value, source: Any, *_: Any) -> Value:
    if not isinstance(source, Value):
        return b.full(target.shape, target.dtype, source)
    if source.device != target.device:
        raise Unsupported("it moves a tensor between devices")
    return broadcast_to(b, source, target.shape, target.dtype)
