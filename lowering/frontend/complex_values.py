"""Complex tensors. Expressions are real, so rules compute on a real and an imaginary plane.

A complex `Value` is a view of memory that holds the two planes interleaved. That memory is dead code
unless a fallback or the caller needs it, since the next rule is handed the planes themselves.
"""

from __future__ import annotations

from collections.abc import Sequence

from latebind.lowering.frontend.builder import Builder, Indices
from latebind.lowering.tensor_ir import ir, positions, scalar, sizes
from latebind.lowering.tensor_ir.expr import Expr, Load, Var, indices_of
from latebind.lowering.tensor_ir.sizes import Size
from latebind.lowering.tensor_ir.values import Value, dense_strides

Planes = tuple[Value, Value]


def planes(b: Builder, z: Value) -> Planes:
    def build() -> Planes:
        strides = (*(sizes.size(2 * stride) for stride in z.strides or ()), sizes.ONE)
        pairs = Value(z.dtype.to_real(), (*z.shape, sizes.size(2)), z.device, strides)
        return split_pairs(b, b.add(ir.View([pairs], z, sizes.ZERO)).result)

    return b.once(("planes", z), build)


def split_pairs(b: Builder, pairs: Value) -> Planes:
    def plane(part: int) -> Value:
        return b.map(pairs.shape[:-1], pairs.dtype, lambda i: pairs[(*i, part)])

    return plane(0), plane(1)


def interleaved(b: Builder, real: Value, imaginary: Value) -> Value:
    """The planes along a last dimension of 2. It is a view if they are views of one tensor."""

    def element(i: Indices) -> Expr:
        first, second = real[i[:-1]], imaginary[i[:-1]]
        if isinstance(first, Load) and isinstance(second, Load) and first.value is second.value:
            gaps = [
                positions.as_size(far - near) for near, far in zip(first.indices, second.indices, strict=True)
            ]
            if None not in gaps:
                return first.value[
                    [near + i[-1] * gap for near, gap in zip(first.indices, gaps, strict=True)]
                ]
        return scalar.where(scalar.eq(i[-1], 0), first, second)

    return b.map([*real.shape, 2], real.dtype, element)


def from_planes(b: Builder, real: Value, imaginary: Value) -> Value:
    pairs = interleaved(b, real, imaginary)
    z = _as_complex(b, pairs) or _stored(b, pairs, range(real.rank))
    b.once(("planes", z), lambda: (real, imaginary))
    return z


def copy(b: Builder, x: Value, order: Sequence[int] | None = None) -> Value:
    """`Builder.copy` for a real or a complex tensor."""
    if not x.dtype.is_complex:
        return b.copy(x, order)
    return _stored(b, interleaved(b, *planes(b, x)), range(x.rank) if order is None else order)


def _stored(b: Builder, pairs: Value, order: Sequence[int]) -> Value:
    """A complex tensor in new memory, dense with its dimensions in `order`."""
    shape, memory = pairs.shape[:-1], b.copy(pairs, [*order, pairs.rank - 1])
    z = Value(pairs.dtype.to_complex(), shape, pairs.device, dense_strides(shape, order))
    return b.add(ir.View([z], memory, sizes.ZERO)).result


def _as_complex(b: Builder, pairs: Value) -> Value | None:
    """A complex view of the memory that holds `pairs`, if it holds them as complex numbers lie."""
    indices = indices_of(pairs.shape)
    element = pairs[indices]
    if not isinstance(element, Load) or element.value.strides is None:
        return None
    position = positions.address(element.indices, element.value.strides)
    terms, start = positions.split(position)
    if terms.get(indices[-1]) != 1 or not all(isinstance(atom, Var) for atom in terms):
        return None
    steps = [
        terms.get(index, sizes.ZERO) if isinstance(index, Var) else sizes.size(2) for index in indices[:-1]
    ]
    halves: list[Size] = [sizes.exact_quotient(step, sizes.size(2)) for step in (start, *steps)]
    if not all(half is not None and sizes.is_nonnegative(half) for half in halves):
        return None
    z = Value(pairs.dtype.to_complex(), pairs.shape[:-1], pairs.device, tuple(halves[1:]))
    return b.add(ir.View([z], element.value, halves[0])).result
