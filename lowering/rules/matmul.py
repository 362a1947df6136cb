"""Matrix products."""

from __future__ import annotations

from typing import Any

import torch

from latebind.lowering.frontend.builder import Builder, Indices
from latebind.lowering.frontend.registry import lowers
from latebind.lowering.frontend.tensor_operations import (
    broadcast_element,
    check_broadcasts_to,
    converted,
    reshape,
)
from latebind.lowering.rules.reductions import Axes
from latebind.lowering.tensor_ir import dtypes, ir, scalar, sizes
from latebind.lowering.tensor_ir.expr import Expr, Load, symbols
from latebind.lowering.tensor_ir.values import Value

# By the dtype of the rows: a sum of this many products with int8 is at most 2**24, and so exact in float32.
_EXACT_TERMS = {torch.int8: 1024, torch.uint8: 512}


def is_frozen(x: Value) -> bool:
    """A part of a frozen tensor that is chosen at run time is not: it would be packed again and again."""
    if not isinstance(x.formula, Load):
        return x.frozen
    source = x.formula.value
    return source.frozen and symbols([x.formula]) <= ir.layout_symbols([source])


def batched_product(b: Builder, left: Value, right: Value, bias: Value | None = None) -> Value:
    """[B, M, K] by [B, K, N], plus a bias of [N], in the dtype that the operands compute in."""
    b.check_equal(left.shape[0], right.shape[0], "cannot multiply batches of {} and {} matrices")
    b.check_equal(left.shape[2], right.shape[1], "cannot multiply a matrix of {} columns by one of {} rows")
    shape, inner, wide = (*left.shape[:2], right.shape[2]), left.shape[2], dtypes.computed(left.dtype)
    frozen = is_frozen(right) and (bias is None or is_frozen(bias)) and right.dtype == wide
    # With one column or one term, there is nothing for a library to reuse, and a loop can fuse.
    if not wide.is_floating_point or (sizes.ONE in (inner, shape[2]) and not frozen):

        def element(i: Indices) -> Expr:
            dot = scalar.reduce("add", inner, lambda k: left[i[0], i[1], k] * right[i[0], k, i[2]])
            return dot if bias is None else dot + bias[i[2]]

        return b.map(shape, wide, element)
    taken = b.library_dtype(left.dtype) if left.dtype == right.dtype else wide
    (result,) = b.call(
        "matmul",
        [b.value(shape, taken)],
        left=converted(b, left, taken),
        right=converted(b, right, taken),
        bias=None if bias is None else b.dense(converted(b, bias, taken)),
        frozen=frozen,
    )
    return converted(b, result, wide)


def product_with_bias(b: Builder, left: Value, right: Value, bias: Value | None = None) -> Value:
    """The product of vectors, matrices or batches of matrices, as in `torch.matmul`."""
    left_batch = reshape(b, left, [*[1] * (3 - left.rank), *left.shape])
    right_batch = reshape(b, right, [1, *right.shape, 1][:3] if right.rank < 3 else right.shape)
    result = batched_product(b, left_batch, right_batch, bias)
    return reshape(b, result, [*left.shape[:-1], *right.shape[-1:][: right.rank - 1]])


@lowers("mm bmm mv dot vdot")
def product(b: Builder, left: Value, right: Value) -> Value:
    return converted(b, product_with_bias(b, left, right), b.dtype)


@lowers("_int_mm")
def integer_product(b: Builder, left: Value, right: Value) -> Value:
    """With a frozen weight, it is a sum of exact float32 products, for which there are int8 kernels."""
    terms, most = sizes.static(right.shape[0]), _EXACT_TERMS.get(left.dtype)
    if not (terms and most and right.dtype == torch.int8 and is_frozen(right)):
        return product_with_bias(b, converted(b, left, b.dtype), converted(b, right, b.dtype))
    b.check_equal(left.shape[1], right.shape[0], "cannot multiply a matrix of {} columns by one of {} rows")

    def part(start: int) -> Value:
        count = min(most, terms - start)
        rows = b.map((left.shape[0], count), left.dtype, lambda i: left[i[0], i[1] + start])
        weight = b.map((count, right.shape[1]), right.dtype, lambda i: right[i[0] + start, i[1]])
        return product_with_bias(b, converted(b, rows, torch.float32), converted(b, weight, torch.float32))

    parts = [converted(b, part(start), b.dtype) for start in range(0, terms, most)]
    return b.map(parts[0].shape, b.dtype, lambda i: sum((each[i] for each in parts[1:]), parts[0][i]))


@lowers("addmm baddbmm addmv")
def product_plus(b: Builder, x: Value, left: Value, right: Value, beta: Any, alpha: Any) -> Value:
    if beta == 1 and alpha == 1 and right.rank > 1 and x.shape == right.shape[-1:]:
        return converted(b, product_with_bias(b, left, right, x), b.dtype)
    return _scaled_sum(b, x, product_with_bias(b, left, right), beta, alpha)


@lowers("addbmm")
def summed_products_plus(b: Builder, x: Value, left: Value, right: Value, beta: Any, alpha: Any) -> Value:
    products = batched_product(b, left, right)
    summed = Axes.of(products, 0).reduce(b, "add", products.dtype, lambda i: products[i])
    return _scaled_sum(b, x, summed, beta, alpha)


def _scaled_sum(b: Builder, x: Value, result: Value, beta: Any, alpha: Any) -> Value:
    check_broadcasts_to(b, x, result.shape)

    def element(i: Indices) -> Expr:
        scaled = result[i] * scalar.cast(alpha, result.dtype)
        # With a beta of 0, NaN in `x` does not spread.
        return (
            scaled
            if beta == 0
            else scaled + broadcast_element(x, i, result.shape) * scalar.cast(beta, result.dtype)
        )

    return b.map(result.shape, b.dtype, element)
