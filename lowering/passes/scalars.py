"""An integer that only kernels compute with need not pass through the host, so they load it."""

from __future__ import annotations

import functools

from latebind.lowering.tensor_ir import expr as expressions
from latebind.lowering.tensor_ir import ir, scalar, sizes
from latebind.lowering.tensor_ir.expr import Affine, Expr, walk
from latebind.lowering.tensor_ir.sizes import Size, Symbol

_OPERATIONS = {
    name: functools.partial(scalar.apply, name) for name in ("add", "mul", "floor_div", "minimum", "maximum")
}


def keep_scalars_in_kernels(program: ir.Program) -> bool:
    ops = list(ir.all_ops(program.body))
    candidates = {
        op.results[0]: op.value for op in ops if isinstance(op, ir.Define) and expressions.loads([op.value])
    }
    if not candidates:
        return False
    in_kernels: set[Symbol] = set()
    for op in ops:
        if isinstance(op, ir.Kernel):
            structural = [size for expr in walk(op.expressions) for size in _structural_sizes(expr)]
            needed = ir.layout_symbols(op.tensors).union(
                *(s.free_symbols for s in (*structural, *op.own_sizes))
            )
            in_kernels |= expressions.symbols(op.expressions)
        else:
            needed = ir.own_symbols_read(op)
        # A count that is only returned, as it is for backward, can still be summed beside its readers.
        for symbol in needed.difference(program.fused_sizes if op is program.body.ops[-1] else ()):
            candidates.pop(symbol, None)
    loaded = {symbol: value for symbol, value in candidates.items() if symbol in in_kernels}

    def with_loads(expr: Expr) -> Expr:
        if not isinstance(expr, Affine) or expr.constant.free_symbols.isdisjoint(loaded):
            return expr
        constant = sizes.fold(expr.constant, lambda leaf: scalar.lift(loaded.get(leaf, leaf)), _OPERATIONS)
        return expr - expr.constant + constant

    rewrite = scalar.rewriter(with_loads)
    for op in ops if loaded else ():
        if isinstance(op, ir.Kernel):
            op.replace_operands(rewrite)
    return bool(loaded)


def _structural_sizes(expr: Expr) -> tuple[Size, ...]:
    """Extents, strides and divisors, which must stay sizes."""
    return expr.own_sizes[:-1] if isinstance(expr, Affine) else expr.own_sizes
