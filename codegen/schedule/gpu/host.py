"""The GPU's host program. It allocates for bounds, so that it can run ahead of the sizes."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from latebind.codegen.loops import host, terms
from latebind.codegen.loops.statements import If
from latebind.codegen.loops.terms import Term
from latebind.codegen.schedule.gpu import late_products, sharing, tiling
from latebind.codegen.schedule.gpu.kernels import KernelBody, KernelScheduler, scan_accumulator
from latebind.codegen.schedule.gpu.launches import LaunchScheduler
from latebind.codegen.schedule.host import layout_of
from latebind.codegen.schedule.nests import Nest, nest_of
from latebind.lowering.analysis import likeness
from latebind.lowering.tensor_ir import bounds, ir, sizes
from latebind.lowering.tensor_ir.expr import Failure
from latebind.lowering.tensor_ir.sizes import Size
from latebind.lowering.tensor_ir.values import Storage, Value, storage_of


def schedule(program: ir.Program, device: torch.device) -> host.GpuModule:
    """`device` is where the kernels run: the CPU, if they are interpreted."""
    scheduler = _GpuHost(program, device)
    module = scheduler.schedule()
    return host.GpuModule(
        module.body, module.names, module.fallbacks, scheduler.board_length, scheduler.host_reads
    )


class _Marked(NamedTuple):
    """What the first launch of a filter leaves for the second."""

    marks: Storage
    tallies: Storage
    cut: host.Cut


class _GpuHost(LaunchScheduler):
    def __init__(self, program: ir.Program, device: torch.device) -> None:
        super().__init__(program, device)
        # Memory whose tensor, as the host holds it, is laid out as the value that it was made for.
        self.exact = {storage_of(param) for param in program.body.params if isinstance(param, Value)}
        self.outputs = {storage_of(item) for item in program.body.yielded if isinstance(item, Value)}
        self._read_anyway = late_products.read_in_any_case(program, self.ops)

    # Operations side by side

    def block(self, block: ir.Block) -> None:
        ops, position = block.ops[:-1], 0
        while position < len(ops):
            run = sharing.run_from(ops, position, self._kind_of)
            if len(run) > 1:
                self._side_by_side(run)
            else:
                self.op(run[0])
            position += len(run)

    def _kind_of(self, op: ir.Op) -> Hashable | None:
        if isinstance(op, ir.Call):
            is_ready = self._count_of(op) is not None
        else:
            is_ready = isinstance(op, ir.Kernel) and all(
                bounds.has_linear_bound(size, self.slots)
                for size in (*op.own_sizes, sizes.product(op.own_sizes))
            )
        if not is_ready or any(x.device != self.device for x in (*op.tensors, *self.reads[op])):
            return None
        return likeness.kind_of(op, self.slots.keys())

    def _side_by_side(self, run: Sequence[ir.Op]) -> None:
        members: list[Any] = [op for op in run if not isinstance(op, sharing.BOOKKEEPING)]
        for op in run:
            if isinstance(op, ir.Allocate):
                self.op(op)
        if any(self._kind_of(op) is None for op in members):  # An allocation has read their sizes.
            for op in members:
                self.op(op)
        elif isinstance(members[0], ir.Filter):
            self.locate(members[0])
            with self._sharing():
                marked = [self._mark(op, str(number)) for number, op in enumerate(members)]
            with self._sharing():
                for op, each in zip(members, marked, strict=True):
                    self.body.append(each.cut)
                    self._list(op, each)
        else:
            with self._sharing():
                for op in members:
                    self.op(op)
        for op in run:
            if isinstance(op, ir.Free):
                self.op(op)

    @contextlib.contextmanager
    def _sharing(self) -> Iterator[None]:
        self.flush()
        outer, self.body, self.is_side_by_side = self.body, [], True
        yield
        outer.append(host.SideBySide(self.body))
        self.body, self.is_side_by_side = outer, False

    # Memory

    def is_whole(self, value: Value) -> bool:
        storage = storage_of(value)
        has_same_form = value.dtype == storage.first.dtype and layout_of(value) == layout_of(storage.first)
        return has_same_form and storage in self.exact

    def other_device(self, value: Value) -> torch.device | None:
        return None if value.device == self.device else value.device

    def allocate(self, storage: Storage) -> None:
        first = storage.first
        if not storage.escapes:
            self.body.append(host.NewScratch(storage, [self.room_for(first.numel)], self.other_device(first)))
            return
        self.learn(
            first.shape, f"{'an output' if storage in self.outputs else 'PyTorch'} needs a tensor's shape"
        )
        self.exact.add(storage)
        self.body.append(host.NewTensor(self.window(first), self.other_device(first)))

    def room_for(self, length: Size) -> Term:
        self.ensure_bounded(length)
        self.flush()
        return self.capacity(length)

    def own_storage(self, name: str, dtype: torch.dtype) -> Storage:
        """Memory that no tensor of the program has."""
        storage = Storage(Value(dtype, (), self.device))
        self.names[storage.first] = name
        return storage

    # Calls

    def call(self, op: ir.Call) -> None:
        if (count := self._count_of(op)) is None:
            return super().call(op)
        rows, (left, right, bias) = op.result.shape[1], (op.arguments[x] for x in ("left", "right", "bias"))
        self.flush()
        operands = storage_of(op.result), storage_of(left), self.window(right), bias and self.window(bias)
        for_each = terms.Extent(sizes.size(rows / count))
        # Dynamo guards on this setting, so a change compiles again.
        allows_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        self.body.append(
            host.MultiplyRows(*operands, self.slots[count], for_each, self.capacity(rows), allows_tf32)
        )

    def _count_of(self, op: ir.Call) -> sizes.Symbol | None:
        count = late_products.count_of(op, self.slots)
        return None if count in self._read_anyway else count

    def call_of(self, op: ir.Call) -> host.CallRoutine:
        call = super().call_of(op)
        call.windows = {
            item: self.window(item) for item in (*op.results, *op.operands) if isinstance(item, Value)
        }
        if (message := op.description.failure) is not None:
            call.stamp = self.stamp([Failure(RuntimeError, message, op.location)])
        if op.description.takes_widths:
            call.widths = tuple(sizes.static(op.arguments[name].shape[-1]) or 0 for name in "qv")
        return call

    def fallback(self, op: ir.Fallback) -> None:
        super().fallback(op)
        self.exact.update(map(storage_of, op.tensors))

    # Kernels

    def kernel(self, op: ir.Op, work: ir.Kernel) -> None:
        nest = nest_of(work)
        if nest.is_empty:
            return
        is_scan = isinstance(op, ir.Scan)
        groups = [nest.vars[:-1] or nest.vars] if is_scan else tiling.groups_of(nest, nest.vars)
        self.ensure_bounded(*map(tiling.length_of, groups[:1]))
        self.flush()
        if isinstance(op, ir.Scan) and len(nest.vars) == 1:
            self.scan_in_parts(op, nest)
        else:
            scheduler = KernelScheduler(self, nest)
            body = scheduler.scan_rows() if is_scan else scheduler.elementwise()
            self.launch(type(work).__name__.lower(), body, op)

    def cut(self, body: KernelBody) -> host.Cut:
        self.body.append(cut := host.Cut(self.capacity(body.rows), body.block))
        return cut

    def scan_in_parts(self, op: ir.Scan, nest: Nest) -> None:
        totals = self.own_storage("totals", scan_accumulator(op))
        totalling = KernelScheduler(self, nest).part_totals(totals)
        self.cut(totalling)
        self.body.append(host.NewScratch(totals, [host.PartCount()]))
        with self.nested() as several_parts:
            self.launch("totals", totalling, in_parts=True)
        self.body.append(If(terms.predicate("lt", terms.ONE, host.PartCount()), several_parts))
        self.launch("scan", KernelScheduler(self, nest).scan_parts(totals), op, in_parts=True)

    def filter(self, op: ir.Filter) -> None:
        self._list(op, self._mark(op))

    def _mark(self, op: ir.Filter, suffix: str = "") -> _Marked:
        marks = self.own_storage(f"marks{suffix}", torch.bool)
        tallies = self.own_storage(f"tallies{suffix}", torch.int64)
        self.body.append(host.NewScratch(marks, [self.room_for(op.var.extent)]))
        marking = KernelScheduler(self, nest_of(op)).marks(marks, tallies)
        cut = self.cut(marking)
        two_for_each_part = terms.Call("mul", [terms.integer(2), host.PartCount()], torch.int64)
        self.body.append(host.NewScratch(tallies, [two_for_each_part]))
        self.launch("filter", marking, op, in_parts=True)
        return _Marked(marks, tallies, cut)

    def _list(self, op: ir.Filter, marked: _Marked) -> None:
        rows, slot = storage_of(op.result), self.new_slot()
        self.body += [
            host.NewScratch(rows, [host.LengthOf(marked.marks)], self.other_device(op.result)),
            host.ListMarked(rows, marked.marks, marked.tallies, slot),
            host.Release(marked.marks),
        ]
        self.slots[op.count] = slot
