"""Operators on complex tensors, computed on their real and imaginary planes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from latebind.lowering.errors import Unsupported
from latebind.lowering.frontend import complex_values
from latebind.lowering.frontend.builder import Builder
from latebind.lowering.frontend.complex_values import from_planes
from latebind.lowering.frontend.registry import RULES, lowers_complex
from latebind.lowering.rules import matmul, pointwise
from latebind.lowering.tensor_ir import ir, scalar
from latebind.lowering.tensor_ir.expr import Expr, ExprLike
from latebind.lowering.tensor_ir.scalar import apply, eq, ne, where
from latebind.lowering.tensor_ir.values import Value


def _planes(b: Builder, x: Any) -> tuple[Any, Any]:
    """Of a tensor, a number or a list of them, whether complex or real."""
    if isinstance(x, list | tuple):
        return [_planes(b, item)[0] for item in x], [_planes(b, item)[1] for item in x]
    if isinstance(x, Value):
        return complex_values.planes(b, x) if x.dtype.is_complex else (x, b.full(x.shape, x.dtype, 0))
    return (x.real, x.imag) if isinstance(x, complex) else (x, 0)


def _complex_result(b: Builder) -> bool:
    return any(isinstance(leaf, torch.Tensor) and leaf.is_complex() for leaf in ir.leaves(b.traced))


def _plane_by_plane(names: str, *data: int) -> None:
    """Registers operators that are linear in the arguments at positions `data`, by their real rules."""

    def register(name: str) -> None:
        @lowers_complex(name)
        def rule(b: Builder, *args: Any) -> Any:
            if not _complex_result(b):
                raise Unsupported("it drops an imaginary part")
            split = [_planes(b, x) if position in data else (x, x) for position, x in enumerate(args)]
            real, imaginary = (RULES[f"aten::{name}"].lower(b, *plane) for plane in zip(*split, strict=True))
            if isinstance(real, Value):
                return from_planes(b, real, imaginary)
            return [from_planes(b, *pair) for pair in zip(real, imaginary, strict=True)]

    for name in names.split():
        register(name)


_REARRANGING = """
    alias cat clone detach diagonal expand flip gather index.Tensor index_select masked_select permute repeat
    roll select.int select_backward slice.Tensor slice_backward split.Tensor split_with_sizes squeeze
    squeeze.dim squeeze.dims stack t transpose.int tril triu unbind.int unfold unsqueeze view _unsafe_view
