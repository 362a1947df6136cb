"""Multiplies a few rows by int8 or half-precision weights as they are stored, widening them in registers.

The matmul routine takes floats, so such weights are first converted as a whole. With few rows that is most of
the work, since each step of a decoder is bound by how many bytes it reads.
"""

from __future__ import annotations

from collections.abc import Callable

from latebind.lowering.analysis import placement
from latebind.lowering.frontend.builder import Builder, Indices
from latebind.lowering.tensor_ir import ir, positions, scalar, sizes
from latebind.lowering.tensor_ir.expr import Expr, Load, Reduce, Var, can_fail, indices_of, loads, walk
from latebind.lowering.tensor_ir.values import Value

# With more rows than this, converting the weights once beats widening them for each row.
_MOST_ROWS = 4
# Enough to subtract a zero point and apply a scale.
_MOST_COST = 24
_STREAMS = 4


def widen_in_registers(program: ir.Program) -> None:
    """Runs before fusion, while each conversion is a map of its own."""
    maps = {op.result: op for op in ir.all_ops(program.body) if isinstance(op, ir.Map)}
    for block in list(ir.all_blocks(program.body)):
        block.ops = [each for op in block.ops for each in _replacement(op, maps) or [op]]


def _replacement(op: ir.Op, maps: dict[Value, ir.Map]) -> list[ir.Op] | None:
    if not (isinstance(op, ir.Call) and op.routine == "matmul") or op.arguments["frozen"]:
        return None
    left, right, bias = (op.arguments[name] for name in ("left", "right", "bias"))
    rows = sizes.product(op.result.shape[:2])
    if sizes.at_most(sizes.size(_MOST_ROWS + 1), rows) or (weight := _widened(right, maps)) is None:
        return None
    b = Builder()
    b.location = op.location

    def element(i: Indices) -> Expr:
        def term(k: Expr) -> Expr:
            return left[i[0], i[1], k] * scalar.element(weight, right.shape, (i[0], k, i[2]))

        dot = scalar.reduce("add", left.shape[2], term)
        return dot if bias is None else dot + bias[i[2]]

    shape, dtype = op.result.shape, op.result.dtype
    if sizes.at_most(rows, sizes.size(_MOST_ROWS)):
        product = _in_streams(b, op.result, element)
        return [*b.block.ops, ir.Map([op.result], [product[indices_of(shape)]], location=op.location)]
    with b.region() as few:
        b.add(ir.Yield([], [b.copy(_in_streams(b, op.result, element))]))
    with b.region() as many:
        floats = b.map(right.shape, dtype, lambda _: weight)
        (product,) = b.call("matmul", [b.value(shape, dtype)], **op.arguments | {"right": floats})
        b.add(ir.Yield([], [b.copy(product)]))
    return [ir.If([op.result], scalar.lift(rows) <= _MOST_ROWS, few, many, location=op.location)]


def _in_streams(b: Builder, like: Value, element: Callable[[Indices], Expr]) -> Value:
    """Computes several parts of the columns side by side. One sum would wait on itself, and on memory."""
    columns = sizes.static(like.shape[2])
    if not columns or columns % _STREAMS:
        return b.map(like.shape, like.dtype, element)
    length = columns // _STREAMS
    shape = (*like.shape[:2], sizes.size(length))
    *rows, column = indices_of(shape)
    parts = [Value(like.dtype, shape) for _ in range(_STREAMS)]
    bodies = [element((*rows, column + n * length)) for n in range(_STREAMS)]
    b.add(ir.Map([*parts], bodies))

    def joined(i: Indices) -> Expr:
        *choices, chosen = (part[i[0], i[1], i[2] - n * length] for n, part in enumerate(parts))
        for n in reversed(range(len(choices))):
            chosen = scalar.guard(i[2] < (n + 1) * length, choices[n], chosen)
        return chosen

    return b.copy(b.map(like.shape, like.dtype, joined))


def _widened(right: Value, maps: dict[Value, ir.Map]) -> Expr | None:
    """Its element in terms of constants, if the one that it is read from has a narrower dtype."""

    def expanded(expr: Expr) -> Expr:
        if isinstance(expr, Load) and expr.value in maps and not expr.value.frozen:
            body = maps[expr.value].bodies[0]
            if placement.cost([body]) <= _MOST_COST and not _has_loop(body):
                return expand(scalar.element(body, expr.value.shape, expr.indices))
        return expr

    expand = scalar.rewriter(expanded)
    _, term, _ = indices = indices_of(right.shape)
    element = expand(right[indices])
    sources = loads([element])
    if not all(load.value.frozen for load in sources) or can_fail(element) or _has_loop(element):
        return None
    narrow = [x for x in sources if x.value.dtype.itemsize < right.dtype.itemsize and term in x.free]
    is_along_rows = isinstance(term, Var) and any(
        positions.stride_along(placement.address(load), term) == 1 for load in narrow
    )
    return element if is_along_rows and placement.cost([element]) <= _MOST_COST else None


def _has_loop(body: Expr) -> bool:
    return any(isinstance(part, Reduce) for part in walk([body]))
