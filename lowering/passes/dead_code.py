"""Removes what nothing reads."""

from __future__ import annotations

from typing import Any

from latebind.lowering import ir


def remove_dead_code(program: ir.Program) -> None:
    _sweep(program.body, set())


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
