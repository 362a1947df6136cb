"""`torch.cond` and `torch.while_loop`, as regions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from latebind.lowering.frontend.builder import Builder
from latebind.lowering.frontend.registry import lowers
from latebind.lowering.rules.numbers import item
from latebind.lowering.tensor_ir import ir, scalar, sizes
from latebind.lowering.tensor_ir.expr import Const, Expr
from latebind.lowering.tensor_ir.sizes import Size
from latebind.lowering.tensor_ir.values import Value, dense_strides

Subgraph = Callable[[Sequence[Any]], list[Any]]


def stored_condition(b: Builder, condition: Any) -> Expr:
    """A loop's test, read from a tensor of its own, since the loop consumes those that it is handed."""
    return b.copy(b.full((), torch.bool, condition))[()]


def _truth(b: Builder, condition: Any) -> Expr:
    return scalar.cast(item(b, condition) if isinstance(condition, Value) else condition, torch.bool)


def _owned(b: Builder, value: Any) -> Any:
    """What a region may hand on: an integer, or a contiguous tensor that shares no memory."""
    if isinstance(value, Value):
        return b.copy(value)
    return None if value is None else scalar.cast(value, torch.int64)


@lowers("higher_order::cond")
def cond(
    b: Builder, condition: Any, then: Subgraph, otherwise: Subgraph, operands: Sequence[Any]
) -> list[Any]:
    test = _truth(b, condition)
    if isinstance(test, Const):
        return (then if test.value else otherwise)(operands)
    blocks, outputs = [], []
    for branch in (then, otherwise):
        with b.region() as block:
            outputs.append([_owned(b, value) for value in branch(operands)])
        blocks.append(block)
    results: list[ir.Definition] = []
    yielded: list[tuple[ir.Operand, ir.Operand]] = []

    def merged(result: Any, first: ir.Operand, second: ir.Operand) -> Any:
        results.append(result)
        yielded.append((first, second))
        return result

    def merged_extent(first: Size, second: Size) -> Size:
        return first if first == second else merged(b.symbol(), scalar.lift(first), scalar.lift(second))

    values = []
    for first, second in zip(*outputs, strict=True):
        if isinstance(first, Value):
            shape = [merged_extent(*pair) for pair in zip(first.shape, second.shape, strict=True)]
            result = b.value(shape, first.dtype)
            result.device = first.device
            values.append(merged(result, first, second))
        else:
            values.append(None if first is None else merged(b.symbol(lower=None), first, second))
    for side, block in enumerate(blocks):
        block.ops.append(ir.Yield([], [pair[side] for pair in yielded]))
    b.add(ir.If(results, test, blocks[0], blocks[1]))
    return values


@lowers("higher_order::while_loop")
def while_loop(
    b: Builder, more: Subgraph, step: Subgraph, carried: Sequence[Any], fixed: Sequence[Any]
) -> list[Any]:
    def goes_on(state: Sequence[Any]) -> Expr:
        return stored_condition(b, _truth(b, more([*state, *fixed])[0]))

    def param_for(x: Any) -> ir.Definition:
        if isinstance(x, Value):
            return Value(x.dtype, x.shape, x.device, dense_strides(x.shape))
        return b.symbol(lower=None)

    def next_state(old: Any, new: Any) -> Any:
        if not isinstance(old, Value):
            return sizes.size(new)
        for before, after in zip(old.shape, new.shape, strict=True):
            b.check_equal(before, after, "a tensor that a loop carries changed from size {} to {}")
        return b.map(old.shape, old.dtype, lambda i: new[i])

    first_test = goes_on(carried)
    initial, params = [_owned(b, x) for x in carried], [param_for(x) for x in carried]

    def iteration() -> tuple[list[ir.Operand], Expr]:
        state = [next_state(old, new) for old, new in zip(params, step([*params, *fixed]), strict=True)]
        again = goes_on(state)
        return [_owned(b, x) for x in state], again

    return b.loop(first_test, initial, params, iteration)


def counted_loop(
    b: Builder, count: Size, initial: Sequence[Value], step: Callable[[Size, Sequence[Value]], list[Value]]
) -> list[Value]:
    """The tensors after `step(n, tensors)` for each `n` in [0, count). Their shapes do not change."""
    counter, carried = b.symbol(upper=count - 1), [b.value(x.shape, x.dtype) for x in initial]

    def iteration() -> tuple[list[ir.Operand], Expr]:
        following = scalar.lift(counter + 1)
        return [following, *(_owned(b, x) for x in step(counter, carried))], following < count

    start = [scalar.lift(0), *(_owned(b, x) for x in initial)]
    _, *results = b.loop(scalar.lift(count) > 0, start, [counter, *carried], iteration)
    return results
