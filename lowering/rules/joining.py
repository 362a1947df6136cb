"""Concatenation and triangles: tensors whose parts come from different places."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from latebind.lowering.frontend.builder import Builder, Indices
from latebind.lowering.frontend.registry import lowers
from latebind.lowering.frontend.tensor_operations import axis, replaced
from latebind.lowering.rules.views import unsqueeze
from latebind.lowering.tensor_ir import scalar, sizes
from latebind.lowering.tensor_ir.expr import Expr
from latebind.lowering.tensor_ir.sizes import Size, SizeLike
from latebind.lowering.tensor_ir.values import Value

# Up to this many pieces are chosen between for each element, which lets the result fuse onward.
_MOST_CHOSEN = 4


@lowers("cat")
def cat(b: Builder, tensors: Sequence[Value], dim: int) -> Value:
    rank = b.traced.dim()
    dim = axis(dim, rank)
    for skipped in (x for x in tensors if x.rank != rank):  # Eager skips tensors of shape (0,).
        b.check_equal(skipped.numel, 0, "cat got a tensor of another rank with {} elements")
    pieces = [x for x in tensors if x.rank == rank]
    for piece in pieces[1:]:
        for own, first in zip(replaced(piece.shape, dim), replaced(pieces[0].shape, dim), strict=True):
            b.check_equal(own, first, "cat got sizes {} and {} in a dimension that it does not join")
    pieces = [x for x in pieces if x.shape[dim] != 0] or pieces[:1]
    starts = list(itertools.accumulate((x.shape[dim] for x in pieces), initial=sizes.ZERO))
    shape = replaced(pieces[0].shape, dim, starts[-1])
    if len(pieces) > _MOST_CHOSEN:
        result = b.empty(shape, b.dtype)
        for piece, start in zip(pieces, starts, strict=False):
            result = _write_piece(b, result, piece, dim, start)
        return result

    def element(i: Indices) -> Expr:
        pairs = zip(pieces, starts, strict=False)
        *choices, chosen = (scalar.cast(x[replaced(i, dim, i[dim] - start)], b.dtype) for x, start in pairs)
        for choice, end in reversed(list(zip(choices, starts[1:], strict=False))):
            chosen = scalar.guard(i[dim] < end, choice, chosen)
        return chosen

    return b.map(shape, b.dtype, element)


def _write_piece(b: Builder, result: Value, piece: Value, dim: int, start: Size) -> Value:
    domain = replaced(result.shape, dim, piece.shape[dim])
    return b.scatter(result, domain, lambda i: (replaced(i, dim, i[dim] + start), piece[i]), unique=True)


@lowers("stack")
def stack(b: Builder, tensors: Sequence[Value], dim: int) -> Value:
    return cat(b, [unsqueeze(b, x, dim) for x in tensors], dim)


@lowers("tril")
def tril(b: Builder, x: Value, diagonal: SizeLike) -> Value:
    return b.map(x.shape, x.dtype, lambda i: scalar.where(i[-1] - i[-2] <= diagonal, x[i], 0))


@lowers("triu")
def triu(b: Builder, x: Value, diagonal: SizeLike) -> Value:
    return b.map(x.shape, x.dtype, lambda i: scalar.where(i[-1] - i[-2] >= diagonal, x[i], 0))
