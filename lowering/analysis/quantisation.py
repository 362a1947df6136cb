"""Recognises quantising and dequantising by their arithmetic, through any maps that only move data."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch

from latebind.lowering.analysis import activations
from latebind.lowering.analysis.activations import Clamped, with_constant
from latebind.lowering.tensor_ir import dtypes, expr, ir, scalar
from latebind.lowering.tensor_ir.expr import Apply, Const, Convert, Expr, Index, Load, Reduce, Require
from latebind.lowering.tensor_ir.sizes import Size
from latebind.lowering.tensor_ir.values import Value

BYTES = (torch.int8, torch.uint8)
# Converting a byte, or the difference of two, to one of these loses nothing.
_EXACT = (torch.int16, torch.int32, torch.int64, torch.float32, torch.float64)
_ONE, _ZERO = Const(1.0, torch.float32), Const(0, torch.int32)
# Written operator by operator, quantising is a scale, a rounding, a shift, two bounds and a conversion.
_MOST_STEPS = 8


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
class Quantised:
    """`clamp(round(operand * inverse_scale) + zero, low, high)`, in float32, stored as a byte."""

    operand: Expr
    inverse_scale: float
    zero: int
    low: int
    high: int
    # The scale, if the program divides by it, which may round a tie the other way.
    divisor: float | None = None

    def of(self, value: float) -> int:
        real = scalar.const(value, torch.float32)
        steps = scalar.apply(
            "round", real * self.inverse_scale if self.divisor is None else real / self.divisor
        )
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


def clamped(element: Expr) -> Clamped:
    """As `activations.clamped`, and through a conversion to bytes that those bounds make exact."""
    if isinstance(element, Convert) and element.target in BYTES:
        inner, dtype = clamped(element.operand), element.target
        fits = dtypes.lowest(dtype) <= inner.low and inner.high <= dtypes.highest(dtype)
        return inner if fits else Clamped(element)
    outer = activations.clamped(element)
    if outer.operand is element:
        return outer
    inner = clamped(outer.operand)
    return Clamped(inner.operand, outer.limit(inner.low), outer.limit(inner.high))


def _without_shift(element: Expr) -> tuple[Expr, float]:
    match element:
        case Apply("sub", (operand, Const(value))) if not math.isnan(value):
            return operand, -value
    return with_constant(element, "add") or (element, 0)


def quantised(element: Expr) -> Quantised | None:
    match element:
        case Convert(Convert(real, torch.int32), dtype) if dtype in BYTES and real.dtype == torch.float32:
            bounds = clamped(real)
        case _:
            return None
    shifted, zero = _without_shift(bounds.operand)
    divisor = None
    match shifted:
        case Apply("round", (Apply("div", (operand, Const(value))),)) if value > 0:
            divisor, inverse_scale = value, 1 / value
        case Apply("round", (scaled,)):
            operand, inverse_scale = with_constant(scaled, "mul") or (scaled, 1.0)
        case _:
            return None
    integers = (zero, bounds.low, bounds.high)
    if not all(dtypes.lowest(dtype) <= n <= dtypes.highest(dtype) and n == int(n) for n in integers):
        return None
    if not 1e-30 < inverse_scale < 1e30:
        return None
    return Quantised(operand, inverse_scale, int(zero), int(bounds.low), int(bounds.high), divisor)


def _scalings(product: Expr) -> list[tuple[Expr, Expr]]:
    """Each way to read `product` as an operand and its scale."""
    match product:
        case Apply("mul", (first, second)):
            return [(first, second), (second, first)]
        case Apply("div", (dividend, divisor)):
            return [(dividend, 1 / divisor)]
    return []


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

    def whole_quantiser(self, op: ir.Map) -> Expr:
        """The body of a map, with the maps before it substituted if together they quantise."""
        body = best = op.bodies[0]
        for _ in range(_MOST_STEPS):
            if found := quantised(body):
                best = body
                if found.inverse_scale != 1:
                    break
            sources = expr.loads([body])
            if len(sources) != 1 or not sources[0].free:
                break
            body = scalar.replace(body, {sources[0]: self.expanded(sources[0], op.result.numel)})
        return best

    def _unconverted(self, element: Expr, count: Size, allowed: tuple[torch.dtype, ...] = _EXACT) -> Expr:
        element = self.expanded(element, count)
        while isinstance(element, Convert) and element.target in allowed:
            element = self.expanded(element.operand, count)
        return element

    def dequantised(self, element: Expr, count: Size) -> Dequantised | None:
        product = self._unconverted(element, count, (torch.float32,))
        scalings = _scalings(product)
        for operand, scale in scalings or [(product, _ONE)]:
            if found := self._centred(operand, count):
                return replace(found, scale=scalar.cast(scale, torch.float32))
        for operand, factor in scalings:  # A further positive constant joins the scale.
            if not (isinstance(factor, Const) and 0 < factor.value < math.inf):
                continue
            if found := self.dequantised(operand, count):
                return replace(found, scale=found.scale * float(factor.value))
        return None

    def _centred(self, element: Expr, count: Size) -> Dequantised | None:
        """`integer - zero`, with a scale of 1."""
        match self._unconverted(element, count):
            case expr.Affine(((first, 1), (second, -1)) | ((second, -1), (first, 1)), 0):
                integer, zero = first, second
            case expr.Affine(((first, 1),), constant) if constant.is_Integer:
                integer, zero = first, scalar.lift(-int(constant))
            case Apply("sub", (first, second)):
                integer, zero = first, second
            case other if found := with_constant(other, "add"):
                integer, zero = found[0], scalar.lift(-found[1])
            case other:
                integer, zero = other, _ZERO
        integer = self._unconverted(integer, count)
        while zero.dtype.is_floating_point and isinstance(zero := self.expanded(zero, count), Convert):
            if zero.target not in _EXACT:
                return None
            zero = zero.operand
        if not (isinstance(integer, Load) and integer.value.dtype in BYTES):
            return None
        if zero.dtype.is_floating_point and not (isinstance(zero, Const) and zero.value in range(-255, 256)):
            return None
        return Dequantised(integer, scalar.cast(zero, torch.int64), _ONE)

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
                if not value.frozen:
                    pending.append(self.maps[value].bodies)
        return [value for value in found if value.frozen]
