"""Prints branches and loops, which hand their tensors on by moving memory between slots."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from latebind.codegen.cpp import syntax
from latebind.codegen.cpp.scopes import Scope
from latebind.codegen.cpp.statements import HostWriter
from latebind.lowering import ir
from latebind.lowering.passes.memory import storage_of
from latebind.lowering.sizes import Symbol
from latebind.lowering.values import Value


def _hand_on(host: HostWriter, receivers: Sequence[Any], items: Sequence[Any]) -> None:
    """Assigns all at once: an item may be, or be computed from, one of the receivers."""
    pairs = list(zip(receivers, items, strict=True))
    numbers = [(host.symbol(r), host.expressions.fresh("next"), i) for r, i in pairs if isinstance(r, Symbol)]
    for _, temporary, item in numbers:
        host.line(f"const i64 {temporary} = {host.number(item)};")
    host.scope.lines += [f"{name} = {temporary};" for name, temporary, _ in numbers]
    if tensors := [pair for pair in pairs if isinstance(pair[0], Value)]:
        slots = ([host.slot(storage_of(value)) for value in side] for side in zip(*tensors, strict=True))
        host.call("memory.move", [*map(syntax.braced, slots)])


def _declare_numbers(host: HostWriter, definitions: Sequence[Any]) -> None:
    host.scope.lines += [f"i64 {host.symbol(item)};" for item in definitions if isinstance(item, Symbol)]


def _point_at(host: HostWriter, definitions: Sequence[Any]) -> None:
    for value in definitions:
        if isinstance(value, Value):
            host.point_into_storage(value)


def conditional(host: HostWriter, op: ir.If, print_block: Callable[[ir.Block], None]) -> None:
    _declare_numbers(host, op.results)
    outer, opening = host.scope, f"if ({host.number(op.condition)}) {{"
    for block in op.blocks:
        host.scope = Scope()
        print_block(block)
        _hand_on(host, op.results, block.yielded)
        outer.add_block(opening, host.scope)
        opening = outer.lines.pop() + " else {"
    host.scope = outer
    host.line("}")
    _point_at(host, op.results)


def loop(host: HostWriter, op: ir.Loop, print_block: Callable[[ir.Block], None]) -> None:
    again, params = host.expressions.fresh("again"), op.body.params
    host.line(f"bool {again} = {host.number(op.condition)};")
    _declare_numbers(host, [*params, *op.results])
    _hand_on(host, params, op.initial)
    interrupts = host.expressions.fresh("interrupts")
    host.line(f"const Interrupts {interrupts}(host);")
    outer, host.scope = host.scope, Scope()
    host.line(f"{interrupts}.poll();")
    _point_at(host, params)
    print_block(op.body)
    host.line(f"{again} = {host.number(op.body.yielded[-1])};")
    _hand_on(host, params, op.body.yielded[:-1])
    outer.add_block(f"while ({again}) {{", host.scope)
    host.scope = outer
    _hand_on(host, op.results, params)
    _point_at(host, op.results)