"""
_plane_by_plane(_REARRANGING, 0)
_plane_by_plane("neg sum sum.dim_IntList mean mean.dim cumsum zeros_like empty_like new_zeros new_empty", 0)
_plane_by_plane("zeros empty.memory_format")
_plane_by_plane("scalar_tensor", 0)
_plane_by_plane("full full_like fill.Scalar", 1)
_plane_by_plane("copy slice_scatter select_scatter", 0, 1)
_plane_by_plane("constant_pad_nd masked_fill.Scalar index_put", 0, 2)
_plane_by_plane("where.self", 1, 2)
_plane_by_plane("index_add", 0, 3)


@lowers_complex("view_as_real")
def view_as_real(b: Builder, z: Value) -> Value:
    return complex_values.interleaved(b, *_planes(b, z))


@lowers_complex("view_as_complex")
def view_as_complex(b: Builder, pairs: Value) -> Value:
    b.check_equal(pairs.shape[-1], 2, "a complex number cannot be made of {} real ones, only of {}")
    return from_planes(b, *complex_values.split_pairs(b, pairs))


@lowers_complex("_to_copy")
def convert(b: Builder, z: Value, *_: Any) -> Value:
    real, imaginary = (pointwise.convert(b, plane) for plane in _planes(b, z))
    if _complex_result(b):
        return from_planes(b, real, imaginary)
    return pointwise.elementwise(b, [real, imaginary], lambda x, y: x | y) if b.dtype == torch.bool else real


@lowers_complex("mm bmm")
def product(b: Builder, left: Value, right: Value) -> Value:
    terms = [matmul.product(b, x, y) for x in _planes(b, left) for y in _planes(b, right)]
    real = b.map(terms[0].shape, b.dtype, lambda i: terms[0][i] - terms[3][i])
    return from_planes(b, real, b.map(real.shape, b.dtype, lambda i: terms[1][i] + terms[2][i]))


@dataclass(frozen=True)
class _Number:
    real: Expr
    imaginary: Expr

    def __add__(self, other: _Number) -> _Number:
        return _Number(self.real + other.real, self.imaginary + other.imaginary)

    def __neg__(self) -> _Number:
        return _Number(-self.real, -self.imaginary)

    def __mul__(self, other: _Number) -> _Number:
        return _Number(
            self.real * other.real - self.imaginary * other.imaginary,
            self.real * other.imaginary + self.imaginary * other.real,
        )

    def __truediv__(self, other: _Number) -> _Number:
        """Scales the divisor first, so that its squared magnitude neither overflows nor vanishes."""
        larger = scalar.maximum(apply("abs", other.real), apply("abs", other.imaginary))
        is_zero = eq(larger, 0)
        unit = _Number(where(is_zero, 1, other.real / larger), where(is_zero, 0, -other.imaginary / larger))
        top, bottom = self * unit, (other * unit).real
        return _Number(top.real / bottom, top.imaginary / bottom)

    def scaled(self, factor: _Number) -> _Number:
        is_one = factor == _Number(*(scalar.const(part, self.real.dtype) for part in (1, 0)))
        return self if is_one else self * factor

    @property
    def magnitude(self) -> Expr:
        return apply("hypot", self.real, self.imaginary)

    @property
    def angle(self) -> Expr:
        return apply("atan2", self.imaginary, self.real)


Formula = Callable[..., "_Number | ExprLike"]


def _elementwise(b: Builder, operands: Sequence[Any], formula: Formula) -> Value:
    parts = [plane for x in operands for plane in _planes(b, x)]
    dtype = b.dtype if b.dtype.is_floating_point else pointwise.promoted_dtype(parts[0], parts[-2])

    def plane(choose: Callable[[Any], ExprLike]) -> Value:
        return pointwise.elementwise(
            b, parts, lambda *x: choose(formula(*map(_Number, x[::2], x[1::2]))), dtype
        )

    if not _complex_result(b):
        return plane(lambda result: result)
    return from_planes(b, plane(lambda z: z.real), plane(lambda z: z.imaginary))


def _pointwise(names: str, formula: Formula) -> None:
    lowers_complex(names)(lambda b, *operands: _elementwise(b, operands, formula))


def _polar(magnitude: Expr, angle: Expr) -> _Number:
    return _Number(magnitude * apply("cos", angle), magnitude * apply("sin", angle))


def _sign(z: _Number) -> _Number:
    return _Number(*(where(eq(z.magnitude, 0), 0, part / z.magnitude) for part in (z.real, z.imaginary)))


def _reciprocal(z: _Number) -> _Number:
    return _Number(*(scalar.const(part, z.real.dtype) for part in (1, 0))) / z


def _is_infinite(x: Expr) -> Expr:
    return eq(apply("abs", x), math.inf)


_pointwise("add.Tensor add.Scalar", lambda z, w, alpha: z + w.scaled(alpha))
_pointwise("sub.Tensor sub.Scalar", lambda z, w, alpha: z + -w.scaled(alpha))
_pointwise("rsub.Scalar", lambda z, w, alpha: w + -z.scaled(alpha))
_pointwise("mul.Tensor mul.Scalar", lambda z, w: z * w)
_pointwise("div.Tensor div.Scalar", lambda z, w: z / w)
_pointwise("reciprocal", _reciprocal)
_pointwise("abs", lambda z: z.magnitude)
_pointwise("angle", lambda z: z.angle)
_pointwise("sgn", _sign)
_pointwise("exp", lambda z: _polar(apply("exp", z.real), z.imaginary))
_pointwise("log", lambda z: _Number(apply("log", z.magnitude), z.angle))
_pointwise("complex", lambda x, y: _Number(x.real, y.real))
_pointwise("polar", lambda x, y: _polar(x.real, y.real))
_pointwise("_conj _conj_physical", lambda z: _Number(z.real, -z.imaginary))
_pointwise("eq.Tensor eq.Scalar", lambda z, w: eq(z.real, w.real) & eq(z.imaginary, w.imaginary))
_pointwise("ne.Tensor ne.Scalar", lambda z, w: ne(z.real, w.real) | ne(z.imaginary, w.imaginary))
_pointwise("isnan", lambda z: apply("isnan", z.real) | apply("isnan", z.imaginary))
_pointwise("isinf", lambda z: _is_infinite(z.real) | _is_infinite(z.imaginary))


@lowers_complex("pow.Tensor_Scalar")
def power(b: Builder, z: Value, exponent: Any) -> Value:
    if exponent not in (1, 2) or not z.dtype.is_complex:
        raise Unsupported("it is a complex power other than the square")
    return z if exponent == 1 else _elementwise(b, [z], lambda w: w * w)
