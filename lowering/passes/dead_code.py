"""Removes what nothing reads."""

from __future__ import annotations

from typing import Any

from latebind.lowering.tensor_ir import bounds, ir


def remove_dead_code(program: ir.Program) -> None:
    _sweep(program.body, set())
    _restate_bounds(program)


def _restate_bounds(program: ir.Program) -> None:
    """If `u1 <= u0` and `u0 <= s0`, and `u0` is gone, then `u1 <= s0`."""
    symbols = ir.defined_symbols(program)
    defined = set(symbols)
    for symbol in symbols:
        while symbol.upper is not None and (removed := symbol.upper.free_symbols - defined):
            symbol.upper = bounds.upper_bound(symbol.upper, removed)


def _sweep(block: ir.Block, live: set[Any]) -> None:
    kept = []
    for op in reversed(block.ops):
        if live.isdisjoint(op.results) and not (op.has_effects or isinstance(op, ir.Yield)):
            continue
        if isinstance(op, ir.Map):
            pairs = [pair for pair in zip(op.results, op.bodies, strict=True) if pair[0] in live]
            op.results, op.bodies = [result for result, _ in pairs], [body for _, body in pairs]
        for inner in op.blocks:
            _sweep(inner, live)
        live.update(ir.own_tensors_read(op), ir.own_symbols_read(op))
        kept.append(op)
    block.ops = kept[::-1]
