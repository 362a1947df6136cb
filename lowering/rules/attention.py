"""Dense attention: one routine where the target has it, else two products and a softmax."""

from __future__ import annotations

import math
from typing import Any

import torch

from latebind.lowering.errors import Unsupported
from latebind.lowering.frontend.builder import Builder, Indices
from latebind.lowering.frontend.registry import lowers
from latebind.lowering.frontend.tensor_operations import (
    broadcast_element,
    check_broadcasts_to,
    permute,
    reshape,
)
from latebind.lowering.rules.matmul import batched_product
from latebind.lowering.rules.reductions import safe_softmax
from latebind.lowering.tensor_ir import positions, scalar, sizes
from latebind.lowering.tensor_ir.expr import Expr
from latebind.lowering.tensor_ir.values import Value

_ROWS_BEFORE_HEADS = (0, 2, 1, 3)


@lowers("latebind::attention")
def attention(
    b: Builder, q: Value, k: Value, v: Value, bias: Value | None, scale: Any, causal: bool
) -> Value:
    batch, heads, queries, width = q.shape
    pairs = (batch, k.shape[0]), (width, k.shape[3]), *zip(k.shape[:3], v.shape[:3], strict=True)
    for first, second in pairs:
        b.check_equal(first, second, "attention got sizes {} and {}, which must match")
    group = sizes.floor_div(heads, sizes.maximum(k.shape[1], 1))
    b.check_equal(group * k.shape[1], heads, "keys have heads for {} of the queries' {}")
    if bias is not None:
        check_broadcasts_to(b, bias, (batch, heads, queries, k.shape[2]))
    scale = _scale_for(q, scale)
    if "attention" in b.missing_routines:
        return _unfused(b, q, k, v, bias, scale, causal, group)
    operands = {name: permute(b, x, _ROWS_BEFORE_HEADS) for name, x in zip("qkv", (q, k, v), strict=True)}
    results = [b.value([batch, queries, heads, v.shape[3]], b.dtype)]
    factor = scalar.cast(scale, torch.float64)
    (result,) = b.call("attention", results, **operands, bias=bias, scale=factor, causal=causal)
    return permute(b, result, _ROWS_BEFORE_HEADS)


@lowers("latebind::attention_backward")
def attention_backward(
    b: Builder, grad: Value, q: Value, k: Value, v: Value, bias: Value | None, scale: Any, causal: bool
) -> list[Value]:
    if not b.is_gpu:
        raise Unsupported("only a GPU has a kernel for it")
    given = {"grad": grad, "q": q, "k": k, "v": v}
    operands = {name: permute(b, x, _ROWS_BEFORE_HEADS) for name, x in given.items()}
    results = [b.value(operands[name].shape, q.dtype) for name in "qkv"]
    factor = scalar.cast(_scale_for(q, scale), torch.float64)
    gradients = b.call("attention_backward", results, **operands, bias=bias, scale=factor, causal=causal)
    return [permute(b, each, _ROWS_BEFORE_HEADS) for each in gradients]


def _scale_for(q: Value, given: Any) -> Any:
    width = scalar.cast(sizes.maximum(q.shape[3], 1), torch.float64)
    return 1 / scalar.apply("sqrt", width) if given is None else given


def _unfused(
    b: Builder, q: Value, k: Value, v: Value, bias: Value | None, scale: Any, causal: bool, group: sizes.Size
) -> Value:
    def product(left: Value, right: Value) -> Value:
        shared = b.map(
            [*q.shape[:2], *right.shape[2:]],
            right.dtype,
            lambda i: right[i[0], positions.quotient(i[1], sizes.maximum(group, 1)), i[2], i[3]],
        )
        batches = (reshape(b, x, [q.shape[0] * q.shape[1], *x.shape[2:]]) for x in (left, shared))
        return reshape(b, batched_product(b, *batches), [*left.shape[:3], right.shape[3]])

    products = product(q, permute(b, k, (0, 1, 3, 2)))

    def score(i: Indices) -> Expr:
        value = products[i] * scalar.cast(scale, b.dtype)
        value = value if bias is None else value + broadcast_element(bias, i, products.shape)
        return scalar.where(i[3] > i[2], -math.inf, value) if causal else value

    return product(safe_softmax(b, b.map(products.shape, b.dtype, score), 3, None), v)
