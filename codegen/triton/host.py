"""Prints a module as Python: its Triton kernels, and the host code that launches them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from latebind.codegen.loops import host
from latebind.codegen.loops.statements import Block, If, Statement
from latebind.codegen.loops.terms import Buffer, Term
from latebind.codegen.loops.text import PrintedProgram
from latebind.codegen.triton import syntax
from latebind.codegen.triton.host_terms import PythonWriter
from latebind.codegen.triton.kernels import KernelText, print_kernel
from latebind.codegen.triton.source_file import KernelFunction, source_file
from latebind.lowering.errors import Location
from latebind.lowering.tensor_ir import ir
from latebind.lowering.tensor_ir.expr import Expr
from latebind.lowering.tensor_ir.printer import operator_name
from latebind.lowering.tensor_ir.sizes import Size, Symbol
from latebind.lowering.tensor_ir.values import Storage, Value


@dataclass(frozen=True)
class TritonProgram(PrintedProgram):
    board_length: int
    # In the order that the host program numbers them: the type and the message of each.
    failures: list[tuple[type[Exception], str]]
    # Each place where the host waits for the device: why, and the user's line.
    host_reads: list[tuple[str, Location | None]]


def print_module(module: host.GpuModule) -> TritonProgram:
    writer = _HostWriter(module)
    writer.block(module.body)
    source = source_file(list(writer.functions.values()), writer.products, writer.used, writer.lines)
    failures = [(each.error, _located(each.message, each.location)) for each in writer.failures]
    return TritonProgram(source, module, writer.launched, module.board_length, failures, module.host_reads)


def _located(message: str, location: Location | None) -> str:
    return f"{message}\n{location.describe()}" if location else message


def _device_argument(device: torch.device | None) -> list[str]:
    return [] if device is None else [repr(str(device))]


class _HostWriter(PythonWriter):
    def __init__(self, module: host.Module) -> None:
        super().__init__(module.names)
        self.functions: dict[KernelText, KernelFunction] = {}
        self.launched: dict[host.Launch, str] = {}
        self.used: dict[str, None] = {}  # the kernels that it may launch
        self.products: dict[str, str] = {}  # a name for each kernel that multiplies a late number of rows
        self._is_side_by_side = False

    # Pieces of statements

    def call(self, function: str, arguments: Iterable[object]) -> None:
        self.line(*syntax.wrapped(f"{function}(", [str(argument) for argument in arguments]))

    def use(self, kernel: str) -> None:
        self.used[f"{kernel}.side_by_side" if self._is_side_by_side else kernel] = None

    def layout(self, window: host.Window) -> list[str]:
        return [self.sizes(window.value.shape), self.sizes(window.strides)]

    def operand(self, item: host.Operand | Storage | Symbol) -> str:
        match item:
            case Term():
                return self.term(item)
            case Storage():
                return self.memory(item)
            case host.Window(storage=storage, is_whole=True):
                return self.memory(storage)
            case host.Window(value, storage):
                arguments = [self.memory(storage), str(value.dtype), *self.layout(item)]
                if value.offset != 0:
                    arguments.append(self.size(value.offset))
                return f"call.window({', '.join(arguments)})"
        return item.name

    def read_layouts(self, tensors: Sequence[str], symbols: dict[Symbol, ir.Place]) -> None:
        for symbol, (position, kind, dim) in symbols.items():
            self.line(f"{symbol.name} = {tensors[position]}.{kind.removesuffix('s')}({dim})")

    def expect_layout(self, value: Value, what: str) -> None:
        layout = self.sizes(value.shape), self.sizes(value.strides or ())
        self.call("expect_layout", [self.tensor_names[value], *layout, repr(what)])

    def suite(self, opening: str, block: Block) -> None:
        self.nested(opening, block)
        if all(isinstance(statement, host.SourceLine) for statement in block):
            self.line(f"{self.indent}pass")

    # Statements

    def statement(self, statement: Statement) -> None:
        match statement:
            case host.SourceLine(location):
                self.line(syntax.comment(f"{location}: {location.code}"))
            case host.Launch():
                self.launch(statement)
            case host.NewTensor(window, device):
                arguments = [*self.layout(window), window.value.dtype, *_device_argument(device)]
                self.call(f"{self.memory(window.storage)} = call.tensor", arguments)
            case host.NewScratch(storage, [length], device):
                arguments = [self.term(length), storage.first.dtype, *_device_argument(device)]
                self.call(f"{self.memory(storage)} = call.scratch", arguments)
            case host.Release(storage):
                self.line(f"del {self.memory(storage)}")
            case host.Define(symbol, value):
                self.line(f"{symbol.name} = {self.term(value)}")
            case host.Check(condition, failure, shown):
                numbers = [str(self.failure_number(failure)), *map(self.term, shown)]
                self.line(f"if not ({self.term(condition)}):  {syntax.comment(failure.message)}")
                self.line(*syntax.indented(syntax.wrapped("raise call.error(", numbers)))
            case host.ReadBoard():
                self.read_board(statement)
            case host.Cut(rows, block):
                self.line(f"parts = call.parts({self.term(rows)}, {block})")
            case host.ListMarked(rows, marks, tallies, slot):
                pointers = syntax.as_tuple(["call.board", *map(self.memory, (rows, marks, tallies))])
                self.call("compaction.list_rows.in_parts", ["call", "parts", pointers, (slot,)])
                self.use("compaction.list_rows")
            case host.MultiplyRows():
                self.multiply_rows(statement)
            case host.SideBySide(body):
                self._is_side_by_side = True
                self.suite("with call.side_by_side():", body)
                self._is_side_by_side = False
            case host.CallRoutine():
                self.call_routine(statement)
            case host.CallAten():
                self.call_aten(statement)
            case host.Declare(_, flag):
                if flag is not None:
                    self.define(flag)
            case host.HandOn():
                receivers, items = zip(*statement.pairs, strict=True)
                self.line(
                    f"{', '.join(map(self.operand, receivers))} = {', '.join(map(self.operand, items))}"
                )
            case If(condition, body, otherwise):
                self.suite(f"if {self.term(condition)}:", body)
                if otherwise is not None:
                    self.suite("else:", otherwise)
            case host.While(flag, body):
                self.suite(f"while {self.names[flag]}:", body)
            case host.Inputs():
                self.inputs(statement)
            case host.Outputs(operands):
                self.line("call.settle()")
                self.line(*syntax.wrapped("return [", [self.operand(operand) for operand in operands], "]"))
            case _:
                raise TypeError(f"Python has no {type(statement).__name__}")

    def inputs(self, inputs: host.Inputs) -> None:
        names = [self.input_name(param) for param in inputs.params]
        if names:
            self.line(*syntax.wrapped("[", names, "] = arguments"))
        self.read_layouts(names, inputs.symbols)
        for position, param in enumerate(inputs.params):
            if isinstance(param, Value) and param in inputs.read and param in inputs.dynamic:
                self.expect_layout(param, f"input {position} of a compiled graph")

    def input_name(self, param: Value | Symbol | None) -> str:
        if param is None:
            return "_"
        return self.tensor_names[param] if isinstance(param, Value) else param.name

    def read_board(self, read: host.ReadBoard) -> None:
        self.line(f"board = call.read()  # {read.reason}")
        self.line(*(f"{symbol.name} = board[{slot}]" for symbol, slot in read.sizes.items()))
        if read.sizes:
            self.line("call.queue.stop_replaying()")
        for local, slot in read.numbers:
            if local.dtype in (torch.float32, torch.float64):
                function = "numbers.from_bits"
            else:
                function = "bool" if local.dtype == torch.bool else "int"
            self.line(self.definition(local, f"{function}(board[{slot}])"))

    def launch(self, launch: host.Launch) -> None:
        """Kernels that print alike share a function."""
        text, grid = print_kernel(launch.kernel), launch.grid
        assert grid is not None
        name = f"{launch.kernel.kind}_{len(self.functions)}"
        function = self.functions.setdefault(text, KernelFunction(name, text))
        if launch.location and str(launch.location) not in function.locations:
            function.locations.append(str(launch.location))
        self.launched[launch] = function.name
        self.use(function.name)
        pointers, numbers = [], []
        for given in launch.arguments:
            if isinstance(given, Storage | Buffer):
                pointers.append(self.memory(given) if isinstance(given, Storage) else f"call.{given.name}")
            elif isinstance(given, Term) and not isinstance(given, host.PartLength):  # `in_parts` adds that.
                numbers.append(self.term(given))
        operands = [syntax.as_tuple(pointers), syntax.as_tuple(numbers), *self.reach(grid.reach)]
        if grid.columns is not None:
            operands.append(f"columns={self.size(grid.columns)}")
        if grid.rows is None:
            self.call(f"{function.name}.in_parts", ["call", "parts", *operands])
        else:
            self.call(function.name, ["call", self.term(grid.rows), *operands])

    def reach(self, bounds: list[Size] | None) -> list[str]:
        """The launch's argument that chooses the width of `INDEX`, or none."""
        if bounds is None:
            return ["reach=UNBOUNDED"]
        if len(bounds) > 1:
            return [f"reach=max({', '.join(map(self.size, bounds))})"]
        return [f"reach={self.size(bound)}" for bound in bounds]

    def call_routine(self, call: host.CallRoutine) -> None:
        def argument(item: Any) -> str:
            if isinstance(item, list | tuple):
                return syntax.as_tuple(map(argument, item))
            if isinstance(item, Value):
                return self.operand(call.windows[item])
            return self.term(call.numbers[item]) if isinstance(item, Expr) else syntax.number(item)

        op = call.op
        named = [f"{name}={argument(item)}" for name, item in op.arguments.items()]
        if call.stamp is not None:
            named.append(f"stamp={self.term(call.stamp)}")
        widths = [] if call.widths is None else [f"widths={call.widths}"]
        self.call(f"library.{op.routine}", ["call", *map(argument, op.results), *named, *widths])
        dtype = next(operand.dtype for operand in op.operands if isinstance(operand, Value))
        self.use(f"*library.kernels_of({', '.join([repr(op.routine), str(dtype), *widths])})")

    def multiply_rows(self, product: host.MultiplyRows) -> None:
        right, bias = product.right, product.bias
        layout = self.sizes(right.value.shape[1:]), self.sizes(right.strides[1:])
        settings = ", ".join(map(str, (right.value.dtype, *layout, bias is not None, product.allows_tf32)))
        name = self.products.setdefault(f"products.kernel_for({settings})", f"product_{len(self.products)}")
        self.use(name)
        tensors = syntax.as_tuple(map(self.operand, (product.out, product.left, right, bias or product.out)))
        count = product.slot, self.term(product.rows_for_each)
        self.call("products.multiply_rows", ["call", name, self.term(product.room), tensors, *count])

    def call_aten(self, call: host.CallAten) -> None:
        what, names = operator_name(call.op.target), [self.tensor_names[result] for result in call.results]
        self.line(syntax.comment(f"{what} runs in ATen"))
        self.call(f"[{', '.join(names)}] = call.fall_back", [call.number, *map(self.operand, call.operands)])
        self.read_layouts(names, call.symbols)
        for result in call.results:
            self.expect_layout(result, _located(f"a result of {what}", call.op.location))
