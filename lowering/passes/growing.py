"""Appends in place to a tensor that a loop carries, such as a list of results or a key-value cache.

`cat([old, new])` copies `old` at every step. As an `Extend` and a scatter of `new`, it takes amortised
constant time. The dimension that grows becomes the outermost in memory, so what is there stays where it is.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from latebind.lowering.tensor_ir import ir, scalar
from latebind.lowering.tensor_ir.expr import TRUE, Expr, Guard, Load, indices_of, loads, vars_of
from latebind.lowering.tensor_ir.sizes import Size, size
from latebind.lowering.tensor_ir.values import Value, dense_strides, same_strides


def grow_in_place(program: ir.Program) -> None:
    """Runs before fusion, while each concatenation is still one map."""
    for block in list(ir.all_blocks(program.body)):
        for loop in [op for op in block.ops if isinstance(op, ir.Loop)]:
            for position, (param, following) in enumerate(
                zip(loop.body.params, loop.body.yielded, strict=False)
            ):
                if not isinstance(param, Value):
                    continue
                dims = [dim for dim in range(param.rank) if param.shape[dim] != following.shape[dim]]
                if len(dims) == 1:
                    _Buffer(loop, position, dims[0]).grow(block)


def _replaced(items: Sequence[Any], dim: int, item: Any) -> tuple[Any, ...]:
    return (*items[:dim], item, *items[dim + 1 :])


def _copy(result: Value, source: Value, like: ir.Op) -> ir.Map:
    return ir.Map([result], [source[indices_of(source.shape)]], location=like.location)


class _Buffer:
    """One tensor that a loop carries, whose size changes in dimension `dim`."""

    def __init__(self, loop: ir.Loop, position: int, dim: int) -> None:
        self.loop, self.position, self.dim = loop, position, dim
        self.param: Value = loop.body.params[position]
        self.order = [dim, *(other for other in range(self.param.rank) if other != dim)]

    def grow(self, outer: ir.Block) -> None:
        body = self.loop.body
        steps, first = self._steps(body, body.yielded[self.position])
        # A library routine has been promised the layout that the tensor has now.
        if first is not self.param or any(self.param in op.operands for op in ir.all_ops(body)):
            return
        for op, value, prefix in steps:
            if isinstance(op, ir.If):
                op = self._append_after(body, op, value, prefix)
            if value.shape != prefix.shape:
                self._append_in_place(op, prefix)
        self._lay_out(outer)

    # Recognising appends

    def _steps(self, block: ir.Block, value: Value) -> tuple[list[tuple[ir.Op, Value, Value]], Value]:
        """The block's operations that make `value`, each with its result and what that starts with.

        Also gives the tensor that all of them start with.
        """
        steps = []
        for op in reversed(block.ops):
            if value in op.tensors and (prefix := self._prefix(op, value)) is not None:
                steps.append((op, value, prefix))
                value = prefix
        return steps, value

    def _prefix(self, op: ir.Op, value: Value) -> Value | None:
        if isinstance(op, ir.If):
            position = op.results.index(value)
            first, second = (self._steps(side, side.yielded[position])[1] for side in op.blocks)
            return first if first is second and self._may_start(value, first) else None
        if not isinstance(op, ir.Map) or len(op.results) > 1:
            return None
        body, indices = op.bodies[0], indices_of(value.shape)
        load = body.then if isinstance(body, Guard) else body
        if not (isinstance(load, Load) and load.indices == indices and self._may_start(value, load.value)):
            return None
        if not isinstance(body, Guard):
            return load.value if load.value.shape == value.shape else None
        return load.value if body.condition is (indices[self.dim] < load.value.shape[self.dim]) else None

    def _may_start(self, value: Value, prefix: Value) -> bool:
        alike = _replaced(value.shape, self.dim, None) == _replaced(prefix.shape, self.dim, None)
        return alike and prefix.rank == value.rank and prefix.dtype == value.dtype

    # Rewriting them

    def _tail_shape(self, value: Value, prefix: Value) -> tuple[Size, ...]:
        return _replaced(value.shape, self.dim, size(value.shape[self.dim] - prefix.shape[self.dim]))

    def _shifted(self, shape: Sequence[Size], by: Size) -> tuple[Expr, ...]:
        indices = indices_of(shape)
        return _replaced(indices, self.dim, indices[self.dim] + by)

    def _append_after(self, block: ir.Block, branch: ir.If, value: Value, prefix: Value) -> ir.Map:
        """Has each side of a branch yield only what it appends. Returns the map that then makes `value`."""
        position, start = branch.results.index(value), prefix.shape[self.dim]
        for side in branch.blocks:
            whole = side.yielded[position]
            for op, result, inner in self._steps(side, whole)[0]:
                if isinstance(op, ir.If):
                    self._append_after(side, op, result, inner)
            shape = self._tail_shape(whole, prefix)
            whole.strides = None  # It is no longer handed on, so it may be fused.
            side.yielded[position] = part = Value(value.dtype, shape, value.device, dense_strides(shape))
            side.ops.insert(
                -1, ir.Map([part], [whole[self._shifted(shape, start)]], location=branch.location)
            )
        shape, indices = self._tail_shape(value, prefix), indices_of(value.shape)
        branch.results[position] = tail = Value(value.dtype, shape, value.device, dense_strides(shape))
        body = scalar.guard(
            indices[self.dim] < start, prefix[indices], tail[self._shifted(value.shape, -start)]
        )
        joined = ir.Map([value], [body], location=branch.location)
        block.ops.insert(block.ops.index(branch) + 1, joined)
        self._release_layout(value)
        return joined

    def _append_in_place(self, op: Any, prefix: Value) -> None:
        value, body = op.result, self.loop.body
        base, extended = (Value(x.dtype, x.shape, x.device, self._strides(x)) for x in (prefix, value))
        shape = self._tail_shape(value, prefix)
        indices = self._shifted(shape, prefix.shape[self.dim])
        update = scalar.element(op.bodies[0].otherwise, value.shape, indices)
        result = Value(value.dtype, value.shape, value.device, extended.strides)
        at = body.ops.index(op)
        body.ops[at : at + 1] = [
            _copy(base, prefix, op),
            ir.Extend([extended], base, location=op.location),
            ir.Scatter(
                [result], extended, vars_of(shape), indices, update, TRUE, None, True, location=op.location
            ),
            _copy(value, result, op),
        ]

    def _release_layout(self, value: Value) -> None:
        """A branch's result is contiguous, which only a library routine that reads it has relied on."""
        if not any(value in op.operands for op in ir.all_ops(self.loop.body)):
            value.strides = None

    def _strides(self, value: Value) -> tuple[Size, ...]:
        return dense_strides(value.shape, self.order)

    def _lay_out(self, outer: ir.Block) -> None:
        loop, position = self.loop, self.position
        result = loop.results[position]
        if same_strides(result.shape, result.strides, self._strides(result)):
            return
        loop.results[position] = last = Value(result.dtype, result.shape, result.device)
        outer.ops.insert(outer.ops.index(loop) + 1, _copy(result, last, loop))
        handed: list[Any] = [loop.initial[position], self.param, loop.body.yielded[position], last]
        for value in handed:
            value.strides = self._strides(value)


