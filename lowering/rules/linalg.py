"""Factorisations and solvers. Inverses, determinants and the rest are decomposed into these."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from latebind.lowering.errors import Unsupported
from latebind.lowering.frontend.builder import Builder, Indices
from latebind.lowering.frontend.registry import lowers
from latebind.lowering.frontend.tensor_operations import (
    as_traced,
    broadcast_shape,
    broadcast_to,
    check_all,
    converted,
    permute,
    reshape,
)
from latebind.lowering.tensor_ir import scalar, sizes
from latebind.lowering.tensor_ir.expr import Expr
from latebind.lowering.tensor_ir.sizes import Size
from latebind.lowering.tensor_ir.values import Value

_IN_COLUMNS = (0, 2, 1)
_NOT_SQUARE = "a matrix must be square, but is {} by {}"


def _refuse_on_a_gpu(b: Builder) -> None:
    if "lu_factor" in b.missing_routines:
        raise Unsupported("a GPU's linear algebra is PyTorch's")


def _batch(b: Builder, x: Value, dtype: torch.dtype | None = None) -> Value:
    """As the routines take it."""
    _refuse_on_a_gpu(b)
    if x.dtype not in (torch.float32, torch.float64):
        raise Unsupported("linear algebra takes float32 and float64")
    flat = reshape(b, x, [sizes.product(x.shape[:-2]), *x.shape[-2:]])
    return b.dense(converted(b, flat, dtype or x.dtype), _IN_COLUMNS)


def _matrices(b: Builder, like: Value, rows: Size, columns: Size) -> Value:
    return b.value([like.shape[0], rows, columns], like.dtype, _IN_COLUMNS)


def _status(b: Builder, batch: Value) -> Value:
    return b.value(batch.shape[:1], torch.int32)


def _unbatched(b: Builder, results: Sequence[Value], like: Value) -> list[Value]:
    return [reshape(b, each, [*like.shape[:-2], *each.shape[1:]]) for each in results]


def _transposed(b: Builder, x: Value, wanted: bool = True) -> Value:
    return permute(b, x, [*range(x.rank - 2), -1, -2]) if wanted else x


def _triangle(
    b: Builder, x: Value, upper: bool, shape: Sequence[Size] | None = None, unit: bool = False
) -> Value:
    """Of the matrices' first rows and columns, if `shape` has fewer."""

    def element(i: Indices) -> Expr:
        inside = scalar.where(i[-2] <= i[-1] if upper else i[-2] >= i[-1], x[i], 0)
        return scalar.where(scalar.eq(i[-2], i[-1]), 1, inside) if unit else inside

    return b.map([*x.shape[:-2], *(shape or x.shape[-2:])], x.dtype, element)


def _nothing(b: Builder) -> Value:
    """What ATen gives for a result that was not asked for."""
    return b.full([0], b.dtype, 0)


def _check_succeeded(b: Builder, info: Value, message: str) -> None:
    check_all(b, info, lambda status: scalar.eq(status, 0), message, torch.linalg.LinAlgError)


@lowers("linalg_lu_factor_ex")
def lu_factor(b: Builder, a: Value, pivot: bool, check_errors: bool) -> list[Value]:
    if not pivot:
        raise Unsupported("it does not pivot")
    batch = _batch(b, a)
    count, rows, columns = batch.shape
    pivots = b.value([count, sizes.minimum(rows, columns)], torch.int32)
    results = b.call("lu_factor", [_matrices(b, batch, rows, columns), pivots, _status(b, batch)], a=batch)
    if check_errors:
        check_all(b, results[2], lambda status: scalar.eq(status, 0), "linalg.lu_factor: a pivot is zero")
    return _unbatched(b, results, a)


def _pivoted_order(b: Builder, pivots: Value, rows: Size) -> Value:
    _refuse_on_a_gpu(b)
    b.check(scalar.lift(pivots.shape[-1]) <= rows, "there are {} pivots for {} rows", pivots.shape[-1], rows)
    flat = b.dense(reshape(b, pivots, [sizes.product(pivots.shape[:-1]), pivots.shape[-1]]))
    order = b.value([flat.shape[0], rows], torch.int64)
    order.limit = rows
    return reshape(b, b.call("pivoted_order", [order], pivots=flat)[0], [*pivots.shape[:-1], rows])


@lowers("lu_unpack")
def lu_unpack(b: Builder, lu: Value, pivots: Value, wants_factors: bool, wants_pivots: bool) -> list[Value]:
    rows, columns = lu.shape[-2:]
    inner, (permutation, lower, upper) = sizes.minimum(rows, columns), [_nothing(b)] * 3
    if wants_pivots:
        order = _pivoted_order(b, pivots, rows)
        permutation = b.map(
            [*order.shape, rows], lu.dtype, lambda i: scalar.eq(order[(*i[:-2], i[-1])], i[-2])
        )
    if wants_factors:
        lower, upper = _triangle(b, lu, False, (rows, inner), True), _triangle(b, lu, True, (inner, columns))
    return [permutation, lower, upper]


def _solving(b: Builder, a: Value, sides: Value, left: bool, solve: Callable[[Value], Value]) -> Value:
    """Hands `solve` the right-hand sides as columns, in a batch that `a` broadcasts to."""
    sides = _transposed(b, sides, not left)
    b.check_equal(a.shape[-2], a.shape[-1], _NOT_SQUARE)
    b.check_equal(a.shape[-1], sides.shape[-2], "cannot solve {} equations for right-hand sides of size {}")
    batch = broadcast_shape(b, a.shape[:-2], sides.shape[:-2])
    return _transposed(b, solve(broadcast_to(b, sides, [*batch, *sides.shape[-2:]])), not left)


