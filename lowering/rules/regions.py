"""The branches and loops that export makes of Python's control flow."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from latebind.lowering import ir, scalar
from latebind.lowering.builder import Builder
from latebind.lowering.registry import lowers
from latebind.lowering.rules.control import cond
from latebind.lowering.rules.numbers import assert_scalar
from latebind.lowering.sizes import Size
from latebind.lowering.torch_private import formula
from latebind.lowering.values import Value, dense_strides

if TYPE_CHECKING:
    from latebind.lowering.importer import Subgraph


lowers("latebind::require")(assert_scalar)


@lowers("higher_order::latebind_branch")
def branch(b: Builder, condition: Any, then: Subgraph, otherwise: Subgraph, *operands: Any) -> list[Any]:
    return cond(b, condition, then, otherwise, operands)


@lowers("higher_order::latebind_loop")
def loop(b: Builder, condition: Any, body: Subgraph, count: int, *operands: Any) -> list[Value]:
    """An extent that changes is carried as an integer, ahead of the tensors."""
    initial, fixed = operands[:count], operands[count:]
    changing = _changing_extents(body, b.traced)

    def definitions() -> tuple[list[Any], list[Value]]:
        symbols = [b.symbol() for _ in changing]
        by_place = {
            place: symbol for symbol, places in zip(symbols, changing, strict=True) for place in places
        }
        tensors = []
        for n, x in enumerate(initial):
            shape = tuple(by_place.get((n, dim), extent) for dim, extent in enumerate(x.shape))
            tensors.append(Value(x.dtype, shape, x.device, dense_strides(shape)))
        return symbols, tensors

    def handed_on(tensors: Any) -> list[Any]:
        extents = [tensors[places[0][0]].shape[places[0][1]] for places in changing]
        by_place = {
            place: extent for extent, places in zip(extents, changing, strict=True) for place in places
        }
        copies = [
            b.copy(_resized(b, x, [by_place.get((n, dim), extent) for dim, extent in enumerate(first.shape)]))
            for n, (x, first) in enumerate(zip(tensors, initial, strict=True))
        ]
        return [*map(scalar.lift, extents), *copies]

    first_test = b.copy(b.full((), torch.bool, condition))[()]
    start, (symbols, params) = handed_on(initial), definitions()
    with b.region([*symbols, *params]) as block:
        *following, again = body([*params, *fixed])
        test = b.copy(again)[()]
        b.add(ir.Yield([], [*handed_on(following), test]))
    symbols, results = definitions()
    b.add(ir.Loop([*symbols, *results], first_test, start, block))
    return results


def _changing_extents(body: Subgraph, results: Any) -> list[list[tuple[int, int]]]:
    """Groups of (tensor, dimension) that change together. Tracing named them apart inside and after."""
    groups: dict[Any, list[tuple[int, int]]] = {}
    params = body.module.graph.find_nodes(op="placeholder")
    for n, (param, result) in enumerate(zip(params, results, strict=False)):
        for dim, pair in enumerate(zip(param.meta["val"].shape, result.shape, strict=True)):
            inside, after = map(formula, pair)
            if inside != after:
                groups.setdefault((inside, after), []).append((n, dim))
    return list(groups.values())


def _resized(b: Builder, x: Value, shape: list[Size]) -> Value:
    for actual, expected in zip(x.shape, shape, strict=True):
        b.check_equal(actual, expected, "a tensor that a loop carries has size {}, but needs to have {}")
    b.device = x.device
    return b.map(shape, x.dtype, lambda i: x[i])
