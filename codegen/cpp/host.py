"""Prints a planned program as one C++ file: its kernels, and the host code that runs them."""

from __future__ import annotations

from dataclasses import dataclass

from latebind.codegen.cpp import regions, syntax
from latebind.codegen.cpp.kernel_set import KernelSet
from latebind.codegen.cpp.routines import ROUTINES
from latebind.codegen.cpp.source_file import source_file
from latebind.codegen.cpp.statements import HostWriter
from latebind.lowering import fallbacks, ir
from latebind.lowering.expr import Apply, walk
from latebind.lowering.functions import FUNCTIONS
from latebind.lowering.passes.memory import storage_of
from latebind.lowering.sizes import Symbol
from latebind.lowering.values import Value


@dataclass(frozen=True)
class CppProgram:
    source: str
    # For each input: "-" if it goes unused, "d" if only its data is read, "l" if its layout is too.
    input_needs: str
    # In the order that the host numbers them. The host passes each one its `operands`.
    fallbacks: list[ir.Fallback]
    # The function that each kernel became.
    kernel_names: dict[ir.Op, str]


def print_program(program: ir.Program) -> CppProgram:
    return _HostPrinter(program).print()


class _HostPrinter(HostWriter):
    def __init__(self, program: ir.Program) -> None:
        super().__init__(program)
        self.program, self.kernels = program, KernelSet(self.ops)
        self.headers = {"loops.h", "program.h"}
        self.fallbacks: list[ir.Fallback] = []

    def print(self) -> CppProgram:
        needs = self.inputs()
        self.block(self.program.body)
        outputs = self.program.body.ops[-1].operands
        for position, output in enumerate(outputs):
            self.describe(f"outputs[{position}]", output)
        costly = (e for op in self.ops for e in walk(op.expressions) if isinstance(e, Apply))
        if any(FUNCTIONS[expr.function].cost > 4 for expr in costly):
            self.headers.add("math.h")
        host = [
            f"Memory::Slot slots[{max(len(self.slots), 1)}] = {{}};",
            f"Memory memory(host, slots, {len(self.slots)});",
            *self.scope.lines,
        ]
        arity = len(needs), len(outputs)
        source = source_file(self.headers, self.kernels.functions(), self.weight_caches, host, arity)
        return CppProgram(source, needs, self.fallbacks, self.kernels.names)

    def inputs(self) -> str:
        params = self.program.body.params
        read = {value for op in self.ops for value in ir.own_tensors_read(op)}
        self.read_layouts("inputs", ir.input_symbols(self.program))
        for position, param in enumerate(params):
            if isinstance(param, Symbol):
                self.line(f"const i64 {self.symbol(param)} = inputs[{position}].integer;")
        needs = ""
        for position, param in enumerate(params):
            if not isinstance(param, Value):
                needs += "-" if param is None else "d"
                continue
            # Static sizes and strides are guarded by the caller.
            is_dynamic = bool(ir.layout_symbols([param]))
            needs += "l" if is_dynamic else "d" if param in read else "-"
            if param in read:
                self.bind(param, "borrow", self.slot(storage_of(param)), f"inputs[{position}]")
                if is_dynamic:
                    self.expect_layout(f"inputs[{position}]", param, f"input {position} of a compiled graph")
        return needs

    def block(self, block: ir.Block) -> None:
        location = None
        for op in block.ops[:-1]:
            if op.location not in (None, location):
                location = op.location
                self.line(syntax.comment(f"{location}: {location.code}"[:100]))
            self.op(op)

    def op(self, op: ir.Op) -> None:
        if isinstance(op, ir.Map | ir.Scan | ir.Scatter | ir.Empty | ir.View | ir.Call):
            for result in op.results:
                if storage_of(result).first is not result:
                    self.point_into_storage(result)
        match op:
            case ir.Allocate(storage=storage):
                first, slot = storage.first, self.slot(storage)
                if storage.escapes:
                    self.bind(first, "tensor", slot, syntax.dtype_code(first.dtype), *self.layout(first))
                else:
                    self.bind(first, "scratch", slot, self.numbers(first.shape))
            case ir.Free(storage=storage):
                self.line(f"memory.free({self.slot(storage)});  // {self.pointer(storage.first)}")
            case ir.Filter():
                self.filter(op)
            case ir.Kernel():
                self.launch(op)
            case ir.Store(target=target, source=source) if source.storage is not target.storage:
                self.launch(op)
            case ir.Call():
                routine = ROUTINES[op.routine]
                self.headers.add(routine.header)
                self.call(*routine.call(self, op, **op.arguments))
            case ir.Fallback():
                self.fallback(op)
            case ir.Define():
                self.line(f"const i64 {self.symbol(op.results[0])} = {self.number(op.value)};")
            case ir.Check():
                shown = [f"(long long)({self.number(number)})" for number in op.shown]
                self.line(f"if (!({self.number(op.condition)}))")
                self.scope.lines += syntax.wrapped_call(
                    "  fail", [syntax.failure_arguments(op.failure, len(shown)), *shown], ";"
                )
            case ir.If():
                regions.conditional(self, op, self.block)
            case ir.Loop():
                regions.loop(self, op, self.block)

    def launch(self, op: ir.Op) -> None:
        if (function := self.kernels.function_for(op)) is not None:
            name, taken = function
            selection = [] if taken.selection is None else [f"{self.pointer(taken.selection)}_kept"]
            operands = *map(self.pointer, taken.pointers), *map(self.symbol, taken.symbols)
            self.call(name, ["host", *selection, *operands])

    def filter(self, op: ir.Filter) -> None:
        self.headers.add("selection.h")
        rows, total = op.result, self.number(op.var.extent)
        kept, is_listed = f"{self.pointer(rows)}_kept", rows not in self.kernels.unlisted.values()
        bits = self.slot(rows if is_listed else storage_of(rows))
        self.call(
            f"const Selection {kept}",
            [f"memory.scratch<uint64_t>({bits}, {{Selection::words_for({total})}})", total],
        )
        self.launch(op)
        self.line(f"const i64 {self.symbol(op.count)} = {kept}.count();")
        if is_listed:
            self.op(ir.Allocate([], storage_of(rows)))
            self.line(f"{kept}.write_rows(host, {self.pointer(rows)});")
            self.line(f"memory.free({bits});")

    def fallback(self, op: ir.Fallback) -> None:
        number, operands = len(self.fallbacks), op.operands
        self.fallbacks.append(op)
        given, results = f"given{number}", f"results{number}"
        self.line(f"lb_value {given}[{max(len(operands), 1)}], {results}[{max(len(op.tensors), 1)}];")
        for position, operand in enumerate(operands):
            self.describe(f"{given}[{position}]", operand)
        self.call("run_fallback", ["host", number, given, len(operands), results, len(op.tensors)])
        self.read_layouts(results, ir.fallback_symbols(op))
        for position, result in enumerate(op.tensors):
            self.bind(result, "adopt", self.slot(storage_of(result)), f"{results}[{position}]")
            what = syntax.located(f"a result of {fallbacks.name(op.target)}", op.location)
            self.expect_layout(f"{results}[{position}]", result, what)
