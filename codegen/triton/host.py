"""Prints a planned program as one Python module: its Triton kernels, and the function that runs them."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from latebind.codegen.schedule.nests import Nest, nest_of
from latebind.codegen.triton import bounds, kernels, syntax, tiling
from latebind.codegen.triton.host_numbers import size_text
from latebind.codegen.triton.kernels import KernelPrinter
from latebind.codegen.triton.launches import LaunchPrinter
from latebind.lowering import fallbacks, ir, sizes
from latebind.lowering.errors import Location
from latebind.lowering.expr import Expr, Failure, Index, Require, indices_of, walk
from latebind.lowering.library.segments import BAD_OFFSETS
from latebind.lowering.passes.memory import storage_of
from latebind.lowering.sizes import Size, Symbol
from latebind.lowering.values import Storage, Value, dense_order, dense_strides

_RUNTIME = "latebind.runtime_ext.gpu"
_DEVICE_FUNCTIONS = (
    "all_of any_of atomic_add atomic_maximum atomic_minimum checked_index copysign failed_before floor_div"
    " fmod greatest integer_pow least load longest maximum minimum product remainder report"
    " round_to_bfloat16 shift_left shift_right signbit size_div store trunc_div"
)


@dataclass(frozen=True)
class TritonProgram:
    source: str
    board_length: int
    # In the order that the host program numbers them: the type and the message of each.
    failures: list[tuple[type[Exception], str]]
    fallbacks: list[ir.Fallback]
    # The function that each kernel became.
    kernel_names: dict[ir.Op, str]
    # Each place where the host waits for the device: why, and the user's line.
    host_reads: list[tuple[str, Location | None]]


def print_program(program: ir.Program, device: torch.device) -> TritonProgram:
    """`device` is where the kernels run: the CPU, if they are interpreted."""
    bounds.bypass_removed_sizes(program)
    return _HostPrinter(program, device).print()


def _layout(value: Value) -> list[Size]:
    return [*value.shape, *(value.strides or ()), value.offset]


def _needs(items: Iterable[Any]) -> list[Expr | Size]:
    """What the host must know to hand these to PyTorch."""
    operands = [item for item in items if isinstance(item, Value | Expr)]
    return [part for item in operands for part in (_layout(item) if isinstance(item, Value) else [item])]


def _sizes(extents: Iterable[Size]) -> str:
    return syntax.as_tuple(map(size_text, extents))


def _can_fail(op: ir.Op) -> bool:
    if isinstance(op, ir.Check) or (isinstance(op, ir.Call) and op.routine == "checked_offsets"):
        return True
    return any(isinstance(expr, Index | Require) for expr in walk(op.expressions))


def _located(message: str, location: Location | None) -> str:
    return f"{message}\n{location.describe()}" if location else message


class _HostPrinter(LaunchPrinter):
    def __init__(self, program: ir.Program, device: torch.device) -> None:
        super().__init__(program, device)
        self.program = program
        self.fallbacks: list[ir.Fallback] = []
        self.kernel_names: dict[ir.Op, str] = {}
        self.library_kernels: dict[str, None] = {}
        # Memory whose tensor, as the host holds it, is laid out as the value that it was made for.
        self.exact: set[Storage] = set()
        self.outputs = {storage_of(item) for item in program.body.yielded if isinstance(item, Value)}

    def print(self) -> TritonProgram:
        body = self.program.body
        self.inputs()
        self.block(body)
        outputs = body.ops[-1].operands
        self.learn(_needs(outputs), "an output's shape or value needs it")
        self.settle()
        self.lines.append("call.settle()")
        self.lines += syntax.wrapped("return [", [self.operand(output) for output in outputs], "]")
        failures = [(each.error, _located(each.message, each.location)) for each in self.failures]
        return TritonProgram(
            self.module(), self.board_length, failures, self.fallbacks, self.kernel_names, self.host_reads
        )

    def module(self) -> str:
        words = set(re.findall(r"\w+", "\n".join(self.functions)))
        called = [name for name in _DEVICE_FUNCTIONS.split() if name in words]
        lines = [
            "import torch",
            "import triton.language as tl",
            "from triton.language.extra import libdevice",
            "",
            f"from {_RUNTIME} import compaction, library, numbers",
            f"from {_RUNTIME}.call import expect_layout",
            *(syntax.wrapped(f"from {_RUNTIME}.functions import (", called) if called else []),
            f"from {_RUNTIME}.kernel import UNBOUNDED, kernel",
        ]
        for text, (name, locations) in self.functions.items():
            lines += ["", "", *map(syntax.comment, locations), text.replace("KERNEL", name, 1)]
        every_kernel = [*(name for name, _ in self.functions.values()), *self.library_kernels]
        lines += ["", "", *syntax.wrapped("KERNELS = [", every_kernel, "]")]
        lines += ["", "", "def run(call, arguments):", *syntax.indented(self.lines)]
        return "\n".join(lines) + "\n"

    # Tensors on the host

    def inputs(self) -> None:
        params = self.program.body.params
        names = [self.names[p] if isinstance(p, Value) else p.name if p is not None else "_" for p in params]
        self.lines += syntax.wrapped("[", names, "] = arguments") if names else []
        self.read_layouts(names, ir.input_symbols(self.program))
        read = {value for op in self.ops for value in ir.own_tensors_read(op)}
        for position, param in enumerate(params):
            if isinstance(param, Value):
                self.exact.add(storage_of(param))
                # Static sizes and strides are guarded by the caller.
                if param in read and ir.layout_symbols([param]):
                    self.expect_layout(param, f"input {position} of a compiled graph")

    def read_layouts(self, tensors: Sequence[str], symbols: dict[Symbol, ir.Place]) -> None:
        for symbol, (position, kind, dim) in symbols.items():
            self.lines.append(f"{symbol.name} = {tensors[position]}.{kind.removesuffix('s')}({dim})")

    def expect_layout(self, value: Value, what: str) -> None:
        self.call(
            "expect_layout", [self.names[value], _sizes(value.shape), _sizes(value.strides or ()), repr(what)]
        )

    def layout(self, value: Value) -> list[str]:
        """The sizes and strides that PyTorch sees, in which an empty dimension counts as 1."""
        strides = value.strides or ()
        order = dense_order(value.shape, strides)
        if order is not None and dense_strides(value.shape, order) == strides:
            strides = dense_strides([sizes.maximum(extent, 1) for extent in value.shape], order)
        return [_sizes(value.shape), _sizes(strides)]

    def window(self, value: Value) -> str:
        offset = [size_text(value.offset)] * (value.offset != 0)
        arguments = [self.memory(storage_of(value)), str(value.dtype), *self.layout(value), *offset]
        return f"call.window({', '.join(arguments)})"

    def operand(self, item: ir.Operand) -> str:
        if isinstance(item, Expr):
            return self.number(item)
        storage = storage_of(item)
        is_whole = item.dtype == storage.first.dtype and _layout(item) == _layout(storage.first)
        return self.memory(storage) if is_whole and storage in self.exact else self.window(item)

    def allocate(self, storage: Storage) -> None:
        first = storage.first
        elsewhere = [repr(str(first.device))] * (first.device != self.device)
        if storage.escapes:
            is_output = storage in self.outputs
            self.learn(first.shape, f"{'an output' if is_output else 'PyTorch'} needs a tensor's shape")
            self.exact.add(storage)
            self.call(f"{self.memory(storage)} = call.tensor", [*self.layout(first), first.dtype, *elsewhere])
        else:
            self.scratch(self.memory(storage), first.numel, first.dtype, *elsewhere)

    def scratch(self, name: str, length: Size, *how: object) -> None:
        self.ensure_bounded(length)
        self.run_waiting()
        self.call(f"{name} = call.scratch", [self.capacity(length), *how])

    # Operations

    def block(self, block: ir.Block) -> None:
        for op in block.ops[:-1]:
            if op.location not in (None, self.location):
                self.location = op.location
                self.lines.append(syntax.comment(f"{op.location}: {op.location.code}"))
            self.op(op)

    def op(self, op: ir.Op) -> None:
        match op:
            case ir.Define() | ir.Check():
                self.define_or_check(op)
            case ir.Allocate(storage=storage):
                self.allocate(storage)
            case ir.Free(storage=storage):
                self.release(storage)
            case ir.Filter():
                self.filter(op)
            case ir.Kernel():
                self.kernel(op, nest_of(op))
            case ir.Store(target=target, source=source) if source.storage is not target.storage:
                self.kernel(op, nest_of(ir.Map([target], [source[indices_of(source.shape)]])))
            case ir.Call():
                self.routine(op)
            case ir.Fallback():
                self.fallback(op)
            case ir.If():
                self.conditional(op)
            case ir.Loop():
                self.loop(op)

    def kernel(self, op: ir.Op, nest: Nest) -> None:
        if not nest.writes or any(var.extent == 0 for var in nest.vars):
            return
        is_scan = isinstance(op, ir.Scan)
        groups = [nest.vars[:-1] or nest.vars] if is_scan else tiling.groups_of(nest, nest.vars)
        self.ensure_bounded(*map(tiling.length_of, groups[:1]))
        self.run_waiting()
        printer = KernelPrinter(self, nest)
        if isinstance(op, ir.Scan) and len(nest.vars) == 1:
            self.kernel_names[op] = self.scan_in_parts(op, nest)
        else:
            body = printer.scan_rows() if is_scan else printer.elementwise()
            self.kernel_names[op] = self.launch(type(nest.op).__name__.lower(), body)

    def cut(self, body: kernels.KernelBody) -> str:
        self.lines.append(f"parts = call.parts({self.capacity(body.rows)}, {body.block})")
        return "parts"

    def scan_in_parts(self, op: ir.Scan, nest: Nest) -> str:
        totals = KernelPrinter(self, nest).part_totals("totals")
        parts = self.cut(totals)
        self.call("totals = call.scratch", ["parts.number", kernels.scan_accumulator(op)])
        with self.nested("if parts.number > 1:"):
            self.launch("totals", totals, parts)
        return self.launch("scan", KernelPrinter(self, nest).scan_parts("totals"), parts)

    def filter(self, op: ir.Filter) -> None:
        rows, extent = op.result, op.var.extent
        self.scratch("marks", extent, torch.bool)
        body = KernelPrinter(self, nest_of(op)).marks("marks", "tallies")
        parts = self.cut(body)
        self.call("tallies = call.scratch", ["2 * parts.number", torch.int64])
        self.kernel_names[op] = self.launch("filter", body, parts)
        elsewhere = [repr(str(rows.device))] * (rows.device != self.device)
        name, slot = self.memory(storage_of(rows)), self.new_slot()
        self.call(f"{name} = call.scratch", ["len(marks)", torch.int64, *elsewhere])
        self.call(
            "compaction.list_rows.in_parts", ["call", parts, f"(call.board, {name}, marks, tallies)", (slot,)]
        )
        self.lines.append("del marks")
        self.library_kernels["compaction.list_rows"] = None
        self.slots[op.count] = slot

    def routine(self, op: ir.Call) -> None:
        self.learn(_needs([*op.results, *op.operands]), f"the library's {op.routine} needs its sizes")
        self.run_waiting()

        def argument(item: Any) -> str:
            if isinstance(item, list | tuple):
                return syntax.as_tuple(map(argument, item))
            if isinstance(item, Value | Expr):
                return self.window(item) if isinstance(item, Value) else self.number(item)
            return syntax.number(item)

        named = [f"{name}={argument(item)}" for name, item in op.arguments.items()]
        if op.routine == "checked_offsets":
            named.append(f"stamp={self.stamp(Failure(RuntimeError, BAD_OFFSETS, op.location))}")
        self.call(f"library.{op.routine}", ["call", *map(self.window, op.results), *named])
        dtype = next(operand.dtype for operand in op.operands if isinstance(operand, Value))
        self.library_kernels[f"*library.kernels_of({op.routine!r}, {dtype})"] = None

    def fallback(self, op: ir.Fallback) -> None:
        what = fallbacks.name(op.target)
        expected = ir.layout_symbols(op.tensors) - set(op.results)
        self.learn([*_needs(op.operands), *expected], "an ATen operator needs its sizes")
        self.settle()
        names = [self.names[result] for result in op.tensors]
        self.lines.append(syntax.comment(f"{what} runs in ATen"))
        self.call(
            f"[{', '.join(names)}] = call.fall_back", [len(self.fallbacks), *map(self.operand, op.operands)]
        )
        self.fallbacks.append(op)
        self.read_layouts(names, ir.fallback_symbols(op))
        for result in op.tensors:
            self.exact.add(storage_of(result))
            self.expect_layout(result, _located(f"a result of {what}", op.location))

    # Regions

    @contextlib.contextmanager
    def nested(self, opening: str) -> Iterator[None]:
        """A block that may not run, so the sizes that it reads are not known after it."""
        self.run_waiting()
        outer, slots, may_have_failed = self.lines, dict(self.slots), self.may_have_failed
        self.lines = []
        yield
        self.run_waiting()
        is_empty = all(line.startswith("#") for line in self.lines)
        self.lines = [*outer, opening, *syntax.indented([*self.lines, *["pass"] * is_empty])]
        self.slots, self.may_have_failed = slots, self.may_have_failed or may_have_failed

    def hand_on(self, receivers: Sequence[Any], items: Sequence[Any], reason: str) -> None:
        """Assigns all at once: an item may be, or be computed from, one of the receivers."""

        def name(item: Any) -> str:
            return self.memory(storage_of(item)) if isinstance(item, Value) else getattr(item, "name", item)

        self.learn([item for item in items if isinstance(item, Expr)], reason)
        self.run_waiting()
        if items:
            values = [self.number(item) if isinstance(item, Expr) else name(item) for item in items]
            self.lines.append(f"{', '.join(map(name, receivers))} = {', '.join(values)}")

    def conditional(self, op: ir.If) -> None:
        self.learn([op.condition], "a branch needs its condition")
        for opening, block in zip((f"if {self.number(op.condition)}:", "else:"), op.blocks, strict=True):
            with self.nested(opening):
                self.block(block)
                self.hand_on(op.results, block.yielded, "a branch's result needs its size")

    def loop(self, op: ir.Loop) -> None:
        again, params = self.fresh("again"), op.body.params
        self.hand_on([*params, again], [*op.initial, op.condition], "a loop needs its condition")
        self.may_have_failed |= any(map(_can_fail, ir.all_ops(op.body)))
        with self.nested(f"while {again}:"):
            self.block(op.body)
            self.hand_on([*params, again], op.body.yielded, "a loop needs its condition")
        self.hand_on(op.results, params, "")