def _substituted(b: Builder, a: Value, sides: Value, upper: bool, unit: bool) -> Value:
    """An upper triangle is a lower one with its rows and its columns reversed."""
    last = a.shape[-1] - 1

    def reversed_in(x: Value, *dims: int) -> Value:
        flipped = [dim % x.rank for dim in dims if upper]
        return b.map(
            x.shape, x.dtype, lambda i: x[[last - at if n in flipped else at for n, at in enumerate(i)]]
        )

    lower = _triangle(b, reversed_in(a, -2, -1), False, unit=unit)
    matrices = _batch(b, broadcast_to(b, lower, [*sides.shape[:-2], *a.shape[-2:]]))
    columns = _batch(b, reversed_in(sides, -2))
    solved = b.call("solve_lower", [_matrices(b, columns, *columns.shape[1:])], a=matrices, b=columns)
    return reversed_in(_unbatched(b, solved, sides)[0], -2)


@lowers("linalg_solve_triangular")
def solve_triangular(b: Builder, a: Value, sides: Value, upper: bool, left: bool, unit: bool) -> Value:
    matrix = _transposed(b, a, not left)
    return _solving(b, a, sides, left, lambda columns: _substituted(b, matrix, columns, upper == left, unit))


@lowers("linalg_lu_solve")
def lu_solve(b: Builder, lu: Value, pivots: Value, sides: Value, left: bool, adjoint: bool) -> Value:
    b.check_equal(pivots.shape[-1], lu.shape[-1], "there are {} pivots for {} rows")

    def solve(columns: Value) -> Value:
        order = broadcast_to(b, _pivoted_order(b, pivots, lu.shape[-1]), columns.shape[:-1])

        def moved(i: Indices) -> Indices:
            return *i[:-2], order[i[:-1]], i[-1]

        if left != adjoint:  # P L U x = b
            permuted = b.map(columns.shape, columns.dtype, lambda i: columns[moved(i)])
            return _substituted(b, lu, _substituted(b, lu, permuted, False, True), True, False)
        factors = _transposed(b, lu)
        permuted = _substituted(b, factors, _substituted(b, factors, columns, False, False), True, True)
        result = b.empty(columns.shape, columns.dtype)
        return b.scatter(result, columns.shape, lambda i: (moved(i), permuted[i]), unique=True)

    return _solving(b, lu, sides, left, solve)


@lowers("linalg_cholesky_ex")
def cholesky(b: Builder, a: Value, upper: bool, check_errors: bool) -> list[Value]:
    b.check_equal(a.shape[-2], a.shape[-1], _NOT_SQUARE)
    batch = _batch(b, _transposed(b, a, upper))
    results = b.call("cholesky", [_matrices(b, batch, *batch.shape[1:]), _status(b, batch)], a=batch)
    if check_errors:
        _check_succeeded(b, results[1], "linalg.cholesky: the input is not positive-definite")
    factor, info = _unbatched(b, results, a)
    return [_transposed(b, _triangle(b, factor, False), upper), info]


@lowers("linalg_qr")
def qr(b: Builder, a: Value, mode: str) -> list[Any]:
    batch = _batch(b, a, torch.float64)
    _, rows, columns = batch.shape
    inner = rows if mode == "complete" else sizes.minimum(rows, columns)
    results = [_matrices(b, batch, rows, n) for n in (sizes.ZERO if mode == "r" else inner, columns)]
    q, r = _unbatched(b, b.call("qr", results, a=batch), a)
    return as_traced(b, [_nothing(b) if mode == "r" else q, _triangle(b, r, True, (inner, columns))])


@lowers("_linalg_eigh")
def eigh(b: Builder, a: Value, triangle: str, wants_vectors: bool) -> list[Any]:
    b.check_equal(a.shape[-2], a.shape[-1], _NOT_SQUARE)
    batch = _batch(b, _transposed(b, a, triangle.upper() == "U"), torch.float64)
    results = [
        b.value(batch.shape[:2], batch.dtype),
        _status(b, batch),
        _matrices(b, batch, *batch.shape[1:]),
    ]
    values, info, *vectors = _unbatched(b, b.call("eigh", results[: 2 + wants_vectors], a=batch), a)
    _check_succeeded(b, info, "linalg.eigh: the algorithm failed to converge")
    return as_traced(b, [values, *(vectors or [_nothing(b)])])


@lowers("_linalg_svd")
def svd(b: Builder, a: Value, full: bool, wants_vectors: bool, driver: str | None) -> list[Any]:
    batch = _batch(b, a, torch.float64)
    inner = sizes.minimum(*batch.shape[1:])
    results = [b.value([batch.shape[0], inner], batch.dtype), _status(b, batch)]
    results += [_matrices(b, batch, n, n if full else inner) for n in batch.shape[1:] if wants_vectors]
    values, info, *vectors = _unbatched(b, b.call("svd", results, a=batch, full=full), a)
    _check_succeeded(b, info, "linalg.svd: the input matrix contained non-finite values")
    u, vh = (vectors[0], _transposed(b, vectors[1])) if vectors else [_nothing(b)] * 2
    return as_traced(b, [u, values, vh])
