"""Decides how each buffer of the state is put back when a call fails.

By default the host copies a buffer before each call. That is spared for a buffer that is written only once
nothing can fail any more, and for a large one that scatters update in place, such as a key-value cache:
the program then saves only the elements that they are about to overwrite.
"""

from __future__ import annotations

import torch

from latebind._export.flatten import FlatProgram, State
from latebind.lowering.tensor_ir import ir, positions, scalar, sizes
from latebind.lowering.tensor_ir.expr import Expr, Var, indices_of
from latebind.lowering.tensor_ir.values import Storage, Value, dense_strides

# Up to this size, copying a buffer costs less than finding out which part to copy.
_SMALL_BYTES = 16 << 10


def protect_state(flat: FlatProgram, program: ir.Program, host_may_fail: bool) -> set[int]:
    """Adds saves to a planned CPU program, and returns the arguments that the host need not copy.

    `host_may_fail` says that a call can still fail after the program has ended.
    """
    body, spared = program.body, set()
    borrowed = {param.storage for param in body.params if isinstance(param, Value)}
    # The host allocates a copy of each output that lies in an argument.
    host_may_fail |= any(isinstance(each, Value) and each.storage in borrowed for each in body.yielded)
    # And it copies the next value of each resized tensor.
    host_may_fail |= any(isinstance(each, State) and each.output is not None for each in flat.inputs)
    for argument, each in enumerate(flat.inputs):
        if not isinstance(each, State):
            continue
        state = body.params[argument]
        writes = [op for op in _before_commit(body, host_may_fail) if _writes(op, state.storage)]
        scatters = [op for op in writes if isinstance(op, ir.Scatter) and op in body.ops]
        if writes and (writes != scatters or each.tensor.nbytes <= _SMALL_BYTES):
            continue
        for scatter in scatters:
            _save_first(body, scatter)
        spared.add(argument)
    return spared


def _before_commit(body: ir.Block, host_may_fail: bool) -> list[ir.Op]:
    """The operations after which the call may still fail."""
    ops = list(ir.all_ops(body))
    while not host_may_fail and ops and isinstance(ops[-1], ir.Store | ir.View | ir.Free | ir.Yield):
        ops.pop()
    return ops


def _writes(op: ir.Op, storage: Storage) -> bool:
    if isinstance(op, ir.Store):
        return op.target.storage is storage and op.source.storage is not storage
    if isinstance(op, ir.Loop) and any(getattr(each, "storage", None) is storage for each in op.initial):
        return True
    return not isinstance(op, ir.View) and any(result.storage is storage for result in op.tensors)


def _save_first(body: ir.Block, scatter: ir.Scatter) -> None:
    base = scatter.base
    position = positions.affine(zip(scatter.indices, base.strides or (), strict=True))
    outer, length = list(scatter.domain), 1
    while outer and (extent := _run_along(outer[-1], position, scatter.where, length)):
        position = scalar.substitute(position, {outer.pop(): scalar.lift(0)})
        length *= extent
    shape = tuple(var.extent for var in outer)
    starts = Value(torch.int64, shape, base.device, dense_strides(shape))
    starts.storage = Storage(starts)
    renumbered = dict(zip(outer, indices_of(shape), strict=True))
    start = scalar.substitute(scalar.guard(scatter.where, position, -1), renumbered)
    arguments = {"state": base, "starts": starts, "length": length}
    at = body.ops.index(scatter)
    body.ops[at:at] = [
        ir.Allocate([], starts.storage, location=scatter.location),
        ir.Map([starts], [start], location=scatter.location),
        ir.Call([], "save_for_undo", arguments, location=scatter.location),
        ir.Free([], starts.storage),
    ]


def _run_along(var: Var, position: Expr, where: Expr, step: int) -> int | None:
    """The extent of a loop that only continues a run of `step` consecutive elements."""
    is_run = var not in where.free and positions.stride_along(position, var) == step
    return sizes.static(var.extent) if is_run else None
