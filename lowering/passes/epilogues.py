"""Folds a map into the matmul or convolution before it, which then applies it to each block in cache.

The map must be `activation(x * scale + shift + residual)` or a part of that, where `x` is the routine's
result, and `scale` and `shift` vary only with the column or channel. A batch norm with given statistics is.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from latebind.lowering.analysis import activations
from latebind.lowering.passes.layouts import view_of
from latebind.lowering.tensor_ir import ir, scalar, sizes
from latebind.lowering.tensor_ir.expr import (
    Apply,
    Expr,
    Index,
    Load,
    Reduce,
    Require,
    Var,
    indices_of,
    is_plain_load,
    loads,
    walk,
)
from latebind.lowering.tensor_ir.values import Value, dense_order, same_strides

# The dimension of each routine's result that is contiguous, and that `scale` and `shift` run along.
_COLUMNS = {"matmul": 2, "bfloat16_matmul": 2, "convolution": 1}


def fold_epilogues(program: ir.Program) -> None:
    """Runs once layouts are chosen. The maps that it leaves in place of the folded ones become views."""
    readers = Counter(value for op in ir.all_ops(program.body) for value in ir.own_tensors_read(op))
    for block in ir.all_blocks(program.body):
        calls = {op.result: op for op in block.ops if _can_fold_into(op) and readers[op.result] == 1}
        folder = _Folder(calls)
        for op in block.ops:
            folder.add(op)
        block.ops = list(folder.ops)


def _can_fold_into(op: ir.Op) -> bool:
    return isinstance(op, ir.Call) and op.routine in _COLUMNS and op.result.dtype == torch.float32


@dataclass
class _Match:
    """A map's body, as steps after the load of a routine's result."""

    load: Load
    steps: dict[str, Any] = field(default_factory=dict)


class _Folder:
    def __init__(self, calls: dict[Value, Any]) -> None:
        self.calls = calls  # those that have one reader and no epilogue yet
        self.ops: dict[ir.Op, None] = {}

    def add(self, op: ir.Op) -> None:
        is_simple = isinstance(op, ir.Map) and len(op.results) == 1 and op.result.dtype == torch.float32
        if is_simple and (match := self.match(op.result, op.expressions[0])) is not None:
            call = self.calls.pop(match.load.value)
            operands = (step for step in match.steps.values() if isinstance(step, Expr))
            reads = Counter(value for step in operands for value in {load.value for load in loads([step])})
            self.calls = {value: other for value, other in self.calls.items() if reads[value] < 2}
            call.arguments["epilogue"] = {
                name: self.operand(name, step, call, op) if isinstance(step, Expr) else step
                for name, step in reversed(match.steps.items())
            }
            del self.ops[call]  # It moves down, after what its epilogue reads.
            self.ops[call] = None
            op.replace_operands(lambda _: match.load)
        self.ops[op] = None

    def operand(self, name: str, element: Expr, call: ir.Call, folded: ir.Op) -> Value:
        """Computes a part of the folded map's body as a tensor for the routine."""
        like, result = folded.result, call.result
        if name == "residual":
            laid_out = Value(like.dtype, like.shape, like.device, like.strides)
            self.add(ir.Map([laid_out], [element], location=folded.location))
            view = Value(like.dtype, result.shape, like.device, result.strides)
            self.add(ir.View([view], laid_out, sizes.ZERO, location=folded.location))
            return view
        vector = Value(like.dtype, (result.shape[_COLUMNS[call.routine]],), like.device, (sizes.ONE,))
        body = scalar.substitute(element, dict.fromkeys(element.free, indices_of(vector.shape)[0]))
        self.add(ir.Map([vector], [body], location=folded.location))
        return vector

    def match(self, result: Value, body: Expr) -> _Match | None:
        candidates = [x for x in loads([body]) if x.value in self.calls and _is_in_place(x, result)]
        matches = (self.steps_from(load, result, body) for load in reversed(candidates))
        return next((match for match in matches if match is not None and match.steps), None)

    def steps_from(self, load: Load, result: Value, body: Expr) -> _Match | None:
        """Peels the steps off the body, last first."""
        match, dim = _Match(load), _COLUMNS[self.calls[load.value].routine]
        column = load.indices[dim]
        columns = {column} if isinstance(column, Var) and column.extent == load.value.shape[dim] else set()

        def is_by_column(element: Expr) -> bool:
            is_plain = not any(isinstance(part, Index | Require | Reduce) for part in walk([element]))
            return element.free <= columns and is_plain

        def is_residual(element: Expr) -> bool:
            return _is_in_place(element, result) or self.match(result, element) is not None

        body = _without_activation(body, match.steps)
        peeled = (
            ("residual", "add", is_residual),
            ("shift", "add", is_by_column),
            ("scale", "mul", is_by_column),
        )
        for name, function, accepts in peeled:
            for inner, other in _sides(body, function):
                if not _reads(other, load.value) and accepts(other):
                    body, match.steps[name] = inner, other
                    break
        return match if body is load else None


def _is_in_place(element: Expr, result: Value) -> bool:
    """Whether `element` loads the whole of a dense tensor, in the order in which `result` lies in memory."""
    if not is_plain_load(element) or element.value.numel != result.numel:
        return False
    if any(dense_order(x.shape, x.strides or ()) is None for x in (element.value, result)):
        return False
    view = view_of(result, element)
    return view is not None and view[1] == 0 and same_strides(result.shape, view[0], result.strides or ())


def _reads(element: Expr, value: Value) -> bool:
    return any(load.value is value for load in loads([element]))


def _sides(expr: Expr, function: str) -> Iterator[tuple[Expr, Expr]]:
    """Both ways round, the arguments of a function that commutes, if `expr` applies it."""
    if isinstance(expr, Apply) and expr.function == function:
        yield from ((expr.arguments[0], expr.arguments[1]), (expr.arguments[1], expr.arguments[0]))


def _without_activation(body: Expr, steps: dict[str, Any]) -> Expr:
    """What the body's activation is applied to. The activation goes into `steps`."""
    if (found := activations.gated(body)) is not None:
        steps["activation"], argument = found
        return argument
    clamp = activations.clamped(body)
    if clamp.operand is not body:
        steps.update(limits=(clamp.low, clamp.high), activation="clamp")
    return clamp.operand
