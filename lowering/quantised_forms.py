"""Recognises quantising and dequantising by their arithmetic, through any maps that only move data."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from latebind.lowering import dtypes, expr, ir, scalar
from latebind.lowering.expr import Apply, Const, Convert, Expr, Index, Load, Reduce, Require
from latebind.lowering.sizes import Size
from latebind.lowering.values import Value

BYTES = (torch.int8, torch.uint8)
# Converting a byte, or the difference of two, to one of these loses nothing.
_EXACT = (torch.int16, torch.int32, torch.int64, torch.float32, torch.float64)
_ONE, _ZERO = Const(1.0, torch.float32), Const(0, torch.int32)


@dataclass(frozen=True)
class Dequantised:
    """`(integer - zero) * scale`."""

    integer: Load  # of a tensor of bytes
    zero: Expr
    scale: Expr

    def signed(self) -> tuple[Expr, Expr]:
        """The integer and the zero point, moved to the range of int8."""
        if self.integer.value.dtype == torch.int8:
            return self.integer, self.zero
        return self.integer - 128, self.zero - 128


@dataclass(frozen=True)
class Clamped:
    operand: Expr
    low: float = -math.inf
    high: float = math.inf

    def limit(self, value: float) -> float:
        return min(max(value, self.low), self.high)


@dataclass(frozen=True)
class Quantised:
    """`clamp(round(operand * inverse_scale) + zero, low, high)`, in float32, stored as a byte."""

    operand: Expr
    inverse_scale: float
    zero: int
    low: int
    high: int

    def of(self, value: float) -> int:
        steps = scalar.apply("round", scalar.const(value, torch.float32) * self.inverse_scale)
        assert isinstance(steps, Const)
        return int(min(max(steps.value + self.zero, self.low), self.high))

    def undoes(self, source: Dequantised) -> bool:
        """Whether it gives back the integers, before its clamp. They are too small for rounding to tell."""
        return (
            isinstance(source.scale, Const)
            and isinstance(source.zero, Const)
            and source.zero.value == self.zero
            and abs(source.scale.value * self.inverse_scale - 1) < 1e-6
        )


def _with_constant(element: Expr, function: str) -> tuple[Expr, float] | None:
    match element:
        case Apply(name, (operand, Const(value))) if name == function and not math.isnan(value):
            return operand, value
    return None


def clamped(element: Expr) -> Clamped:
    """What is left of `element` without the constant bounds around it."""
    low, high = -math.inf, math.inf
    if isinstance(element, Convert) and element.target in BYTES:
        inner, dtype = clamped(element.operand), element.target
        fits = dtypes.lowest(dtype) <= inner.low and inner.high <= dtypes.highest(dtype)
        return inner if fits else Clamped(element)
    if found := _with_constant(element, "maximum"):
        element, low = found
    elif found := _with_constant(element, "minimum"):
        element, high = found
    else:
        return Clamped(element)
    inner, outer = clamped(element), Clamped(element, low, high)
    return Clamped(inner.operand, outer.limit(inner.low), outer.limit(inner.high))


def quantised(element: Expr) -> Quantised | None:
    match element:
        case Convert(Convert(real, torch.int32), dtype) if dtype in BYTES and real.dtype == torch.float32:
            bounds = clamped(real)
        case _:
            return None
    shifted, zero = _with_constant(bounds.operand, "add") or (bounds.operand, 0)
    if not (isinstance(shifted, Apply) and shifted.function == "round"):
        return None
    operand, inverse_scale = _with_constant(shifted.arguments[0], "mul") or (shifted.arguments[0], 1.0)
    integers = (zero, bounds.low, bounds.high)
    if not all(dtypes.lowest(dtype) <= n <= dtypes.highest(dtype) and n == int(n) for n in integers):
        return None
    return Quantised(operand, inverse_scale, *map(int, integers)) if 1e-30 < inverse_scale < 1e30 else None


class Definitions:
    """The maps of a program that has not been fused yet, by their results."""

    def __init__(self, program: ir.Program) -> None:
        ops = ir.all_ops(program.body)
        self.maps = {op.result: op for op in ops if isinstance(op, ir.Map) and len(op.results) == 1}

    def expanded(self, element: Expr, count: Size) -> Expr:
        """How an element of a tensor with `count` of them is computed. It stops at a tensor of bytes."""
        while isinstance(element, Load) and element.value in self.maps and element.value.dtype not in BYTES:
            value = element.value
            body = self.maps[value].bodies[0]
            # Reading more of it would repeat a reduction, and reading less would lose a check.
            if value.numel != count and any(
                isinstance(e, Index | Require | Reduce) for e in expr.walk([body])
            ):
                break
            element = scalar.element(body, value.shape, element.indices)
        return element

    def dequantised(self, element: Expr, count: Size) -> Dequantised | None:
        def unconverted(part: Expr, allowed: tuple[torch.dtype, ...] = _EXACT) -> Expr:
            part = self.expanded(part, count)
            while isinstance(part, Convert) and part.target in allowed:
                part = self.expanded(part.operand, count)
            return part

        def operands(part: Expr, function: str, neutral: Expr) -> tuple[Expr, ...]:
            return (
                part.arguments if isinstance(part, Apply) and part.function == function else (part, neutral)
            )

        difference, scale = operands(unconverted(element, (torch.float32,)), "mul", _ONE)
        match unconverted(difference):
            case expr.Affine(((first, 1), (second, -1)), 0):
                integer, zero = first, second
            case expr.Affine(((first, 1),), constant) if constant.is_Integer:
                integer, zero = first, scalar.lift(-int(constant))
            case other:
                integer, zero = operands(other, "sub", _ZERO)
        integer = unconverted(integer)
        while zero.dtype.is_floating_point and isinstance(zero := self.expanded(zero, count), Convert):
            if zero.target not in _EXACT:
                return None
            zero = zero.operand
        if not (isinstance(integer, Load) and integer.value.dtype in BYTES):
            return None
        if zero.dtype.is_floating_point and not (isinstance(zero, Const) and zero.value in range(-255, 256)):
            return None
        return Dequantised(integer, scalar.cast(zero, torch.int64), scalar.cast(scale, torch.float32))

    def constants(self, elements: list[Expr]) -> list[Value] | None:
        """The frozen inputs that these are computed from, or None if they can change between calls."""
        found: dict[Value, None] = {}
        pending = [elements]
        while pending:
            roots = pending.pop()
            if expr.symbols(roots):
                return None
            for value in (load.value for load in expr.loads(roots) if load.value not in found):
                if not (value.frozen or value in self.maps):
                    return None
                found[value] = None
                pending += [] if value.frozen else [self.maps[value].bodies]
        return [value for value in found if value.frozen]
