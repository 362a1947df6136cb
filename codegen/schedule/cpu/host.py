"""The CPU's host program. It knows every size as soon as that is computed, and passes pointers to kernels."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from latebind.codegen.loops import host
from latebind.codegen.loops.terms import Buffer, Extent, Term
from latebind.codegen.schedule.cpu.expressions import ExpressionScheduler, Vector
from latebind.codegen.schedule.cpu.kernels import loops_over_rows, schedule_kernel
from latebind.codegen.schedule.cpu.shaping import cpu_nest
from latebind.codegen.schedule.host import HostScheduler
from latebind.codegen.schedule.scope import Scope
from latebind.lowering.analysis.accesses import with_addresses
from latebind.lowering.errors import CompileError
from latebind.lowering.tensor_ir import ir, scalar
from latebind.lowering.tensor_ir.expr import Expr
from latebind.lowering.tensor_ir.sizes import Size
from latebind.lowering.tensor_ir.values import Storage, Value, storage_of

# With more readers than this, listing a filter's rows once beats each reader listing them.
_MOST_LISTINGS = 3
_MOST_DIMENSIONS = 16  # LB_MAX_RANK


def schedule(program: ir.Program) -> host.Module:
    return _CpuHost(program).schedule()


def _form(value: Value) -> tuple[object, ...]:
    return value.dtype, value.shape, value.strides


class _CpuHost(HostScheduler):
    def __init__(self, program: ir.Program) -> None:
        super().__init__(program)
        self.expressions = ExpressionScheduler(self)
        self.nests = {op: cpu_nest(op) for op in self.ops if isinstance(op, ir.Kernel)}
        self.unlisted = self._unlisted_filters()
        # Memory whose tensor, as the host knows it, may have another shape than the value that names it.
        self.reshaped = {
            storage_of(value)
            for op in self.ops
            for block in op.blocks
            for value in (*op.results, *block.params)
            if isinstance(value, Value)
        }
        self.reshaped |= {storage_of(op.result) for op in self.ops if isinstance(op, ir.Extend)}

    def _unlisted_filters(self) -> dict[ir.Op, Value]:
        """The kernels that get a filter's rows a run at a time. If one of its readers does, all do."""
        found: dict[ir.Op, Value] = {}
        readers: dict[Value, list[ir.Op]] = {op.result: [] for op in self.ops if isinstance(op, ir.Filter)}
        for op, values in self.reads.items():
            for value in values:
                readers.get(value, []).append(op)
        for rows, ops in readers.items():
            if len(ops) <= _MOST_LISTINGS and all(
                isinstance(op, ir.Kernel) and loops_over_rows(self.nests[op], rows) for op in ops
            ):
                found.update(dict.fromkeys(ops, rows))
        return found

    # Numbers

    def buffer(self, value: Value) -> Buffer:
        return Buffer(self.names[value], value.dtype, is_numbered=False)

    def size(self, size: Size) -> Term:
        return Extent(size)

    def number(self, expr: Expr) -> Term:
        # In a new scope, since memory may have changed since the last statement.
        return self.expressions.value(with_addresses(expr), Scope(Vector(), body=self.body))

    def operand(self, item: ir.Operand) -> host.Operand:
        if isinstance(item, Expr) and item.dtype != torch.bool:
            item = scalar.cast(item, torch.float64 if item.dtype.is_floating_point else torch.int64)
        return super().operand(item)

    # Memory

    def window(self, value: Value, is_whole: bool = False) -> host.Window:
        if value.rank > _MOST_DIMENSIONS:
            raise CompileError(
                f"latebind takes tensors of up to {_MOST_DIMENSIONS} dimensions, not {value.rank}."
            )
        return super().window(value, is_whole)

    def is_whole(self, value: Value) -> bool:
        storage = storage_of(value)
        return value.offset == 0 and _form(value) == _form(storage.first) and storage not in self.reshaped

    def allocate(self, storage: Storage) -> None:
        if storage.escapes:
            self.body.append(host.NewTensor(self.window(storage.first)))
        else:
            self.body.append(host.NewScratch(storage, [Extent(extent) for extent in storage.first.shape]))

    def point_at(self, values: Iterable[Value]) -> None:
        self.body += [host.PointInto(value, storage_of(value)) for value in values]

    # Kernels

    def kernel(self, op: ir.Op, work: ir.Kernel) -> None:
        nest = self.nests.get(work) or cpu_nest(work)
        if nest.is_empty and not isinstance(op, ir.Filter):
            return
        kernel, arguments = schedule_kernel(type(op).__name__.lower(), nest, self.unlisted.get(op))
        self.body.append(host.Launch(kernel, arguments, op, op.location))

    def filter(self, op: ir.Filter) -> None:
        """Bits that are never listed stay in the memory that was planned for the list."""
        rows, is_listed = op.result, op.result not in self.unlisted.values()
        bits = Storage(rows) if is_listed else storage_of(rows)
        self.body.append(host.NewSelection(rows, bits, Extent(op.var.extent)))
        self.kernel(op, op)
        self.body.append(host.CountKept(op.count, rows))
        if is_listed:
            self.allocate(storage_of(rows))
            self.body.append(host.ListKept(rows, bits))
