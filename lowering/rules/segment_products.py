"""Matrix products with one matrix for each segment of rows."""

from __future__ import annotations

from latebind.lowering.frontend.builder import Builder, Indices
from latebind.lowering.frontend.registry import lowers
from latebind.lowering.frontend.tensor_operations import converted
from latebind.lowering.rules.matmul import is_frozen
from latebind.lowering.rules.segments import checked_offsets, segment_ids
from latebind.lowering.tensor_ir import dtypes, scalar, sizes
from latebind.lowering.tensor_ir.expr import Expr
from latebind.lowering.tensor_ir.sizes import Size
from latebind.lowering.tensor_ir.values import Value

# Below this many elements in a matrix, a loop that fuses with its neighbours is faster than a call.
_LEAST_FOR_LIBRARY = 16


def _uses_library(b: Builder, routine: str, height: Size, width: Size) -> bool:
    is_small = sizes.ONE in (height, width) or sizes.at_most(height * width, _LEAST_FOR_LIBRARY - 1)
    return b.dtype.is_floating_point and routine not in b.missing_routines and not is_small


@lowers("latebind::segment_matmul")
def segment_matmul(b: Builder, rows: Value, matrices: Value, offsets: Value) -> Value:
    (total, inner), width, wide = rows.shape, matrices.shape[2], dtypes.computed(b.dtype)
    b.check_equal(matrices.shape[0], b.extent(offsets.numel - 1), "got {} matrices for {} segments")
    b.check_equal(inner, matrices.shape[1], "cannot multiply a matrix of {} columns by one of {} rows")
    bounds = checked_offsets(b, offsets, total)
    if _uses_library(b, "segment_matmul", inner, width):
        (result,) = b.call(
            "segment_matmul",
            [b.value([total, width], wide)],
            rows=converted(b, rows, wide),
            matrices=converted(b, matrices, wide),
            offsets=bounds,
            frozen=is_frozen(matrices) and matrices.dtype == wide,
        )
        return converted(b, result, b.dtype)
    ids = segment_ids(b, bounds, total)

    def element(i: Indices) -> Expr:
        dot = scalar.reduce("add", inner, lambda k: rows[i[0], k] * matrices[ids[i[0]], k, i[1]])
        return scalar.guard(ids[i[0]] >= 0, dot, 0)

    return b.map([total, width], b.dtype, element)


@lowers("latebind::segment_outer_sum")
def segment_outer_sum(b: Builder, left: Value, right: Value, offsets: Value) -> Value:
    total, wide = left.shape[0], dtypes.computed(b.dtype)
    b.check_equal(total, right.shape[0], "cannot multiply a matrix of {} columns by one of {} rows")
    bounds = checked_offsets(b, offsets, total)
    shape = b.extent(offsets.numel - 1), left.shape[1], right.shape[1]
    if _uses_library(b, "segment_outer_sum", *shape[1:]):
        operands = {"left": converted(b, left, wide), "right": converted(b, right, wide), "offsets": bounds}
        return converted(b, b.call("segment_outer_sum", [b.value(shape, wide)], **operands)[0], b.dtype)

    def element(i: Indices) -> Expr:
        span = bounds[i[0]], bounds[i[0] + 1]
        return scalar.reduce("add", total, lambda row: left[row, i[1]] * right[row, i[2]], span)

    return b.map(shape, b.dtype, element)
