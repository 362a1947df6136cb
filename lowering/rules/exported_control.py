"""The branches and loops that export makes of Python's control flow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from torch import fx

from latebind.lowering.frontend.builder import Builder
from latebind.lowering.frontend.registry import lowers
from latebind.lowering.rules.control import Subgraph, cond, stored_condition
from latebind.lowering.rules.numbers import assert_scalar
from latebind.lowering.tensor_ir import ir, scalar
from latebind.lowering.tensor_ir.expr import Expr
from latebind.lowering.tensor_ir.sizes import Size
from latebind.lowering.tensor_ir.values import Value, dense_strides
from latebind.lowering.torch_private import formula


class LoopBody(Protocol):
    """A subgraph, with the traced module that it lowers."""

    @property
    def module(self) -> fx.GraphModule: ...

    def __call__(self, arguments: Sequence[Any]) -> list[Any]: ...


lowers("latebind::require")(assert_scalar)


@lowers("higher_order::latebind_branch")
def branch(b: Builder, condition: Any, then: Subgraph, otherwise: Subgraph, *operands: Any) -> list[Any]:
    return cond(b, condition, then, otherwise, operands)


@lowers("higher_order::latebind_loop")
def loop(b: Builder, condition: Any, body: LoopBody, count: int, *operands: Any) -> list[Value]:
    """An extent that changes is carried as an integer, ahead of the tensors."""
    initial, fixed = operands[:count], operands[count:]
    changing = _changing_extents(body, b.traced)

    def shapes_with(extents: Sequence[Size]) -> list[list[Size]]:
        """The carried tensors' shapes, given the extent of each group that changes."""
        shapes = [list(x.shape) for x in initial]
        for extent, places in zip(extents, changing, strict=True):
            for tensor, dim in places:
                shapes[tensor][dim] = extent
        return shapes

    def handed_on(tensors: Sequence[Value]) -> list[ir.Operand]:
        extents = [tensors[tensor].shape[dim] for (tensor, dim), *_ in changing]
        pairs = zip(tensors, shapes_with(extents), strict=True)
        return [*map(scalar.lift, extents), *(b.copy(_resized(b, x, shape)) for x, shape in pairs)]

    first_test, start = stored_condition(b, condition), handed_on(initial)
    symbols = [b.symbol() for _ in changing]
    params = [
        Value(x.dtype, tuple(shape), x.device, dense_strides(shape))
        for x, shape in zip(initial, shapes_with(symbols), strict=True)
    ]

    def iteration() -> tuple[list[ir.Operand], Expr]:
        *following, again = body([*params, *fixed])
        test = b.copy(again)[()]
        return handed_on(following), test

    return b.loop(first_test, start, [*symbols, *params], iteration)[len(symbols) :]


def _changing_extents(body: LoopBody, results: Any) -> list[list[tuple[int, int]]]:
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
