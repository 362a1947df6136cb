"""Prints a module as one C++ file: its kernels, and the host code that runs them."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from latebind.codegen.cpp import syntax
from latebind.codegen.cpp.kernels import KernelFunction, KernelText, print_kernel
from latebind.codegen.cpp.routines import CALLS
from latebind.codegen.cpp.source_file import source_file
from latebind.codegen.cpp.statements import CppWriter
from latebind.codegen.loops import host, terms
from latebind.codegen.loops.statements import Statement
from latebind.codegen.loops.terms import Buffer, Local, Memory, Term
from latebind.codegen.loops.text import PrintedProgram
from latebind.codegen.needs import Needs
from latebind.lowering.errors import Location
from latebind.lowering.tensor_ir import ir, scalar, sizes
from latebind.lowering.tensor_ir.expr import Const, Expr
from latebind.lowering.tensor_ir.printer import operator_name
from latebind.lowering.tensor_ir.sizes import Size, Symbol
from latebind.lowering.tensor_ir.values import Storage, Value


@dataclass(frozen=True)
class CppProgram(PrintedProgram):
    # For each input: "-" if it goes unused, "d" if only its data is read, "l" if its layout is too.
    input_needs: str
    needs: Needs


def print_module(module: host.Module) -> CppProgram:
    writer = _HostWriter(module)
    writer.block(module.body)
    slots = len(writer.slots)
    lines = [
        f"Memory::Slot slots[{max(slots, 1)}] = {{}};",
        f"Memory memory(host, slots, {slots});",
        "const Profile profile(host);",
        *writer.lines,
    ]
    functions, arity = list(writer.functions.values()), (len(writer.input_needs), writer.outputs)
    headers = tuple(f"latebind/{header}" for header in sorted(writer.headers))
    source, parts = source_file(headers, functions, len(writer.weight_caches), lines, arity)
    needs = Needs(headers, parts, writer.float64_routines)
    return CppProgram(source, module, writer.launched, writer.input_needs, needs)


def _input_need(param: Value | Symbol | None, inputs: host.Inputs) -> str:
    if not isinstance(param, Value):
        return "-" if param is None else "d"
    return "l" if param in inputs.dynamic else "d" if param in inputs.read else "-"


class _HostWriter(CppWriter):
    """Numbers the memory slots, the weight caches and the functions as it meets them."""

    def __init__(self, module: host.Module) -> None:
        super().__init__({"program/loops.h", "program/program.h"})
        self.tensor_names = module.names
        self.slots: dict[Storage, int] = {}
        self.functions: dict[KernelText, KernelFunction] = {}
        self.launched: dict[host.Launch, str] = {}
        self.weight_caches: dict[Hashable, int] = {}
        self.input_needs, self.outputs = "", 0
        self.float64_routines = False
        self._routine_numbers: dict[Expr, Term] = {}

    # What routines are lent

    def pointer(self, value: Value) -> str:
        return self.tensor_names[value]

    def view(self, value: Value) -> str:
        return syntax.braced([self.pointer(value), self.sizes(value.shape), self.sizes(value.strides or ())])

    def number(self, number: Any, dtype: torch.dtype | None = None) -> str:
        if dtype is None and isinstance(number, Size | int) and not isinstance(number, bool):
            return self.term(terms.Extent(sizes.size(number)))
        expr = scalar.lift(number)
        if isinstance(expr, Const):
            constant = scalar.cast(expr, dtype or expr.dtype)
            assert isinstance(constant, Const)
            return syntax.literal(constant.value, constant.dtype)
        term = terms.Extent(number) if sizes.is_size(number) else self._routine_numbers[expr]
        return self.term(term if dtype is None or dtype == term.dtype else terms.Cast(term, dtype))

    def typed(self, function: str, value: Value) -> str:
        self.float64_routines |= value.dtype == torch.float64
        return f"{function}<{syntax.element_type(value.dtype)}>"

    def weight_cache(self, frozen: bool, key: Hashable = None) -> str:
        if not frozen:
            return "nullptr"
        number = self.weight_caches.setdefault(key or object(), len(self.weight_caches))
        return f"&instance.weights[{number}]"

    # Pieces of statements

    def symbol(self, symbol: Symbol) -> str:
        return syntax.variable(symbol.name)

    def sizes(self, extents: Iterable[Size]) -> str:
        return syntax.braced(map(self.number, extents))

    def slot(self, storage: Storage) -> int:
        return self.slots.setdefault(storage, len(self.slots))

    def call(self, function: str, arguments: Sequence[object]) -> None:
        self.line(*syntax.wrapped_call(function, [str(argument) for argument in arguments], ";"))

    def mark(self, kernel: str, location: Location | None) -> None:
        texts = kernel, str(location or ""), location.module if location else ""
        self.call("profile.enter", [syntax.string(text) for text in texts])

    def bind(self, value: Value, method: str, *arguments: object) -> None:
        """Declares the pointer of a tensor from a method of `Memory`."""
        element = syntax.element_type(value.dtype)
        self.call(f"{element}* const {self.pointer(value)} = memory.{method}<{element}>", arguments)

    def layout(self, window: host.Window) -> list[str]:
        value = window.value
        return [syntax.dtype_code(value.dtype), self.sizes(value.shape), self.sizes(window.strides)]

    def describe(self, place: str, item: host.Operand) -> None:
        if isinstance(item, Term):
            assert isinstance(item.dtype, torch.dtype)
            number = self.term(terms.Cast(item, torch.int64) if item.dtype == torch.bool else item)
            self.line(f"{place} = number({syntax.dtype_code(item.dtype)}, {number});")
            return
        offset = "Memory::kWhole" if item.is_whole else self.number(item.value.offset)
        tensor = self.slot(item.storage), self.pointer(item.value)
        self.call("memory.describe", [place, *tensor, *self.layout(item), offset])

    def read_layouts(self, tensors: str, symbols: dict[Symbol, ir.Place]) -> None:
        for symbol, (position, kind, dim) in symbols.items():
            self.line(f"const i64 {self.symbol(symbol)} = {tensors}[{position}].{kind}[{dim}];")

    def expect_layout(self, place: str, value: Value, what: str) -> None:
        layout = self.sizes(value.shape), self.sizes(value.strides or ())
        self.call("expect_layout", [place, *layout, syntax.string(what)])

    # Statements

    def statement(self, statement: Statement) -> None:
        match statement:
            case host.SourceLine(location):
                self.line(syntax.comment(f"{location}: {location.code}"[:100]))
            case host.Launch():
                self.launch(statement)
            case host.NewTensor(window):
                self.bind(window.value, "tensor", self.slot(window.storage), *self.layout(window))
            case host.NewScratch(storage, shape):
                self.bind(storage.first, "scratch", self.slot(storage), syntax.braced(map(self.term, shape)))
            case host.Extend(storage, base, old_shape, shape):
                shapes = (syntax.braced(map(self.term, each)) for each in (old_shape, shape))
                dtype = [syntax.dtype_code(storage.first.dtype)] if storage.escapes else []
                self.bind(storage.first, "extend", self.slot(storage), self.slot(base), *shapes, *dtype)
            case host.Release(storage):
                self.line(f"memory.free({self.slot(storage)});  // {self.pointer(storage.first)}")
            case host.PointInto(value, storage):
                element = syntax.element_type(value.dtype)
                offset = "" if value.offset == 0 else f" + ({self.number(value.offset)})"
                start = f"memory.at<{element}>({self.slot(storage)})"
                self.line(f"{element}* const {self.pointer(value)} = {start}{offset};")
            case host.Define(symbol, value):
                self.line(f"const i64 {self.symbol(symbol)} = {self.term(value)};")
            case host.Check(condition, failure, shown):
                numbers = [f"(long long)({self.term(number)})" for number in shown]
                self.line(f"if (!({self.term(condition)}))")
                self.call("  fail", [syntax.failure_arguments(failure, len(shown)), *numbers])
            case host.CallRoutine():
                self.call_routine(statement)
            case host.CallAten():
                self.call_aten(statement)
            case host.NewSelection(rows, bits, length):
                self.headers.add("program/selection.h")
                total = self.term(length)
                words = f"memory.scratch<uint64_t>({self.slot(bits)}, {{Selection::words_for({total})}})"
                self.call(f"const Selection {self.pointer(rows)}_kept", [words, total])
            case host.CountKept(symbol, rows):
                self.line(f"const i64 {self.symbol(symbol)} = {self.pointer(rows)}_kept.count();")
            case host.ListKept(rows, bits):
                self.line(f"{self.pointer(rows)}_kept.write_rows(host, {self.pointer(rows)});")
                self.line(f"memory.free({self.slot(bits)});")
            case host.Declare(symbols, flag):
                if flag is not None:
                    self.line(f"bool {self.define(flag)};")
                self.line(*(f"i64 {self.symbol(symbol)};" for symbol in symbols))
            case host.HandOn():
                self.hand_on(statement)
            case host.While(flag, body):
                interrupts = self.fresh("interrupts")
                self.line(f"const Interrupts {interrupts}(host);", f"while ({self.names[flag]}) {{")
                self.line(f"{self.indent}{interrupts}.poll();")
                self.indented(body)
                self.line("}")
            case host.Inputs():
                self.inputs(statement)
            case host.Outputs(operands):
                self.outputs = len(operands)
                for position, operand in enumerate(operands):
                    self.describe(f"outputs[{position}]", operand)
            case _:
                super().statement(statement)

    def inputs(self, inputs: host.Inputs) -> None:
        self.input_needs = "".join(_input_need(param, inputs) for param in inputs.params)
        self.read_layouts("inputs", inputs.symbols)
        for position, param in enumerate(inputs.params):
            if isinstance(param, Symbol):
                self.line(f"const i64 {self.symbol(param)} = inputs[{position}].integer;")
        for position, param in enumerate(inputs.params):
            if isinstance(param, Value) and param in inputs.read:
                self.bind(param, "borrow", self.slot(inputs.read[param]), f"inputs[{position}]")
                if param in inputs.dynamic:
                    self.expect_layout(f"inputs[{position}]", param, f"input {position} of a compiled graph")

    def launch(self, launch: host.Launch) -> None:
        """Kernels that print alike share a function."""
        kernel = launch.kernel
        text = print_kernel(kernel, self.headers)
        function = self.functions.setdefault(
            text, KernelFunction(f"{kernel.kind}_{len(self.functions)}", text)
        )
        if launch.location and str(launch.location) not in function.locations:
            function.locations.append(str(launch.location))
        self.launched[launch] = function.name
        self.mark(function.name, launch.location)
        self.call(function.name, ["host", *map(self.argument, kernel.parameters, launch.arguments)])

    def argument(self, parameter: Buffer | Local, given: host.Argument) -> str:
        if isinstance(given, Term):
            return self.term(given)
        assert isinstance(given, Value)
        is_selection = isinstance(parameter, Buffer) and parameter.memory is Memory.SELECTION
        return f"{self.pointer(given)}_kept" if is_selection else self.pointer(given)

    def call_routine(self, call: host.CallRoutine) -> None:
        op, self._routine_numbers = call.op, call.numbers
        self.headers.add(op.description.header)
        self.mark(op.routine, op.location)
        self.call(*CALLS[op.routine](self, op, **op.arguments))

    def call_aten(self, call: host.CallAten) -> None:
        given, results = f"given{call.number}", f"results{call.number}"
        self.line(f"lb_value {given}[{max(len(call.operands), 1)}], {results}[{max(len(call.results), 1)}];")
        for position, operand in enumerate(call.operands):
            self.describe(f"{given}[{position}]", operand)
        self.mark(operator_name(call.op.target), call.op.location)
        self.call(
            "run_fallback", ["host", call.number, given, len(call.operands), results, len(call.results)]
        )
        self.read_layouts(results, call.symbols)
        what = syntax.located(f"a result of {operator_name(call.op.target)}", call.op.location)
        for position, (result, storage) in enumerate(call.results.items()):
            self.bind(result, "adopt", self.slot(storage), f"{results}[{position}]")
            self.expect_layout(f"{results}[{position}]", result, what)

    def hand_on(self, statement: host.HandOn) -> None:
        """Tensors are handed on by moving memory between slots."""
        if statement.flag is not None:
            self.line(f"{self.names[statement.flag[0]]} = {self.term(statement.flag[1])};")
        temporaries = [self.fresh("next") for _ in statement.numbers]
        for temporary, (_, number) in zip(temporaries, statement.numbers, strict=True):
            self.line(f"const i64 {temporary} = {self.term(number)};")
        for temporary, (symbol, _) in zip(temporaries, statement.numbers, strict=True):
            self.line(f"{self.symbol(symbol)} = {temporary};")
        if statement.tensors:
            sides = zip(*statement.tensors, strict=True)
            self.call("memory.move", [syntax.braced(map(self.slot, side)) for side in sides])