def read_grown_buffers(program: ir.Program) -> None:
    """After fusion, a kernel may read the old tensor once it has been extended. That would cost a copy."""
    for block in ir.all_blocks(program.body):
        for extend in [op for op in block.ops if isinstance(op, ir.Extend)]:
            copy = next(op for op in block.ops if extend.base in op.tensors)
            scatter = next(op for op in block.ops if isinstance(op, ir.Scatter) and op.base is extend.result)
            load: Any = copy.bodies[0] if isinstance(copy, ir.Map) else None
            is_whole = isinstance(load, Load) and load.value.shape == extend.base.shape
            if is_whole and load.indices == indices_of(extend.base.shape):
                _stop_reading(block, load.value, [copy, extend], scatter)


def _stop_reading(block: ir.Block, old: Value, extension: list[ir.Op], scatter: ir.Scatter) -> None:
    if any(load.value is old for load in loads(scatter.expressions)):
        shape = tuple(var.extent for var in scatter.domain)
        update = Value(old.dtype, shape, old.device)
        extension.insert(0, ir.Map([update], [scatter.update], location=scatter.location))
        scatter.update = update[indices_of(shape)]
    block.ops = [op for op in block.ops if op not in extension]
    at = block.ops.index(scatter)
    later = ir.Block([], block.ops[at + 1 :])
    block.ops[at:at] = extension

    def from_new(expr: Expr) -> Expr:
        return Load(scatter.result, expr.indices) if isinstance(expr, Load) and expr.value is old else expr

    for op in ir.all_ops(later):
        op.replace_operands(scalar.rewriter(from_new))
