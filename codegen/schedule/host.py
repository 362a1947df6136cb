"""The walk of a planned program, which gives every target its host program."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from latebind.codegen.loops import host
from latebind.codegen.loops.statements import Block, If
from latebind.codegen.loops.terms import Extent, Local, Term
from latebind.lowering.errors import Location
from latebind.lowering.tensor_ir import ir, sizes
from latebind.lowering.tensor_ir.expr import Expr, indices_of
from latebind.lowering.tensor_ir.printer import tensor_names
from latebind.lowering.tensor_ir.sizes import Size, Symbol
from latebind.lowering.tensor_ir.values import Storage, Value, dense_order, dense_strides, storage_of


def layout_of(value: Value) -> list[Size]:
    return [*value.shape, *(value.strides or ()), value.offset]


def _needs(operands: Iterable[ir.Operand]) -> list[Expr | Size]:
    """What the host must know to hand these to PyTorch."""
    return [part for item in operands for part in (layout_of(item) if isinstance(item, Value) else [item])]


class HostScheduler(abc.ABC):
    def __init__(self, program: ir.Program) -> None:
        self.program, self.ops = program, list(ir.all_ops(program.body))
        self.names = tensor_names(program)
        self.reads = {op: ir.own_tensors_read(op) for op in self.ops}
        self.body: Block = []
        self.location: Location | None = None
        self.fallbacks: list[ir.Fallback] = []

    # What each target decides

    @abc.abstractmethod
    def number(self, expr: Expr) -> Term: ...

    @abc.abstractmethod
    def is_whole(self, value: Value) -> bool:
        """Whether the host holds the memory of `value` as exactly that tensor."""

    @abc.abstractmethod
    def allocate(self, storage: Storage) -> None: ...

    @abc.abstractmethod
    def kernel(self, op: ir.Op, work: ir.Kernel) -> None:
        """Runs `work`, which is `op` itself or the copy that a store makes."""

    @abc.abstractmethod
    def filter(self, op: ir.Filter) -> None: ...

    def release(self, storage: Storage) -> None:
        self.body.append(host.Release(storage))

    def define_or_check(self, op: ir.Define | ir.Check) -> None:
        if isinstance(op, ir.Define):
            statement: host.Define | host.Check = host.Define(op.results[0], self.number(op.value))
        else:
            shown = [self.number(number) for number in op.shown]
            statement = host.Check(self.number(op.condition), op.failure, shown)
        self.body.append(statement)

    def call_of(self, op: ir.Call) -> host.CallRoutine:
        return host.CallRoutine(op, {expr: self.number(expr) for expr in dict.fromkeys(op.expressions)})

    def point_at(self, values: Iterable[Value]) -> None:  # noqa: B027
        """Finds tensors in memory that was allocated for others, if the target's kernels take pointers."""

    # A host that runs ahead of its device overrides these.

    def learn(self, needed: Iterable[Expr | Size], reason: str) -> None:  # noqa: B027
        """Makes these known to the host."""

    def flush(self) -> None:  # noqa: B027
        """Launches the work that has been put off."""

    def settle(self) -> None:  # noqa: B027
        """Comes before what must not run after a failure."""

    @contextlib.contextmanager
    def nested(self, repeats: ir.Block | None = None) -> Iterator[Block]:
        """Collects the statements of a block that may not run, or of a loop's body."""
        outer, self.body = self.body, []
        yield self.body
        self.body = outer

    # The walk

    def schedule(self) -> host.Module:
        body = self.program.body
        read = {value for values in self.reads.values() for value in values}
        tensors = [param for param in body.params if isinstance(param, Value)]
        needed = {value: storage_of(value) for value in tensors if value in read}
        dynamic = {value for value in tensors if ir.layout_symbols([value])}
        self.body.append(host.Inputs(body.params, ir.input_symbols(self.program), needed, dynamic))
        self.block(body)
        outputs = body.ops[-1].operands
        self.learn(_needs(outputs), "an output's shape or value needs it")
        self.settle()
        self.body.append(host.Outputs([self.operand(output) for output in outputs]))
        return host.Module(self.body, self.names, self.fallbacks)

    def block(self, block: ir.Block) -> None:
        for op in block.ops[:-1]:
            self.op(op)

    def locate(self, op: ir.Op) -> None:
        if op.location is not None and op.location != self.location:
            self.location = op.location
            self.body.append(host.SourceLine(op.location))

    def op(self, op: ir.Op) -> None:
        self.locate(op)
        if isinstance(op, ir.Map | ir.Scan | ir.Scatter | ir.Empty | ir.View | ir.Call):
            self.point_at(result for result in op.results if storage_of(result).first is not result)
        match op:
            case ir.Define() | ir.Check():
                self.define_or_check(op)
            case ir.Allocate(storage=storage):
                self.allocate(storage)
            case ir.Free(storage=storage):
                self.release(storage)
            case ir.Extend(base=base):
                shapes: list[list[Term]] = [[*map(Extent, value.shape)] for value in (base, op.result)]
                self.body.append(host.Extend(storage_of(op.result), storage_of(base), *shapes))
            case ir.Filter():
                self.filter(op)
            case ir.Kernel():
                self.kernel(op, op)
            case ir.Store(target=target, source=source) if source.storage is not target.storage:
                self.kernel(op, ir.Map([target], [source[indices_of(source.shape)]]))
            case ir.Call():
                self.call(op)
            case ir.Fallback():
                self.fallback(op)
            case ir.If():
                self.conditional(op)
            case ir.Loop():
                self.loop(op)

    def window(self, value: Value, is_whole: bool = False) -> host.Window:
        """As in PyTorch, an empty dimension strides like one of size 1."""
        strides = value.strides or ()
        order = dense_order(value.shape, strides)
        if order is not None and dense_strides(value.shape, order) == strides:
            strides = dense_strides([sizes.maximum(extent, 1) for extent in value.shape], order)
        return host.Window(value, storage_of(value), strides, is_whole)

    def operand(self, item: ir.Operand) -> host.Operand:
        return self.number(item) if isinstance(item, Expr) else self.window(item, self.is_whole(item))

    def call(self, op: ir.Call) -> None:
        self.learn(_needs([*op.results, *op.operands]), f"the library's {op.routine} needs its sizes")
        self.flush()
        self.body.append(self.call_of(op))

    def fallback(self, op: ir.Fallback) -> None:
        expected = ir.layout_symbols(op.tensors) - set(op.results)
        self.learn([*_needs(op.operands), *expected], "an ATen operator needs its sizes")
        self.settle()
        operands = [self.operand(item) for item in op.operands]
        results = {result: storage_of(result) for result in op.tensors}
        self.body.append(host.CallAten(op, len(self.fallbacks), operands, results, ir.fallback_symbols(op)))
        self.fallbacks.append(op)

    def hand_on(self, receivers: Sequence[Any], items: Sequence[Any], reason: str) -> None:
        self.learn([item for item in items if isinstance(item, Expr)], reason)
        self.flush()
        statement = host.HandOn([], [])
        for receiver, item in zip(receivers, items, strict=True):
            if isinstance(item, Value):
                statement.tensors.append((storage_of(receiver), storage_of(item)))
            elif isinstance(receiver, Local):
                statement.flag = receiver, self.number(item)
            else:
                statement.numbers.append(
                    (receiver, self.number(item) if isinstance(item, Expr) else Extent(item))
                )
        if items:
            self.body.append(statement)

    def conditional(self, op: ir.If) -> None:
        self.learn([op.condition], "a branch needs its condition")
        self.body.append(host.Declare([result for result in op.results if isinstance(result, Symbol)]))
        condition, sides = self.number(op.condition), []
        for block in op.blocks:
            with self.nested() as side:
                self.block(block)
                self.hand_on(op.results, block.yielded, "a branch's result needs its size")
            sides.append(side)
        self.body.append(If(condition, *sides))
        self.point_at(op.tensors)

    def loop(self, op: ir.Loop) -> None:
        again, params = Local("again", torch.bool), op.body.params
        self.body.append(host.Declare([n for n in (*params, *op.results) if isinstance(n, Symbol)], again))
        self.hand_on([*params, again], [*op.initial, op.condition], "a loop needs its condition")
        with self.nested(repeats=op.body) as body:
            self.point_at(param for param in params if isinstance(param, Value))
            self.block(op.body)
            self.hand_on([*params, again], op.body.yielded, "a loop needs its condition")
        self.body.append(host.While(again, body))
        self.hand_on(op.results, params, "")
        self.point_at(op.tensors)
