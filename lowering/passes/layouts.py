"""Chooses the strides of every tensor whose strides nobody dictates."""

from __future__ import annotations

from latebind.lowering.analysis import placement
from latebind.lowering.tensor_ir import ir, positions, sizes
from latebind.lowering.tensor_ir.expr import (
    Expr,
    Load,
    Reduce,
    Var,
    indices_of,
    is_plain_load,
    loads,
    vars_of,
    walk,
)
from latebind.lowering.tensor_ir.sizes import Size
from latebind.lowering.tensor_ir.values import Value, dense_order, dense_strides


def choose_layouts(program: ir.Program) -> None:
    ops = list(ir.all_ops(program.body))
    for op in reversed(ops):
        _pass_demand_to_source(op)
    whole_readers = [op for op in ops if isinstance(op, ir.Call)]
    any_strides = {operand for op in whole_readers for operand in op.operands if isinstance(operand, Value)}
    for op in ops:
        if isinstance(op, ir.Scatter):
            op.result.strides = op.base.strides
        for position, result in enumerate(op.tensors):
            if result.strides is None and isinstance(op, ir.Map):
                body = op.bodies[position]
                as_view = view_of(result, body) if result in any_strides else None
                result.strides = (
                    as_view[0] if as_view else dense_strides(result.shape, _order_read(result, body))
                )
            elif result.strides is None:
                result.strides = dense_strides(result.shape)


def view_of(result: Value, body: Expr) -> tuple[tuple[Size, ...], Size] | None:
    """The strides and start at which `result` already lies in the memory that its body loads from."""
    if not is_plain_load(body):
        return None
    if (body.value.dtype, body.value.device) != (result.dtype, result.device):
        return None
    position = placement.address(body)
    terms, start = positions.split(position)
    if not all(isinstance(atom, Var) and sizes.is_nonnegative(stride) for atom, stride in terms.items()):
        return None
    indices, dense = indices_of(result.shape), dense_strides(result.shape)
    strides = [
        terms.get(i, sizes.ZERO) if isinstance(i, Var) else d for i, d in zip(indices, dense, strict=True)
    ]
    return tuple(strides), start


def _pass_demand_to_source(op: ir.Op) -> None:
    """Lays a tensor out as a copy of it is wanted, so that the copy can be dropped."""
    if isinstance(op, ir.Scatter) and op.result.strides is not None:
        op.base.strides = op.result.strides
    if not isinstance(op, ir.Map) or len(op.results) > 1 or op.result.strides is None:
        return
    load, result = op.bodies[0], op.result
    if not isinstance(load, Load) or load.value.strides is not None or load.value.numel != result.numel:
        return
    wanted = dict(zip(indices_of(result.shape), result.strides or (), strict=True))
    if all(
        index in wanted or extent == 1 for index, extent in zip(load.indices, load.value.shape, strict=True)
    ):
        strides = [wanted[index] if isinstance(index, Var) else sizes.ONE for index in load.indices]
        if (order := dense_order(load.value.shape, strides)) is not None:
            load.value.strides = dense_strides(load.value.shape, order)


def _order_read(result: Value, body: Expr) -> list[int] | None:
    """The order in which the body reads memory, so that channels-last, say, stays channels-last."""
    own, indices = vars_of(result.shape), indices_of(result.shape)
    if len(own) < 2:
        return None
    windows = {e.var for e in walk([body]) if isinstance(e, Reduce)}
    if any(e.free and e.free < set(own) for e in walk([body]) if isinstance(e, Reduce)):
        return None  # Its loops must stay in order, for the reduction to be shared.
    for load in loads([body]):
        if load.free.issuperset(own) and windows.isdisjoint(own):
            reach: dict[Expr, int] = {var: _reach(load, var) for var in own}
            moving = sorted(
                (dim for dim, i in enumerate(indices) if i in reach), key=lambda d: -reach[indices[d]]
            )
            return [*(dim for dim in range(result.rank) if dim not in moving), *moving]
    return None


def _reach(load: Load, var: Var) -> int:
    """Roughly how far the load moves with each step of `var`."""
    step = positions.stride_along(placement.address(load), var)
    if step is not None:
        return abs(sizes.estimate(step))
    pairs = zip(load.indices, load.value.strides or (), strict=True)
    return min(sizes.estimate(stride) for index, stride in pairs if var in index.free)
